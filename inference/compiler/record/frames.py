"""What the Python call stack says about the operation being recorded."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import pyro
import torch

_LIBRARIES = tuple(
    f"{Path(path).parent}{Path('/')}"
    for path in (torch.__file__, pyro.__file__, Path(__file__).parents[1])
)
_FUNCTION_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def _frames(root: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame is not root:
        yield frame
        frame = frame.f_back


def stack_signature(root: FrameType) -> int:
    """Equal for two calls made from the same instructions all the way up to `root`."""
    return hash(tuple([(id(frame.f_code), frame.f_lasti) for frame in _frames(root)]))


def custom_gradient(root: FrameType) -> str | None:
    """The name of the `autograd.Function` whose forward pass is running, if any."""
    for frame in _frames(root):
        if frame.f_code is _FUNCTION_APPLY:
            return str(frame.f_locals["cls"].__name__)
    return None


def user_line() -> str:
    """File and line of the innermost frame outside torch, Pyro and this package."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "an unknown line"
