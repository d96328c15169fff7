"""The product of two dense matrices at the entries of a CSR matrix, and its gradients."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import ndarray

from inference import jit

LANES = 16
_BAND_BYTES, _MOST_BANDS = 2**18, 16

# Sums may be reordered, so that they vectorise.
_kernel = jit.cached(nogil=True, fastmath={"contract", "reassoc"})
_intrinsic: Any = intrinsic  # its type would count the typing context as an argument
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(256)])


@_kernel
def transpose(matrix: ndarray, result: ndarray) -> None:
    """Copy as much of ``matrix.T`` as fits into ``result``, in tiles that stay in cache."""
    rows, columns = min(len(matrix), result.shape[1]), min(matrix.shape[1], len(result))
    for top in range(0, rows, 32):
        bottom = min(top + 32, rows)
        for left in range(0, columns, 128):
            for column in range(left, min(left + 128, columns)):
                source, target = matrix[top:bottom, column], result[column, top:bottom]
                for i in range(len(source)):
                    target[i] = source[i]


@_kernel
def bands(offsets: ndarray, columns: ndarray, right: ndarray) -> ndarray:
    """Offsets ``(bands + 1, rows)`` that cut each row into bands of columns.

    A band's part of ``right`` stays in cache while all the rows pass by.
    """
    count = min(right.nbytes // _BAND_BYTES + 1, _MOST_BANDS)
    cuts = np.empty((count + 1, len(offsets) - 1), np.int64)
    cuts[0], cuts[count] = offsets[:-1], offsets[1:]
    for row in range(len(offsets) - 1):
        entry, end = cuts[0, row], cuts[count, row]
        for band in range(1, count):
            limit = band * len(right) // count
            while entry < end and columns[entry] < limit:
                entry += 1
            cuts[band, row] = entry
    return cuts


@_kernel
def products(
    cuts: ndarray, columns: ndarray, left: ndarray, right: ndarray, result: ndarray
) -> None:
    """``left[row] . right[column]`` for each entry."""
    for band in range(len(cuts) - 1):
        for row in range(len(left)):
            for entry in range(cuts[band, row], cuts[band + 1, row]):
                x, y, total = left[row], right[columns[entry]], result.dtype.type(0)
                for k in range(len(x)):
                    total += x[k] * y[k]
                result[entry] = total


@_intrinsic
def _add_scaled(
    context: Any, target: Any, target_start: Any, scale: Any, source: Any, source_start: Any
) -> tuple:
    """Add ``scale`` times ``LANES`` entries of a C-ordered matrix to as many of another.

    Numba's own loop would check for overlap and finish in scalars, on rows too short to repay it.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, target_start, scale, source, source_start = arguments
        vector = ir.VectorType(scale.type, LANES)

        def address(matrix: Any, start: Any) -> Any:
            data = context.make_array(signature.args[0])(context, builder, matrix).data
            return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())

        index = ir.IntType(32)
        first = builder.insert_element(vector(None), scale, index(0))
        scales = builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))
        added = builder.fmul(scales, builder.load(address(source, source_start), align=4))
        sums = address(target, target_start)
        builder.store(builder.fadd(builder.load(sums, align=4), added), sums, align=4)

    return numba.void(target, numba.intp, target.dtype, target, numba.intp), emit


@_kernel
def add_gradients(
    cuts: ndarray,
    columns: ndarray,
    left: ndarray,
    right: ndarray,
    grad: ndarray,
    by_left: ndarray,
    by_right: ndarray,
) -> None:
    """Add the gradients of ``grad . products`` to ``by_left`` and ``by_right``.

    The width of the four matrices is a multiple of ``LANES``.
    """
    width = left.shape[1]
    for band in range(len(cuts) - 1):
        for row in range(len(left)):
            for entry in range(cuts[band, row], cuts[band + 1, row]):
                here, there, scale = row * width, columns[entry] * width, grad[entry]
                for k in range(0, width, LANES):
                    _add_scaled(by_left, here + k, scale, right, there + k)
                    _add_scaled(by_right, there + k, scale, left, here + k)


@_kernel
def log_factorials(counts: ndarray, result: ndarray) -> None:
    """``lgamma(counts + 1)``, from a table for the small counts that make up most."""
    for i, count in enumerate(counts):
        listed = 0 <= count < len(_LOG_FACTORIALS) and count == int(count)
        result[i] = _LOG_FACTORIALS[int(count)] if listed else math.lgamma(count + 1)
