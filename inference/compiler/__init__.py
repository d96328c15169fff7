"""Compiles torch functions to native code: record, simplify, differentiate, schedule, emit."""

from inference.compiler.density import CompiledDensity, compile_density
from inference.compiler.descent import Descent
from inference.compiler.errors import Mismatch, Unsupported
from inference.compiler.function import CompiledFunction, compile_function
from inference.compiler.record import ReplayNoise

__all__ = [
    "CompiledDensity",
    "CompiledFunction",
    "Descent",
    "Mismatch",
    "ReplayNoise",
    "Unsupported",
    "compile_density",
    "compile_function",
]
