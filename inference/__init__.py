"""Inference for any Pyro program: compiled NUTS, variational fits and prediction."""

from typing import TYPE_CHECKING, Any

from inference import collector

if TYPE_CHECKING:
    from inference.mcmc import NUTS, ConvergenceWarning, FallbackWarning, sample
    from inference.program import ModelError, make_log_joint_fn
    from inference.results import log_likelihood, predict, prior_predictive
    from inference.variational import ELBO, IWAE, combine_guides, fit, load

__all__ = [
    "ELBO",
    "IWAE",
    "NUTS",
    "ConvergenceWarning",
    "FallbackWarning",
    "ModelError",
    "combine_guides",
    "fit",
    "load",
    "log_likelihood",
    "make_log_joint_fn",
    "predict",
    "prior_predictive",
    "sample",
]

# Each engine is imported on first use, so that a variational fit never pays for Numba.
_SUBPACKAGES = {
    "mcmc": ("NUTS", "ConvergenceWarning", "FallbackWarning", "sample"),
    "program": ("ModelError", "make_log_joint_fn"),
    "results": ("log_likelihood", "predict", "prior_predictive"),
    "variational": ("ELBO", "IWAE", "combine_guides", "fit", "load"),
}


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for subpackage, names in _SUBPACKAGES.items():
            if name in names:
                return getattr(collector.load(f"inference.{subpackage}"), name)
        raise AttributeError(f"module 'inference' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
