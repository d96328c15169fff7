"""The leapfrog integrator, with momenta in whitened coordinates.

The metric is a map `A = diag(scale) B` from whitened to unconstrained coordinates, where
`B = I + sum_j (stretch_j - 1) u_j u_j'` for orthonormal directions `u_j`. The inverse mass
matrix is `A A'`. Momenta are standard normal, so `A` is needed only around the gradient call.
"""

from inference.mcmc.layout import DENSE, DIAGONAL, DIRECTION_BLOCK, GUARD_FAILED, Record
from inference.mcmc.simd import (
    LANES,
    Pointer,
    call_density,
    doubles,
    inlined,
    load,
    native,
    offset,
    store,
    total,
    zeros,
)


@inlined
def point(chain: Record, slot: int) -> Pointer:
    """The position in a slot; its gradient follows it."""
    return offset(doubles(chain.points), 2 * slot * chain.width)


@inlined
def evaluate(chain: Record, position: Pointer) -> int:
    """Write the log density to `chain.value` and the gradient after `position`; give a status."""
    value, workspace = doubles(chain.value), doubles(chain.workspace)
    gradient = offset(position, chain.width)
    status = call_density(chain.density, position, value, gradient, workspace)
    if status == GUARD_FAILED:
        status = call_density(chain.fallback, position, value, gradient, workspace)
    return status


@native
def _apply_dense(chain: Record, vector: Pointer, out: Pointer) -> None:
    width, size = chain.width, chain.size
    for i in range(0, width, LANES):
        a = b = c = d = zeros()  # four sums hide the latency of one
        for k in range(0, size, 4):
            rows = offset(doubles(chain.basis), k * width + i)
            a += vector[k] * load(rows, 0)
            b += vector[k + 1] * load(rows, width)
            c += vector[k + 2] * load(rows, 2 * width)
            d += vector[k + 3] * load(rows, 3 * width)
        store(out, i, (a + b) + (c + d))


@native
def _apply_low_rank(chain: Record, vector: Pointer, out: Pointer) -> None:
    width, weights = chain.width, doubles(chain.weights)
    so_far = vector
    for k in range(0, chain.rank, DIRECTION_BLOCK):
        rows = offset(doubles(chain.basis), k * width)
        a = b = c = d = zeros()
        for i in range(0, width, LANES):
            part = load(vector, i)
            a += part * load(rows, i)
            b += part * load(rows, width + i)
            c += part * load(rows, 2 * width + i)
            d += part * load(rows, 3 * width + i)
        first, second = weights[k] * total(a), weights[k + 1] * total(b)
        third, fourth = weights[k + 2] * total(c), weights[k + 3] * total(d)
        for i in range(0, width, LANES):
            part = load(so_far, i) + first * load(rows, i) + second * load(rows, width + i)
            part += third * load(rows, 2 * width + i) + fourth * load(rows, 3 * width + i)
            store(out, i, part)
        so_far = out


@inlined
def _correlate(chain: Record, vector: Pointer) -> Pointer:
    """`B vector`, in scratch space."""
    out = offset(doubles(chain.vectors), 2 * chain.width)
    if chain.metric == DENSE:
        _apply_dense(chain, vector, out)
    else:
        _apply_low_rank(chain, vector, out)
    return out


@inlined
def force_factors(chain: Record, position: Pointer) -> tuple[Pointer, Pointer]:
    """Two vectors whose elementwise product is the whitened gradient at an evaluated position."""
    width, scale = chain.width, doubles(chain.scale)
    gradient = offset(position, width)
    if chain.metric == DIAGONAL:
        return scale, gradient
    scaled = offset(doubles(chain.vectors), 3 * width)
    for i in range(0, width, LANES):
        store(scaled, i, load(scale, i) * load(gradient, i))
    return doubles(chain.ones), _correlate(chain, scaled)


@inlined
def drift(chain: Record, step: float, start: Pointer, ahead: Pointer, end: Pointer) -> None:
    """Move from `start` to `end` with the momentum `ahead`, which is half a step further on."""
    scale = doubles(chain.scale)
    velocity = ahead if chain.metric == DIAGONAL else _correlate(chain, ahead)
    for i in range(0, chain.width, LANES):
        store(end, i, load(start, i) + (step * load(scale, i)) * load(velocity, i))


@inlined
def kick(chain: Record, step: float, position: Pointer, ahead: Pointer, momentum: Pointer) -> float:
    """Write the momentum at `position`, move `ahead` past it, and give the kinetic energy."""
    factor, force = force_factors(chain, position)
    squares = zeros()
    for i in range(0, chain.width, LANES):
        half_kick = (0.5 * step * load(factor, i)) * load(force, i)
        here = load(ahead, i) + half_kick
        store(momentum, i, here)
        store(ahead, i, here + half_kick)
        squares += here * here
    return 0.5 * total(squares)
