"""Whether torch calls are being intercepted, and who made the one that is."""

import sys
from types import FrameType

import torch

_LIBRARIES = ("torch", "pyro", "gpytorch", "linear_operator", "inference")
_PLUMBING = ("torch.overrides", "torch.functional", "torch._tensor")


def calling_frame() -> FrameType:
    """The frame that called the torch function now being intercepted."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__" and frame.f_back:
        frame = frame.f_back
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__" or module_of(frame) in _PLUMBING
    ):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType) -> str:
    """Name of the module whose code runs in `frame`."""
    return frame.f_globals.get("__name__", "")


def is_user_code(frame: FrameType) -> bool:
    """Whether `frame` belongs to the model rather than to a library beneath it."""
    return module_of(frame).partition(".")[0] not in _LIBRARIES


def is_watched() -> bool:
    """Whether a check, a compiler or a transform is following torch's operations.

    It must be given the plain formula, with no loop of ours and no shortcut chosen by value.
    """
    return bool(
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )
