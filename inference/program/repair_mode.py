"""Make torch calls mean what a model's author meant, whatever the dtypes of the data."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inference.nested import map_tensors, tensors_in
from inference.program.callers import calling_frame, is_user_code, module_of
from inference.program.dependence import LATENT, PARAMETER, Dependence, writes_in_place
from inference.program.links import Link, Links

NARROW = (torch.float32, torch.float16, torch.bfloat16)
_ATTRIBUTES = {"__get__", "__set__"}
_METADATA = {"dim", "size", "numel", "__len__", "is_floating_point", "__hash__", "stride"}
# A widened copy in place of a view would swallow later writes to it.
_VIEWS = {"__getitem__", "view", "narrow", "select", "diagonal", "transpose", "detach"}
_CONSTRUCTORS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_FILLS = {"full_like": 1, "new_full": 2, "new_tensor": 1}
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "true_divide", "pow", "matmul", "mv", "mm", "bmm", "dot"),
    *("linear", "einsum", "addmm", "addcmul", "rsub", "rdiv", "rtruediv", "rpow", "rmatmul"),
}


def _has_narrow(values: Any) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            value = value.dtype
        if isinstance(value, torch.dtype):
            if value in NARROW:
                return True
        elif isinstance(value, list | tuple) and _has_narrow(value):
            return True
    return False


def _builds_distribution() -> bool:
    """Whether the caller is `broadcast_all`, on behalf of a distribution's constructor."""
    frame = calling_frame()
    if module_of(frame) != "torch.distributions.utils":
        return False
    while frame.f_back and module_of(frame) == "torch.distributions.utils":
        frame = frame.f_back
    return frame.f_code.co_name == "__init__"


class RepairMode(TorchFunctionMode):
    """Intercepts the torch calls of one run of a model.

    Afterwards `used` says whether any call needed repair, and `met_nan` whether data holding
    NaN entered arithmetic with a latent. With `fill_nan`, such entries are replaced by one.
    Without `follow`, only dtypes are repaired, which needs no record of what depends on what.
    """

    def __init__(
        self, dtype: torch.dtype, fill_nan: bool, find_nan: bool = False, follow: bool = True
    ) -> None:
        super().__init__()
        self.dtype, self.fill_nan, self.find_nan = dtype, fill_nan, find_nan
        self.dependence = Dependence()
        self.follow = follow
        self.used = self.met_nan = self.stacked = False
        self._links = Links()

    def link_of(self, probs: Tensor) -> Link | None:
        """What `probs` is the sigmoid or the probit of, if that is known."""
        link = self._links.of(probs)
        self.used |= link is not None
        return link

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _METADATA:
            return func(*args, **kwargs)
        if name == "__get__" and self._is_recurrent_dtype_check(func, args[0]):
            self.used = True
            return self.dtype
        if not self.follow:
            return func(*args) if name in _ATTRIBUTES else self._call(func, name, args, kwargs)
        if name in _ATTRIBUTES:
            if func.__self__ is torch._C.TensorBase.data:
                self.dependence.check_data_attribute(name, args, None)
            result = func(*args)
            if func.__self__ is torch._C.TensorBase.data:
                self.dependence.check_data_attribute(name, args, result)
            elif isinstance(result, Tensor):
                self.dependence.propagate(name, args, kwargs, result)
            return result

        self.dependence.check_call(name, args, self.dtype)
        result = self._call(func, name, args, kwargs)
        self.dependence.propagate(name, args, kwargs, result)
        return result

    def _is_recurrent_dtype_check(self, getter: Any, tensor: Tensor) -> bool:
        """`nn.LSTM` and its kin compare dtypes in Python, before any call that would widen them."""
        return (
            getter.__self__ is torch._C.TensorBase.dtype
            and self.dtype == torch.float64
            and tensor.dtype in NARROW
            and module_of(calling_frame()) == "torch.nn.modules.rnn"
        )

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _CONSTRUCTORS and "data" in kwargs:
            kwargs = dict(kwargs)
            args = (*args, kwargs.pop("data"))
        if name in _CONSTRUCTORS and len(args) > _CONSTRUCTORS[name]:
            data = args[_CONSTRUCTORS[name]]
            is_noop = isinstance(data, Tensor) and name in ("as_tensor", "asarray")
            # Copying one parameter is a way to detach it on purpose.
            linked = LATENT if isinstance(data, Tensor) else LATENT | PARAMETER
            if not is_noop and self.dependence.of_all([data]) & linked:
                self.used = self.stacked = True
                stacked = self._stack(data)
                wanted = kwargs.get("dtype") or stacked.dtype
                return stacked.to(self.dtype if wanted.is_floating_point else wanted)
        if self.fill_nan or self.find_nan:
            args = self._handle_nan(name, args)
        args, kwargs = self._keep_fractions(name, args, kwargs)
        if self.dtype == torch.float64:
            if name in ("float", "half", "bfloat16"):
                self.used = True
                return args[0].double()
            args, kwargs = self._widen(name, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except torch.linalg.LinAlgError:
            raise
        except RuntimeError:
            # Products, factorisations and a few others insist on one floating dtype.
            for convert in (self._match_floats, self._to_float):
                converted = self._convert_inputs(convert, name, args), map_tensors(convert, kwargs)
                try:
                    result = func(*converted[0], **converted[1])
                except (RuntimeError, IndexError):
                    continue
                self.used = True
                return result
            raise
        self._links.follow(func, name, args, kwargs, result)
        return result

    def _stack(self, data: Any) -> Tensor:
        """`torch.tensor(data)` that keeps the gradients of the tensors in `data`."""
        if isinstance(data, Tensor):
            return data.clone()
        device = next(tensors_in(data), torch.empty(0)).device
        parts = [
            self._stack(item)
            if isinstance(item, Tensor | list | tuple)
            else torch.as_tensor(item, device=device)
            for item in data
        ]
        # torch.tensor reads a one-element tensor as a number, whatever its shape.
        parts = [
            part.reshape(()) if isinstance(item, Tensor) and part.numel() == 1 else part
            for item, part in zip(data, parts, strict=True)
        ]
        return torch.stack([self._match_floats(part) for part in parts])

    def _handle_nan(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        moving = LATENT | PARAMETER
        if name == "broadcast_tensors":
            if not _builds_distribution():
                return args
        elif name.strip("_") not in _ARITHMETIC or not self.dependence.of_all(args) & moving:
            return args

        def fill(tensor: Tensor) -> Tensor:
            if self.dependence.of(tensor) & moving or not tensor.is_floating_point():
                return tensor
            if tensor.layout != torch.strided:
                return tensor
            if self.find_nan:
                if not tensor.sum().isnan() or not tensor.isnan().any():
                    return tensor
                self.met_nan = True
            return torch.where(tensor.isnan(), 1.0, tensor) if self.fill_nan else tensor

        return self._convert_inputs(fill, name, args)

    def _keep_fractions(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Use floats where integer or boolean data would silently change a result."""
        if name == "tensor":
            # broadcast_all gives plain numbers the dtype of the first tensor beside them.
            dtype = kwargs.get("dtype")
            if dtype is None or dtype.is_floating_point or not _builds_distribution():
                return args, kwargs
            kwargs = {**kwargs, "dtype": self.dtype}
        elif name == "broadcast_tensors":
            if all(t.is_floating_point() for t in tensors_in(args)) or not _builds_distribution():
                return args, kwargs
            args = map_tensors(self._to_float, args)
        elif name in _FILLS and len(args) > _FILLS[name] and "dtype" not in kwargs:
            if args[0].is_floating_point():
                return args, kwargs
            if not torch.as_tensor(args[_FILLS[name]]).is_floating_point():
                return args, kwargs
            kwargs = {**kwargs, "dtype": self.dtype}
        elif name in ("add", "__add__") and len(args) == 2:
            if any(getattr(arg, "dtype", None) != torch.bool for arg in args):
                return args, kwargs
            if not is_user_code(calling_frame()):
                return args, kwargs
            args = map_tensors(Tensor.long, args)
        elif name in ("type_as", "to") and len(args) == 2 and isinstance(args[1], Tensor):
            if args[1].is_floating_point() or not args[0].is_floating_point():
                return args, kwargs
            if not is_user_code(calling_frame()):
                return args, kwargs
            args = args[0], args[1].new_empty(0, dtype=self.dtype)
        else:
            return args, kwargs
        self.used = True
        return args, kwargs

    def _widen(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Replace narrow floats, as tensors or as requested dtypes, by float64."""

        def widen(value: Any) -> Any:
            return self.dtype if isinstance(value, torch.dtype) and value in NARROW else value

        if name in _VIEWS or not (_has_narrow(args) or _has_narrow(kwargs.values())):
            return args, kwargs
        self.used = True
        args = tuple(map(widen, args))
        kwargs = {key: widen(value) for key, value in kwargs.items()}
        args = self._convert_inputs(self._match_floats, name, args)
        return args, map_tensors(self._match_floats, kwargs)

    @staticmethod
    def _convert_inputs(convert: Any, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        targets = 1 if writes_in_place(name) else 0
        return (*args[:targets], *map_tensors(convert, tuple(args[targets:])))

    def _match_floats(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _to_float(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_complex() else tensor.to(self.dtype)
