"""Raw pointers and eight-wide vectors for the sampler's Numba code.

Every vector in the sampler is padded with zeros to a multiple of `LANES`, so its loops need no
remainder, no overlap check and no reference count. LLVM splits the vectors on narrower machines.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

LANES = 8

Pointer = Any  # a C `double*`

# Plain machine arithmetic: no reference counts, and division by zero follows IEEE 754.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

Decorator = Callable[[Callable], Any]
native: Decorator = register_jitable(**OPTIONS, forceinline=False)
inlined: Decorator = register_jitable(**OPTIONS, forceinline=True)

_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_DOUBLES = types.CPointer(types.float64)


class _Lanes(types.Type):
    """`LANES` doubles in registers. They add, subtract and multiply, also with a float."""

    def __init__(self) -> None:
        super().__init__(name="SamplerLanes")


_lanes = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(order))(order))


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    return _shuffle(builder, builder.insert_element(_VECTOR(None), value, _INT32(0)), [0] * LANES)


def _define_operator(function: Callable, instruction: str) -> None:
    operands = [(_lanes, _lanes), (types.float64, _lanes), (_lanes, types.float64)]

    @type_callable(function)
    def infer(context: Any) -> Callable:
        return lambda left, right: _lanes if (left, right) in operands else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = (_broadcast(builder, value) for value in args)
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for pair in operands:
        lower_builtin(function, *pair)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _instruction(signature: Any) -> Decorator:
    """Turn `emit(builder, *operands)` into a function that Numba code can call."""

    def define(emit: Callable) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            result = emit(builder, *args)
            return context.get_dummy_value() if result is None else result

        # Numba reads the number of operands from the typing function's parameters.
        typers: list[Callable] = [
            lambda context: (signature, generate),
            lambda context, a: (signature, generate),
            lambda context, a, b: (signature, generate),
            lambda context, a, b, c: (signature, generate),
            lambda context, a, b, c, d: (signature, generate),
            lambda context, a, b, c, d, e: (signature, generate),
        ]
        typer = typers[len(signature.args)]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


@_instruction(_DOUBLES(types.int64))
def doubles(builder: Any, address: Any) -> Any:
    """The pointer at an integer address."""
    return builder.inttoptr(address, ir.DoubleType().as_pointer())


@_instruction(_DOUBLES(_DOUBLES, types.int64))
def offset(builder: Any, pointer: Any, count: Any) -> Any:
    """The pointer `count` doubles further on."""
    return builder.gep(pointer, [count])


@_instruction(_lanes(_DOUBLES, types.int64))
def load(builder: Any, pointer: Any, index: Any) -> Any:
    """`pointer[index : index + LANES]`."""
    address = builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())
    return builder.load(address, align=8)


@_instruction(types.none(_DOUBLES, types.int64, _lanes))
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    """`pointer[index : index + LANES] = value`."""
    address = builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())
    builder.store(value, address, align=8)


@_instruction(_lanes())
def zeros(builder: Any) -> Any:
    return _VECTOR(None)


@_instruction(types.float64(_lanes))
def total(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, in the same order on every machine."""
    half = LANES // 2
    while half:
        low = _shuffle(builder, vector, list(range(half)))
        vector = builder.fadd(low, _shuffle(builder, vector, list(range(half, 2 * half))))
        half //= 2
    return builder.extract_element(vector, _INT32(0))


@_instruction(types.int64(types.int64))
def trailing_ones(builder: Any, bits: Any) -> Any:
    """The index of the lowest bit that is not set."""
    return builder.cttz(builder.not_(bits), ir.IntType(1)(0))


@_instruction(types.int32(types.int64, _DOUBLES, _DOUBLES, _DOUBLES, _DOUBLES))
def call_density(builder: Any, address: Any, *pointers: Any) -> Any:
    """Call `int32 f(double* position, double* value, double* gradient, double* workspace)`."""
    function = ir.FunctionType(_INT32, [pointer.type for pointer in pointers])
    return builder.call(builder.inttoptr(address, function.as_pointer()), pointers)


@_instruction(types.none())
def keep_small(builder: Any) -> None:
    """Ask LLVM not to inline or unroll the calling function, which would only slow compiling."""
    builder.function.attributes.add("noinline")
    builder.function.attributes.add("optsize")


@inlined
def dot(left: Pointer, right: Pointer, width: int) -> float:
    products = zeros()
    for i in range(0, width, LANES):
        products += load(left, i) * load(right, i)
    return total(products)


@inlined
def add_multiple(out: Pointer, factor: float, vector: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out, i, load(out, i) + factor * load(vector, i))


@inlined
def set_multiple(out: Pointer, factor: float, vector: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(out, i, factor * load(vector, i))
