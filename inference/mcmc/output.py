"""From unconstrained draws to the arrays of a result."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from inference.compiler import Unsupported, compile_function
from inference.mcmc.layout import STATISTICS
from inference.mcmc.state import Run
from inference.program import PYRO_LOCK, Potential, check_names, map_draws
from inference.results import check_memory

Arrays = dict[str, np.ndarray]

_SMALL_LIKELIHOOD = 10_000_000  # numbers, over all draws
_WORTH_COMPILING = 2**27  # bytes of intermediates; below this, batched torch is done sooner


def finished_draws(runs: Sequence[Run]) -> tuple[np.ndarray, Arrays]:
    """(chain, draw, size) positions and (chain, draw) statistics.

    Of an interrupted run this keeps the chains and the common length that give the most draws.
    """
    lengths = [len(run.draws) for run in runs]
    count = max(sorted(lengths), key=lambda n: n * sum(length >= n for length in lengths))
    kept = [run for run in runs if len(run.draws) >= count]
    table = np.stack([run.statistics[:count] for run in kept])
    statistics: Arrays = {
        name: table[..., column].astype(dtype)
        for column, (name, dtype) in enumerate(STATISTICS.items())
    }
    return np.stack([run.draws[:count] for run in kept]), statistics


class Output:
    """Decides what a result holds, and refuses before sampling if that cannot fit in memory."""

    def __init__(
        self,
        potential: Potential,
        keep: Iterable[str] | str | None,
        log_likelihood: bool | Literal["auto"],
        total_draws: int,
    ) -> None:
        self._potential, sites = potential, potential.sites
        names = potential.inspection.names("latent", "deterministic")
        if keep is not None:
            keep = check_names(keep, names, "keep")
            if not keep:
                raise ValueError("keep is empty. Name at least one site, or leave it out.")
        self._names = [name for name in names if keep is None or name in keep]
        shapes = {name: sites[name].shape for name in self._names}
        shapes["the chains' own draws"] = (2, potential.size + len(STATISTICS))

        if log_likelihood not in ("auto", True, False):
            raise ValueError(
                f"log_likelihood must be True, False or 'auto', not {log_likelihood!r}."
            )
        observed = {
            f"log-likelihood of {name}": site.batch_shape
            for name, site in sites.items()
            if site.has_likelihood
        }
        if log_likelihood == "auto":
            log_likelihood = (
                sum(map(math.prod, observed.values())) * total_draws <= _SMALL_LIKELIHOOD
            )
        self._with_likelihood = bool(log_likelihood and (observed or potential.inspection.branches))
        check_memory(shapes | (observed if self._with_likelihood else {}), total_draws)

    def groups(self, positions: np.ndarray, seed: int) -> dict[str, Arrays]:
        """The posterior and log-likelihood, each array (chain, draw, *site shape)."""
        potential = self._potential
        rows = positions.reshape(math.prod(positions.shape[:2]), potential.size)
        discrete = {name for name in self._names if potential.sites[name].follows_discrete}
        continuous = [name for name in self._names if name not in discrete]

        def kept_values(position: Tensor) -> dict[str, Tensor]:
            values = potential.site_values(position)
            return {name: values[name] for name in continuous}

        values = self._map(kept_values, rows) if continuous else {}
        if discrete:
            values |= potential.draw_discrete(rows, seed)
        groups = {"posterior": {name: values[name] for name in self._names}}
        if self._with_likelihood:
            groups["log_likelihood"] = potential.inspection.with_all_branches(
                lambda: self._map(potential.pointwise_log_likelihood, rows)
            )
        return {
            group: {
                name: x.reshape(positions.shape[:2] + x.shape[1:]) for name, x in arrays.items()
            }
            for group, arrays in groups.items()
        }

    def _map(self, function: Callable[[Tensor], dict[str, Tensor]], rows: np.ndarray) -> Arrays:
        inspection = self._potential.inspection
        positions = torch.from_numpy(rows).to(self._potential.device)
        if inspection.branches or inspection.bytes_per_run * len(rows) > _WORTH_COMPILING:
            with contextlib.suppress(Unsupported), PYRO_LOCK:
                return compile_function(function, positions[0].clone()).map(rows)
        return map_draws(function, [positions], bytes_per_draw=inspection.bytes_per_run)
