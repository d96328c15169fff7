"""Context managers that borrow the global state of Pyro and torch, and give it back."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from torch.distributions import Distribution

PYRO_LOCK = threading.RLock()
"""Held around every call into Pyro, whose handler stack is shared by all threads."""


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and restore their states on exit.

    With `None` nothing changes: draws continue the global streams.
    """
    if seed is None:
        yield
        return
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        try:
            seed = int(seed) % 2**64
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed_all(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@contextmanager
def isolated_params(state: Any = None) -> Iterator[Any]:
    """Swap Pyro's parameter store for an empty one, or for `state` from an earlier use.

    Yields the state, `{"params": unconstrained values, "constraints": ...}`, which is brought
    up to date on exit.
    """
    with PYRO_LOCK, pyro.get_param_store().scope(state) as state:
        yield state


@contextmanager
def model_scope(dtype: torch.dtype, validate: bool) -> Iterator[None]:
    """Run a model alone: no outer handlers or parameters, and the given default dtype."""
    with isolated_params():
        handlers, plates = _PYRO_STACK[:], _DIM_ALLOCATOR._stack
        default_dtype, validation = torch.get_default_dtype(), Distribution._validate_args
        try:
            _PYRO_STACK.clear()
            _DIM_ALLOCATOR._stack = []
            torch.set_default_dtype(dtype)
            Distribution.set_default_validate_args(validate)
            yield
        finally:
            Distribution.set_default_validate_args(validation)
            torch.set_default_dtype(default_dtype)
            _DIM_ALLOCATOR._stack = plates
            _PYRO_STACK[:] = handlers


@contextmanager
def evaluation_mode(*callables: Any) -> Iterator[None]:
    """Put every `nn.Module` that this thread calls in eval mode, and restore its mode on exit.

    `callables` that are modules, or methods of one, are switched at once.
    """
    modes: dict[torch.nn.Module, bool] = {}
    thread = threading.get_ident()

    def switch(module: torch.nn.Module, _inputs: Any = None) -> None:
        if module not in modes and threading.get_ident() == thread:
            for part in module.modules():
                modes.setdefault(part, part.training)
            module.eval()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(switch)
    try:
        for function in callables:
            owner = getattr(function, "__self__", function)
            if isinstance(owner, torch.nn.Module):
                switch(owner)
        yield
    finally:
        hook.remove()
        # Parents come before their children, so each module ends in its own earlier mode.
        for module, training in modes.items():
            module.train(training)
        for module, training in modes.items():
            module.training = training
