"""Run chains as threads of this process."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from inference import collector
from inference.mcmc.density import Density, model_density
from inference.mcmc.state import ChainState, Run, Settings
from inference.program import Potential

if TYPE_CHECKING:
    from inference.mcmc.chain import Chain


class Job(NamedTuple):
    """What is asked of one chain."""

    state: ChainState
    draws: int


class Outcome(NamedTuple):
    runs: list[Run]
    fallback_reason: str | None
    compile_time: float
    sampling_time: float
    interrupted: bool


def drive(
    density: Density,
    chains: Sequence["Chain"],
    threads: int,
    on_wake: Callable[[], object] = lambda: None,
) -> None:
    """Run the chains and serve their requests. However this ends, they have all stopped."""
    density.reopen()
    # Chains would fight over BLAS's threads. The rule ignores `threads`, so that draws do too.
    shares_blas = len(chains) > 1 and density.compiled is not None and density.compiled.calls_blas
    limits = threadpool_limits(1, "blas") if shares_blas else nullcontext()
    with limits, ThreadPoolExecutor(threads, "chain") as pool:
        try:
            futures = [pool.submit(chain.run) for chain in chains]
            for future in futures:
                future.add_done_callback(lambda _: density.wake())
            while futures:
                density.serve()
                on_wake()
                while futures and futures[-1].done():
                    futures.pop().result()
        except BaseException:
            for chain in chains:
                chain.stop()
            density.closed.set()
            raise


def run_here(
    potential: Potential,
    points: np.ndarray,
    settings: Settings,
    jobs: Sequence[Job],
    cores: int,
    on_fallback: Callable[[str], object] = lambda reason: None,
    on_progress: Callable[[int], object] = lambda iterations: None,
) -> Outcome:
    """Compile the model and run the jobs. Ctrl-C ends them early and keeps what is finished."""
    started = time.perf_counter()
    native = collector.load("inference.mcmc.chain")  # Numba, and the sampler from its cache
    density, reason = model_density(potential, points)
    if reason is not None:
        on_fallback(reason)
    compiled = time.perf_counter()
    chains = [native.Chain(density, job.state, settings, job.draws) for job in jobs]
    before, interrupted = sum(job.state.iteration for job in jobs), False
    try:
        drive(
            density,
            chains,
            threads=cores if reason is None else 1,
            on_wake=lambda: on_progress(sum(chain.iteration for chain in chains) - before),
        )
    except KeyboardInterrupt:
        interrupted = True
    finished = time.perf_counter()
    runs = [chain.result() for chain in chains]
    return Outcome(runs, reason, compiled - started, finished - compiled, interrupted)
