"""Elementwise operations on SIMD values.

The functions that dominate log densities are written out, so that every lane runs at once; they
are accurate to about 1e-14 or better. The rest call the C library or SciPy lane by lane.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np

from inference.compiler.emit.builder import INTEGER, REAL, TRUTH, Value
from inference.compiler.emit.external import special_function
from inference.compiler.ir.primitives import SCIPY_CALLS

# log(2) in two parts, the first short enough that its product with an exponent is exact.
_LOG2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LOG2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
# Adding this rounds to an integer and leaves it in the low bits.
_ROUNDER = 1.5 * 2.0**52
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# From here on, Stirling's series with the terms above is exact to rounding.
_STIRLING_FROM = 10
# Short enough that their products with a number of quarter turns below 2**20 are exact.
_HALF_PI_PARTS = tuple(
    map(float.fromhex, ("0x1.921fb544p+0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69"))
)
_ERFCX_CENTRE = 3.75


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Estrin's scheme: shallow, so that its products overlap. Lowest order first."""
    terms = [x.like(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [terms[k + 1] * x + terms[k] for k in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """`(k, p)` with exp(x) = 2**k * (1 + p); `k` is an integer."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    r = (x - k * _LOG2_HIGH) - k * _LOG2_LOW
    p = r * r * _polynomial(r, [1 / math.factorial(n) for n in range(2, 13)]) + r
    return shifted.cast("bitcast", INTEGER) - 0x4338000000000000, p


def _power_of_two(k: Value) -> Value:
    return (k + 1023).binary("shl", 52).cast("bitcast", REAL)


def _clamped(x: Value, low: float, high: float) -> Value:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def exp(x: Value) -> Value:
    k, p = _reduced_exp(_clamped(x, -746.0, 710.0))
    # Two factors reach both subnormal results and infinity.
    half = k.binary("ashr", 1)
    first = _power_of_two(half)
    return (p * first + first) * _power_of_two(k - half)


def expm1(x: Value) -> Value:
    k, p = _reduced_exp(_clamped(x, -40.0, 710.0))
    half = _power_of_two(k - 1)
    return (p * half + (half - 0.5)) * 2.0


def tanh(x: Value) -> Value:
    t = expm1(abs(x) * -2.0)
    return (t / (t + 2.0)).intrinsic("copysign", x)


def _log_of_normal(x: Value, correction: Value | None, bias: Value | None) -> Value:
    """log(x + correction) - bias * log(2), for a positive normal `x`."""
    bits = x.cast("bitcast", INTEGER)
    k = (bits - _ROOT_HALF_BITS).binary("ashr", 52)
    f = (bits - k.binary("shl", 52)).cast("bitcast", REAL) - 1.0
    if correction is not None:
        # The clamp keeps the scale finite; the correction is negligible by then.
        f = f + correction * _power_of_two(0 - k.intrinsic("smin", 1000))
    exponent = (k + 0x4338000000000000).cast("bitcast", REAL) - _ROUNDER
    exponent = exponent if bias is None else exponent - bias
    s = f / (f + 2.0)
    z = s * s
    tail = z * _polynomial(z, [2 / n for n in range(3, 23, 2)])
    return exponent * math.log(2) + (f - s * (f - tail))


def _with_log_limits(x: Value, result: Value) -> Value:
    result = (x < math.inf).select(result, x)
    return x.compare("ole", 0.0).select((x < 0.0).select(math.nan, -math.inf), result)


def log(x: Value) -> Value:
    tiny = x < 2.0**-1022
    result = _log_of_normal(tiny.select(x * 2.0**54, x), None, tiny.select(54.0, 0.0))
    return _with_log_limits(x, result)


def log1p(x: Value) -> Value:
    u = x + 1.0
    return _with_log_limits(u, _log_of_normal(u, x - (u - 1.0), None))


def _by_lane(name: str) -> Callable[..., Value]:
    def one(*args: Value) -> Value:
        code = args[0].code
        if name in (*SCIPY_CALLS, "psi"):
            flag = code.constant(0, 1, "i32")
            return code.call(special_function(name, len(args)), [*args, flag], REAL, 1)
        return code.call(name, args, REAL, 1)

    def every(*args: Value) -> Value:
        lanes = [one(*(arg.lane(k) for arg in args)) for k in range(args[0].width)]
        return args[0].code.vector(lanes)

    return lambda *args: (
        one(*args) if args[0].width == 1 else args[0].code.outlined(f"each.{name}", every, *args)
    )


def _unless(unusual: Value, result: Value, slow: Callable[[], Value]) -> Value:
    """`result`, but `slow()` in the lanes where the fast formula does not apply."""
    code = result.code
    answer = code.variable(result)
    with code.rarely(unusual.any()):
        code.store(unusual.select(slow(), result), answer)
    return code.load(answer, result.width)


def _outside(x: Value, low: float, high: float) -> Value:
    return ~((x > low) & (x < high))


def _pow(x: Value, y: Value) -> Value:
    unusual = _outside(x, 0.0, math.inf) | ~(abs(y) < math.inf)
    return _unless(unusual, exp(y * log(x)), lambda: _by_lane("pow")(x, y))


def _rising(x: Value) -> tuple[Value, Value, Value]:
    """A point where Stirling's series holds, the product of those skipped, and its derivative."""
    low = x < float(_STIRLING_FROM)
    # (x + j)(x + 9 - j) = u + j(9 - j), which halves the work.
    last = _STIRLING_FROM - 1
    product = u = x * (x + float(last))
    slope = x.like(1.0)
    for j in range(1, _STIRLING_FROM // 2):
        factor = u + float(j * (last - j))
        product, slope = product * factor, slope * factor + product
    return (
        low.select(x + float(_STIRLING_FROM), x),
        low.select(product, 1.0),
        low.select(slope * (x * 2.0 + float(last)), 0.0),
    )


def _lgamma(x: Value) -> Value:
    z, product, _ = _rising(x)
    r = 1.0 / z
    series = r * _polynomial(
        r * r, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    )
    log_z, log_product = (_log_of_normal(value, None, None) for value in (z, product))
    result = (z - 0.5) * log_z - z + (series + 0.5 * math.log(2 * math.pi)) - log_product
    return _unless(_outside(x, 1e-300, 1e300), result, lambda: _by_lane("lgamma")(x))


def _digamma(x: Value) -> Value:
    z, product, slope = _rising(x)
    r = 1.0 / z
    series = r * r * _polynomial(r * r, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    result = _log_of_normal(z, None, None) - r * 0.5 - series - slope / product
    return _unless(_outside(x, 1e-300, 1e300), result, lambda: _by_lane("psi")(x))


def _trigamma(x: Value) -> Value:
    reflected = x < 0.5
    y = reflected.select(1.0 - x, x)
    r = 1.0 / (y + float(_STIRLING_FROM))
    result = r + r * r * (r * _polynomial(r * r, _BERNOULLI) + 0.5)
    for j in range(_STIRLING_FROM):
        result = result + 1.0 / ((y + float(j)) * (y + float(j)))
    sine = _by_lane("sin")(x * math.pi)
    return reflected.select(math.pi**2 / (sine * sine) - result, result)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2)."""
    shifted = x * (2 / math.pi) + _ROUNDER
    k, r = shifted - _ROUNDER, x
    for part in _HALF_PI_PARTS:
        r = r - k * part
    z = r * r
    odd, even = ([(-1) ** (n // 2) / math.factorial(n) for n in range(n0, 18, 2)] for n0 in (1, 0))
    quadrant = shifted.cast("bitcast", INTEGER) + quarter_turns
    result = quadrant.cast("trunc", TRUTH).select(_polynomial(z, even), r * _polynomial(z, odd))
    result = quadrant.binary("lshr", 1).cast("trunc", TRUTH).select(-result, result)
    return _unless(~(abs(x) < 1e6), result, lambda: _by_lane(("sin", "cos")[quarter_turns])(x))


@cache
def _erfcx_coefficients() -> list[float]:
    """(1 + 2x) erfcx(x) as a polynomial in (x - c) / (x + c): Shepherd and Laframboise (1981)."""
    from scipy.special import erfcx

    def target(t: np.ndarray) -> np.ndarray:
        x = _ERFCX_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    series = np.polynomial.Chebyshev.interpolate(cast(Any, target), 23)
    return np.polynomial.chebyshev.cheb2poly(series.coef).tolist()


def _upper_tail(x: Value) -> Value:
    """erfc(|x|)."""
    x = _clamped(abs(x), 0.0, 30.0)
    scaled = _polynomial((x - _ERFCX_CENTRE) / (x + _ERFCX_CENTRE), _erfcx_coefficients())
    return exp(-(x * x)) * scaled / (x * 2.0 + 1.0)


def _erfc(x: Value) -> Value:
    tail = _upper_tail(x)
    return (x < 0.0).select(2.0 - tail, tail)


def _erf(x: Value) -> Value:
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)
    ]
    far = (1.0 - _upper_tail(x)).intrinsic("copysign", x)
    return (abs(x) < 0.5).select(x * _polynomial(x * x, series), far)


def _outlined(name: str, body: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: args[0].code.outlined(f"lanes.{name}", body, *args)


def _scalar_from_libm(name: str, vector: Callable[..., Value]) -> Callable[..., Value]:
    """One lane is quicker to run and to compile as a call of the C library."""
    return lambda *args: (_by_lane(name) if args[0].width == 1 else vector)(*args)


def maximum(a: Value, b: Value) -> Value:
    return (b.compare("uno", b) | (b > a)).select(b, a)


_LIBM = "tan asin acos atan atan2 sinh cosh asinh acosh atanh fmod"

_ON_REALS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "neg": Value.__neg__,
    "abs": Value.__abs__,
    "lt": Value.__lt__,
    "le": lambda a, b: a.compare("ole", b),
    "eq": lambda a, b: a.compare("oeq", b),
    "ne": lambda a, b: a.compare("une", b),
    "copy": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "maximum": maximum,
    "minimum": lambda a, b: -maximum(-a, -b),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "rint": lambda x: x.intrinsic("rint"),
    "exp": _scalar_from_libm("exp", exp),
    "log": _scalar_from_libm("log", log),
    "log1p": _scalar_from_libm("log1p", log1p),
    "expm1": _scalar_from_libm("expm1", expm1),
    "tanh": _scalar_from_libm("tanh", tanh),
    "pow": _scalar_from_libm("pow", _outlined("pow", _pow)),
    "lgamma": _scalar_from_libm("lgamma", _outlined("lgamma", _lgamma)),
    "sin": _scalar_from_libm("sin", _outlined("sin", lambda x: _sine(x, 0))),
    "cos": _scalar_from_libm("cos", _outlined("cos", lambda x: _sine(x, 1))),
    "erf": _scalar_from_libm("erf", _outlined("erf", _erf)),
    "erfc": _scalar_from_libm("erfc", _outlined("erfc", _erfc)),
    "digamma": _outlined("digamma", _digamma),
    "trigamma": _outlined("trigamma", _trigamma),
    **{name: _by_lane(name) for name in (*_LIBM.split(), *SCIPY_CALLS)},
}

_ON_TRUTHS: dict[str, Callable[..., Value]] = {
    "and": Value.__and__,
    "or": Value.__or__,
    "not": Value.__invert__,
}


# Dozens of instructions each, wherever they are written out.
LONG = ("exp", "expm1", "log", "log1p", "tanh")


def elementwise(op: str, args: Sequence[Value], compact: bool = False) -> Value:
    """One primitive of the graph. Comparisons give truth values, which convert on use.

    With `compact`, a long one is a call: slower to run, but compiled only once.
    """
    if compact and op in LONG and args[0].width > 1:
        return _outlined(op, _ON_REALS[op])(args[0].real())
    if op == "where":
        return args[0].truth().select(args[1].real(), args[2].real())
    if op in _ON_TRUTHS:
        return _ON_TRUTHS[op](*(arg.truth() for arg in args))
    return _ON_REALS[op](*(arg.real() for arg in args))
