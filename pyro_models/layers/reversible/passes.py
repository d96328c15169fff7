"""Remembering one pass through a layer, for exactly as long as it stays true."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pyro_models.layers.reversible.base import Reversible


class Pass:
    """``y = layer(x)`` with its log-determinant.

    A guide scores the value that it has just drawn. Reusing the pass saves a reverse pass, which
    may be sequential, lossy (a saturated sigmoid) or missing (a planar flow).
    """

    def __init__(
        self, layer: "Reversible", context: Tensor | None, x: Tensor, y: Tensor, log_det: Tensor
    ) -> None:
        self.layer, self.context, self.x, self.y, self.log_det = layer, context, x, y, log_det
        self._had_gradients = torch.is_grad_enabled()
        self._state = self._current_state()

    def still_holds(self) -> bool:
        """Whether running the layer again would give the same values and gradients."""
        if self._state is None or (torch.is_grad_enabled() and not self._had_gradients):
            return False
        now = self._current_state()
        if now is None or now[0] != self._state[0]:
            return False
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return torch.equal(now[1], self._state[1])

    def _current_state(self) -> tuple[list, Tensor] | None:
        # Values are compared as well as versions, which writes through `.data` leave unchanged.
        # The comparison is no part of the model, so the compiler's recorder must not see it.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            modules = list(self.layer.modules())
            own = [tensor for module in modules for tensor in _tensors_of(module)]
            watched = [self.x, self.y, *own, *([] if self.context is None else [self.context])]
            if any(tensor.is_inference() for tensor in watched):
                return None
            marks: list = [(id(t), t._version, t.requires_grad, t.dtype) for t in watched]
            marks += [v for m in modules for v in vars(m).values() if type(v) in (bool, int, float)]
            values = [t.detach().reshape(-1) for t in own if t.requires_grad and t.is_leaf]
            return marks, torch.cat(values) if values else torch.empty(0)


def seen_to_hold(condition: Callable[[], Any]) -> bool:
    """A check that is no branch of the model, so the compiler skips it. False under ``vmap``."""
    if torch._C._are_functorch_transforms_active():
        return False
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return bool(torch.as_tensor(condition()).any())


def _tensors_of(module: torch.nn.Module) -> list[Tensor]:
    held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return [t for t in (*held, *vars(module).get("held_tensors", ())) if isinstance(t, Tensor)]
