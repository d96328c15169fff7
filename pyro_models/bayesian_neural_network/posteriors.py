"""Every way of giving a posterior, as one ArviZ result."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.infer import MCMC
from torch import Tensor

from inference.results import stored_params, to_arviz
from inference.variational.fitted import Fit
from inference.variational.sites import latents, record


def as_result(posterior: Any, arguments: tuple, draws: int, params: dict[str, Tensor]) -> Any:
    """A fit or a guide is run ``draws`` times on ``arguments``; other posteriors keep their draws.

    Draws that come from elsewhere, and so carry no parameters, are given ``params``.
    """
    if isinstance(posterior, Fit):
        return posterior.sample(*arguments, draws=draws)
    if hasattr(posterior, "posterior"):
        if stored_params(posterior):
            return posterior
        arrays = posterior.posterior.data_vars.items()
        chains = {name: array.transpose("chain", "draw", ...).values for name, array in arrays}
        return to_arviz({"posterior": chains}, params=params)
    if isinstance(posterior, MCMC):
        posterior = posterior.get_samples()
    elif callable(posterior):
        posterior = _draw_from_guide(posterior, arguments, draws)
    if not isinstance(posterior, Mapping) or not posterior:
        raise TypeError(
            "posterior must be an ArviZ result, a fit, a guide, Pyro's MCMC or a dict of draws by "
            f"site; got {type(posterior).__name__}."
        )
    chains = {name: values[None] for name, values in posterior.items()}
    return to_arviz({"posterior": chains}, params=params)


def _draw_from_guide(guide: Callable, arguments: tuple, draws: int) -> dict[str, Tensor]:
    runs = [latents(record(guide, arguments, {}).sites) for _ in range(draws)]
    return {name: torch.stack([run[name]["value"] for run in runs]) for name in runs[0]}
