"""Lowerings of ATen's matrix products and factorisations."""

import numpy as np
from torch import Tensor

from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.ir.linalg import transpose
from inference.compiler.record.call import Call, lowers


def _product(call: Call, a: Tensor, b: Tensor) -> Node:
    left, right = call.context.node(a), call.context.node(b)
    if b.dim() == 1:
        return g.reshape(g.reduce("dot", (left, right), [-1]), tuple(a.shape[:-1]))
    return linalg.matmul(left, right)


@lowers("mm", "bmm", "mv", "dot", "vdot")
def _matmul(call: Call) -> Node:
    return _product(call, *call.arguments.values())


@lowers("addmm", "addmv", "baddbmm")
def _add_product(call: Call) -> Node:
    _, a, b, beta, alpha = call.arguments.values()
    product = _product(call, a, b) * float(alpha)
    return product + call.node("self") * float(beta) if beta else product


@lowers("trace")
def _trace(call: Call) -> Node:
    return g.total(linalg.diagonal(call.node("self")))


def _failures(good: Node) -> Node:
    """LAPACK's `info`, reduced to whether each matrix failed."""
    return g.total(~good, [-2, -1]) > 0.0


def _status(call: Call, good: Node) -> Node:
    if call["check_errors"]:
        call.context.require(good)
    return _failures(good)


@lowers("linalg_cholesky_ex", "cholesky")
def _cholesky(call: Call) -> Node | tuple[Node, Node]:
    a = call.node("self")
    factor = linalg.cholesky(transpose(a) if call["upper"] else a)
    good = linalg.diagonal(factor) > 0.0
    factor = transpose(factor) if call["upper"] else factor
    if "check_errors" in call.arguments:
        return factor, _status(call, good)
    call.context.require(good)
    return factor


@lowers("_linalg_check_errors")
def _check_errors(call: Call) -> None:
    call.context.require(~call.node("info"))


def _solve_triangular(a: Node, b: Node, upper: bool, unit: bool) -> Node:
    if unit:
        a = g.where(np.eye(linalg.dims(a)[-1]), 1.0, a)
    return linalg.solve_lower(transpose(a) if upper else a, b, transposed=upper)


@lowers("linalg_solve_triangular")
def _linalg_solve_triangular(call: Call) -> Node:
    a, b, unit = call.node("self"), call.node("B"), call["unitriangular"]
    if call["left"]:
        return _solve_triangular(a, b, call["upper"], unit)
    return transpose(_solve_triangular(transpose(a), transpose(b), not call["upper"], unit))


@lowers("cholesky_solve", "cholesky_inverse")
def _cholesky_solve(call: Call) -> Node:
    if "input2" in call.arguments:
        factor, b = call.node("input2"), call.node("self")
    else:
        factor, b = call.node("self"), g.const(np.eye(call.subject.shape[-1]))
    factor = transpose(factor) if call["upper"] else factor
    return linalg.solve_lower(factor, linalg.solve_lower(factor, b), transposed=True)


def _internal(what: str) -> Node:
    return Node("unsupported", (), (), f"the {what} of a general matrix is used")


@lowers("linalg_inv_ex")
def _inverse(call: Call) -> tuple[Node, Node]:
    result = linalg.inverse(call.node("A"))
    return result, _status(call, ~g.apply("ne", result, result))


@lowers("_linalg_solve_ex")
def _solve(call: Call) -> tuple[Node, ...]:
    a, b = call.node("A"), call.node("B")
    if call["B"].dim() == 1 or call["B"].shape == call["A"].shape[:-1]:
        b = g.reshape(b, (*call["B"].shape, 1))
    if call["left"]:
        result = transpose(linalg.solve_right(transpose(a), transpose(b)))
    else:
        result = linalg.solve_right(a, b)
    singular = ~linalg.slogdet(a)[0]
    return result, _internal("LU factor"), _internal("pivoting"), _status(call, ~singular)


@lowers("_linalg_slogdet", "_linalg_det")
def _determinant(call: Call) -> tuple[Node, ...]:
    sign, magnitude = linalg.slogdet(call.node("A"))
    results = (
        (sign, magnitude) if "slogdet" in call.function.__name__ else (sign * g.exp(magnitude),)
    )
    return *results, _internal("LU factor"), _internal("pivoting")
