"""The importance-weighted bound against closed forms, and its gradient against the plain one."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger

import inference
from inference import ModelError
from inference.program import estimating_elbo

fit = partial(inference.fit, progress=False, seed=0)
Y = 2**0.5 * torch.randn(40, generator=torch.Generator().manual_seed(0))
EVIDENCE = dist.Normal(0.0, 2**0.5).log_prob(Y).sum().item()


def local(y):
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def unbroadcastable(y):
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z.flatten()[: len(y)], 1.0), obs=y)


def amortised(y, gain=0.1, scale=1.2):
    gain, scale = (pyro.param(n, torch.tensor(v)) for n, v in [("gain", gain), ("scale", scale)])
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(gain * y, scale))


@pytest.mark.parametrize("model", [local, unbroadcastable])
def test_an_exact_guide_gives_the_evidence_and_no_gradient(model):
    loss = inference.IWAE(model, partial(amortised, gain=0.5, scale=0.5**0.5), 4)
    value = loss(Y, seed=0)
    value.backward()
    assert value.item() == pytest.approx(-EVIDENCE, abs=1e-3)
    assert all(abs(parameter.grad) < 1e-4 for parameter in loss.parameters())


@pytest.mark.parametrize(("model", "particles"), [(local, 2000), (unbroadcastable, 200)])
def test_each_row_weights_its_own_particles(model, particles):
    # The ELBO lies 25 nats lower, and shared weights would recover less than half of that.
    with torch.no_grad():
        value = inference.IWAE(model, amortised, particles)(Y, seed=0).item()
    assert value == pytest.approx(-EVIDENCE, abs=4 * math.sqrt(1.5 * len(Y) / particles))


def test_rows_that_a_model_couples_share_their_weights():
    def walk(y):
        with pyro.plate("data", len(y)):
            steps = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(steps.cumsum(-1), 1.0), obs=y)

    y, sums = torch.tensor([1.0, -1.0, 2.0]), torch.ones(3, 3).tril()
    evidence = dist.MultivariateNormal(torch.zeros(3), sums @ sums.T + torch.eye(3)).log_prob(y)
    value = inference.IWAE(walk, amortised, 50_000)(y, seed=0)
    assert value.item() == pytest.approx(-evidence.item(), abs=0.06)


NETWORK = torch.nn.Linear(1, 1)


def one_layer(a, b):
    return {"z": lambda drawn: dist.Normal(a, b)}


def with_a_network(a, b):
    pyro.module("network", NETWORK)  # which leads to the single pass
    return one_layer(a, b)


def two_layers(a, b):
    return {"u": lambda drawn: dist.Normal(a, b), "z": lambda drawn: dist.Normal(a * drawn["u"], b)}


def moving_edges(a, b):
    return {"z": lambda drawn: dist.Uniform(a - b, a + b)}


def transformed(a, b):
    shift = dist.transforms.AffineTransform(a, b, cache_size=1)
    return {"z": lambda drawn: dist.TransformedDistribution(dist.Normal(0.0, 1.0), [shift])}


def log_joint(drawn, c):
    prior = dist.Normal(drawn.get("u", 0.0), 1.0).log_prob(drawn["z"])
    prior += dist.Normal(0.0, 1.0).log_prob(drawn["u"]) if "u" in drawn else 0
    return prior + dist.Normal(c * drawn["z"], 1.0).log_prob(torch.tensor(2.0))


START = {"a": 0.3, "b": 0.8, "c": 1.2}


@pytest.mark.parametrize("vectorised", [True, False])
@pytest.mark.parametrize(
    "layers", [one_layer, with_a_network, two_layers, moving_edges, transformed]
)
def test_the_gradient_has_the_expectation_of_the_plain_one(layers, vectorised):
    rows, particles = 100_000, 3

    def parameter(name):  # one a row, so that a single call gives many independent gradients
        return pyro.param(name, torch.full((rows,), START[name]))

    def model():
        with pyro.plate("data", rows):
            u = pyro.sample("u", dist.Normal(0.0, 1.0)) if layers is two_layers else 0.0
            z = pyro.sample("z", dist.Normal(u, 1.0))
            z = z if vectorised else z.view(rows)
            pyro.sample("y", dist.Normal(parameter("c") * z, 1.0), obs=torch.full((rows,), 2.0))

    def guide():
        drawn = {}
        with pyro.plate("data", rows):
            for name, make in layers(parameter("a"), parameter("b")).items():
                drawn[name] = pyro.sample(name, make(drawn))

    loss = inference.IWAE(model, guide, particles)
    loss(seed=0).backward()
    found = torch.stack([-loss.pair.parameters.unconstrained[name].grad for name in START])

    plain = torch.tensor([*START.values()])[:, None].repeat(1, rows).requires_grad_()
    drawn, log_q = {}, 0.0
    layers = one_layer if layers is with_a_network else layers
    with inference.program.seeded(1):
        for name, make in layers(*plain[:2, None].expand(2, particles, rows)).items():
            drawn[name] = (
                make(drawn).expand((particles, rows)).rsample()
                if layers is not transformed
                else (plain[0] + plain[1] * torch.randn(particles, rows))
            )
            log_q = log_q + make(drawn).log_prob(drawn[name])
    (log_joint(drawn, plain[2]) - log_q).logsumexp(0).sum().backward()
    error = ((found.var(1) + plain.grad.var(1)) / rows).sqrt()
    assert (abs(found.mean(1) - plain.grad.mean(1)) < 4 * error).all()
    if layers is not moving_edges:
        assert (found.var(1) < plain.grad.var(1))[:2].all()


def switch(y):
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(2 * z, 1.0), obs=y)


def test_a_discrete_draw_has_the_gradient_of_the_exact_bound():
    rows = 100_000

    def guide(y):
        with pyro.plate("data", rows):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(rows))))

    loss = inference.IWAE(switch, guide, 2)
    loss(torch.full((rows,), 2.5), seed=0).backward()
    found = -next(loss.parameters()).grad
    logit, z = torch.zeros((), requires_grad=True), torch.tensor([0.0, 1.0])
    q = dist.Bernoulli(logits=logit).log_prob(z).exp()
    w = (
        dist.Bernoulli(0.3).log_prob(z) + dist.Normal(2 * z, 1.0).log_prob(torch.tensor(2.5))
    ).exp() / q
    (q[:, None] * q * (w[:, None] + w).log()).sum().backward()
    assert abs(found.mean() - logit.grad) < 4 * found.std() / rows**0.5


def test_latents_that_the_guide_lacks_are_summed_out_row_by_row():
    runs = []

    def mixture(y):
        runs.append(None)
        with pyro.plate("data", len(y)):
            side = pyro.sample("side", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(side, 1.0)), 1.0), obs=y)

    parts = dist.Normal(torch.tensor([[0.0], [1.0]]), 2**0.5).log_prob(Y).exp()
    evidence = (0.7 * parts[0] + 0.3 * parts[1]).log().sum()
    loss = inference.IWAE(mixture, amortised, 5000)
    loss(Y, seed=1)
    runs.clear()
    value = loss(Y, seed=0)
    assert len(runs) == 2  # one for each pass, whatever the number of particles
    assert value.item() == pytest.approx(-evidence.item(), abs=0.4)


@pytest.mark.parametrize("make", [lambda m: amortised, AutoNormal, AutoNormalMessenger])
@pytest.mark.parametrize("objective", ["iwae", inference.IWAE])
def test_minibatches_of_local_latents_reach_the_posterior(make, objective):
    result = fit(local, make(local), Y, objective=objective, batch_size=10, steps=8000)
    assert result.backend == "native"
    assert result.losses[-400:].mean() == pytest.approx(-EVIDENCE, abs=0.3)
    z = result.sample(draws=2000, seed=0).posterior["z"].values[0]
    assert np.abs(z.mean(0) - Y.numpy() / 2).mean() < 0.05
    assert z.std(0).mean() == pytest.approx(0.5**0.5, rel=0.05)


def shared(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_a_global_latent_needs_all_the_rows():
    evidence = dist.MultivariateNormal(torch.zeros(40), torch.eye(40) + 1).log_prob(Y).item()
    result = fit(shared, None, Y, objective=inference.IWAE(shared, None, 8))
    assert result.losses[-100:].mean() == pytest.approx(-evidence, abs=0.02)
    with pytest.raises(ModelError, match="shared between rows"):
        fit(shared, None, Y, objective="iwae", batch_size=10)


def test_a_common_scale_multiplies_the_bound_and_any_other_is_refused():
    scaled = inference.IWAE(poutine.scale(local, 0.1), poutine.scale(amortised, 0.1))(Y, seed=0)
    torch.testing.assert_close(10 * scaled, inference.IWAE(local, amortised)(Y, seed=0))
    with pytest.raises(ModelError, match="scaled differently"):
        inference.IWAE(local, poutine.scale(amortised, 0.1))(Y)


def test_programs_are_told_that_it_is_no_plain_elbo():
    told = []

    def model(y):
        told.append(estimating_elbo())
        local(y)

    with inference.program.elbo_scope():
        loss = inference.IWAE(model, amortised)
        loss(Y)
        told.clear()
        loss(Y)
    assert told == [False, False]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="iwae"):
        fit(local, None, Y, objective="iwea")
