"""Prediction, fits, objectives and densities of a regression with group effects."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Predictive, autoguide
from pyro.infer.importance import psis_diagnostic
from pyro.optim import Adam

import inference
from benchmarks.entry_points.case import Case
from benchmarks.entry_points.sizes import DRAWS, regression_size


def model(x, group, groups, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("group", groups):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(slope * x + effect[..., group], noise), obs=y)


def simulate(rows: int, groups: int) -> tuple:
    """The model's arguments."""
    x, group = torch.randn(rows), torch.arange(rows) % groups
    return x, group, groups, x + torch.randn(groups)[group] + torch.randn(rows)


def predictions(scale: int) -> Iterator[Case]:
    rows, groups = regression_size(scale)
    data, size = simulate(rows, groups), f"{rows:,} rows, {DRAWS:,} draws"
    guide = autoguide.AutoNormal(model)
    fit = inference.fit(model, guide, *data, steps=200, progress=False)
    post = fit.sample(draws=DRAWS)
    draws = {name: torch.tensor(array.values[0]) for name, array in post.posterior.items()}
    predictive = partial(Predictive, parallel=True)

    def pyro_prior() -> object:
        # Ours draws from the prior in float64.
        torch.set_default_dtype(torch.float64)
        try:
            return predictive(model, num_samples=DRAWS)(data[0].double(), *data[1:3])
        finally:
            torch.set_default_dtype(torch.float32)

    def pyro_log_likelihood() -> object:
        site = predictive(model, draws).get_vectorized_trace(*data).nodes["y"]
        return site["fn"].log_prob(site["value"])

    def pyro_diagnose() -> object:
        with fit.scope(), torch.no_grad():
            return psis_diagnostic(model, guide, *data, num_particles=DRAWS, max_plate_nesting=1)

    def pyro_sample() -> object:
        with fit.scope():
            return predictive(guide, num_samples=DRAWS, return_sites=list(draws))(*data)

    prior = partial(inference.prior_predictive, model, *data, draws=DRAWS)
    yield Case("prior_predictive", size, prior, "Pyro", pyro_prior)
    predict = partial(inference.predict, model, post, *data[:3])
    yield Case("predict", size, predict, "Pyro", lambda: predictive(model, draws)(*data[:3]))
    score = partial(inference.log_likelihood, model, post, *data)
    yield Case("log_likelihood", size, score, "Pyro", pyro_log_likelihood)
    yield Case("fit.sample", size, partial(fit.sample, draws=DRAWS), "Pyro", pyro_sample)
    yield Case("fit.diagnose", size, partial(fit.diagnose, draws=DRAWS), "Pyro", pyro_diagnose)


def files(scale: int) -> Iterator[Case]:
    groups, store = 1000 * scale, pyro.get_param_store()
    data, size = simulate(groups, groups), f"{groups:,} latents"
    fit = inference.fit(model, autoguide.AutoNormal(model), *data, steps=2, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), str(Path(folder, "theirs"))

        def load() -> object:
            return inference.load(ours, model, autoguide.AutoNormal(model))

        def pyro_save() -> None:
            with fit.scope():
                store.save(theirs)

        def pyro_load() -> None:
            with store.scope():
                store.set_state(torch.load(theirs, weights_only=False))

        fit.save(ours)
        pyro_save()
        yield Case("fit.save", size, partial(fit.save, ours), "Pyro", pyro_save)
        yield Case("load", size, load, "Pyro", pyro_load)


def objectives(scale: int) -> Iterator[Case]:
    rows, groups = regression_size(scale)
    data, size = simulate(rows, groups), f"{rows:,} rows"
    renyi = pyro.infer.RenyiELBO(num_particles=5, vectorize_particles=True, max_plate_nesting=1)

    def step(loss: Callable) -> None:
        loss(*data).backward()

    for ours, theirs in (inference.ELBO, pyro.infer.TraceMeanField_ELBO()), (inference.IWAE, renyi):
        mine = partial(step, ours(model, autoguide.AutoNormal(model)))
        peer = partial(theirs.loss_and_grads, model, autoguide.AutoNormal(model), *data)
        with pyro.get_param_store().scope():
            yield Case(f"{ours.__name__}, loss and gradient", size, mine, "Pyro", peer)


def guides(scale: int) -> Iterator[Case]:
    rows, groups = regression_size(scale)
    data, steps = simulate(rows, groups), 100

    def ours(kind: type) -> object:
        return inference.fit(model, kind(model), *data, steps=steps, lr=1e-3, progress=False)

    def theirs(kind: type) -> None:
        with pyro.get_param_store().scope():
            svi = pyro.infer.SVI(model, kind(model), Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
            for _ in range(steps):
                svi.step(*data)

    size = f"{groups + 2:,} latents, {steps} steps"
    for kind in autoguide.AutoLowRankMultivariateNormal, autoguide.AutoMultivariateNormal:
        name = f"fit, {kind.__name__}"
        yield Case(name, size, partial(ours, kind), "Pyro", partial(theirs, kind))


def densities(scale: int) -> Iterator[Case]:
    rows, groups = regression_size(scale)
    data, size = simulate(rows, groups), f"{rows:,} rows"
    values = {"slope": torch.ones(()), "noise": torch.ones(()), "effect": torch.randn(groups)}
    log_joint = inference.make_log_joint_fn(model)

    def pyro_log_joint() -> object:
        return poutine.trace(poutine.condition(model, values)).get_trace(*data).log_prob_sum()

    yield Case(
        "make_log_joint_fn", size, partial(log_joint, *data, **values), "Pyro", pyro_log_joint
    )

    # Steps this short never turn back, so both samplers build whole trees.
    precisions, step_size, depth = torch.rand(rows, dtype=torch.float64) + 1, 1e-3, 5
    start = {"z": torch.randn_like(precisions)}

    def energy(z: torch.Tensor) -> torch.Tensor:
        return (precisions * z.square()).sum() / 2

    kernel = inference.NUTS(lambda z: -energy(z), step_size, max_depth=depth)
    step = partial(kernel.step, kernel.init(start, seed=0))
    peer = pyro.infer.NUTS(
        potential_fn=lambda values: energy(**values),
        step_size=step_size,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=depth,
    )
    peer.initial_params = start
    peer.setup(0)
    yield Case("NUTS.step", f"{rows:,} latents", step, "Pyro", partial(peer.sample, start))


GROUPS = predictions, files, objectives, guides, densities
