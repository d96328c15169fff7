"""The SIMD functions against NumPy and SciPy, over the whole range of doubles."""

import numpy as np
import pytest

from inference.compiler.emit.machine import MachineCode
from inference.compiler.ir import graph as g
from inference.compiler.ir.primitives import ELEMENTWISE
from inference.compiler.optimize.rules import FINAL
from inference.compiler.optimize.simplify import simplify

EDGES = [0.0, 1.0, 2.0, 0.5, 5e-324, 1e-310, 1e-17, 709.7, 709.9, 745.0, 746.0, 1.7e308, np.inf]


def arguments(seed):
    rng = np.random.default_rng(seed)
    sizes = np.concatenate([EDGES, 10 ** rng.uniform(-300, 300, 300), rng.exponential(5, 1500)])
    return rng.permutation(np.concatenate([sizes, -sizes, [np.nan], 1 + rng.normal(0, 1e-6, 50)]))


def run(build, *arrays):
    inputs = [g.placeholder(array.shape) for array in arrays]
    (output,) = simplify([build(*inputs)], FINAL)
    code, result = MachineCode(inputs, [output], g.const(0.0)), np.empty(output.shape)
    buffers = (*arrays, result, code.new_workspace())
    assert code.call(*(buffer.ctypes.data for buffer in buffers)) == 0
    return result


@pytest.mark.parametrize(
    ("op", "relative", "absolute"),
    [
        *((op, 1e-15, 1e-322) for op in ("exp", "expm1", "log", "log1p", "tanh", "softplus")),
        ("sigmoid", 1e-15, 1e-307),
        ("sin", 1e-15, 1e-20),
        ("cos", 1e-15, 1e-20),
        ("erf", 2e-14, 1e-322),
        # Rounding the square of a large argument costs a relative 1e-16 x^2.
        ("erfc", 2e-13, 1e-307),
        # These cross zero, where only the absolute error can be small.
        ("lgamma", 1e-14, 1e-14),
        ("digamma", 1e-14, 1e-14),
    ],
)
def test_unary_functions(op, relative, absolute):
    x = arguments(0)
    if op == "lgamma":  # SciPy gives infinity at subnormals, and minus infinity at minus infinity.
        x = x[~((np.abs(x) < 1e-307) & (x != 0)) & (x != -np.inf)]
    with np.errstate(all="ignore"):
        expected = ELEMENTWISE[op](x)
    np.testing.assert_allclose(run(lambda x: g.apply(op, x), x), expected, relative, absolute)


def test_trigamma():
    x = np.random.default_rng(0).normal(0, 5, 500)
    found = run(lambda x: g.apply("trigamma", x), x)
    np.testing.assert_allclose(found, ELEMENTWISE["trigamma"](x), 1e-10)


@pytest.mark.parametrize("op", ["pow", "logaddexp", "maximum", "minimum", "xlogy"])
def test_binary_functions(op):
    edges = np.array([*EDGES, *np.negative(EDGES), np.nan])
    x = np.concatenate([arguments(1), np.repeat(edges, len(edges))])
    y = np.concatenate([arguments(2), np.tile(edges, len(edges))])
    with np.errstate(all="ignore"):
        expected = ELEMENTWISE[op](x, y)
    found = run(lambda x, y: g.apply(op, x, y), x, y)
    np.testing.assert_allclose(found, expected, 1e-12, 1e-15 if op == "logaddexp" else 1e-320)


@pytest.mark.parametrize("odd", [None, 0.0, -1.0, np.inf, np.nan, 5e-324, 1.7e308])
@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_sum_of_logarithms_survives_any_factor(odd, scale):
    x = scale * np.random.default_rng(0).lognormal(size=1003)
    if odd is not None:
        x[[5, 21, 1002]] = odd
    with np.errstate(all="ignore"):
        expected = np.log(x).sum()
    np.testing.assert_allclose(run(lambda x: g.total(g.log(x)), x), expected, 1e-13)
