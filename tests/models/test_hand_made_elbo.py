"""A three-layer Gamma/Poisson model, its guide and its ELBO, written with rv alone."""

import pyro
import pytest
import torch
from torch.distributions import kl_divergence
from torch.nn.functional import softplus

import inference
from pyro_models import DeepExponentialFamily, condition, rv, tape

SHAPES = {"w0": (4, 6), "w1": (3, 4), "w2": (2, 3), "z2": (5, 2), "z1": (5, 3), "z0": (5, 4)}


def model(counts):
    w0, w1, w2 = (rv.Gamma(0.1, 0.3, sample_shape=SHAPES[w], name=w) for w in ("w0", "w1", "w2"))
    z2 = rv.Gamma(0.1, 0.1, sample_shape=SHAPES["z2"], name="z2")
    z1 = rv.Gamma(0.1, 0.1 / (z2 @ w2), name="z1")
    z0 = rv.Gamma(0.1, 0.1 / (z1 @ w1), name="z0")
    return rv.Poisson(z0 @ w0, value=counts, name="x")


class Guide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = torch.nn.ParameterDict(
            {name: 0.5 + 0.1 * torch.randn(2, *shape) for name, shape in SHAPES.items()}
        )

    def forward(self, counts):
        pyro.module("guide", self)
        for name in SHAPES:
            concentration, mean = softplus(self.raw[name])
            rv.Gamma(concentration, concentration / mean, name=name)


def hand_made_loss(model, guide, counts):
    with tape() as posterior:
        guide(counts)
    with tape() as prior, condition(**posterior):
        model(counts)
    kl = sum(
        kl_divergence(q.distribution, prior[name].distribution).sum()
        for name, q in posterior.items()
    )
    return kl - prior["x"].distribution.log_prob(counts).sum()


@pytest.fixture
def counts():
    return torch.poisson(torch.full((5, 6), 20.0))


def test_equals_inference_elbo_in_value_and_gradient(counts):
    guide = Guide()
    elbo = inference.ELBO(model, guide)
    elbo(counts)
    results = []
    for loss_fn in elbo, lambda counts: hand_made_loss(model, guide, counts):
        torch.manual_seed(1)
        loss = loss_fn(counts)
        results.append((loss, *torch.autograd.grad(loss, list(guide.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_trains_with_a_torch_optimiser(counts):
    guide = Guide()
    optimizer, losses = torch.optim.Adam(guide.parameters(), 0.1), []
    for _ in range(120):
        optimizer.zero_grad()
        loss = hand_made_loss(model, guide, counts)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert torch.tensor(losses[-20:]).median() < 0.8 * torch.tensor(losses[:5]).median()


def test_the_ready_model_has_the_same_log_joint(counts):
    ready = DeepExponentialFamily(6, [4, 3, 2])
    guide, losses = Guide(), []
    for program in model, ready.model:
        torch.manual_seed(1)
        with tape() as posterior:
            guide(counts)
        with tape() as sites, condition(**posterior):
            program(counts)
        losses.append(sites.trace.log_prob_sum())
    torch.testing.assert_close(*losses)
