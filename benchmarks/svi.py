"""Time variational steps beside NumPyro's scanned loop, on the ten posteriors."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import processes
from benchmarks.posteriors import NAMES, load_inputs

STEPS, RATE, RANK, SEEDS, TARGET = 10_000, 0.01, 3, 3, 2
GUIDES = ("mean-field", "low-rank", "full-rank")
# Its kernel matrix has no Cholesky factor in float32, which is otherwise each library's default.
NEEDS_FLOAT64 = "gp_poisson"
# Pyro's plain autoguides fix each support at the start, but one of this model's moves. It gets
# the automatic guide, which has a full covariance.
MOVING_SUPPORT = "garch"
# A full-rank guide for its 777 latents takes minutes in either library.
TOO_LARGE = ("radon", "full-rank")

# From a seed and a number of steps to the mean of the last losses.
Fit = Callable[[int, int], float]


def ours(model: str, guide: str) -> Fit:
    import torch
    from pyro.infer import autoguide

    import inference
    from benchmarks.posteriors.pyro_programs import PROGRAMS

    if model == NEEDS_FLOAT64:
        torch.set_default_dtype(torch.float64)
    program, arguments = PROGRAMS[model].model, PROGRAMS[model].arguments()
    kind = {
        "mean-field": autoguide.AutoNormal,
        "low-rank": functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=RANK),
        "full-rank": autoguide.AutoMultivariateNormal,
    }[guide]

    def fit(seed: int, steps: int) -> float:
        built = (
            None
            if model == MOVING_SUPPORT
            else kind(program, init_loc_fn=autoguide.init_to_feasible)
        )
        result = inference.fit(
            program, built, *arguments, steps=steps, lr=RATE, seed=seed, progress=False
        )
        if result.backend != "native":
            raise RuntimeError(f"{model} ran on torch")
        return float(result.losses[-1000:].mean())

    return fit


def numpyro_scan(model: str, guide: str) -> Fit:
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_feasible

    from benchmarks.posteriors.numpyro_programs import MODELS

    numpyro.enable_x64(model == NEEDS_FLOAT64)
    numpyro.enable_validation(False)
    program = functools.partial(MODELS[model], **load_inputs(model))
    kind = {
        "mean-field": autoguide.AutoNormal,
        "low-rank": functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=RANK),
        "full-rank": autoguide.AutoMultivariateNormal,
    }[guide]
    built = kind(program, init_loc_fn=init_to_feasible)
    svi = SVI(program, built, numpyro.optim.Adam(RATE), Trace_ELBO())
    start = svi.init(jax.random.PRNGKey(0))
    # What `svi.run(progress_bar=False)` does, but compiled only once.
    scan = jax.jit(lambda state: jax.lax.scan(lambda s, _: svi.update(s), state, length=STEPS))

    def fit(seed: int, steps: int) -> float:
        state = start._replace(rng_key=jax.random.PRNGKey(seed))
        for _ in range(steps // STEPS):
            state, losses = scan(state)
        return float(jax.device_get(losses)[-1000:].mean())

    return fit


ENGINES = {"ours": ours, "numpyro": numpyro_scan}


def measure(engine: str, model: str, guide: str, launched: float) -> dict[str, float]:
    fit = ENGINES[engine](model, guide)
    loss = fit(0, STEPS)
    fresh = time.time() - launched

    def seconds(seed: int, steps: int) -> float:
        start = time.perf_counter()
        fit(seed, steps)
        return time.perf_counter() - start

    # A difference of two lengths leaves out set-up, which ours repeats in every call.
    extra = STEPS * (1 if engine == "numpyro" else 10)
    steps = [(seconds(s, STEPS + extra) - seconds(s, STEPS)) / extra for s in range(1, SEEDS + 1)]
    return {"step": 1e6 * statistics.median(steps), "fresh": fresh, "loss": loss}


def measure_in_new_process(engine: str, model: str, options: argparse.Namespace) -> dict:
    log, arguments = options.output / f"{engine}-{model}.log", [model, options.guide, time.time()]
    return processes.measure_apart("benchmarks.svi", engine, arguments, options.peers, log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--guide", choices=GUIDES, default=GUIDES[0])
    parser.add_argument("--output", type=Path, default=processes.OUTPUT / "svi")
    processes.add_peers_option(parser)
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{options.guide} guides, {STEPS:,} steps. Each cell is ours / NumPyro's.\n")
    print("| Model | µs a step | Ratio | Seconds from a fresh process | Ratio | Final loss |")
    print("| --- |" + " ---: |" * 5)
    ratios: dict[str, list[float]] = {"step": [], "fresh": []}
    for model in options.models:
        if (model, options.guide) == TOO_LARGE or (
            model == MOVING_SUPPORT and options.guide != GUIDES[0]
        ):
            continue
        own, peer = (measure_in_new_process(engine, model, options) for engine in ENGINES)
        cells = []
        for key, found in ratios.items():
            found.append(peer[key] / own[key])
            cells += [f"{own[key]:.3g} / {peer[key]:.3g}", f"{found[-1]:.1f}"]
        print(
            f"| {model} | {' | '.join(cells)} | {own['loss']:.1f} / {peer['loss']:.1f} |",
            flush=True,
        )
    step, fresh = (f"{statistics.geometric_mean(found):.1f}" for found in ratios.values())
    print(f"| Geometric mean (target {TARGET}) | | {step} | | {fresh} | |")


if __name__ == "__main__":
    main()
