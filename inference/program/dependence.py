"""Follow which tensors depend on latents, and refuse the ways of losing that link."""

from typing import Any

import torch
from torch import Tensor

from inference.nested import tensors_in
from inference.program.callers import calling_frame, is_user_code, module_of
from inference.program.errors import ModelError, at_index, first_index

CONTINUOUS, DISCRETE, PARAMETER, NEGATIVE_DATA, DETACHED_ALIAS = 1, 2, 4, 8, 16
REPORTED = 32  # shares memory with the value of a site
LATENT = CONTINUOUS | DISCRETE

_TO_NUMBER = {"item", "__float__", "__complex__"}
_TO_ARRAY = {"tolist", "numpy", "__array__", "__dlpack__"}
_TO_BRANCH = {"__bool__", "__int__", "__index__", "item", "equal", "allclose", "is_nonzero"}
_COPIES_NO_VALUES = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "new"),
}
_SECOND_GIVES_FORM = {"type_as", "to", "expand_as", "view_as", "reshape_as"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def writes_in_place(name: str) -> bool:
    """Whether the torch function called `name` changes its first argument."""
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _refuse(problem: str) -> ModelError:
    frame = calling_frame()
    while frame.f_back and not is_user_code(frame):
        frame = frame.f_back
    return ModelError(f"{frame.f_code.co_filename}, line {frame.f_lineno}: {problem}")


class Dependence:
    """The sources of each tensor in one run of a model, as a union of the flags above."""

    def __init__(self) -> None:
        # Holding each tensor keeps its id from being reused.
        self._sources: dict[int, tuple[Tensor, int]] = {}
        self.branched_on = 0
        self.overwrites = False
        self.selects = False
        self.bytes = 0

    def mark(self, tensor: Tensor, sources: int) -> None:
        """Add to the sources of `tensor`."""
        if id(tensor) not in self._sources and tensor._base is None:
            self.bytes += 8 * tensor.numel()
        self._sources[id(tensor)] = tensor, sources | self.of(tensor)

    def report(self, tensor: Tensor) -> None:
        """Note that `tensor` is a site's value, so that a later write to it is noticed."""
        self.mark(tensor if tensor._base is None else tensor._base, REPORTED)

    def of(self, tensor: Tensor) -> int:
        """The sources of `tensor`, including any written into the tensor that it views."""
        sources = PARAMETER if tensor.requires_grad else 0
        for key in (id(tensor), id(tensor._base)):
            if key in self._sources:
                sources |= self._sources[key][1]
        return sources

    def of_all(self, values: Any) -> int:
        """The union of the sources of the tensors in nested lists."""
        sources = 0
        for tensor in tensors_in(values):
            sources |= self.of(tensor)
        return sources

    def check_data_attribute(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        """Refuse reading or setting `.data` with a latent, and remember other aliases."""
        if self.of_all(args) & CONTINUOUS and (name == "__set__" or is_user_code(calling_frame())):
            raise _refuse(
                "`.data` cuts the gradient of a latent. Use the tensor itself; to give a "
                "module's weight a prior, make it a pyro.nn.PyroSample."
            )
        if isinstance(result, Tensor):
            self.mark(result, DETACHED_ALIAS | self.of(args[0]))

    def check_call(self, name: str, args: tuple[Any, ...], dtype: torch.dtype) -> None:
        """Refuse a call that would cut a latent's gradient or misread data."""
        if not args or not isinstance(args[0], Tensor):
            return
        first = args[0]
        if name in _TO_ARRAY or name in _TO_NUMBER or name in _TO_BRANCH:
            sources = self.of(first)
            if not sources & LATENT or not is_user_code(calling_frame()):
                return
            if sources & CONTINUOUS and (
                name in _TO_ARRAY or (name in _TO_NUMBER and first.is_floating_point())
            ):
                raise _refuse(
                    f"a value that depends on a latent leaves torch through {name.strip('_')}(), "
                    "which cuts its gradient. Keep it a tensor: use torch.exp for math.exp or "
                    "numpy.exp, and torch.stack to build vectors."
                )
            self.branched_on |= sources
        elif name in ("where", "masked_fill"):
            self.selects |= bool(self.of_all(args) & CONTINUOUS) and is_user_code(calling_frame())
        elif name == "__getitem__":
            for index in tensors_in(args[1:]):
                if self.of(index) & NEGATIVE_DATA and (index < 0).any():
                    where = first_index(index < 0)
                    raise _refuse(
                        f"data used as an index holds {int(index[where])}{at_index(where)}, which "
                        "would count from the end; pandas codes a missing category as -1. Drop "
                        "those rows or give them a valid code."
                    )
        elif writes_in_place(name):
            written = args[2:] if name == "__setitem__" else args[1:]
            if self.of(first) & REPORTED or (
                self.of_all(args) & (CONTINUOUS | PARAMETER) and is_user_code(calling_frame())
            ):
                self.overwrites = True
            if not any(
                t.is_floating_point() and self.of(t) & CONTINUOUS for t in tensors_in(written)
            ):
                return
            # Pyro itself adds jitter that way before a factorisation, which is harmless.
            if self.of(first) & DETACHED_ALIAS and not module_of(calling_frame()).startswith(
                "pyro."
            ):
                raise _refuse(
                    "a latent is written into a tensor's `.data`, which cuts its gradient. Use "
                    "the latent directly, or make the weight a pyro.nn.PyroSample; in GPyTorch, "
                    "give it a prior and call pyro_sample_from_prior()."
                )
            if first.dtype != dtype and first.dtype != torch.float64:
                raise _refuse(
                    f"a latent is written into a {first.dtype} tensor, which rounds it. Create "
                    "that tensor inside the model with torch.zeros(shape)."
                )

    def propagate(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Pass the sources of a call's inputs on to its outputs."""
        if name == "broadcast_tensors":
            for source, output in zip(tensors_in(args), result, strict=True):
                if self.of(source):
                    self.mark(output, self.of(source))
            return
        in_place = writes_in_place(name)
        if not in_place and not isinstance(result, Tensor | tuple | list):
            return
        if name in _COPIES_NO_VALUES:
            args = args[1:]
        elif name in _SECOND_GIVES_FORM:
            args = args[:1]
        sources = self.of_all((args, list(kwargs.values()))) & ~(DETACHED_ALIAS | REPORTED)
        if not sources:
            return
        for output in tensors_in(args[:1] if in_place else (result,)):
            self.mark(output, sources)
            if in_place and output._base is not None:
                self.mark(output._base, sources)
