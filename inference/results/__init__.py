"""Results for ArviZ, and predictions from them."""

from inference.results.arviz_loading import load_arviz
from inference.results.export import check_labels, stored_params, to_arviz
from inference.results.memory import check_memory
from inference.results.prediction import log_likelihood, predict, prior_predictive

__all__ = [
    "check_labels",
    "check_memory",
    "load_arviz",
    "log_likelihood",
    "predict",
    "prior_predictive",
    "stored_params",
    "to_arviz",
]
