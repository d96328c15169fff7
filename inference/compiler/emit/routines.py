"""Calls of BLAS and LAPACK. They are column-major, so each sees our matrices transposed."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from inference.compiler.emit.buffers import Buffers
from inference.compiler.emit.builder import INTEGER, TRUTH, Function
from inference.compiler.emit.external import linear_algebra
from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import pad, row_major_strides
from inference.compiler.schedule import gemm_axes


def copy(code: Function, source: str, target: str, size: int) -> None:
    name = "llvm.memcpy.p0.p0.i64"
    code.module.declarations[name] = f"declare void @{name}(ptr, ptr, i64, i1)"
    code.emit(
        f"call void @{name}(ptr align 8 {target}, ptr align 8 {source}, i64 {8 * size}, i1 0)"
    )


def _call(code: Function, library: str, name: str, *args: str | bytes | int | float) -> None:
    """Strings are pointers already; letters and numbers are passed by reference."""

    def reference(arg: str | bytes | int | float) -> str:
        if isinstance(arg, str):
            return arg
        if isinstance(arg, float):
            return code.variable(code.constant(arg))
        number, kind = (arg[0], "i8") if isinstance(arg, bytes) else (arg, "i32")
        return code.variable(code.constant(number, 1, kind))

    pointers = ", ".join(f"ptr {reference(arg)}" for arg in args)
    code.module.calls_blas = True
    code.emit(f"call void {linear_algebra(library, name)}({pointers})")


@contextmanager
def _on_failure(code: Function, info: str) -> Iterator[None]:
    with code.rarely(code.load(info, 1, "i32").binary("icmp ne", 0, TRUTH)):
        yield


def _fill_with_nan(code: Function, pointer: str, size: int) -> None:
    with code.loop(size) as k:
        code.store(code.constant(math.nan), code.pointer(pointer, k))


def _cholesky(code: Function, n: int, a: str, out: str, info: str) -> None:
    with code.loop(n) as row, code.loop(n) as column:
        at = row * n + column
        entry = column.binary("icmp ule", row, TRUTH).select(code.load(code.pointer(a, at)), 0.0)
        code.store(entry, code.pointer(out, at))
    _call(code, "lapack", "dpotrf", b"U", n, out, n, info)
    with _on_failure(code, info):
        _fill_with_nan(code, out, n * n)


def _lu_diagonal(code: Function, n: int, factor: str, pivots: str, out: str) -> None:
    with code.loop(n) as k:
        row = code.load(code.pointer(pivots, k, "i32"), 1, "i32").cast("sext", INTEGER)
        entry = code.load(code.pointer(factor, k * (n + 1)))
        code.store(row.binary("icmp eq", k + 1, TRUTH).select(entry, -entry), code.pointer(out, k))


def _lapack(code: Function, buffers: Buffers, node: Node, pointers: list[str]) -> None:
    n, info = node.attr[0], code.array("i32")
    sizes = [math.prod(linalg.dims(x)[-2:]) for x in (*node.args, node)]
    with code.loop(node.size // sizes[-1]) as k:
        a, *others, out = (
            code.pointer(p, k * size) for p, size in zip(pointers, sizes, strict=True)
        )
        count = sizes[-1] // n
        if others:
            copy(code, others[0], out, sizes[-1])
        if node.op == "cholesky":
            _cholesky(code, n, a, out, info)
            return
        if node.op == "solve_lower":
            flip = b"T" if node.attr[1] else b"N"
            _call(code, "blas", "dtrsm", b"R", b"U", flip, b"N", count, n, 1.0, a, n, out, count)
            return
        factor, pivots = (code.pointer("%workspace", buffers.reserve(s)) for s in (n * n, n))
        copy(code, a, factor, n * n)
        if node.op == "lu_diagonal":
            _call(code, "lapack", "dgetrf", n, n, factor, n, pivots, info)
            _lu_diagonal(code, n, factor, pivots, out)
            return
        _call(code, "lapack", "dgesv", n, count, factor, n, pivots, out, n, info)
        with _on_failure(code, info):
            _fill_with_nan(code, out, sizes[-1])


def _gemm(code: Function, node: Node, pointers: list[str], axes: tuple[int, int, int]) -> None:
    full = g.broadcast_shape(*node.args)
    strides = [row_major_strides(pad(x.shape, len(full))) for x in (*node.args, node)]
    with ExitStack() as loops:
        for axis in set(range(-len(full), 0)) - set(axes):
            k = loops.enter_context(code.loop(full[axis]))
            pointers = [
                code.pointer(p, k * s[axis]) for p, s in zip(pointers, strides, strict=True)
            ]
        # BLAS wants the result's contiguous axis as its rows.
        first = 0 if strides[2][axes[0]] == 1 else 1
        rows, columns, inner = axes[first], axes[1 - first], axes[2]

        def matrix(operand: int, down: int, across: int) -> tuple[bytes, str, int]:
            own = strides[operand]
            return (
                (b"N", pointers[operand], own[across])
                if own[down] == 1
                else (b"T", pointers[operand], own[down])
            )

        a, b = matrix(first, rows, inner), matrix(1 - first, inner, columns)
        sizes, result = (full[rows], full[columns], full[inner]), (pointers[2], strides[2][columns])
        _call(code, "blas", "dgemm", a[0], b[0], *sizes, 1.0, *a[1:], *b[1:], 0.0, *result)


def emit_routine(code: Function, buffers: Buffers, node: Node, operands: list[Node]) -> None:
    """Compute a matrix node from `operands`, which lie in memory in row-major order."""
    pointers = [buffers.pointer(code, x) for x in (*operands, node)]
    axes = gemm_axes(node) if node.op == "dot" else None
    if axes:
        _gemm(code, node, pointers, axes)
    else:
        _lapack(code, buffers, node, pointers)
