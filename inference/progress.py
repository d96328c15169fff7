"""The progress bar: a widget in a notebook that has ipywidgets, and text anywhere else."""

import warnings

from tqdm import TqdmWarning

with warnings.catch_warnings():
    # The text bar works in a notebook too, so there is no need to ask for ipywidgets.
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm

__all__ = ["tqdm"]
