"""A log density in the form that the native sampler calls: compiled, or evaluated by torch."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.compiler import CompiledDensity, Unsupported, compile_density
from inference.mcmc.layout import DONE, STOPPED
from inference.program import PYRO_LOCK, Potential

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]

POLL_SECONDS = 0.05

_TORCH_COST = 1e6  # processor cycles, roughly, of running a small model and its backward pass
_DOUBLES = ctypes.POINTER(ctypes.c_double)
_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, _DOUBLES, _DOUBLES, _DOUBLES, _DOUBLES)


class FallbackWarning(UserWarning):
    """The model could not be compiled, so torch evaluates it."""


def _ask(requests: SimpleQueue, closed: Event, *pointers: Any) -> int:
    reply: SimpleQueue[int] = SimpleQueue()
    requests.put((pointers, reply))
    while not closed.is_set():
        with contextlib.suppress(Empty):
            return reply.get(timeout=POLL_SECONDS)
    return STOPPED


class Density:
    """C functions `int32 f(position, value, gradient, workspace)` of one log density.

    Chains call `address`, and `fallback_address` where a guard fails. A chain's thread never runs
    the model itself: it asks the thread that calls `serve`. So the model sees the caller's locks
    and thread-local settings, and its exceptions and Ctrl-C arrive as usual, not inside ctypes.
    """

    def __init__(
        self,
        value_and_gradient: ValueAndGradient,
        size: int,
        device: torch.device,
        compiled: CompiledDensity | None = None,
    ) -> None:
        self.size, self.compiled = size, compiled
        self._value_and_gradient, self._device = value_and_gradient, device
        self._requests: SimpleQueue = SimpleQueue()
        self.closed = Event()  # once set, waiting chains give up
        self._callback = _C_FUNCTION(functools.partial(_ask, self._requests, self.closed))
        self.fallback_address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.address = self.fallback_address if compiled is None else compiled.address
        self.cost = _TORCH_COST if compiled is None else float(compiled.cost)

    def new_workspace(self) -> np.ndarray:
        return np.zeros(1) if self.compiled is None else self.compiled.new_workspace()

    def serve(self) -> None:
        """Answer one chain's request, unless `wake` or a short timeout comes first."""
        try:
            request = self._requests.get(timeout=POLL_SECONDS)
        except Empty:
            return
        if request is not None:
            (position, value_out, gradient_out, _), reply = request
            point = torch.tensor(np.ctypeslib.as_array(position, (self.size,)), device=self._device)
            value, gradient = self._value_and_gradient(point)
            value_out[0] = value.item()
            np.ctypeslib.as_array(gradient_out, (self.size,))[:] = gradient.cpu().numpy()
            reply.put(DONE)

    def wake(self) -> None:
        self._requests.put(None)

    def reopen(self) -> None:
        """Forget the requests of chains that have stopped."""
        while not self._requests.empty():
            self._requests.get()
        self.closed.clear()


def model_density(potential: Potential, points: np.ndarray) -> tuple[Density, str | None]:
    """Compile a model, checking it at `points`. Also gives the reason, if torch must run it."""
    compiled, reason = None, None
    try:
        with PYRO_LOCK:
            tensors = [torch.tensor(point, device=potential.device) for point in points]
            compiled = compile_density(potential.log_density, tensors)
    except Unsupported as error:
        reason = str(error)
    return Density(potential.value_and_gradient, potential.size, potential.device, compiled), reason
