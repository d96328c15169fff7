"""A softplus that turns exponential, which constrains the parameters of a Gamma guide."""

from numpy import float32 as f32
from numpy import ndarray

from pyro_models.distributions.kernels.maths import (
    ONE,
    ZERO,
    Float,
    exp,
    expm1,
    inlined,
    kernel,
    log1p,
)


@inlined
def _steep_softplus(gain: float, knee: float, floor: float, raw: Float) -> tuple[Float, Float]:
    x = f32(gain) * raw
    small = exp(-abs(x))
    excess = expm1((log1p(small) + (x if x > ZERO else ZERO)) * f32(1 / knee))
    slope = f32(gain) * (excess + ONE) * (ONE if x > ZERO else small) / (ONE + small)
    return f32(floor) + f32(knee) * excess, slope


@kernel
def steep_softplus(
    gain: float, knee: float, floor: float, raw: ndarray, value: ndarray, slope: ndarray
) -> None:
    """``floor + knee * expm1(softplus(gain * raw) / knee)``."""
    for i in range(len(raw)):
        value[i], slope[i] = _steep_softplus(gain, knee, floor, raw[i])


@kernel
def over_steep_softplus(
    gain: float,
    knee: float,
    floor: float,
    numerator: ndarray,
    raw: ndarray,
    value: ndarray,
    by_numerator: ndarray,
    by_raw: ndarray,
) -> None:
    """``numerator`` divided by :func:`steep_softplus`."""
    for i in range(len(raw)):
        denominator, slope = _steep_softplus(gain, knee, floor, raw[i])
        inverse = ONE / denominator
        quotient = numerator[i] * inverse
        value[i], by_numerator[i], by_raw[i] = quotient, inverse, -quotient * (slope * inverse)
