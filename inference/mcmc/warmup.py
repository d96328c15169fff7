"""Warm-up: what each iteration does, and how the step size follows the acceptance rate."""

import functools
import math

import numpy as np

from inference.mcmc.layout import Record
from inference.mcmc.leapfrog import point
from inference.mcmc.metric import fit_metric
from inference.mcmc.simd import doubles, inlined, native, offset, set_multiple

# The columns of a schedule.
_DEPTH_CAP, _RECORD, _FIT_COUNT, _COLUMNS = range(4)

_UNCAPPED = 64


@functools.lru_cache(maxsize=8)
def schedule(warmup: int, max_window: int) -> tuple[np.ndarray, int]:
    """One row for each iteration, and the most draws that any fit of the metric reads.

    The metric is refitted at geometrically growing intervals from the later part of the draws so
    far. The last iterations tune the step size alone.
    """
    rows = np.zeros((warmup, _COLUMNS))
    iteration = np.arange(warmup)
    last_fit = warmup - min(max(warmup // 10, 25), warmup // 2)
    rows[:, _DEPTH_CAP] = _UNCAPPED
    stride = np.maximum(1, np.ceil(0.6 * iteration / max_window))
    rows[:, _RECORD] = (iteration % stride == 0) & (iteration < last_fit)
    recorded = np.cumsum(rows[:, _RECORD])
    end = last_fit
    while end >= 5:
        rows[end - 1, _FIT_COUNT] = min(
            recorded[end - 1] - recorded[int(0.4 * end) - 1], max_window
        )
        end = int(end / 1.5)
    return rows, max(1, int(rows[:, _FIT_COUNT].max(initial=0)))


@inlined
def depth_cap(chain: Record) -> int:
    return min(
        chain.max_depth, int(doubles(chain.schedule)[chain.iteration * _COLUMNS + _DEPTH_CAP])
    )


@native
def adapt(chain: Record) -> None:
    """Tune the chain after a warm-up transition.

    The log step size follows a Robbins-Monro recursion whose gain falls only when it changes
    course (Kesten 1958). It crosses orders of magnitude in a few iterations, and then settles
    where the mean acceptance rate is the target.
    """
    plan = offset(doubles(chain.schedule), chain.iteration * _COLUMNS)
    chain.warmup_steps += chain.n_steps
    chain.typical_steps += 0.1 * (chain.n_steps - chain.typical_steps)

    miss = chain.acceptance_rate - chain.target_accept
    chain.reversals += miss * chain.last_miss < 0.0
    chain.last_miss = miss
    step_size = chain.step_size * math.exp(2.0 * miss / (1.0 + chain.reversals))
    chain.step_size = min(max(step_size, 1e-100), 1e100)

    if plan[_RECORD]:
        pair = 2 * chain.width
        entry = offset(doubles(chain.history), chain.recorded % chain.capacity * pair)
        set_multiple(entry, 1.0, point(chain, chain.slot), pair)
        chain.recorded += 1
    if plan[_FIT_COUNT]:
        fit_metric(chain, int(plan[_FIT_COUNT]))
        chain.reversals = min(0.25 * chain.reversals, 3.0)
