"""`sample`: NUTS on a Pyro program, from its arguments to an ArviZ result."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError

from inference.files import check_writable
from inference.mcmc.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from inference.mcmc.convergence import ConvergenceWarning, convergence_problems
from inference.mcmc.density import FallbackWarning
from inference.mcmc.layout import STATISTICS
from inference.mcmc.output import Output, finished_draws
from inference.mcmc.remote import run_on_executor
from inference.mcmc.starts import Values, check_points, log_densities, starting_states
from inference.mcmc.state import Run, Settings
from inference.mcmc.threads import Job, Outcome, run_here
from inference.options import check_count
from inference.program import ModelError, Potential
from inference.program.corrections import uncorrected
from inference.progress import tqdm
from inference.results import check_labels, load_arviz, to_arviz
from inference.results.categories import categorical_arguments, categories_of, check_label_order
from inference.results.module_state import capture

_LONG_RUN_REPORTS = 40  # of progress; native chains give about twenty a second
_NEGLIGIBLE = 1e-3  # a change of the log density that no run could notice in its draws
_DEFAULTS = {"warmup": 1000, "chains": 4, "target_accept": 0.8, "max_depth": 10, "seed": None}


def sample(
    model: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    cores: int | None = None,
    seed: int | None = None,
    init: Values | Sequence[Values] | None = None,
    keep: Iterable[str] | None = None,
    target_accept: float = 0.8,
    max_depth: int = 10,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    progress: bool = True,
    log_likelihood: bool | Literal["auto"] = "auto",
    checkpoint: str | os.PathLike | None = None,
    resume: str | os.PathLike | None = None,
    executor: Executor | None = None,
) -> Any:
    """Draw from the posterior of `model(*args, **kwargs)` with the No-U-Turn sampler.

    The model is compiled to native code, or else evaluated by torch after one `FallbackWarning`.
    Discrete latents are summed out and then drawn from their posterior. Signs of poor convergence
    give one `ConvergenceWarning`. Ctrl-C returns the finished draws, marked as partial.

    Args:
        draws: Draws kept from each chain.
        warmup: Iterations of each chain that tune the sampler and are dropped.
        cores: Chains that run at once; by default one a processor. Draws do not depend on it.
        seed: By default it is drawn from torch's global generator.
        init: Starting values by site on their natural scale, or a list of such, one a chain.
        keep: The latent and deterministic sites to store; by default all.
        target_accept: The mean acceptance rate to tune the step size for.
        max_depth: A trajectory takes fewer than `2**max_depth` steps.
        coords: Labels along named axes.
        dims: Names for a site's axes, in place of those of its plates.
        log_likelihood: Whether to store it pointwise; "auto" does up to ten million numbers.
        checkpoint: A file to save the draws, tuning and random state to when the run ends.
        resume: A saved run to extend by `draws` draws a chain, with the settings it had.
        executor: Runs each chain as a task, in place of this process's threads.

    Returns:
        An ArviZ result with the groups `posterior` (arrays of shape (chain, draw, *site shape)),
        `sample_stats`, `observed_data` and perhaps `log_likelihood`.

    Example:
        >>> post = sample(lambda: pyro.sample("z", dist.Normal(0.0, 1.0)), seed=0)
        >>> post.posterior["z"].shape
        (4, 1000)
    """
    settings = Settings(warmup, target_accept, max_depth)
    draws, chains = check_count("draws", draws), check_count("chains", chains)
    cores = _available_cores() if cores is None else check_count("cores", cores)
    if seed is not None:
        seed = check_count("seed", seed, 0)
    if checkpoint is not None:
        check_writable(checkpoint)
    potential = Potential(model, args, kwargs)
    if not potential.size and not potential.discrete_sites:
        raise ModelError("The model has no latent site, so there is nothing to sample.")
    check_labels(potential.sites, coords, dims)
    categories = categories_of(categorical_arguments(model, args, kwargs))
    check_label_order(categories, coords)

    if resume is None:
        output = Output(potential, keep, log_likelihood, chains * draws)
        saved = _begin(potential, settings, chains, init, seed)
    else:
        saved = read_checkpoint(resume)
        _check_resumable(saved, potential, {**vars(settings), "chains": chains, "seed": seed}, init)
        draws += min(len(run.draws) for run in saved.runs)
        output = Output(potential, keep, log_likelihood, len(saved.runs) * draws)

    jobs = [Job(run.state, max(0, draws - len(run.draws))) for run in saved.runs]
    outcome = _run(potential, saved, jobs, cores, executor, progress)
    runs = [old.followed_by(new) for old, new in zip(saved.runs, outcome.runs, strict=True)]
    sampling_time = saved.sampling_time + outcome.sampling_time
    if not any(len(run.draws) for run in runs):
        raise KeyboardInterrupt("Sampling was interrupted before the first draw.")
    if checkpoint is not None:
        probes = log_densities(potential, [run.state.position for run in runs])
        _save(checkpoint, saved._replace(runs=runs, probes=probes, sampling_time=sampling_time))

    attributes = {
        "backend": "native" if potential.size and outcome.fallback_reason is None else "torch",
        "compile_time": outcome.compile_time,
        "sampling_time": sampling_time,
        "partial": outcome.interrupted,
        "seed": str(saved.seed),  # NetCDF has no integers this long
        "tuning_steps": saved.settings.warmup,
        "warmup_gradients": sum(run.state.warmup_steps for run in runs),
        "metric": ", ".join(run.state.metric.kind for run in runs),
    }
    positions, statistics = finished_draws([run._replace(draws=run.draws[:draws]) for run in runs])
    groups = output.groups(positions, saved.seed)
    inspection = potential.inspection
    result = to_arviz(
        {**groups, "sample_stats": statistics, "observed_data": potential.observed_data},
        potential.sites,
        coords=coords,
        dims=dims,
        attrs=attributes,
        params=potential.params,
        module_state=capture(model, inspection, inspection.program.params.values()),
        categories=categories,
    )

    # A site that is not kept is judged by its unconstrained draws.
    judged = {
        name: groups["posterior"].get(name, positions[..., entries])
        for name, entries in potential.slices.items()
    }
    problems = []
    try:
        if judged:
            problems = convergence_problems(judged, statistics, saved.settings.max_depth)
    except KeyboardInterrupt:  # the checks are slow on a long run, whose draws must not be lost
        problems = ["The convergence checks were interrupted. Judge the draws with az.summary."]
    if outcome.interrupted:
        size = "{} chains of {} draws".format(*positions.shape)
        problems.insert(0, f"Sampling was interrupted; the result is partial, with {size}.")
    if problems:
        warnings.warn("\n".join(problems), ConvergenceWarning, stacklevel=2)
    return result


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _site_layout(potential: Potential) -> list[list]:
    return [[name, list(potential.sites[name].shape)] for name in potential.slices]


def _begin(
    potential: Potential,
    settings: Settings,
    chains: int,
    init: Values | Sequence[Values] | None,
    seed: int | None,
) -> Checkpoint:
    """A run that has made no iteration yet."""
    seed = int(torch.randint(2**62, (), device="cpu") if seed is None else seed)
    states = starting_states(potential, init, chains, seed)
    return Checkpoint(
        runs=[Run.empty(state) for state in states],
        settings=settings,
        seed=seed,
        sites=_site_layout(potential),
        points=check_points(potential, states, seed),
        probes=np.zeros(0),
        sampling_time=0.0,
    )


def _save(path: str | os.PathLike, checkpoint: Checkpoint) -> None:
    try:
        write_checkpoint(path, checkpoint)
    except (OSError, SafetensorError) as error:
        # Raising would lose the draws as well.
        warnings.warn(f"The run was not saved to {path}: {error}", RuntimeWarning, stacklevel=3)


def _check_resumable(saved: Checkpoint, potential: Potential, asked: dict, init: object) -> None:
    fixed = {**vars(saved.settings), "chains": len(saved.runs), "seed": saved.seed}
    for name, value in asked.items():
        if value not in (_DEFAULTS[name], fixed[name]):
            raise ValueError(
                f"The saved run has {name}={fixed[name]}, which cannot change to {value} on "
                "resuming. Leave the option out, or start a new run."
            )
    if init is not None:
        raise ValueError("A resumed run goes on from where it stopped. Leave out init.")
    if saved.sites != _site_layout(potential):
        raise ModelError(
            f"The saved run has the sites and shapes {saved.sites}, but this model has "
            f"{_site_layout(potential)}. Pass the model and data that it was run with."
        )
    _check_same_density(saved, potential)


def _check_same_density(saved: Checkpoint, potential: Potential) -> None:
    """A run saved without our corrections goes on, unless they change its posterior."""
    positions = [run.state.position for run in saved.runs]
    matches = partial(np.allclose, b=saved.probes, rtol=1e-11, atol=1e-8)
    if matches(found := log_densities(potential, positions)):
        return
    with uncorrected():
        is_same_model = matches(log_densities(potential, positions))
    errors = np.abs(found - saved.probes)
    if is_same_model and errors.max() < _NEGLIGIBLE:
        return
    cause, worst = "The model or its data has changed since the run was saved", errors.argmax()
    if is_same_model:
        cause = "The saved draws follow a wrong posterior, as torch rounded extreme probabilities"
    raise ModelError(
        f"{cause}: the log density at a chain's last draw was {saved.probes[worst]} and is now "
        f"{found[worst]}. Start a new run."
    )


def _run(
    potential: Potential,
    saved: Checkpoint,
    jobs: list[Job],
    cores: int,
    executor: Executor | None,
    progress: bool,
) -> Outcome:
    if not potential.size:
        return _without_continuous_sites(potential, jobs)

    def announce(reason: str) -> None:
        message = f"The model is not compiled, so sampling is far slower: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=5)

    settings = saved.settings
    total = sum(max(0, settings.warmup - job.state.iteration) + job.draws for job in jobs)
    # In a long run ArviZ loads on the side, so that the result comes at once, also after Ctrl-C.
    preload = threading.Thread(target=load_arviz)
    reports = itertools.count()
    with tqdm(total=total, desc="NUTS", disable=not progress) as bar:

        def show(iterations: int) -> None:
            bar.update(iterations - bar.n)
            if next(reports) == _LONG_RUN_REPORTS:
                preload.start()

        if executor is None:
            return run_here(potential, saved.points, settings, jobs, cores, announce, show)
        return run_on_executor(executor, potential, saved.points, settings, jobs, announce, show)


def _without_continuous_sites(potential: Potential, jobs: list[Job]) -> Outcome:
    """Discrete sites are drawn exactly afterwards, so the chains have nothing to move."""
    known = {"lp": log_densities(potential, np.zeros((1, 0)))[0], "acceptance_rate": 1.0}
    row = [known.get(name, 0.0) for name in STATISTICS]
    runs = [Run(job.state, np.zeros((job.draws, 0)), np.tile(row, (job.draws, 1))) for job in jobs]
    return Outcome(runs, None, 0.0, 0.0, interrupted=False)
