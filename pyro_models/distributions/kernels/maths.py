"""Float32 functions without calls or branches, so that the loops around them vectorise.

Each is right to a few units in the last place, and passes NaN on. Numba widens an expression
that holds a Python number, hence the ``f32`` around every constant.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32

from inference import jit

Float = Any  # a float32 scalar

# FMA, but none of the flags that would drop NaN or reorder the corrections below.
kernel = jit.cached(nogil=True, error_model="numpy", fastmath={"contract"})
inlined = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})

ONE, HALF, ZERO = f32(1), f32(0.5), f32(0)
_LOG_2, _SQRT_HALF_BITS = f32(math.log(2)), f32(0.5**0.5).view(i32)
# log(2) in two parts, of which the first times a small integer is exact.
_LOG_2_HIGH, _LOG_2_LOW = f32(355 / 512), f32(math.log(2) - 355 / 512)


def polynomial(constant: float, *higher: float) -> Callable:
    """Horner's rule as nested functions, since a loop over coefficients would not be unrolled."""
    first = f32(constant)
    if not higher:
        return inlined(lambda x: first)
    rest = polynomial(*higher)
    return inlined(lambda x: first + x * rest(x))


_atanh_series = polynomial(*(2 / n for n in range(1, 10, 2)))
_expm1_series = polynomial(*(1 / math.factorial(n) for n in range(1, 8)))


@inlined
def log(x: Float) -> Float:
    """From ``x = 2^n m`` with ``m`` near one, and ``log(m) = 2 atanh((m - 1) / (m + 1))``."""
    subnormal = x < f32(2.0**-126)
    bits = f32(x * f32(2.0**23) if subnormal else x).view(i32)
    power = i32(i32(bits - _SQRT_HALF_BITS) >> 23)
    mantissa = i32(bits - (power << 23)).view(f32)
    ratio = (mantissa - ONE) / (mantissa + ONE)
    result = ratio * _atanh_series(ratio * ratio)
    result += (f32(power) - (f32(23) if subnormal else ZERO)) * _LOG_2
    special = f32(-np.inf) if x == ZERO else (x if x > ZERO else f32(np.nan))
    return result if (x > ZERO) & (x < f32(np.inf)) else special


@inlined
def log1p(x: Float) -> Float:
    """For finite ``x > -1``. The second term restores what the sum rounded off."""
    rounded = ONE + x
    return log(rounded) + (x - (rounded - ONE)) / rounded


@inlined
def _reduced(x: Float) -> tuple[Float, Float]:
    """``2^n`` and ``expm1(r)`` for ``x = n log(2) + r``; zero below -88, infinite above 88.4."""
    x = f32(-88) if x < f32(-88) else (f32(89) if x > f32(89) else x)
    # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the lowest bits.
    shifted = x * (ONE / _LOG_2) + f32(1.5 * 2**23)
    power = shifted - f32(1.5 * 2**23)
    rest = x - power * _LOG_2_HIGH - power * _LOG_2_LOW
    return i32((f32(shifted).view(i32) + 127) << 23).view(f32), rest * _expm1_series(rest)


@inlined
def exp(x: Float) -> Float:
    scale, excess = _reduced(x)
    return scale * (ONE + excess)


@inlined
def expm1(x: Float) -> Float:
    scale, excess = _reduced(x)
    return scale * excess + (scale - ONE)
