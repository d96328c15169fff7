"""One adapter for each sampler. A module is imported only where its library is installed.

Each module has ``prepare(model, cores)``, which does the compilation that runs can share and
returns a ``Sampler``.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

TARGET_ACCEPT = 0.8
# NumPyro and Stan leave the metric to the user, and an expert picks a dense one for these.
DENSE_METRIC_MODELS = ("diamonds", "gauss_mix", "garch", "ar_k", "gp_poisson", "hmm", "wells")


class Plan(NamedTuple):
    """``chains`` chains, each with ``iterations`` of warm-up and as many draws."""

    chains: int
    iterations: int


FULL_PLAN = Plan(chains=4, iterations=1000)


class Run(NamedTuple):
    """Draws by variable, each (chain, draw, ...), taken from the sampler's ArviZ result.

    ``sampling_seconds`` includes warm-up, but neither compilation nor the conversion to ArviZ.
    """

    draws: Mapping[str, Any]
    sampling_seconds: float
    divergences: int
    remark: str = ""


# Takes the engine's name, the plan and a seed.
Sampler = Callable[[str, Plan, int], Run]
