"""Compiles torch functions to native code: record, simplify, differentiate, schedule, emit."""

from inference.compiler.density import CompiledDensity, compile_density
from inference.compiler.errors import Unsupported
from inference.compiler.function import CompiledFunction, compile_function

__all__ = [
    "CompiledDensity",
    "CompiledFunction",
    "Unsupported",
    "compile_density",
    "compile_function",
]
