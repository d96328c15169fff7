"""A record of all the state that a program can reach, to tell whether a call has changed any."""

import dis
import io
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Number
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

# Their objects keep caches and scratch values, but nothing that steers a later call.
LIBRARIES = {"torch", "pyro", "inference", "gpytorch", "linear_operator", "pandas", "scipy"}
_COMPILERS = {"numba", "llvmlite"}
_LARGEST_SUMMED = 1 << 22
_SEQUENCES = list, tuple, set, frozenset, deque
_WEAK = WeakKeyDictionary | WeakValueDictionary | WeakSet
_PLAIN = float, int, str, bytes, type(None), np.generic, Number


class Snapshot:
    """All that ``roots`` can reach by closures, globals and attributes, but not ``parameters``."""

    def __init__(self, roots: list[Any], parameters: list[Tensor]) -> None:
        self._roots, self._parameters = roots, parameters
        self.renew()

    def renew(self) -> None:
        self._marks, self._objects = self._take()

    def is_stale(self) -> bool:
        return self._take()[0] != self._marks

    def _take(self) -> tuple[list[Any], dict[int, Any]]:
        """The marks, and the objects, which must stay alive for their ids to be their own."""
        trained = {id(parameter) for parameter in self._parameters}
        storages = {parameter.untyped_storage().data_ptr() for parameter in self._parameters}
        marks: list[Any] = []
        seen: dict[int, Any] = {}
        pending = list(self._roots)
        weak_tables = []
        while pending:
            value = pending.pop()
            if isinstance(value, _PLAIN):
                marks.append(value if value == value else "nan")
            elif id(value) in trained:
                marks.append((id(value), value.requires_grad))
            elif id(value) not in seen:
                seen[id(value)] = value
                marks.append(_mark(value, storages))
                pending += _parts(value)
                weak_tables += [value] * isinstance(value, WeakKeyDictionary)
            while weak_tables and not pending:  # others' entries vanish at any collection
                pending += [item for key, item in weak_tables.pop().items() if id(key) in seen]
        return marks, seen


def _mark(value: Any, storages: set[int]) -> Any:
    """What tells two states of an object apart. A new ``object()`` equals nothing."""
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value) or value.layout != torch.strided or value.is_inference():
            return id(value)
        if value.numel() and value.untyped_storage().data_ptr() in storages:
            return object()  # it moves with a parameter
        is_summed = value.is_cpu and 0 < value.numel() <= _LARGEST_SUMMED
        return id(value), value._version, value.requires_grad, is_summed and _checksum(value)
    if isinstance(value, np.ndarray):
        return id(value), value.size <= _LARGEST_SUMMED and zlib.crc32(np.asarray(value).tobytes())
    if isinstance(value, torch.Generator):
        return value is torch.default_generator or value.get_state().numpy().tobytes()
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return pickle.dumps(value)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # its position cannot be read
    return type(value)


def _checksum(tensor: Tensor) -> int:
    """A write through ``.data`` leaves a tensor's version as it was."""
    copy = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(copy.view(torch.uint8).numpy().data)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Tensor | ModuleType | io.IOBase | _WEAK):
        return ()
    if isinstance(value, np.ndarray):
        return [value.base] if isinstance(value.base, Tensor) else ()
    if isinstance(value, FunctionType):
        return _named_by(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        if _package(value) in LIBRARIES or _package(value) in sys.stdlib_module_names:
            return ()
        return *vars(value).values(), *value.__bases__
    if isinstance(value, dict):
        return *value.keys(), *value.values()
    if isinstance(value, _SEQUENCES):
        return value
    if _package(type(value)) in _COMPILERS:
        return ()
    if _package(type(value)) in LIBRARIES:
        return _held_by_library(value)
    attributes = [*_own_attributes(value).values()]
    for slot in vars(type(value)).values() if hasattr(type(value), "__slots__") else ():
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError):
                attributes.append(slot.__get__(value))
    if isinstance(value, BuiltinMethodType | MethodWrapperType):  # such as ``rng.random``
        attributes.append(value.__self__)
    return *attributes, type(value)


def _own_attributes(value: Any) -> dict[str, Any]:
    """Read past any ``__getattr__``, which may answer to every name."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _held_by_library(value: Any) -> list[Any]:
    """The user's things inside a library's object: programs, and a module's own contents."""
    attributes = [a for name, a in _own_attributes(value).items() if "cache" not in name]
    if isinstance(value, nn.Module) and _package(type(value)) == "torch":
        return attributes
    kinds: Any = (*_PLAIN, Tensor, Callable) if isinstance(value, nn.Module) else Callable
    groups = (
        a.values() if isinstance(a, dict) else a if isinstance(a, _SEQUENCES) else [a]
        for a in attributes
    )
    return [item for group in groups for item in group if isinstance(item, kinds)]


def _package(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _named_by(function: FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in LIBRARIES or package == "numpy" or package in sys.stdlib_module_names:
        return found
    global_names, imports, attributes = _names_in(function.__code__)
    found += [function.__globals__.get(name) for name in global_names]
    found += [sys.modules.get(name) for name in imports]
    modules: set[ModuleType] = set()
    for value in found:  # grows as it goes, to follow ``package.module.name``
        if isinstance(value, ModuleType) and value not in modules:
            modules.add(value)
            found += [vars(value).get(name) for name in attributes]
    return found


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals, imports and attributes that some code mentions."""
    names: tuple[list[str], list[str], list[str]] = [], [], []
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            kind = instruction.opname
            names[0 if "GLOBAL" in kind else 1 if kind == "IMPORT_NAME" else 2].append(
                instruction.argval
            )
        elif isinstance(instruction.argval, CodeType):
            for own, inner in zip(names, _names_in(instruction.argval), strict=True):
                own += inner
    return names
