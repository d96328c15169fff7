"""Sum discrete variables out of a product of factors, and draw them again.

Tensor variable elimination (Obermeyer et al. 2019, arXiv 1902.03210): variables in the most
plates go first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from inference.program.elimination_order import Variable, elimination_order
from inference.program.errors import ModelError

_LARGEST_TABLE = 2**28
# Stands in for log 0 where log factors are subtracted from each other.
_LOG_ZERO = -1e5
# logsumexp of nothing but minus infinities, as for an unreachable state, has a NaN gradient.
_FLOOR = -1e100


@dataclass(frozen=True, eq=False)
class Factor:
    """Log weights with one leading axis for each of `variables`, then the batch axes."""

    site: str
    variables: tuple[str, ...]
    table: Tensor


class Elimination:
    """One sweep over `factors`; `terms` holds scalars that add up to the log of the total."""

    def __init__(self, variables: Mapping[str, Variable], factors: Sequence[Factor]) -> None:
        self.variables = variables
        scopes = tuple(factor.variables for factor in factors)
        self.order = elimination_order(tuple(variables.values()), scopes)
        self.rank = {name: rank for rank, name in enumerate(self.order)}
        self.terms: list[Tensor] = []
        self.joints: dict[str, Factor] = {}

        buckets: dict[str, list[Factor]] = {name: [] for name in self.order}
        for factor in factors:
            buckets[min(factor.variables, key=self.rank.__getitem__)].append(factor)
        for name in self.order:
            joint = self.joints[name] = self._join(variables[name], buckets.pop(name))
            summed = torch.logsumexp(joint.table.clamp(min=_FLOOR), 0)
            if len(joint.variables) == 1:
                total = summed.sum()
                self.terms.append(torch.where(total < _FLOOR / 2, -math.inf, total))
            else:
                buckets[joint.variables[1]].append(Factor(name, joint.variables[1:], summed))

    def _join(self, variable: Variable, factors: list[Factor]) -> Factor:
        names = {name for factor in factors for name in factor.variables}
        scope = tuple(sorted(names, key=self.rank.__getitem__))
        for other in (self.variables[name] for name in scope[1:]):
            if any(
                n not in (1, m)
                for n, m in zip(other.batch_shape, variable.batch_shape, strict=True)
            ):
                raise ModelError(
                    f"Discrete sites {variable.name!r} and {other.name!r} lie in different plates "
                    "but affect the same site, so they cannot be summed out exactly. Make one of "
                    "them continuous."
                )
        size = math.prod(self.variables[name].states for name in scope)
        if size * math.prod(variable.batch_shape) > _LARGEST_TABLE:
            raise ModelError(
                f"Summing out {variable.name!r} needs a table over {len(scope)} discrete sites, "
                f"with {size:.3g} combinations of states. Make some of them continuous."
            )
        total = None
        for factor in factors:
            table = self._align(factor, scope)
            batch_shape = table.shape[len(scope) :]
            pairs = list(enumerate(zip(batch_shape, variable.batch_shape, strict=True), len(scope)))
            if any(own > 1 and size != own for _, (size, own) in pairs):
                raise ModelError(
                    f"Site {factor.site!r} depends on the discrete site {variable.name!r} from "
                    "outside its plate, so that site cannot be summed out one element at a time. "
                    "Use it only elementwise, inside its plate."
                )
            shared = [axis for axis, (size, own) in pairs if size > own]
            if shared:
                table = table.sum(shared, keepdim=True)
            total = table if total is None else total + table
        assert total is not None
        return Factor(variable.name, scope, total)

    @staticmethod
    def _align(factor: Factor, scope: tuple[str, ...]) -> Tensor:
        """The factor's table with one leading axis for each variable in `scope`."""
        table, count = factor.table, len(factor.variables)
        if factor.variables == scope:
            return table
        axes = [factor.variables.index(name) for name in scope if name in factor.variables]
        sizes = dict(zip(factor.variables, table.shape, strict=False))
        shape = [sizes.get(name, 1) for name in scope] + list(table.shape[count:])
        return table.permute(*axes, *range(count, table.dim())).reshape(shape)

    def totals(self) -> dict[str, Tensor]:
        """The log total of each connected part by batch entry, under its last variable's name."""
        sums = {
            name: joint.table.clamp(min=_FLOOR).logsumexp(0)
            for name, joint in self.joints.items()
            if len(joint.variables) == 1
        }
        return {name: torch.where(s < _FLOOR / 2, -math.inf, s) for name, s in sums.items()}

    def draw(self, uniforms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """States from the joint posterior, by inverse CDF from uniforms of each batch shape."""
        states: dict[str, Tensor] = {}
        for name in reversed(self.order):
            joint = self.joints[name]
            logits = joint.table
            for other in joint.variables[1:]:
                logits = _select(logits, 1, states[other])
            cumulative = logits.softmax(0).cumsum(0)
            states[name] = (cumulative[:-1] <= uniforms[name] * cumulative[-1]).sum(0)
        return states

    def leave_one_out(self, factors: Sequence[Factor]) -> dict[str, Tensor]:
        """For each batch entry f of each factor, log E[f] under the posterior without it.

        That is -log E[1 / f] under the full posterior. All tables must be finite.
        """
        beliefs: dict[str, Factor] = {}
        for name in reversed(self.order):
            joint = self.joints[name]
            table = joint.table.log_softmax(0)
            if len(joint.variables) > 1:
                parent = beliefs[joint.variables[1]]
                kept = tuple(v for v in parent.variables if v in joint.variables)
                dropped = [i for i, v in enumerate(parent.variables) if v not in kept]
                marginal = parent.table.logsumexp(dropped) if dropped else parent.table
                table = table + self._align(Factor(name, kept, marginal), joint.variables)
            beliefs[name] = Factor(name, joint.variables, table)
        results = {}
        for factor in factors:
            belief = beliefs[min(factor.variables, key=self.rank.__getitem__)]
            without = belief.table - self._align(factor, belief.variables)
            results[factor.site] = -without.logsumexp(list(range(len(belief.variables))))
        return results


def finite(factor: Factor) -> Factor:
    """The factor with a very small weight in place of zero."""
    table = torch.where(factor.table == -math.inf, _LOG_ZERO, factor.table)
    return Factor(factor.site, factor.variables, table)


def evaluate(factor: Factor, states: Mapping[str, Tensor]) -> Tensor:
    """The factor's log weights at the given states."""
    table = factor.table
    for name in factor.variables:
        table = _select(table, 0, states[name])
    return table


def _select(table: Tensor, axis: int, states: Tensor) -> Tensor:
    """Index `axis` of `table` by `states`, whose axes line up with the table's batch axes."""
    shape = list(broadcast_shape(table.shape, states.shape))
    table = table.expand(shape)
    shape[axis] = 1
    return table.gather(axis, states.expand(shape)).squeeze(axis)
