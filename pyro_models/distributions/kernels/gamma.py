"""Draws and KL divergences of Gamma distributions, with their derivatives."""

import math

import numpy as np
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import ndarray
from numpy import uint64 as u64

from pyro_models.distributions.kernels.maths import (
    HALF,
    ONE,
    ZERO,
    Float,
    inlined,
    kernel,
    log,
    log1p,
    polynomial,
)

# Until it has freed one large block, glibc returns a step's temporaries to the system and faults
# them in again at the next, which costs an eighth of the step. This block is never touched.
np.empty(31 * 2**20, np.uint8)

_sine_series = polynomial(*((-1) ** (n // 2) / math.factorial(n) for n in range(1, 12, 2)))
# Asymptotic series in 1 / a^2.
_digamma_series = polynomial(1 / 12, -1 / 120, 1 / 252)
_trigamma_series = polynomial(1 / 6, -1 / 30, 1 / 42)
_lgamma_series = polynomial(1 / 12, -1 / 360, 1 / 1260)


@inlined
def _uniforms(seed: int, position: int) -> tuple[Float, Float]:
    """Two uniforms in (0, 1] from one output of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = u64(seed) + u64(position) * u64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    bits ^= bits >> u64(31)
    high, low = i32(bits >> u64(33)), i32(bits & u64(2**31 - 1))
    return (f32(high) + HALF) * f32(2.0**-31), (f32(low) + HALF) * f32(2.0**-31)


@inlined
def _attempt(concentration: Float, seed: int, number: int) -> tuple[Float, Float]:
    """One proposal of Marsaglia and Tsang (2000) for ``log Gamma(concentration + 1)``.

    It is accepted unless the second result is positive, and that is then the log of a fresh
    uniform.
    """
    radius, angle = _uniforms(seed, 2 * number)
    angle = (angle - HALF) * f32(math.pi)
    centre = concentration + f32(2 / 3)
    # A Box-Muller normal, over 3 sqrt(centre).
    step = math.sqrt(log(radius) * f32(-2 / 9) / centre) * angle * _sine_series(angle * angle)
    step = f32(-1 + 2.0**-23) if step < f32(-1 + 2.0**-23) else step
    log_cube = f32(3) * log1p(step)
    log_acceptance = centre * (log_cube - ((step - f32(1.5)) * step + f32(3)) * step)
    return log_cube + log(centre), log(_uniforms(seed, 2 * number + 1)[0]) - log_acceptance


@kernel
def _accepted(
    seed: int, attempts: int, shape: ndarray, boosted: ndarray, log_uniform: ndarray
) -> int:
    """Fill in accepted proposals, numbered from ``attempts``, and give the next free number."""
    for i in range(len(shape)):
        boosted[i], log_uniform[i] = _attempt(shape[i], seed, attempts + i)
    attempts += len(shape)
    waiting, count = np.empty(len(shape), np.uint32), 0
    for i in range(len(shape)):
        waiting[u64(count)] = i
        count += (log_uniform[i] > ZERO) & (shape[i] > ZERO)
    while count:
        # The rejects are packed together, so that their next proposals vectorise too.
        rows, count = waiting[:count].copy(), 0
        packed, first, second = shape[rows], np.empty(len(rows), f32), np.empty(len(rows), f32)
        for i in range(len(rows)):
            first[i], second[i] = _attempt(packed[i], seed, attempts + i)
        attempts += len(rows)
        for i, row in enumerate(rows):
            boosted[row], log_uniform[row], waiting[count] = first[i], second[i], row
            count += second[i] > ZERO
    return attempts


@inlined
def _cell(position: Float, cells: int) -> tuple[i32, Float]:
    """The cell of a grid that holds ``position``, and the way through it. NaN gets the first."""
    position = position if position > ZERO else ZERO
    last = f32(cells) - f32(1e-3)
    position = position if position < last else last
    return i32(position), position - f32(i32(position))


@kernel
def _interpolated(
    table: ndarray, lowest: float, highest: float, shape: ndarray, boosted: ndarray
) -> ndarray:
    """``gamma_sampler``'s table of slopes, read at each draw of ``log Gamma(shape + 1)``."""
    (rows, columns), entries = table.shape, table.ravel()
    per_unit = f32((columns - 1) / (highest - lowest))
    corners = np.empty(len(shape), np.uint32)
    across, down = np.empty_like(shape), np.empty_like(shape)
    for i in range(len(shape)):
        position = (boosted[i] - log(shape[i] + ONE) - f32(lowest)) * per_unit
        column, across[i] = _cell(position, columns - 1)
        row, down[i] = _cell(f32(rows - 1) / (shape[i] + ONE), rows - 1)
        corners[i] = row * columns + column
    for i in range(len(shape)):  # looking up does not vectorise, so it has a loop of its own
        top, bottom = u64(corners[i]), u64(corners[i] + columns)
        upper = entries[top] + across[i] * (entries[top + u64(1)] - entries[top])
        lower = entries[bottom] + across[i] * (entries[bottom + u64(1)] - entries[bottom])
        across[i] = upper + down[i] * (lower - upper)
    return across


@kernel
def log_draws(
    seed: int,
    table: ndarray,
    lowest: float,
    highest: float,
    shapes: ndarray,
    rates: ndarray,
    values: ndarray,
    by_shapes: ndarray,
    by_rates: ndarray,
) -> None:
    """``log Gamma(shape + 1) + log(U) / shape - log(rate)``, in blocks that stay in cache."""
    attempts = 0
    for start in range(0, len(shapes), 2048):
        block = slice(start, start + 2048)
        shape, rate, value = shapes[block], rates[block], values[block]
        by_shape, by_rate = by_shapes[block], by_rates[block]
        boosted, log_uniform = np.empty_like(shape), np.empty_like(shape)
        attempts = _accepted(seed, attempts, shape, boosted, log_uniform)
        slope = _interpolated(table, lowest, highest, shape, boosted)
        for i in range(len(shape)):
            shrinkage = log_uniform[i] / shape[i]
            value[i] = boosted[i] + shrinkage - log(rate[i])
            by_shape[i] = slope[i] / (shape[i] + ONE) - shrinkage / shape[i]
            by_rate[i] = -ONE / rate[i]


@kernel
def divergences(
    prior_shape: float,
    prior_rate: float,
    shape: ndarray,
    rate: ndarray,
    value: ndarray,
    by_shape: ndarray,
    by_rate: ndarray,
) -> None:
    """KL(Gamma(shape, rate) || Gamma(prior_shape, prior_rate)), by Stirling's series at a + 3.

    The large terms cancel on paper, which keeps the error near float32 rounding for any shape.
    """
    b = f32(prior_shape)
    constant = f32(math.lgamma(prior_shape) + 3 - 0.5 * math.log(2 * math.pi))
    for i in range(len(shape)):
        a = shape[i]
        first, second, third = ONE / a, ONE / (a + ONE), ONE / (a + f32(2))
        inverse = ONE / (a + f32(3))
        square = inverse * inverse
        # log(a + 3) - digamma(a)
        gap = _digamma_series(square) * square + HALF * inverse + first + second + third
        trigamma = (_trigamma_series(square) * inverse + HALF) * square + inverse
        trigamma += first * first + second * second + third * third
        # log((a + 3)^2.5 / (a (a + 1) (a + 2))), in factors that cannot overflow.
        growth = (ONE + f32(3) * first) * (ONE + f32(2) * second) * (ONE + third)
        remainder = _lgamma_series(square) * inverse + log(growth * math.sqrt(inverse))
        ratio = f32(prior_rate) / rate[i]
        value[i] = constant - remainder - (a - b) * gap - b * log(ratio * (a + f32(3))) + a * ratio
        by_shape[i] = (a - b) * trigamma - ONE + ratio
        by_rate[i] = (b - a * ratio) / rate[i]
