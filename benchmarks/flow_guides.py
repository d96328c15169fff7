"""Flow guides: their quality beside the mean-field guide, and their speed beside AutoIAFNormal.

Run with ``python -m benchmarks.flow_guides``.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal, AutoNormal

import inference
from pyro_models import FlowGuide

# Rubin (1981), Estimation in Parallel Randomized Experiments.
EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])
DRAWS = 10_000
PYRO_STEPS, OUR_STEPS = 500, 20_000


def banana() -> None:
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x**2, 0.5))


def schools(copies: int) -> Callable:
    effects, errors = EFFECTS.repeat(copies), ERRORS.repeat(copies)

    def model() -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("school", len(effects)):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            pyro.sample("effect", dist.Normal(theta, errors), obs=effects)

    return model


def quality(model: Callable, make_guide: Callable, seed: int) -> tuple[float, ...]:
    """The ELBO, k-hat, steps and CPU seconds of a fit under default settings."""
    torch.manual_seed(seed)
    start = time.process_time()
    fit = inference.fit(model, make_guide(model), seed=seed, progress=False)
    seconds = time.process_time() - start
    objective = Trace_ELBO(DRAWS, max_plate_nesting=1, vectorize_particles=True)
    with fit.scope():
        elbo = -objective.loss(model, fit.guide)
    return elbo, fit.diagnose(draws=DRAWS, seed=seed).khat, len(fit.losses), seconds


def pyro_step_seconds(model: Callable) -> float:
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = SVI(model, AutoIAFNormal(model), pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO())
        svi.step()
        start = time.process_time()
        for _ in range(PYRO_STEPS):
            svi.step()
        return (time.process_time() - start) / PYRO_STEPS


def our_step_seconds(model: Callable) -> float:
    """Checks and compilation are included."""
    start = time.process_time()
    inference.fit(model, FlowGuide(model), steps=OUR_STEPS, seed=0, progress=False)
    return (time.process_time() - start) / OUR_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    models = {"banana": banana, "eight schools": schools(1)}
    for name, model in models.items():
        for make_guide in (AutoNormal, FlowGuide):
            runs = [quality(model, make_guide, seed) for seed in seeds]
            cells = [
                f"{label} {statistics.median(column):.2f} ({min(column):.2f} to {max(column):.2f})"
                for label, *column in zip(("ELBO", "k-hat", "steps", "seconds"), *runs, strict=True)
            ]
            print(name, make_guide.__name__, *cells, sep=" | ", flush=True)
    for name, model in {**models, "320 schools": schools(40)}.items():
        ours, theirs = 1e3 * our_step_seconds(model), 1e3 * pyro_step_seconds(model)
        print(f"{name} | ms a step: FlowGuide {ours:.3f} | AutoIAFNormal {theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
