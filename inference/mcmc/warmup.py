"""Warm-up: how long trajectories are, when the metric is refitted, and the step size.

Three stages follow each other, and the chain's own progress sets their pace:

1. While the log density still climbs, trajectories are capped and the metric is refitted often,
   from the last few draws. Each new height resets the chain's *age*.
2. With age, fits grow rarer and read more draws. Full trajectories grow rarer too. The iterations
   between them take one leapfrog step, which renews the energy at the price of one gradient.
3. In the last tenth the metric is fixed, and full trajectories tune the step size alone.
"""

import math

from inference.mcmc.layout import POINT_SLOTS, Record
from inference.mcmc.leapfrog import point
from inference.mcmc.metric import fit_metric, steps_per_fit
from inference.mcmc.simd import doubles, inlined, native, offset, set_multiple

_SETTLED_AGE = 50
_LONGEST_PERIOD = 5  # iterations from one full trajectory to the next
_FIRST_DEPTH, _ITERATIONS_PER_DEPTH = 5, 25
_FEWEST_DRAWS, _CLIMBING_DRAWS = 5, 24  # that a fit reads
_LONG_TRAJECTORY = 31  # steps

# A settled chain that diverges, or rejects nearly a whole trajectory, has met a region too curved
# for its step size. Each time, it tolerates fewer rejections: a target of 0.8 may rise to 0.95.
_STUCK_ACCEPTANCE = 0.03
_CAUTION_FACTOR, _MOST_CAUTION = 0.7, 0.25


@inlined
def _last_stage(chain: Record) -> int:
    """The iteration at which the last stage begins."""
    return chain.warmup - min(max(chain.warmup // 10, 40), chain.warmup >> 1)


@native
def _is_full(chain: Record) -> bool:
    period = min(1 + chain.age // max(chain.warmup // 20, _SETTLED_AGE), _LONGEST_PERIOD)
    return chain.iteration % period == 0 or chain.iteration >= _last_stage(chain)


@inlined
def depth_cap(chain: Record) -> int:
    """The greatest tree depth for the chain's next iteration."""
    if chain.iteration >= _last_stage(chain):
        return chain.max_depth
    if not _is_full(chain):
        return 1
    return min(chain.max_depth, _FIRST_DEPTH + chain.iteration // _ITERATIONS_PER_DEPTH)


@inlined
def _tune_step_size(chain: Record) -> None:
    """A Robbins-Monro step whose gain falls only when it changes course (Kesten 1958).

    It crosses orders of magnitude in a few iterations, and then settles where the mean acceptance
    rate is the target.
    """
    is_tuned = chain.age > _SETTLED_AGE and chain.reversals > 4
    if is_tuned and (chain.diverging or chain.acceptance_rate < _STUCK_ACCEPTANCE):
        chain.caution = max(chain.caution * _CAUTION_FACTOR, _MOST_CAUTION)
    miss = (1.0 - chain.target_accept) * chain.caution - (1.0 - chain.acceptance_rate)
    chain.reversals += miss * chain.last_miss < 0.0
    chain.last_miss = miss
    step_size = chain.step_size * math.exp(2.0 * miss / (1.0 + chain.reversals))
    chain.step_size = min(max(step_size, 1e-100), 1e100)


@inlined
def _record_trajectory(chain: Record) -> None:
    """Keep the new draw for later fits.

    A dense metric needs more points than dimensions, and trajectories stay long until it has
    them. So while points are scarce, a long and accurate trajectory also gives its two ends.
    """
    is_scarce = chain.recorded - chain.recorded_at_height < 4 * chain.size
    with_ends = is_scarce and chain.n_steps >= _LONG_TRAJECTORY and chain.acceptance_rate > 0.7
    pair = 2 * chain.width
    for slot in range(POINT_SLOTS):
        is_end = slot == chain.near_slot or slot == chain.far_slot
        if slot == chain.slot or (with_ends and is_end):
            entry = offset(doubles(chain.history), chain.recorded % chain.capacity * pair)
            set_multiple(entry, 1.0, point(chain, slot), pair)
            chain.recorded += 1


@inlined
def _refit_if_due(chain: Record, iterations_left: int) -> None:
    chain.since_fit += 1
    wait = max(_FEWEST_DRAWS + 1.0, 0.6 * chain.age)
    is_due = wait <= min(chain.since_fit, 2 * iterations_left)
    is_earned = chain.warmup_steps >= chain.next_fit_steps
    if chain.recorded < _FEWEST_DRAWS or not (iterations_left == 0 or (is_due and is_earned)):
        return
    at_this_height = int(0.85 * (chain.recorded - chain.recorded_at_height))
    latest = min((chain.recorded + 3) >> 1, max(_CLIMBING_DRAWS, 2 * chain.max_subspace))
    count = min(max(at_this_height, latest), chain.capacity)
    fit_metric(chain, count)
    chain.since_fit = 0
    # Fits take at most about a third of the warm-up's work.
    chain.next_fit_steps = chain.warmup_steps + 2.0 * steps_per_fit(chain, chain.subspace, count)
    chain.reversals = min(0.25 * chain.reversals, 3.0)


@native
def adapt(chain: Record) -> None:
    """Tune the chain after a warm-up transition."""
    chain.warmup_steps += chain.n_steps
    is_full = _is_full(chain)
    if is_full:
        chain.typical_steps += 0.1 * (chain.n_steps - chain.typical_steps)
        _tune_step_size(chain)
    iterations_left = _last_stage(chain) - 1 - chain.iteration
    if iterations_left < 0:
        return

    chain.age += 1
    # A normal posterior's log density has a standard deviation of sqrt(size / 2).
    if chain.iteration == 0 or chain.lp > chain.height + 2.0 + math.sqrt(chain.size):
        chain.height, chain.age, chain.recorded_at_height = chain.lp, 0, chain.recorded
    if is_full:
        _record_trajectory(chain)
    _refit_if_due(chain, iterations_left)
