"""Pyro's own distributions, where torch's arithmetic rounds the answer away."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform
from pyro.infer import Trace_ELBO
from scipy import special, stats

import inference

fit = partial(inference.fit, progress=False, seed=0)
ZERO = torch.zeros(1)
PROBIT = stats.norm.logcdf(-40)
# The likelihood given w = 0, its datum, and the exact log-probability.
SCORES = {
    "poisson": (lambda w: dist.Poisson(1e7 + w), 1e7, stats.poisson.logpmf(1e7, 1e7)),
    "binomial": (lambda w: dist.Binomial(10**7, logits=w), 5e6, stats.binom.logpmf(5e6, 1e7, 0.5)),
    "gamma-poisson": (
        lambda w: dist.GammaPoisson(4 + w, 2.0**-20),
        4e6,
        stats.nbinom.logpmf(4e6, 4, 1 / (1 + 2**20)),
    ),
    "sigmoid": (lambda w: dist.Bernoulli(torch.sigmoid(20 + w)), 0, -20),
    "reshaped": (lambda w: dist.Bernoulli((50 + w[None]).sigmoid()[0]).mask(True), 0, -50),
    "trials": (lambda w: dist.Binomial(2, torch.nn.Sigmoid()(20 + w)), 0, -40),
    "complement": (lambda w: dist.Bernoulli(1 - (20 + w).sigmoid()), 1, -20),
    "probit": (lambda w: dist.Bernoulli(dist.Normal(0.0, 2.0).cdf(w - 80)), 1, PROBIT),
    "upper probit": (lambda w: dist.Bernoulli(torch.special.ndtr(w + 40)), 0, PROBIT),
    "survival": (lambda w: dist.Binomial(1, 1 - dist.Normal(-40.0, 1.0).cdf(w)), 1, PROBIT),
    "not a probit": (lambda w: dist.Bernoulli((1 + w.erf()) / 4), 1, -math.log(4)),
    "rare": (lambda w: dist.Bernoulli((w - 30).exp()), 1, -30),
    "softmax": (lambda w: dist.Categorical(torch.cat([w - 30, ZERO]).softmax(0)), 0, -30),
}


@pytest.mark.parametrize("case", SCORES)
def test_float32_scores_keep_their_digits(case):
    likelihood, datum, expected = SCORES[case]

    def model(y):
        w = pyro.param("w", ZERO)
        with pyro.plate("data", 1):
            pyro.sample("y", likelihood(w), obs=y)

    y, still = torch.tensor([float(datum)]), {"steps": 1, "lr": 1e-12}
    result = fit(model, None, y, **still)
    found = [
        -result.losses[0],
        -fit(model, lambda y: None, y, objective=Trace_ELBO(), **still).losses[0],
        inference.log_likelihood(model, result.sample(draws=3), y).log_likelihood["y"].mean(),
        inference.make_log_joint_fn(model)(y),
    ]
    assert [value.item() for value in found] == pytest.approx([expected] * 4, rel=1e-6)


@pytest.mark.parametrize(("mean", "shape"), [(3.0, 2.0), (1e6, 2.0), (3.0, 2.0**23)])
def test_many_counts_keep_their_digits_whether_small_or_large(mean, shape):
    def model(y):
        with pyro.plate("data", len(y)):
            rate = pyro.param("rate", torch.tensor(shape / mean))
            pyro.sample("y", dist.GammaPoisson(shape, rate), obs=y)

    y = mean + torch.arange(5000) % 3
    expected = stats.nbinom.logpmf(y.double(), shape, shape / (shape + mean)).sum()
    assert -fit(model, None, y, steps=1).losses[0] == pytest.approx(expected, rel=1e-5)


def test_a_sigmoid_that_is_changed_in_place_is_scored_as_it_stands():
    def model():
        probs = pyro.sample("w", dist.Normal(0.0, 1.0)).sigmoid()
        probs *= 0.5
        pyro.sample("y", dist.Bernoulli(probs), obs=torch.tensor(1.0))

    expected = stats.norm.logpdf(0) - math.log(4)
    assert inference.make_log_joint_fn(model)(w=0.0).item() == pytest.approx(expected)


def test_a_probability_that_rounds_to_one_is_not_taken_for_certainty():
    def model():
        chance = 1 / (1 + (-pyro.sample("w", dist.Uniform(17.0, 18.0))).exp())
        pyro.sample("y", dist.Bernoulli(chance), obs=torch.tensor(0.0))

    found = inference.make_log_joint_fn(model)(w=17.5).item()
    assert found == pytest.approx(-17.5, abs=2)


@pytest.mark.parametrize(
    ("link", "expected"),
    [(torch.sigmoid, special.logit(0.25)), (dist.Normal(0.0, 1.0).cdf, special.ndtri(0.25))],
)
def test_a_fit_leaves_a_saturated_start(link, expected):
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Bernoulli(link(pyro.param("w", 20 + ZERO))), obs=y)

    result = fit(model, None, torch.tensor([1.0, 0, 0, 0]), steps=400, lr=0.5)
    assert result.backend == "native"
    assert result.params["w"].item() == pytest.approx(expected, abs=0.01)


def test_a_probit_has_its_slope_far_in_the_tail():
    def model():
        w = pyro.sample("w", dist.Uniform(-1e6, 0.0))
        pyro.sample("y", dist.Bernoulli(dist.Normal(0.0, 1.0).cdf(w)), obs=torch.tensor(1.0))

    w = torch.tensor(-3e4, requires_grad=True)
    inference.make_log_joint_fn(model)(w=w).backward()
    assert w.grad.item() == pytest.approx(3e4, rel=1e-5)  # Mills' ratio tends to 1 / |w|


@pytest.mark.parametrize("kind", ["bernoulli", "categorical", "one-hot"])
def test_a_rare_cause_that_alone_explains_the_evidence_is_certain(kind):
    def model():
        pyro.sample("spare", dist.Normal(0.0, 1.0))
        chance = pyro.sample("cause", dist.Bernoulli(1e-20)) / 2
        table = torch.stack([1 - chance, chance], -1)
        effect, seen = {
            "bernoulli": (dist.Bernoulli(chance), 1.0),
            "categorical": (dist.Categorical(table), 1),
            "one-hot": (dist.OneHotCategorical(table), [0.0, 1.0]),
        }[kind]
        pyro.sample("effect", effect, obs=torch.tensor(seen))

    sampled = inference.sample(model, seed=0, progress=False)
    for result in (sampled, fit(model, None, steps=2).sample(draws=50, seed=0)):
        assert (result.posterior["cause"] == 1).all()


def test_a_guide_with_a_small_gamma_has_the_exact_loss_and_gradient():
    count = 50_000

    def model():
        with pyro.plate("draws", count):
            z = pyro.sample("z", dist.Gamma(0.01, 1.0))
            pyro.factor("log", z.log())

    def guide():
        with pyro.plate("draws", count):
            pyro.sample("z", dist.Gamma(pyro.param("shape", torch.tensor(0.01)), 1.0))

    elbo = inference.ELBO(model, guide)
    mean = -elbo(seed=0) / count
    mean.backward()
    # Both are nearly exponential, so each has its mean as its standard deviation.
    tolerance = 4.5 / math.sqrt(count)
    assert mean.item() == pytest.approx(special.digamma(0.01), rel=tolerance)
    slope = next(elbo.parameters()).grad.item()
    assert slope == pytest.approx(special.polygamma(1, 0.01), rel=tolerance)


@pytest.mark.parametrize("kind", ["mixture", "transformed", "exponential"])
def test_a_guide_with_a_small_gamma_has_its_divergence_from_other_priors(kind):
    count, gammas = 20_000, dist.Gamma(torch.full((2,), 0.01), 1.0)
    prior, expected = {
        "mixture": (dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), gammas), 0),
        "transformed": (
            dist.TransformedDistribution(dist.Gamma(0.01, 2.0), AffineTransform(0.0, 2.0)),
            0,
        ),
        "exponential": (dist.Exponential(1.0), 0.01 - stats.gamma(0.01).entropy()),
    }[kind]

    def program(fn):
        with pyro.plate("draws", count):
            pyro.sample("z", fn)

    def guide():
        program(dist.Gamma(pyro.param("shape", torch.tensor(0.01)), 1.0))

    result = fit(partial(program, prior), guide, objective=Trace_ELBO(), steps=1)
    # The log ratio is constant, or else nearly exponential.
    found = result.losses[0] / count
    assert found == pytest.approx(expected, rel=4.5 / math.sqrt(count), abs=1e-3)


def test_a_small_gamma_may_reach_a_poisson_through_its_logarithm():
    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Gamma(0.01, 1.0))
            pyro.sample("y", dist.Poisson((z.log() + math.log(3)).exp()), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Gamma(0.01, pyro.param("rate", torch.tensor(4.0))))

    # The guide is the posterior, so every draw gives the evidence.
    result = fit(model, guide, torch.zeros(100), objective=Trace_ELBO(), steps=2, lr=1e-12)
    assert result.losses == pytest.approx([math.log(4)] * 2, abs=0.01)


def test_small_beta_and_dirichlet_draws_lie_in_the_corners():
    def model():
        shape = pyro.param("shape", torch.tensor(0.001))
        pyro.sample("beta", dist.Beta(shape, shape))
        pyro.sample("dirichlet", dist.Dirichlet(shape.expand(3)))

    prior = inference.prior_predictive(model, draws=2000, seed=0).prior
    guided = fit(model, model, steps=1, lr=1e-12).sample(draws=2000, seed=0).posterior
    for draws in (prior, guided):
        # 0.8 and 2.4 are expected, where torch gives 480 and 240.
        assert np.sum(abs(draws["beta"].values - 0.5) < 0.1) < 8
        assert np.sum(draws["dirichlet"].values.max(-1) < 0.6) < 12
