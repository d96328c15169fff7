"""Results for ArviZ, and predictions from them."""

from inference.results.export import check_labels, stored_params, to_arviz
from inference.results.memory import check_memory

__all__ = ["check_labels", "check_memory", "stored_params", "to_arviz"]
