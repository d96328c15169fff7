"""Remember which tensors are a sigmoid or a normal distribution function, and of what."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from inference.nested import tensors_in
from inference.program.dependence import writes_in_place


def _log_ndtr(x: Tensor) -> Tensor:
    """In float32, torch's slope overflows a few thousand sds out, where a fit may start."""
    return torch.special.log_ndtr(x.double()).to(x.dtype)


_REARRANGEMENTS = {
    *("__getitem__", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "contiguous"),
}
# By the name of a torch function: the `log_cdf`, `offset` and `factor` of its result.
_CURVES: dict[str, tuple[Callable[[Tensor], Tensor], float, float]] = {
    "sigmoid": (logsigmoid, 0.0, 1.0),
    "special_expit": (logsigmoid, 0.0, 1.0),
    "special_ndtr": (_log_ndtr, 0.0, 1.0),
    "erf": (lambda x: _log_ndtr(x * math.sqrt(2)), -1.0, 2.0),
}
# What arithmetic with a number does to an offset and a factor.
_ARITHMETIC: dict[str, Callable[[float, float, float], tuple[float, float]]] = {
    "add": lambda offset, factor, number: (offset + number, factor),
    "__rsub__": lambda offset, factor, number: (number - offset, -factor),
    "mul": lambda offset, factor, number: (offset * number, factor * number),
    "div": lambda offset, factor, number: (offset / number, factor / number),
}


class Link(NamedTuple):
    """`offset + factor * cdf(source)`, for a `cdf` that is symmetric about zero."""

    source: Tensor
    log_cdf: Callable[[Tensor], Tensor]
    offset: float
    factor: float


class Links:
    """Follows the torch calls of one run. In float32, a sigmoid is 1 from 17, a probit from 5.4."""

    def __init__(self) -> None:
        # Holding each tensor keeps its id from being reused.
        self._known: dict[int, tuple[Tensor, Link]] = {}

    def of(self, probs: Tensor) -> Link | None:
        """The link for which `probs` is `cdf(source)`, if there is one."""
        link = self._link(probs)
        if link is not None and (link.offset, link.factor) == (1, -1):
            return Link(-link.source, link.log_cdf, 0.0, 1.0)
        return link if link is not None and (link.offset, link.factor) == (0, 1) else None

    def follow(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Take note of `result = func(*args, **kwargs)`."""
        if not (self._known or name in _CURVES):
            return
        if writes_in_place(name) or "out" in kwargs or kwargs.get("inplace"):
            self._known.clear()
        elif name == "broadcast_tensors":
            for given, output in zip(tensors_in(args), result, strict=True):
                if link := self._link(given):
                    self._keep(output, link._replace(source=link.source.expand_as(output)))
        elif name in _CURVES and args and args[0].is_floating_point():
            self._keep(result, Link(args[0], *_CURVES[name]))
        elif args and (link := self._link(args[0])):
            if name in _REARRANGEMENTS:
                self._keep(result, link._replace(source=func(link.source, *args[1:], **kwargs)))
            elif name in _ARITHMETIC and not kwargs and type(args[1]) in (int, float) and args[1]:
                offset, factor = _ARITHMETIC[name](link.offset, link.factor, args[1])
                self._keep(result, link._replace(offset=offset, factor=factor))

    def _link(self, tensor: Any) -> Link | None:
        return self._known[id(tensor)][1] if id(tensor) in self._known else None

    def _keep(self, tensor: Tensor, link: Link) -> None:
        if tensor.requires_grad == link.source.requires_grad:
            self._known[id(tensor)] = tensor, link
