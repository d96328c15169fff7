"""Fit the metric to recent draws and gradients, and choose its kind.

The fit minimises the Fisher divergence between the whitened posterior and a standard normal
(arXiv 2603.18845). The diagonal part is `sqrt(sd(draw) / sd(gradient))`. On top of it, the best
covariance `S` solves `S cov(gradient) S = cov(draw)`, in the whole space when that is affordable
and else in the subspace where the two covariances differ most.

The eigenvectors of `S` come from the earlier draws. The later draws confirm how far each is
stretched, so noise is not mistaken for correlation. A direction is kept when the gradients it
saves outweigh its cost. Costs are rough processor cycles worked out from sizes, never measured,
so that a seed always gives the same chain.
"""

import math

from inference.mcmc.layout import DENSE, DIAGONAL, DIRECTION_BLOCK, LOW_RANK, Record
from inference.mcmc.linalg import (
    Matrix,
    cholesky,
    multiply,
    orthonormalise,
    rotate_to_singular_vectors,
    row,
    row_range,
    transpose,
)
from inference.mcmc.random import fill_normal
from inference.mcmc.simd import (
    LANES,
    Pointer,
    dot,
    doubles,
    inlined,
    keep_small,
    load,
    native,
    offset,
    set_multiple,
    store,
    zeros,
)

_MIN_DRAWS = 12  # below this only the diagonal is fitted
_FIT_BUDGET = 40.0  # one fit may cost as much as this many iterations
_POWER_ITERATIONS = 2
_HARMLESS_STRETCH = 1.1  # a direction no wider than this does not lengthen trajectories


@inlined
def padded(count: int) -> int:
    return (count + LANES - 1) & -LANES


def fit_space_size(width: int, capacity: int, max_subspace: int) -> int:
    """How many doubles of scratch `fit_metric` needs."""
    inner = padded(max_subspace)
    return 2 * capacity * (width + inner) + inner * (2 * width + 4 * inner + 1)


@native
def _fit_diagonal(chain: Record, data: Matrix, training: int) -> None:
    """Set the scale, and fill `data` with the latest draws and gradients, centred and scaled.

    Its rows are: training draws, training gradients, held-out draws, held-out gradients.
    """
    keep_small()
    width, count, scale = chain.width, data.rows >> 1, doubles(chain.scale)
    sums = doubles(chain.vectors)  # means of draws and gradients, then sums of squares
    squares = offset(sums, 2 * width)
    for i in range(0, 4 * width, LANES):
        store(sums, i, zeros())
    history = Matrix(doubles(chain.history), chain.capacity, 2 * width)
    oldest = chain.recorded - count
    # Centring on a draw keeps the variance exact, also when the chain has not moved.
    origin = row(history, oldest % history.rows)
    for n in range(count):
        pair = row(history, (oldest + n) % history.rows)
        for i in range(0, 2 * width, LANES):
            shifted = load(pair, i) - load(origin, i)
            store(sums, i, load(sums, i) + shifted)
            store(squares, i, load(squares, i) + shifted * shifted)
    for i in range(2 * width):
        squares[i] -= sums[i] * sums[i] / count
        sums[i] = origin[i] + sums[i] / count
    for i in range(chain.size):
        fitted = math.sqrt(math.sqrt(squares[i] / squares[width + i]))
        if 1e-100 < fitted < 1e100:
            scale[i] = fitted
        squares[i] = 1.0 / scale[i]
    for n in range(count):
        pair = row(history, (oldest + n) % history.rows)
        draw = row(data, n if n < training else training + n)
        gradient = row(data, training + n if n < training else count + n)
        for i in range(0, width, LANES):
            store(draw, i, (load(pair, i) - load(sums, i)) * load(squares, i))
            store(gradient, i, (load(pair, width + i) - load(sums, width + i)) * load(scale, i))


@inlined
def _step_cost(chain: Record) -> float:
    """A leapfrog step with a diagonal metric."""
    return chain.gradient_cost + 120.0 + 2.0 * chain.width


@inlined
def _dense_cost(chain: Record) -> float:
    return 40.0 + 0.25 * chain.size * chain.width


@inlined
def _low_rank_cost(chain: Record, rank: int) -> float:
    blocks = (rank + DIRECTION_BLOCK - 1) // DIRECTION_BLOCK
    return blocks * (80.0 + 2.0 * chain.width)


@native
def steps_per_fit(chain: Record, dimension: int, count: int) -> float:
    """What a fit to `count` draws costs, in leapfrog steps, with a subspace of this dimension."""
    cost = dimension * dimension * (300.0 + 3.0 * dimension + 0.4 * count) + count * chain.width
    if dimension < chain.size:
        cost += dimension * chain.width * (1.5 * count + dimension)
    return cost / _step_cost(chain)


@native
def _affordable_subspace(chain: Record, count: int) -> int:
    """The dimension of the largest subspace that can be searched within the budget."""
    keep_small()
    best = chain.subspace if chain.metric != DIAGONAL else 0  # never lose what has paid off
    for dimension in range(best + 1, chain.max_subspace + 1):
        is_useful = dimension == chain.size or (dimension % LANES == 0 and dimension <= count)
        if is_useful and steps_per_fit(chain, dimension, count) < _FIT_BUDGET * chain.typical_steps:
            best = dimension
    return best


@native
def _find_subspace(
    chain: Record, data: Matrix, training: int, basis: Matrix, columns: Matrix, projected: Matrix
) -> None:
    """Power iteration on `cov(draw) - cov(gradient)`; `projected` gets `data` in that basis.

    Where the posterior is already white, a gradient is minus its draw and their noise cancels.
    """
    keep_small()
    fill_normal(chain, projected.data, 2 * training * projected.width)
    for _ in range(_POWER_ITERATIONS + 1):
        gradients = row(projected, training)
        set_multiple(gradients, -1.0, gradients, training * projected.width)
        multiply(basis, projected, row_range(data, 0, 2 * training), True)
        orthonormalise(basis)
        transpose(columns, basis)
        multiply(projected, data, columns, False)


@native
def _solve_covariance(data: Matrix, training: int, out: Matrix) -> None:
    """Write the eigenvectors of `S` to the rows of `out`, each as long as its stretch.

    With Cholesky factors `X'X` of the draws' and `G'G` of the gradients' covariance, and
    `G X' = U D V'`, the solution is `S = F'F` for `F = D^(-1/2) V' X`. Three matrices after `out`
    serve as scratch.
    """
    keep_small()
    size, width = out.rows, out.width
    first = row_range(out, size, size)
    second = row_range(out, 2 * size, size)
    draws, gradients = row_range(data, 0, training), row_range(data, training, training)
    multiply(first, draws, draws, True)
    multiply(out, gradients, gradients, True)
    trace = 1e-100
    for i in range(size):
        trace += row(first, i)[i] + row(out, i)[i]
    # The same ridge on both leaves a direction without data unstretched.
    ridge = (1e-12 if training > size else 1e-5) * trace / size
    cholesky(first, ridge)
    cholesky(out, ridge)
    transpose(second, first)
    product = row_range(out, 3 * size, size)
    multiply(product, out, second, False)
    rotate_to_singular_vectors(product)
    for i in range(size):
        vector = row(product, i)
        set_multiple(vector, dot(vector, vector, width) ** -0.75, vector, width)
    multiply(out, product, first, False)
    rotate_to_singular_vectors(out)


@native
def _confirm_stretches(directions: Matrix, held_out: Matrix, stretches: Pointer) -> None:
    """Normalise the directions; give each the stretch that both parts of the data support."""
    keep_small()
    width, count = directions.width, held_out.rows >> 1
    for j in range(directions.rows):
        direction = row(directions, j)
        fitted = math.sqrt(dot(direction, direction, width))
        set_multiple(direction, 1.0 / fitted, direction, width)
        draws = gradients = 1e-300
        for n in range(count):
            draws += dot(direction, row(held_out, n), width) ** 2
            gradients += dot(direction, row(held_out, count + n), width) ** 2
        seen = math.sqrt(math.sqrt(draws / gradients))
        median = max(min(fitted, seen), min(max(fitted, seen), 1.0))
        stretches[j] = median if 0.0 < median < math.inf and 0.0 < fitted < math.inf else 1.0


@native
def _choose_directions(chain: Record, stretches: Pointer, count: int) -> None:
    """Set the kind of metric, and reset to 1 the stretches that do not pay.

    Gradients per effective draw grow as `max(sd) * sum(sd^-4)^(1/4)` over the directions left
    uncorrected (Langmore et al., arXiv 1905.09813). Each choice keeps the stretches outside an
    interval around 1.
    """
    keep_small()
    step = _step_cost(chain)
    best = math.inf
    if chain.size <= chain.max_subspace:
        best = _HARMLESS_STRETCH * chain.size**0.25 * (step + _dense_cost(chain))
    best_low = best_high = 1.0
    chain.metric = DENSE
    for j in range(count + 1):
        low = stretches[j] if j < count else 1.0
        if low > 1.0:
            continue
        stiffness, stiff_kept = 1.0 * chain.size, 0
        for i in range(count):
            if stretches[i] < low:
                stiff_kept += 1
            elif stretches[i] < 1.0:
                stiffness += stretches[i] ** -4 - 1.0
        steps = math.sqrt(math.sqrt(stiffness))
        for k in range(count + 1):
            high = stretches[k] if k < count else 1.0
            if high < 1.0:
                continue
            rank = stiff_kept
            for i in range(count):
                rank += stretches[i] > high
            cost = max(high, _HARMLESS_STRETCH) * steps * (step + _low_rank_cost(chain, rank))
            if cost < best:
                best, best_low, best_high = cost, low, high
                chain.metric = LOW_RANK if rank else DIAGONAL
    for j in range(count):
        if best_low <= stretches[j] <= best_high:
            stretches[j] = 1.0


@native
def _install(chain: Record, directions: Matrix, stretches: Pointer, scratch: Pointer) -> None:
    """Store the stretched directions in the form that the leapfrog step applies."""
    keep_small()
    width, weights = chain.width, doubles(chain.weights)
    basis = Matrix(doubles(chain.basis), chain.size, width)
    rank = 0
    for j in range(directions.rows):
        if stretches[j] != 1.0:
            set_multiple(row(directions, rank), 1.0, row(directions, j), width)
            weights[rank] = stretches[j] - 1.0
            rank += 1
    chain.rank = rank
    if rank == 0:
        chain.metric = DIAGONAL
    elif chain.metric == DENSE:
        weighted = Matrix(scratch, rank, width)
        for j in range(rank):
            set_multiple(row(weighted, j), weights[j], row(directions, j), width)
        multiply(basis, directions, weighted, True)
        for i in range(chain.size):
            row(basis, i)[i] += 1.0
    else:
        set_multiple(basis.data, 1.0, directions.data, rank * width)
        for j in range(DIRECTION_BLOCK):
            weights[rank + j] = 0.0


@native
def fit_metric(chain: Record, count: int) -> None:
    """Fit the metric to the last `count` recorded draws."""
    keep_small()
    width, training = chain.width, count - (count >> 2)
    data = Matrix(doubles(chain.fit_space), 2 * count, width)
    _fit_diagonal(chain, data, training)
    size = _affordable_subspace(chain, count) if count >= _MIN_DRAWS else 0
    chain.subspace, chain.metric, chain.rank = size, DIAGONAL, 0
    if size < 2:
        return

    inner = padded(size)
    stretches = row(data, data.rows)
    directions = Matrix(offset(stretches, inner), size, inner)
    basis = Matrix(row(directions, 4 * size), size, width)
    projected, spare = data, row(basis, size)
    if size < chain.size:
        projected = Matrix(offset(spare, inner * width), data.rows, inner)
        _find_subspace(chain, data, training, basis, Matrix(spare, chain.size, inner), projected)
    _solve_covariance(projected, training, directions)
    held_out = row_range(projected, 2 * training, 2 * (count - training))
    _confirm_stretches(directions, held_out, stretches)
    _choose_directions(chain, stretches, size)
    if size < chain.size:
        in_full = Matrix(spare, size, width)
        multiply(in_full, directions, basis, False)
        directions = in_full
    _install(chain, directions, stretches, basis.data)
