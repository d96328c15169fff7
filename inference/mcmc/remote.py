"""Run chains on a `concurrent.futures.Executor`. Each task rebuilds and recompiles the model."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import constraints

from inference.mcmc.starts import log_densities
from inference.mcmc.state import Run, Settings
from inference.mcmc.threads import Job, Outcome, run_here
from inference.program import ModelError, Potential, isolated_params


class _Recipe(NamedTuple):
    """What a worker needs to build the caller's potential."""

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    params: dict[str, torch.Tensor]
    points: np.ndarray
    first_log_density: float


def _run_chain(recipe: _Recipe, settings: Settings, job: Job) -> Outcome:
    store = {
        "params": {name: value.clone().requires_grad_() for name, value in recipe.params.items()},
        "constraints": dict.fromkeys(recipe.params, constraints.real),
    }
    with isolated_params(store):
        potential = Potential(recipe.model, recipe.args, recipe.kwargs)
    if potential.size != recipe.points.shape[1] or not math.isclose(
        log_densities(potential, recipe.points[:1])[0], recipe.first_log_density, rel_tol=1e-9
    ):
        raise ModelError(
            "The model has another density on a worker than here. Pass its data as arguments, "
            "not through global variables, and give the workers the same code."
        )
    return run_here(potential, recipe.points, settings, [job], cores=1)


def run_on_executor(
    executor: Executor,
    potential: Potential,
    points: np.ndarray,
    settings: Settings,
    jobs: Sequence[Job],
    on_fallback: Callable[[str], object],
    on_progress: Callable[[int], object],
) -> Outcome:
    """One task a chain. Ctrl-C cancels the waiting tasks and keeps the finished ones."""
    program = potential.inspection.program
    log_density = log_densities(potential, points[:1])[0]
    # Modules travel with the model; other parameters live in this process's store.
    params = {name: potential.params[name] for name in potential.inspection.free_params}
    recipe = _Recipe(program.model, program.args, program.kwargs, params, points, log_density)
    runs = [Run.empty(job.state) for job in jobs]
    reason, compile_time, iterations, interrupted = None, 0.0, 0, False
    started = time.perf_counter()
    futures = {}
    try:
        for index, job in enumerate(jobs):
            futures[executor.submit(_run_chain, recipe, settings, job)] = index
        for future in as_completed(futures):
            outcome, index = future.result(), futures[future]
            runs[index] = outcome.runs[0]
            if reason is None and outcome.fallback_reason is not None:
                reason = outcome.fallback_reason
                on_fallback(reason)
            compile_time = max(compile_time, outcome.compile_time)
            interrupted |= outcome.interrupted
            iterations += runs[index].state.iteration - jobs[index].state.iteration
            on_progress(iterations)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        for future in futures:
            future.cancel()
    sampling_time = time.perf_counter() - started - compile_time
    return Outcome(runs, reason, compile_time, sampling_time, interrupted)
