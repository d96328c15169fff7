import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.indexing import Vindex
from scipy import special, stats

from inference.program import ModelError, Potential, make_log_joint_fn

Y = np.array([-1.0, 0.3, 2.0])
POSITION = torch.tensor([-0.5, 1.5], dtype=torch.float64)
STAY = torch.tensor([[0.75, 0.25], [0.0, 1.0]], dtype=torch.float64)


def means():
    return pyro.sample("mu", dist.Normal(0.0, 3.0).expand([2]).to_event(1))


def mixture(y):
    mu = means()
    with pyro.plate("n", len(y)):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.25, 0.75])))
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", mu[z]), 1.0), obs=y)


def chain(y):
    mu, state = means(), 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"z{t}", dist.Categorical(STAY[state]), infer={"enumerate": "parallel"})
        pyro.sample(f"y{t}", dist.Normal(mu[state], 1.0), obs=y[t])


def switched_chain(y):
    mu, before, state = means(), 0, 0
    sign = 2 * pyro.sample("sign", dist.Bernoulli(0.3)) - 1
    for t in pyro.markov(range(len(y)), history=2):
        before, state = state, pyro.sample(f"z{t}", dist.Bernoulli(0.2 + 0.3 * (state + before)))
        pyro.sample(f"y{t}", dist.Normal(sign * mu[state.long()], 1.0), obs=y[t])


def nested(y):
    mu = means()
    top = pyro.sample("top", dist.Bernoulli(0.4))
    with pyro.plate("group", 2, dim=-2):
        group = pyro.sample("g", dist.Bernoulli(0.2 + 0.5 * top))
        with pyro.plate("n", 2, dim=-1):
            z = pyro.sample("z", dist.Bernoulli(0.1 + 0.6 * group))
            mean = Vindex(mu)[z.long()] + top
            pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.stack([y[:2], y[1:]]))


def change_point(y):
    mu = means()
    change = pyro.sample("change", dist.Categorical(torch.ones(3)))
    one_hot = pyro.sample("only", dist.Categorical(torch.ones(1)))
    with pyro.plate("n", 3) as time:
        mean = torch.where(time < change + one_hot, mu[0], mu[1])
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def brute_force(model, potential):
    """Every joint state of the discrete sites, with its log joint density."""
    sites = [potential.sites[name] for name in potential.discrete_sites]
    counts = {"change": 3, "only": 1}
    choices = [
        [
            torch.tensor(states).reshape(site.shape).to(site.value.dtype)
            for states in itertools.product(
                range(counts.get(site.name, 2)), repeat=site.value.numel()
            )
        ]
        for site in sites
    ]
    log_joint = make_log_joint_fn(model)
    states = [
        dict(zip(potential.discrete_sites, c, strict=True)) for c in itertools.product(*choices)
    ]
    return states, np.array([log_joint(Y, mu=POSITION, **state).item() for state in states])


@pytest.mark.parametrize("model", [mixture, chain, switched_chain, nested, change_point])
def test_sum_and_redraws_match_brute_force(model):
    potential = Potential(model, (Y,))
    states, log_joints = brute_force(model, potential)
    assert potential.log_density(POSITION).item() == pytest.approx(special.logsumexp(log_joints))
    draws = potential.draw_discrete(POSITION.expand(8000, 2), seed=0)
    for state, probability in zip(states, special.softmax(log_joints), strict=True):
        hits = [(draws[n] == v.numpy()).reshape(8000, -1).all(1) for n, v in state.items()]
        error = np.sqrt(probability * (1 - probability) / 8000)
        assert np.all(hits, axis=0).mean() == pytest.approx(probability, abs=4.5 * error + 3e-4)


def test_deterministic_sites_and_likelihood_follow_the_discrete_ones():
    potential = Potential(mixture, (Y,))
    draws = potential.draw_discrete(POSITION.expand(20, 2), seed=1)
    np.testing.assert_array_equal(draws["mean"], POSITION.numpy()[draws["z"]])
    assert list(potential.site_values(POSITION)) == ["mu"]
    expected = np.log(stats.norm.pdf(Y[:, None], POSITION.numpy()) @ [0.25, 0.75])
    np.testing.assert_allclose(potential.pointwise_log_likelihood(POSITION)["y"], expected)


@pytest.mark.parametrize("model", [chain, switched_chain])
def test_likelihood_in_a_chain_is_conditional_on_the_other_observations(model):
    potential = Potential(model, (Y,))
    pointwise = potential.pointwise_log_likelihood(POSITION)

    class Hide(pyro.poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            msg["mask"] = False if msg["name"] == "y1" else msg["mask"]

    without = Potential(Hide()(model), (Y,))
    expected = potential.log_density(POSITION) - without.log_density(POSITION)
    assert pointwise["y1"].item() == pytest.approx(expected.item())


def test_long_chain_matches_the_forward_algorithm():
    y = np.random.default_rng(0).normal(size=1000)
    forward = np.array([0.0, -np.inf])
    log_stay = dist.Categorical(STAY).logits.numpy()
    for value in y:
        forward = special.logsumexp(forward[:, None] + log_stay, axis=0)
        forward += stats.norm.logpdf(value, POSITION.numpy())
    expected = special.logsumexp(forward) + stats.norm.logpdf(POSITION.numpy(), 0, 3).sum()
    assert Potential(chain, (y,)).log_density(POSITION).item() == pytest.approx(expected)


def test_missing_binary_data_is_summed_out():
    def model(y):
        p = pyro.sample("p", dist.Uniform(0.0, 1.0))
        with pyro.plate("n", 3):
            pyro.sample("y", dist.Bernoulli(p), obs=y, obs_mask=~y.isnan())

    potential = Potential(model, (np.array([1, np.nan, 0]),))
    assert potential.log_density(torch.zeros(1)).item() == pytest.approx(4 * np.log(0.5))


def branching(y):
    mu = means()
    mean = mu[0] if pyro.sample("z", dist.Bernoulli(0.5)) else mu[1]
    pyro.sample("y", dist.Normal(mean, 1.0), obs=y[0])


def coupled(y):
    with pyro.plate("n", 3):
        z = pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(z.sum(), 1.0), obs=y[0])


def shuffled(y):
    with pyro.plate("n", 3):
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(z.flip(-1), 1.0), obs=y)


def short_history(y):
    states = [0.0, 0.0]
    for t in pyro.markov(range(6)):
        states.append(pyro.sample(f"z{t}", dist.Bernoulli(0.2 + 0.5 * states[-2])))


def unbounded(y):
    pyro.sample("z", dist.Poisson(3.0))


def unscoped(y):
    for t in range(70):
        pyro.sample(f"z{t}", dist.Bernoulli(0.5))


@pytest.mark.parametrize(
    "model", [branching, coupled, shuffled, short_history, unbounded, unscoped]
)
def test_models_that_cannot_be_summed_out_are_refused(model):
    with pytest.raises(ModelError, match="iscrete site"):
        Potential(model, (Y,))


def test_states_that_cannot_produce_the_data_are_ruled_out():
    def thinned():
        p = pyro.sample("p", dist.Uniform(0.0, 1.0))
        pyro.sample("y", dist.Binomial(pyro.sample("n", dist.Binomial(8, p)), 0.5), obs=3)

    def inflated():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        with pyro.plate("n", 2):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Poisson(z * rate), obs=[0, 2])

    def unreachable():
        mu, state = pyro.sample("mu", dist.Normal(0.0, 1.0)), 0
        for t in pyro.markov(range(3)):
            logits = torch.eye(2).log() + torch.stack([mu, -mu])
            state = pyro.sample(f"z{t}", dist.Categorical(logits=logits[state]))

    zero = torch.zeros(1, dtype=torch.float64)
    expected = {
        thinned: np.log(0.25) + stats.binom.logpmf(3, 8, 0.25),
        inflated: -1 + np.log(0.5 + 0.5 / np.e) + np.log(0.5 * stats.poisson.pmf(2, 1)),
        unreachable: stats.norm.logpdf(0),
    }
    for model, log_density in expected.items():
        potential = Potential(model)
        value, gradient = potential.value_and_gradient(zero)
        slope = (potential.log_density(zero + 1e-6) - potential.log_density(zero - 1e-6)) / 2e-6
        assert value.item() == pytest.approx(log_density)
        assert gradient.item() == pytest.approx(slope.item(), abs=1e-6)
