"""A network as a Pyro program."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.ops.indexing import Vindex
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from pyro_models.arrays import as_float_tensor
from pyro_models.bayesian_network.enumeration_axes import Axes
from pyro_models.bayesian_network.evidence import MISSING, Evidence, encode, variable_numbers
from pyro_models.bayesian_network.variables import NetworkError, Variable

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork

_ROW_ROUNDING = 1e-4


def run(
    network: "BayesianNetwork", evidence: Any, prefix: str, tables: Mapping[str, Any]
) -> Mapping[str, Tensor]:
    """Sample every variable after its parents; see ``BayesianNetwork.model``."""
    layout = network.layout
    if isinstance(evidence, Tensor):
        raise NetworkError(
            "The evidence is a tensor, which has no names. Inference turns a table among a model's "
            "arguments into one, so bind the table first: functools.partial(model, table)."
        )
    known = encode(layout, evidence)
    variable_numbers(layout, list(tables))
    _refuse_impossible(network, known, tables)
    given = {name: _given_logits(network[name], table) for name, table in tables.items()}
    device = next((logits.device for logits in given.values()), None)
    columns = {layout.names[n]: c for n, c in zip(known.columns, known.codes.T, strict=True)}
    axes = Axes({name: network[name].parents for name in layout.names})
    values: dict[str, Tensor] = {}
    with ExitStack() as stack:
        shape: list[int] = []
        if known.labels is not None:
            plate = _row_plate(network, prefix, len(known.codes))
            stack.enter_context(plate)
            assert plate.dim is not None
            shape = [-1, *[1] * (-1 - plate.dim)]
        for name in layout.names:
            variable = network[name]
            logits = given[name] if name in given else _own_logits(variable, device)
            if variable.parents:
                logits = Vindex(logits)[(..., *(values[p] for p in variable.parents), slice(None))]
            codes = columns.get(name, np.array([MISSING]))
            values[name] = _sample(variable, prefix + name, logits, codes, shape, axes)
    return axes.values({name: values[name] for name in network})


def _row_plate(network: "BayesianNetwork", prefix: str, rows: int) -> pyro.plate:
    if not rows:
        raise NetworkError("The table of evidence has no rows. Pass None for no evidence.")
    name = "rows"
    while name in network:
        name += "_"
    return pyro.plate(prefix + name, rows)


def _own_logits(variable: Variable, device: torch.device | None) -> Tensor:
    """The logarithm comes before the cast, as float32 holds log(1e-60) but not 1e-60."""
    with np.errstate(divide="ignore"):
        logits = np.log(variable.table)
    return torch.as_tensor(logits, dtype=torch.get_default_dtype(), device=device)


def _given_logits(variable: Variable, table: Any) -> Tensor:
    if not isinstance(table, Tensor):
        table = torch.tensor(np.asarray(table, float))
    table, shape = as_float_tensor(table), variable.table.shape
    if table.shape[-len(shape) :] != shape:
        raise NetworkError(
            f"The table given for {variable.name!r} has shape {tuple(table.shape)}. It must end in "
            f"{shape}: an axis for each of the parents {variable.parents}, then one for the states."
        )
    try:
        # Torch's own check compiles to native code and follows Pyro's validation switch.
        dist.Bernoulli(probs=table)
        dist.Bernoulli(probs=(table.sum(-1) - 1).abs() / _ROW_ROUNDING)
    except ValueError as error:
        error.add_note(f"Each row of the table of {variable.name!r} must be probabilities.")
        raise
    # Categorical(probs=) would score a zero as 1e-7, and log(0) has a NaN gradient.
    possible = table != 0
    logits = torch.where(possible, torch.where(possible, table, 1.0).log(), -math.inf)
    return logits.to(torch.get_default_dtype())


def _sample(
    variable: Variable, site: str, logits: Tensor, codes: np.ndarray, shape: list[int], axes: Axes
) -> Tensor:
    """One variable's value, given its column of ``codes`` that has ``shape`` in the plate."""

    def sample(name: str, obs: Tensor | None = None) -> Tensor:
        value = pyro.sample(name, dist.Categorical(logits=logits), obs=obs, infer=axes.infer(key))
        value = _state_numbers(variable, name, value, logits.device)
        axes.note(key, name, value)
        return value

    key, seen = variable.name, codes != MISSING
    if not seen.any():
        return sample(site)
    data = torch.as_tensor(np.where(seen, codes, 0).reshape(shape), device=logits.device)
    if seen.all():
        return sample(site, data)
    if any(isinstance(h, ConditionMessenger) and site in h.data for h in _PYRO_STACK):
        raise NetworkError(f"{site!r} is both conditioned and a column of evidence. Give it once.")
    # The sites of pyro.sample(obs_mask=), which would drop the settings in `infer`.
    mask: Any = torch.as_tensor(seen.reshape(shape), device=logits.device)
    with poutine.mask(mask=mask):
        observed = sample(f"{site}_observed", data)
    with poutine.mask(mask=~mask):
        unobserved = sample(f"{site}_unobserved")
    merged = torch.where(mask, observed, unobserved)
    value = pyro.deterministic(site, merged)
    value = _state_numbers(variable, site, value, logits.device)
    if value.dim() < merged.dim():  # replaced by poutine.do
        axes.ids.pop(key, None)
    return value


def _state_numbers(variable: Variable, site: str, value: Any, device: torch.device) -> Tensor:
    """Refuse a value from ``condition`` or ``do`` that is no state: -1 would index the last."""
    size = len(variable.states)
    try:
        codes = value if isinstance(value, Tensor) else torch.as_tensor(value, device=device)
        fractional = codes.is_floating_point() and bool((codes % 1 != 0).any())
        if not fractional and codes.dtype != torch.bool:
            codes = codes.long()
            # Unlike a comparison, this needs no Python branch, so it compiles and vectorises.
            torch.arange(size, device=device).index_select(0, codes.reshape(-1))
            return codes
    except (IndexError, RuntimeError, TypeError, ValueError):
        pass
    raise NetworkError(
        f"Site {site!r} was given {value!r:.80}, but takes state numbers from 0 to {size - 1}. "
        "Pass states by name, and rows with missing cells, as the model's evidence."
    )


def _refuse_impossible(
    network: "BayesianNetwork", known: Evidence, tables: Mapping[str, Any]
) -> None:
    """Refuse evidence that is impossible whatever the replaced ``tables`` hold."""
    layout = network.layout
    replaced = [layout.index[str(name)] for name in tables]
    if not known.columns.size or np.delete(layout.arrays.positive, replaced).all():
        return
    if replaced:
        members = {name: network[name] for name in network}
        for name in tables:
            old = members[name]
            members[name] = replace(old, table=np.full(old.table.shape, 1 / len(old.states)))
        network = type(network)(members.values())
    network._exact.refuse_impossible(known)
