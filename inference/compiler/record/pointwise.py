"""Lowerings of elementwise ATen operations."""

import math
from collections.abc import Callable

import numpy as np
import torch

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node, apply, where
from inference.compiler.record.call import LOWERINGS, Call, Lowering, lowers


def _primitive(op: str) -> Callable[..., Node]:
    return lambda *operands: apply(op, *operands)


def _remainder(a: Node, b: Node) -> Node:
    rest = apply("fmod", a, b)
    return where(rest * g.sign(b) < 0.0, rest + b, rest)


def _floor_divide(a: Node, b: Node) -> Node:
    return apply("rint", (a - _remainder(a, b)) / b)


def _bessel(scaled: str) -> Callable[[Node], Node]:
    return lambda x: apply(scaled, x) * g.exp(g.absolute(x))


def _softplus(x: Node, beta: Node, threshold: Node) -> Node:
    return where(x * beta > threshold, x, g.softplus(x * beta) / beta)


_SAME_NAME = """neg abs sqrt reciprocal exp expm1 log log1p sigmoid floor trunc sin cos tan
    asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma pow
    fmod maximum minimum logaddexp xlogy where lt le eq ne i0e""".split()  # noqa: SIM905

# Operations whose arguments are all tensors or numbers, as formulas of those in order.
_FORMULAS: dict[str, Callable[..., Node]] = {
    **{name: _primitive(name) for name in _SAME_NAME},
    **{
        f"special_{name}": _primitive(name) for name in ("erfcx", "ndtri", "log_ndtr", "i0e", "i1e")
    },
    "add": lambda a, b, alpha: a + (b if g.scalar_value(alpha) == 1 else alpha * b),
    "sub": lambda a, b, alpha: a - (b if g.scalar_value(alpha) == 1 else alpha * b),
    "rsub": lambda a, b, alpha: b - (a if g.scalar_value(alpha) == 1 else alpha * a),
    "addcmul": lambda a, b, c, value: a + value * b * c,
    "addcdiv": lambda a, b, c, value: a + value * b / c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "logical_and": _primitive("and"),
    "logical_or": _primitive("or"),
    "logical_not": _primitive("not"),
    "logical_xor": lambda a, b: apply("ne", ~a, ~b),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: g.equal(g.absolute(x), math.inf),
    "isposinf": lambda x: g.equal(x, math.inf),
    "isneginf": lambda x: g.equal(x, -math.inf),
    "sign": g.sign,
    "sgn": g.sign,
    "ceil": lambda x: -apply("floor", -x),
    "frac": lambda x: x - apply("trunc", x),
    "rsqrt": lambda x: g.reciprocal(g.sqrt(x)),
    "exp2": lambda x: g.exp(x * math.log(2.0)),
    "log2": lambda x: g.log(x) / math.log(2.0),
    "log10": lambda x: g.log(x) / math.log(10.0),
    "hypot": lambda a, b: g.sqrt(g.square(a) + g.square(b)),
    "special_xlog1py": lambda a, b: a * g.log1p(where(g.equal(a, 0.0) & (b <= -1.0), 0.0, b)),
    "igamma": _primitive("gammainc"),
    "igammac": _primitive("gammaincc"),
    "i0": _bessel("i0e"),
    "special_i1": _bessel("i1e"),
    "clamp_min": lambda x, low: where(x < low, low, x),
    "clamp_max": lambda x, high: where(x > high, high, x),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "relu": lambda x: where(x <= 0.0, 0.0, x),
    "leaky_relu": lambda x, slope: where(x > 0.0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: (
        scale * where(x > 0.0, x, alpha * apply("expm1", apply("minimum", x, 0.0) * inner))
    ),
    "silu": lambda x: x * g.sigmoid(x),
    "softplus": _softplus,
}


def _by_formula(formula: Callable[..., Node]) -> Lowering:
    return lambda call: formula(*map(call.node, call.arguments))


LOWERINGS.update({name: _by_formula(formula) for name, formula in _FORMULAS.items()})


def _bitwise(logical: str) -> Lowering:
    def lower(call: Call) -> Node:
        if call.subject.dtype != torch.bool:
            raise Unsupported("a bitwise operation on integers")
        return _FORMULAS[logical](*map(call.node, call.arguments))

    return lower


LOWERINGS.update({f"bitwise_{op}": _bitwise(f"logical_{op}") for op in ("and", "or", "not", "xor")})


@lowers("div")
def _divide(call: Call) -> Node:
    a, b = call.node("self"), call.node("other")
    if call["rounding_mode"] == "floor":
        return _floor_divide(a, b)
    return apply("trunc", a / b) if call["rounding_mode"] else a / b


@lowers("round")
def _round(call: Call) -> Node:
    scale = 10.0 ** (call["decimals"] or 0)
    return apply("rint", call.node("self") * scale) / scale


@lowers("clamp")
def _clamp(call: Call) -> Node:
    x = call.node("self")
    for bound in ("min", "max"):
        if call[bound] is not None:
            x = _FORMULAS[f"clamp_{bound}"](x, call.node(bound))
    return x


@lowers("logit")
def _logit(call: Call) -> Node:
    x, eps = call.node("self"), call["eps"]
    if eps is not None:
        x = where(x < eps, eps, where(x > 1.0 - eps, 1.0 - eps, x))
    return g.log(x / (1.0 - x))


@lowers("nan_to_num")
def _nan_to_num(call: Call) -> Node:
    x, largest = call.node("self"), torch.finfo(call.subject.dtype).max
    x = where(g.equal(x, math.inf), largest if call["posinf"] is None else call["posinf"], x)
    x = where(g.equal(x, -math.inf), -largest if call["neginf"] is None else call["neginf"], x)
    return where(apply("ne", x, x), call["nan"] or 0.0, x)


@lowers("gelu")
def _gelu(call: Call) -> Node:
    x = call.node("self")
    if call["approximate"] == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * g.square(x))
        return 0.5 * x * (1.0 + apply("tanh", inner))
    return 0.5 * x * apply("erfc", x * -math.sqrt(0.5))


@lowers("log_sigmoid_forward")
def _log_sigmoid(call: Call) -> tuple[Node, None]:
    return -g.softplus(-call.node("self")), None


@lowers("mvlgamma")
def _mvlgamma(call: Call) -> Node:
    x, order = call.node("self"), call["p"]
    terms = [apply("lgamma", x - k / 2) for k in range(order)]
    return g.add_all(terms) + order * (order - 1) / 4 * math.log(math.pi)


def _reduced_loss(call: Call, loss: Node) -> Node:
    if call["weight"] is not None:
        loss = loss * call.node("weight")
    return (loss, g.total(loss) / loss.size, g.total(loss))[call["reduction"]]


@lowers("mse_loss")
def _mse_loss(call: Call) -> Node:
    return _reduced_loss(call, g.square(call.node("self") - call.node("target")))


@lowers("binary_cross_entropy_with_logits")
def _binary_cross_entropy(call: Call) -> Node:
    x, y = call.node("self"), call.node("target")
    data = y.args[0] if y.op == "expand" else y
    if call["pos_weight"] is not None:
        loss = (1.0 - y) * x + (1.0 + (call.node("pos_weight") - 1.0) * y) * g.softplus(-x)
    elif data.op == "const" and np.all((data.attr == 0) | (data.attr == 1)):
        loss = g.softplus((1.0 - 2.0 * y) * x)
    else:
        loss = (1.0 - y) * x + g.softplus(-x)
    return _reduced_loss(call, loss)


@lowers("_to_copy", "clone", "lift_fresh_copy")
def _copy(call: Call) -> Node:
    return call.node("self")


@lowers("copy", "fill")
def _overwrite(call: Call) -> Node:
    return g.expand(call.node("src" if "src" in call.arguments else "value"), call.subject.shape)


@lowers("zero")
def _zero(call: Call) -> Node:
    return g.expand(0.0, call.subject.shape)


@lowers("zeros_like", "ones_like", "full_like", "empty_like")
@lowers("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
def _shaped_like(call: Call) -> None:
    return None
