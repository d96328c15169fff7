"""The elementwise operations, each defined by its NumPy or SciPy twin.

Every value is a float64: truth is 0 or 1, and an integer is a whole number.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np


def _special(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(import_module("scipy.special"), name)(*args)


# Operations that run as one call of SciPy's compiled function per element.
SCIPY_CALLS = ("erfcx", "erfinv", "ndtri", "log_ndtr", "i0e", "i1e", "gammainc", "gammaincc")

PREDICATES: dict[str, Callable[..., Any]] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **PREDICATES,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "where": np.where,
    "floor": np.floor,
    "trunc": np.trunc,
    "rint": np.rint,
    "fmod": np.fmod,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logaddexp": np.logaddexp,
    "softplus": lambda x: np.logaddexp(x, 0.0),
    "sigmoid": _special("expit"),
    "xlogy": _special("xlogy"),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "lgamma": _special("gammaln"),
    "digamma": _special("psi"),
    "trigamma": lambda x: _special("polygamma")(1, x),
    **{name: _special(name) for name in SCIPY_CALLS},
    # The identity, evaluated into a buffer of its own.
    "copy": lambda x: x,
    # The identity with no gradient; an attribute is the reason why asking for one is refused.
    "stop": lambda x: x,
    # The first operand's value with the second's gradient.
    "with_gradient": lambda value, surrogate: value + np.zeros_like(surrogate),
}
