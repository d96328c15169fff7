"""Standard normal noise, which is the one kind of randomness that a graph may take as an input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_DRAWS = (torch.ops.aten.normal_, torch.ops.aten.randn, torch.ops.aten.randn_like)


def is_standard_normal(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call fills its result from torch's global stream of N(0, 1)."""
    shifted = function.overloadpacket is _DRAWS[0] and tuple(args[1:]) not in ((), (0,), (0, 1))
    return function.overloadpacket in _DRAWS and not shifted and not kwargs.get("generator")


class PlainDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports torch._dynamo, which takes seconds.
        return False


class ReplayNoise(PlainDispatchMode):
    """Within it, standard normal draws take the values of a given vector, over and over."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._noise = self._rest = noise

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if is_standard_normal(function, args, kwargs or {}) and result.numel() <= len(self._rest):
            result.copy_(self._rest[: result.numel()].reshape(result.shape))
            self._rest = (
                self._rest[result.numel() :] if result.numel() < len(self._rest) else self._noise
            )
        return result
