"""The native entry point, which runs a chain's warm-up and sampling without the GIL."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

from inference.mcmc.layout import CHAIN, DONE, STATISTIC_COUNT, STOPPED, Record
from inference.mcmc.leapfrog import evaluate, point
from inference.mcmc.simd import OPTIONS, doubles, native, offset
from inference.mcmc.transition import transition
from inference.mcmc.warmup import adapt, depth_cap

_NATIVE_MODULES = [
    "layout",
    "simd",
    "random",
    "leapfrog",
    "transition",
    "linalg",
    "metric",
    "warmup",
]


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


def _compile() -> Callable[[np.ndarray, int], int]:
    # Numba checks only this file for changes, but keys its cache on closure variables too.
    sources = (Path(__file__).with_name(f"{name}.py").read_bytes() for name in _NATIVE_MODULES)
    digest = hashlib.sha256(b"".join(sources)).digest()[:7]
    version = int.from_bytes(digest)

    def advance(records: np.ndarray, until: int) -> int:
        """Evaluate the current position, then iterate up to `until`; give DONE or STOPPED."""
        _ = version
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

    signature = numba.int64(numba.from_dtype(CHAIN)[::1], numba.int64)
    function = numba.njit(nogil=True, **OPTIONS)(advance)
    # Numba raises when neither the package's folder nor the user's cache folder can be written.
    with contextlib.suppress(RuntimeError):
        function.enable_caching()
    function.compile(signature)
    function.disable_compile()
    return function


advance = _compile()
