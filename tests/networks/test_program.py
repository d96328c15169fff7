import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate

from inference.program import Potential
from pyro_models.bayesian_network import BayesianNetwork, NetworkError


def random_network(size):
    rng, net = np.random.default_rng(0), BayesianNetwork()
    for i in range(size):
        parents = [f"v{j}" for j in sorted({i // 2, i // 2 - 1}) if 0 <= j < i]
        net.add(f"v{i}", ["a", "b"], rng.dirichlet([1, 1], [2] * len(parents)), parents)
    return net


def enumerated(model):
    return -TraceEnum_ELBO(max_plate_nesting=1).loss(config_enumerate(model), lambda: None)


@pytest.mark.parametrize("size", [6, 70])
def test_enumeration_agrees_with_exact_answers(size):
    net = random_network(size)
    rows = pd.DataFrame({"v2": ["a", None, "b"], f"v{size - 1}": ["b", "a", "a"]})

    def model():
        values = net.model(rows)
        with pyro.plate("again", 3):
            pyro.factor("y", torch.where(values["v1"] == values["v4"], 0.0, -1.0))

    joint = net.joint(["v1", "v4"], rows).to_numpy()
    expected = net.log_probability(rows).sum() + np.log(joint @ np.exp([0, -1, -1, 0])).sum()
    assert Potential(model).log_density(torch.zeros(0)).item() == pytest.approx(expected)
    stock = enumerated(lambda: net.model(rows))
    assert stock == pytest.approx(net.log_probability(rows).sum(), rel=1e-4)


def test_zero_is_impossible_and_tiny_is_not():
    net = BayesianNetwork().add("a", ["n", "y"], [1, 1e-60])
    net.add("b", ["n", "y"], [[1, 0], [0, 1]], "a")
    trace = poutine.trace(net.model).get_trace({"a": "y", "b": "y"})
    assert trace.log_prob_sum().item() == pytest.approx(np.log(1e-60))
    with pytest.raises(NetworkError, match="impossible"):
        net.model({"a": "n", "b": "y"})


@pytest.mark.parametrize("handler", [poutine.condition, poutine.do])
@pytest.mark.parametrize("value", [-1, 2, 0.5])
def test_values_that_are_no_state_are_refused(handler, value):
    with pytest.raises(NetworkError, match="state numbers"):
        handler(random_network(3).model, data={"v0": torch.tensor(value)})()


def test_a_replaced_table_is_scored():
    net = random_network(1)

    def model():
        table = pyro.sample("table", dist.Dirichlet(torch.ones(2)))
        net.model({"v0": "b"}, prefix="x/", tables={"v0": table})

    fixed = poutine.condition(model, data={"table": torch.tensor([0.75, 0.25])})
    assert poutine.trace(fixed).get_trace().log_prob_sum().exp().item() == pytest.approx(0.25)
