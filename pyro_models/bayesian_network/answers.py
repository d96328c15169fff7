"""Labelling results: dicts for one case, and pandas objects for a table of cases."""

import itertools
import math
from typing import Any

import numpy as np

from pyro_models.bayesian_network.evidence import Evidence
from pyro_models.bayesian_network.layout import Layout
from pyro_models.bayesian_network.variables import NetworkError


def marginals(layout: Layout, evidence: Evidence, targets: list[int], values: np.ndarray) -> Any:
    """``values`` holds the targets' marginals side by side, ``(rows, total states)``."""
    if evidence.labels is None:
        stream = iter(values[0].tolist())
        return {layout.names[t]: dict(zip(layout.states[t], stream)) for t in targets}  # noqa: B905
    import pandas as pd

    names = [layout.names[target] for target in targets for _ in layout.states[target]]
    labels = [state for target in targets for state in layout.states[target]]
    # Levels in order of appearance keep the codes sorted, so that pandas' lookups stay quick.
    codes, levels = zip(*(pd.factorize(np.array(x, object)) for x in (names, labels)), strict=True)
    columns = pd.MultiIndex(levels, codes, names=["variable", "state"], verify_integrity=False)
    return pd.DataFrame(values, evidence.labels, columns, copy=False)


def joint(layout: Layout, evidence: Evidence, targets: list[int], values: np.ndarray) -> Any:
    """``values`` is ``(rows, combinations)``, with the last target changing fastest."""
    states = [layout.states[target] for target in targets]
    if evidence.labels is None:
        return dict(zip(itertools.product(*states), values[0].tolist(), strict=True))
    import pandas as pd

    names = [layout.names[target] for target in targets]
    columns = pd.MultiIndex.from_product(states, names=names) if targets else [()]
    return pd.DataFrame(values, evidence.labels, columns, copy=False)


def by_row(evidence: Evidence, values: np.ndarray, name: str) -> Any:
    """One number for each case."""
    if evidence.labels is None:
        return float(values[0])
    import pandas as pd

    return pd.Series(values, evidence.labels, name=name)


def probabilities(evidence: Evidence, logs: np.ndarray) -> Any:
    """``exp(logs)``, unless that would make rare evidence look impossible."""
    if (tiny := logs[(logs < math.log(np.finfo(float).tiny)) & (logs > -math.inf)]).size:
        raise NetworkError(
            f"The evidence has a probability near 1e{tiny[0] / math.log(10):.0f}, too small for a "
            "float. Use log_probability."
        )
    return by_row(evidence, np.exp(logs), "probability")


def states(layout: Layout, evidence: Evidence, codes: np.ndarray) -> Any:
    """``codes`` holds a state number for every variable, ``(rows, variables)``."""
    if evidence.labels is None:
        row = codes[0].tolist()
        return {layout.names[v]: layout.states[v][row[v]] for v in layout.declared}
    return state_table(layout, codes, evidence.labels)


def state_table(layout: Layout, codes: np.ndarray, index: Any = None) -> Any:
    """A pandas table with a categorical column for each column of ``codes``."""
    import pandas as pd

    kinds = {states: pd.CategoricalDtype(states) for states in set(layout.states)}
    columns = {
        layout.names[v]: pd.Categorical.from_codes(
            codes[:, v], dtype=kinds[layout.states[v]], validate=False
        )
        for v in layout.declared
    }
    return pd.DataFrame(columns, pd.RangeIndex(len(codes)) if index is None else index, copy=False)
