"""The record through which Python and the native sampler share one chain."""

from typing import Any

import numpy as np

Record = Any  # one element of dtype CHAIN; Numba passes it by reference

# What a density returns, and how a run of iterations ends.
DONE, GUARD_FAILED, STOPPED = 0, 1, 2

DIAGONAL, LOW_RANK, DENSE = 0, 1, 2
METRIC_NAMES = ("diagonal", "low-rank", "dense")

# A trajectory holds its start, two ends and proposal, a candidate and a new point.
POINT_SLOTS = 6

# Low-rank directions are applied this many at a time.
DIRECTION_BLOCK = 4

# The columns of a row of statistics, under ArviZ's names.
STATISTICS = {
    "lp": np.float64,
    "energy": np.float64,
    "energy_error": np.float64,
    "acceptance_rate": np.float64,
    "step_size": np.float64,
    "tree_depth": np.int64,
    "n_steps": np.int64,
    "diverging": np.bool_,
}
STATISTIC_COUNT = len(STATISTICS)

# Addresses of arrays of doubles. A vector takes `width` of them.
_ADDRESSES = [
    "workspace",  # the density's own
    "value",  # where the density writes its value
    "points",  # POINT_SLOTS pairs of position and gradient
    "momenta",  # four vectors for each level of the tree
    "vectors",  # half-step momenta of the two ends, then scratch
    "ones",
    "scale",  # the metric's diagonal part
    "basis",  # its directions, or its dense matrix
    "weights",  # stretch - 1 for each direction
    "history",  # a ring of `capacity` pairs of position and gradient
    "fit_space",  # scratch for fitting the metric
    "draws",  # output, `size` doubles a row
    "statistics",  # output
]
_INTEGERS = [
    "density",  # address of the C function
    "fallback",  # address of the one to call where a guard fails
    "size",
    "width",  # size, padded
    "max_depth",
    "warmup",
    "iteration",
    "first_stored",  # the iteration that row 0 of the output belongs to
    "stop",  # set by another thread
    "slot",  # which of `points` is the current state
    "near_slot",  # and which are the ends of the last trajectory
    "far_slot",
    "metric",
    "rank",
    "capacity",
    "recorded",  # points written to `history`
    "recorded_at_height",
    "age",  # iterations since the log density last reached a new height
    "since_fit",  # iterations
    "subspace",  # dimension in which the metric's directions were last sought
    "max_subspace",
    "warmup_steps",
    "tree_depth",
    "n_steps",
    "diverging",
]
_REALS = [
    "lp",
    "energy",
    "energy_error",
    "acceptance_rate",
    "step_size",
    "target_accept",
    "gradient_cost",  # rough processor cycles, from sizes alone
    "typical_steps",
    "reversals",  # how often the step size has changed course
    "last_miss",
    "height",  # the log density at which the chain's age was last reset
    "next_fit_steps",  # warm-up steps that must be spent before the next fit
    "caution",  # shrinks the tolerated rejection rate after divergences
]
RANDOM_WORDS = ["random_a", "random_b", "random_c", "random_count"]

CHAIN = np.dtype(
    [(name, np.int64) for name in _ADDRESSES + _INTEGERS]
    + [(name, np.float64) for name in _REALS]
    + [(name, np.uint64) for name in RANDOM_WORDS],
    align=True,
)
