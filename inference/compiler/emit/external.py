"""Addresses of the compiled routines that SciPy exports for C callers."""

import ctypes
from functools import cache
from importlib import import_module

from inference.compiler.emit.builder import absolute_address

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(capsule: object) -> str:
    return absolute_address(_capsule_pointer(capsule, _capsule_name(capsule)))


@cache
def linear_algebra(library: str, name: str) -> str:
    """A routine of "blas" or "lapack"; all its arguments are pointers."""
    return _address(import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name])


@cache
def special_function(name: str, arity: int) -> str:
    """The float64 version of a special function; its last argument is an unused `int`."""
    signature = f"double ({'double, ' * arity}int __pyx_skip_dispatch)".encode()
    exports = import_module("scipy.special.cython_special").__pyx_capi__
    names = [name, *(f"__pyx_fuse_{k}{name}" for k in range(4))]
    return _address(
        next(exports[n] for n in names if n in exports and _capsule_name(exports[n]) == signature)
    )
