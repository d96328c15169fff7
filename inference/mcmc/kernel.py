"""The native entry point, which runs a chain's warm-up and sampling without the GIL."""

import numba
import numpy as np

from inference import jit
from inference.mcmc.layout import CHAIN, DONE, STATISTIC_COUNT, STOPPED, Record
from inference.mcmc.leapfrog import evaluate, point
from inference.mcmc.simd import OPTIONS, doubles, native, offset
from inference.mcmc.transition import transition
from inference.mcmc.warmup import adapt, depth_cap


@native
def _store(chain: Record) -> None:
    index = chain.iteration - chain.first_stored
    position, draw = point(chain, chain.slot), offset(doubles(chain.draws), index * chain.size)
    for i in range(chain.size):
        draw[i] = position[i]
    out = offset(doubles(chain.statistics), index * STATISTIC_COUNT)
    out[0], out[1], out[2] = chain.lp, chain.energy, chain.energy_error
    out[3], out[4] = chain.acceptance_rate, chain.step_size
    out[5], out[6], out[7] = chain.tree_depth, chain.n_steps, chain.diverging


@jit.cached(nogil=True, **OPTIONS)
def advance(records: np.ndarray, until: int) -> int:
    """Evaluate the current position, then iterate up to `until`; give DONE or STOPPED."""
    chain = records[0]
    if evaluate(chain, point(chain, chain.slot)) != DONE:
        return STOPPED
    chain.lp = doubles(chain.value)[0]
    while chain.iteration < until:
        words = chain.random_a, chain.random_b, chain.random_c, chain.random_count
        if transition(chain, depth_cap(chain)) != DONE:
            # A continued run repeats this transition with the same random numbers.
            chain.random_a, chain.random_b, chain.random_c, chain.random_count = words
            return STOPPED
        if chain.iteration >= chain.first_stored:
            _store(chain)
        if chain.iteration < chain.warmup:
            adapt(chain)
        chain.iteration += 1
    return DONE


advance.compile(numba.int64(numba.from_dtype(CHAIN)[::1], numba.int64))
advance.disable_compile()
