"""Models from tutorials and posteriordb, written as Pyro's users write them.

They measure how general the compiler is, so none may be rewritten to suit it.
"""

from . import discrete, hierarchical, multivariate, regression, series
from .registry import EXAMPLES, Example

__all__ = [
    "EXAMPLES",
    "Example",
    "discrete",
    "hierarchical",
    "multivariate",
    "regression",
    "series",
]
