"""Small dense linear algebra on padded rows.

It is written out, and not called from LAPACK, so that a metric is fitted in microseconds, without
the GIL or an allocation, and with the same rounding however many threads BLAS would use.
"""

import math
from typing import NamedTuple

from inference.mcmc.simd import (
    LANES,
    Pointer,
    add_multiple,
    dot,
    inlined,
    keep_small,
    load,
    native,
    offset,
    set_multiple,
    store,
    total,
    zeros,
)

_BLOCK_ROWS = 16
_MAX_SWEEPS = 30
_ORTHOGONAL = 3e-3  # convergence is quadratic: a sweep that starts below this ends near 1e-5


class Matrix(NamedTuple):
    """Rows that lie `width` doubles apart, padded with zeros."""

    data: Pointer
    rows: int
    width: int


@inlined
def row(matrix: Matrix, index: int) -> Pointer:
    return offset(matrix.data, index * matrix.width)


@inlined
def row_range(matrix: Matrix, start: int, count: int) -> Matrix:
    return Matrix(row(matrix, start), count, matrix.width)


@native
def multiply(out: Matrix, left: Matrix, right: Matrix, transpose_left: bool) -> None:
    """`out = left right`, or `left' right`. `out` and `right` give the sizes."""
    keep_small()
    across, along = (1, left.width) if transpose_left else (left.width, 1)
    last, width = out.rows - 1, out.width
    # A tall `right` is read a block of rows at a time, which stays in cache.
    block = _BLOCK_ROWS if transpose_left else right.rows
    for start in range(0, right.rows, block):
        for first in range(0, out.rows, 4):
            second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
            for i in range(0, width, LANES):
                a = b = c = d = zeros()
                if start:
                    a, b = load(out.data, first * width + i), load(out.data, second * width + i)
                    c, d = load(out.data, third * width + i), load(out.data, fourth * width + i)
                for k in range(start, min(start + block, right.rows)):
                    part, factors = load(right.data, k * width + i), offset(left.data, k * along)
                    a += factors[first * across] * part
                    b += factors[second * across] * part
                    c += factors[third * across] * part
                    d += factors[fourth * across] * part
                store(out.data, first * width + i, a)
                store(out.data, second * width + i, b)
                store(out.data, third * width + i, c)
                store(out.data, fourth * width + i, d)


@native
def transpose(out: Matrix, matrix: Matrix) -> None:
    keep_small()
    for i in range(out.rows):
        for j in range(out.width):
            out.data[i * out.width + j] = (
                matrix.data[j * matrix.width + i] if j < matrix.rows else 0
            )


@native
def cholesky(matrix: Matrix, ridge: float) -> None:
    """Overwrite a covariance C with the upper triangle R for which `R'R = C + ridge I`."""
    keep_small()
    for i in range(matrix.rows):
        current = row(matrix, i)
        for k in range(i):
            earlier = row(matrix, k)
            add_multiple(current, -earlier[i], earlier, matrix.width)
        current[i] = max(current[i], 0.0) + ridge
        set_multiple(current, 1.0 / math.sqrt(current[i]), current, matrix.width)
        for k in range(i):
            current[k] = 0.0


@native
def orthonormalise(matrix: Matrix) -> None:
    """Gram-Schmidt on the rows. A row that depends on earlier ones becomes zero."""
    keep_small()
    width = matrix.width
    for i in range(matrix.rows):
        current = row(matrix, i)
        before = dot(current, current, width)
        for k in range(i):
            earlier = row(matrix, k)
            add_multiple(current, -dot(current, earlier, width), earlier, width)
        after = dot(current, current, width)
        set_multiple(
            current, 1 / math.sqrt(after) if after > 1e-14 * before else 0.0, current, width
        )


@native
def rotate_to_singular_vectors(matrix: Matrix) -> None:
    """Overwrite `U S V'` with `S V'`, by one-sided Jacobi rotations (Hestenes 1958)."""
    keep_small()
    width = matrix.width
    for _ in range(_MAX_SWEEPS):
        converged = True
        # Pairs with one index sum share no row, so the processor overlaps their rotations.
        for index_sum in range(1, 2 * matrix.rows - 2):
            for j in range(max(0, index_sum - matrix.rows + 1), (index_sum + 1) >> 1):
                one, other = row(matrix, j), row(matrix, index_sum - j)
                a = b = c = zeros()
                for i in range(0, width, LANES):
                    x, y = load(one, i), load(other, i)
                    a += x * x
                    b += y * y
                    c += x * y
                first, second, cross = total(a), total(b), total(c)
                if not cross * cross > _ORTHOGONAL**4 * first * second:
                    continue
                converged &= cross * cross < _ORTHOGONAL**2 * first * second
                gap = 0.5 * (second - first)
                adjacent = gap + math.copysign(math.sqrt(gap * gap + cross * cross), gap)
                inverse = 1.0 / math.sqrt(adjacent * adjacent + cross * cross)
                cosine, sine = adjacent * inverse, cross * inverse
                for i in range(0, width, LANES):
                    x, y = load(one, i), load(other, i)
                    store(one, i, cosine * x - sine * y)
                    store(other, i, sine * x + cosine * y)
        if converged:
            break
