"""Whether a program does more than compute: a compiled one is never called again.

Comparing results cannot tell. A counter may matter only after a thousand calls, a random number
once in a hundred, and a clamp or a gradient hook only far from the starting point.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inference import collector
from inference.variational.snapshot import LIBRARIES

_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "now"}
_OUTSIDE_CALLS = _CLOCKS | {"urandom", "open", "register_hook", "register_prehook"}


def reaches_outside(run: Callable[[], object]) -> bool:
    """Whether a call reads a clock, a file or another random stream than torch's, or sets hooks."""
    found = []

    def notice(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__.removesuffix("_ns") in _OUTSIDE_CALLS:
            found.append(function)
        elif event == "call" and frame.f_code is Tensor.register_hook.__code__:
            caller = str(frame.f_back.f_globals.get("__name__"))
            if caller.partition(".")[0] not in LIBRARIES:  # Pyro's hooks only warn of NaN
                found.append(caller)

    def streams() -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate()))

    before, is_profiled = streams(), sys.getprofile() is not None
    with collector.paused():  # other libraries' collection callbacks read clocks
        try:
            if not is_profiled:  # a profiler cannot be put back once it is replaced
                sys.setprofile(notice)
            run()
        finally:
            if not is_profiled:
                sys.setprofile(None)
    return bool(found) or streams() != before


@contextmanager
def buffers_restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For calls that are not steps, and so must not count in a module's buffers."""
    kept = [
        (part, name, buffer, buffer.detach().clone())
        for module in modules
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided
    ]
    try:
        yield
    finally:
        for part, name, buffer, value in kept:
            part._buffers[name] = buffer
            if not torch.equal(buffer, value):
                buffer.data = value
