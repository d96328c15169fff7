"""A network inside a larger model, against exact answers."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import inference
from inference.variational.weighing import draw_weights
from pyro_models import condition, tape
from pyro_models.bayesian_network import BayesianNetwork
from tests.networks.test_program import random_network

DRAWS = 300


def fitted(body, steps=3):
    """Beside `body` stands one latent whose guide is exact, so every weight is the evidence."""

    def guide():
        pyro.sample("x", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0))

    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        body()

    return inference.fit(model, guide, steps=steps, lr=1e-9, seed=0, progress=False)


def check_draws(fit, net, evidence, do=None):
    draws = fit.sample(draws=DRAWS, seed=0).posterior
    for name, marginal in net.query(None, evidence, do).items():
        if name not in evidence and name not in (do or {}):
            p = list(marginal.values())[1]
            error = 4.5 * np.sqrt(p * (1 - p) / DRAWS) + 1e-6
            assert float(draws[name].mean()) == pytest.approx(p, abs=error), name


def check(body, net, evidence, do=None):
    fit = fitted(body)
    expected = net.log_probability(evidence, do)
    assert -fit.losses[-1] == pytest.approx(expected, rel=1e-4)
    weights = draw_weights(fit._pair, fit._data, 100, 0)
    assert weights.log_weights == pytest.approx(expected, rel=1e-4)
    check_draws(fit, net, evidence, do)


@pytest.mark.parametrize("size", [6, 20])
def test_loss_weights_and_draws_are_exact(size):
    net, evidence = random_network(size), {f"v{size - 1}": "a", f"v{size - 2}": "b", "v3": "a"}
    check(lambda: net.model(evidence), net, evidence)


def test_log_joint_and_tape_agree_with_the_tables():
    net = random_network(14)
    with tape() as sites:
        values = condition(v13=torch.tensor(1))(net.model)()
    assert values["v13"] == 1 and set(sites) == set(net)
    case = {name: "ab"[int(value)] for name, value in values.items()}
    log_joint = inference.make_log_joint_fn(net.model)(**values)
    assert log_joint.item() == pytest.approx(net.log_probability(case), rel=1e-5)


def test_condition_and_do():
    net = random_network(14)
    model = poutine.condition(net.model, data={"v13": torch.tensor(1)})
    fit = fitted(poutine.do(model, data={"v2": torch.tensor(0)}))
    check_draws(fit, net, {"v13": "b"}, do={"v2": "a"})


def test_impossible_conditions_are_refused():
    net = BayesianNetwork().add("a", ["n", "y"], [1, 0]).add("b", ["n", "y"], [[1, 0], [0, 1]], "a")
    with pytest.raises((ValueError, FloatingPointError), match=r"finite|impossible|density"):
        fitted(poutine.condition(net.model, data={"b": torch.tensor(1)}))


def test_two_slices_share_a_learned_table():
    net = BayesianNetwork().add("a", ["n", "y"]).add("b", ["n", "y"], [[1, 0], [0, 1]], "a")
    net.add("c", ["n", "y"], [[1, 0], [0.3, 0.7]], "b")

    def model():
        tables = {"a": pyro.sample("table", dist.Dirichlet(torch.ones(2)))}
        net.model(pd.DataFrame({"c": ["y"] * 20}), prefix="0.", tables=tables)
        net.model(pd.DataFrame({"b": ["n"] * 8}), prefix="1.", tables=tables)

    fit = inference.fit(model, steps=300, lr=0.03, seed=0, progress=False)
    post = fit.sample(draws=500, seed=0)
    # Beta(21, 9) has a standard deviation of 0.08.
    assert float(post.posterior["table"][..., 1].mean()) == pytest.approx(0.7, abs=0.04)
    assert (post.posterior["0.a"] == 1).all() and (post.posterior["1.a"] == 0).all()
    predicted = inference.predict(model, post, seed=0).posterior_predictive
    assert float(predicted["0.c"].mean()) == pytest.approx(0.7, abs=0.02)
    assert (predicted["1.b"] == 0).all()


def rare_network(rare):
    """Only a = y explains c = y, and c = n rules a = y out."""
    states = ["n", "y"]
    net = BayesianNetwork().add("a", states).add("b", states, [[1, 0], [1 - rare, rare]], "a")
    net.add("c", states, [[1, 0], [0, 1]], "b")
    return net.add("d", states, [[1, 0], [0, 1]], "a")


@pytest.mark.parametrize("rare", [1e-10, 1e-60])
def test_rare_evidence_teaches_as_much_as_any(rare):
    net = rare_network(rare)
    rows = pd.DataFrame({"c": ["y"] * 20 + ["n"] * 8, "d": [None] * 20 + ["n"] * 8})

    def model():
        net.model(rows, tables={"a": pyro.sample("table", dist.Dirichlet(torch.ones(2)))})

    fit = inference.fit(model, steps=300, lr=0.03, seed=0, progress=False)
    draws = fit.sample(draws=200, seed=0).posterior
    assert float(draws["table"][..., 1].mean()) == pytest.approx(0.7, abs=0.04)
    assert (draws["a"].values == [1] * 20 + [0] * 8).all()


def test_rare_evidence_has_its_exact_loss():
    net = rare_network(1e-60)
    check(lambda: net.model({"c": "y"}), net, {"c": "y"})


def test_a_rare_cause_does_not_clip_the_gradient():
    states = ["n", "y"]
    net = BayesianNetwork().add("a", states, [1, 1e-10]).add("b", states, [[1, 0], [0, 1]], "a")
    net.add("c", states, parents="b")
    rows = pd.DataFrame({"c": ["y"] * 20})

    def model():
        # Only b = y allows c = y, so the posterior is Beta(21, 1).
        row = pyro.sample("row", dist.Dirichlet(torch.ones(2)))
        net.model(rows, tables={"c": torch.stack([torch.tensor([1.0, 0.0]), row])})

    fit = inference.fit(model, steps=300, lr=0.05, seed=0, progress=False)
    draws = fit.sample(draws=300, seed=0).posterior
    assert float(draws["row"][..., 1].mean()) == pytest.approx(21 / 22, abs=0.03)
