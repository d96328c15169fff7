"""Make Pyro's ``TraceEnum_ELBO`` sum the model's discrete latents out in logarithms.

Its own sums leave log space, where they clip the gradient of a total below 1e-7.
"""

import copy
import math
from functools import partial
from typing import Any

import torch
from pyro.infer.traceenum_elbo import _compute_model_factors
from pyro.ops import packed
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.einsum.util import Tensordot
from pyro.ops.rings import LogRing
from torch import Tensor

# logsumexp of nothing but minus infinities has a NaN gradient.
_FLOOR = -1e30


def with_exact_sums(objective: Any) -> Any:
    """A copy of a ``TraceEnum_ELBO`` whose model traces arrive already summed."""
    exact = copy.copy(objective)
    exact._get_trace = partial(_summed_traces, type(objective)._get_trace.__get__(exact))
    return exact


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The logarithm of ``torch.einsum`` of exponentials."""
    inputs, output = equation.split("->")
    summed = sorted(set(inputs) - {",", *output})
    axes, aligned = [*summed, *output], []
    for own, operand in zip(inputs.split(","), operands, strict=True):
        operand = operand.permute([own.index(axis) for axis in axes if axis in own])
        aligned.append(operand[tuple(slice(None) if axis in own else None for axis in axes)])
    joint = sum(aligned[1:], aligned[0])
    if not summed:
        return joint
    total = joint.clamp(min=_FLOOR).logsumexp(list(range(len(summed))))
    return torch.where(total < _FLOOR / 2, -math.inf, total)


# With these, this module is a backend of opt_einsum.
tensordot, transpose = Tensordot(einsum), torch.permute


class _Ring(LogRing):
    _backend = __name__


def _summed_traces(get_trace: Any, *args: Any) -> tuple[Any, Any]:
    model, guide = get_trace(*args)
    costs, factors, _, summed, scale = _compute_model_factors(model, guide)
    if not factors:
        return model, guide
    for plates, terms in contract_tensor_tree(factors, summed, ring=_Ring()).items():
        costs.setdefault(plates, []).extend(packed.scale_and_mask(t, scale=scale) for t in terms)
    frames = {}
    for name, site in list(model.nodes.items()):
        if site["type"] == "sample":
            stack = site["cond_indep_stack"]
            frames.update({model.plate_to_symbol[f.name]: f for f in stack if f.vectorized})
            model.remove_node(name)
    for plates, terms in costs.items():
        for term in terms:
            model.add_node(
                f"_term_{len(model.nodes)}",
                type="sample",
                infer={},
                cond_indep_stack=[frames[plate] for plate in plates],
                packed={"log_prob": term},
            )
    return model, guide
