"""Warm-up: when the metric is refitted, how long trajectories are, and the step size.

Three stages follow each other, and the chain's own progress sets their pace:

1. While the log density still climbs, trajectories are capped and the metric is refitted often
   from the last few draws. Each new height restarts the chain's *age*.
2. With age, fits grow rarer and read more draws. Full trajectories grow rarer too: the ones
   between them are cut short, which still renews the energy and spreads out the recorded draws.
3. In the last iterations the metric is fixed, and full trajectories tune the step size alone.
"""

import math
import os

from inference.mcmc.layout import Record
from inference.mcmc.leapfrog import point
from inference.mcmc.metric import fit_metric
from inference.mcmc.simd import doubles, inlined, native, offset, set_multiple


@inlined
def _last_fit(chain: Record) -> int:
    return chain.warmup - min(max(chain.warmup // int(chain.knob[0]), 40), chain.warmup >> 1)


@inlined
def _is_short(chain: Record) -> bool:
    if chain.iteration >= _last_fit(chain):
        return False
    period = min(1 + chain.age // int(chain.knob[1]), int(chain.knob[2]))
    return chain.iteration % period != 0


@inlined
def depth_cap(chain: Record) -> int:
    if _is_short(chain):
        depth = 1
        while (2 << depth) <= chain.knob[3] * chain.typical_steps:
            depth += 1
        return depth
    if chain.iteration >= _last_fit(chain):
        return chain.max_depth
    return min(chain.max_depth, int(chain.knob[4]) + chain.iteration // int(chain.knob[5]))


@native
def adapt(chain: Record) -> None:
    chain.warmup_steps += chain.n_steps
    last_fit = _last_fit(chain)
    short = _is_short(chain)
    if not short:
        chain.typical_steps += 0.1 * (chain.n_steps - chain.typical_steps)
        if chain.diverging and chain.age > 50 and chain.reversals > 4:
            chain.caution = max(chain.caution * chain.knob[6], 0.25)
        miss = chain.acceptance_rate - (1.0 - (1.0 - chain.target_accept) * chain.caution)
        chain.reversals += miss * chain.last_miss < 0.0
        chain.last_miss = miss
        step_size = chain.step_size * math.exp(chain.knob[7] * miss / (1.0 + chain.reversals))
        chain.step_size = min(max(step_size, 1e-100), 1e100)
    if chain.iteration >= last_fit:
        return

    chain.age += 1
    if chain.iteration == 0 or chain.lp > chain.height + chain.knob[8] * (2.0 + math.sqrt(chain.size)):
        chain.height, chain.age, chain.recorded_at_height = chain.lp, 0, chain.recorded
    if not short or chain.knob[12]:
        pair = 2 * chain.width
        entry = offset(doubles(chain.history), chain.recorded % chain.capacity * pair)
        set_multiple(entry, 1.0, point(chain, chain.slot), pair)
        chain.recorded += 1
    chain.since_fit += 1
    wait = max(chain.knob[9], chain.knob[10] * chain.age)
    left = last_fit - 1 - chain.iteration
    if (left == 0 and chain.recorded >= 5) or (chain.since_fit >= wait and left >= 0.5 * wait):
        count = max(
            int(chain.knob[11] * (chain.recorded - chain.recorded_at_height)),
            min((chain.recorded + 3) >> 1, int(chain.knob[13])),
        )
        fit_metric(chain, min(count, chain.capacity))
        chain.since_fit = 0
        chain.reversals = min(chain.knob[14] * chain.reversals, chain.knob[15])
