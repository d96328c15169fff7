"""A forward and backward pass through each kind of layer."""

from collections.abc import Callable, Iterator
from functools import partial

import pyro.distributions as dist
import torch
from pyro.distributions import transforms
from pyro.nn import AutoRegressiveNN
from torch import Tensor, nn

from benchmarks.entry_points.case import Case
from pyro_models import layers


def backward(loss: Callable[..., Tensor], *args: object) -> Callable[[], None]:
    return lambda: loss(*args).sum().backward()


def embedding(scale: int) -> Iterator[Case]:
    words, tokens = 500 * scale, torch.randint(500 * scale, (32, 20))
    layer = layers.EmbeddingReparameterization(words, 64)
    loc, raw = (torch.randn(words, 64, requires_grad=True) for _ in range(2))

    def by_hand() -> Tensor:
        posterior = dist.Normal(loc, nn.functional.softplus(raw))
        divergence = torch.distributions.kl_divergence(posterior, dist.Normal(0.0, 1.0))
        return posterior.rsample()[tokens].sum() + divergence.sum()

    ours = backward(lambda: layer(tokens).sum() + layers.kl_divergence(layer))
    name = "EmbeddingReparameterization, with KL"
    yield Case(name, f"{words:,} x 64", ours, "torch", backward(by_hand))


def outputs(scale: int) -> Iterator[Case]:
    x = torch.randn(32 * scale, 30, requires_grad=True)

    def mixture() -> dist.Distribution:
        logits, loc, raw = x.unflatten(-1, (2, 3, 5)).unbind(-2)
        parts = dist.Logistic(loc, nn.functional.softplus(raw))
        return dist.MixtureSameFamily(dist.Categorical(logits=logits), parts)

    def ours(layer: nn.Module) -> Tensor:
        output = layer(x)
        return output.distribution.log_prob(output)

    def theirs(build: Callable) -> Tensor:
        return (family := build()).log_prob(family())

    by_hand = {
        "Normal": lambda: dist.Normal(x[:, :15], nn.functional.softplus(x[:, 15:])),
        "Bernoulli": lambda: dist.Bernoulli(logits=x),
        "Categorical": lambda: dist.Categorical(logits=x),
        "Poisson": lambda: dist.Poisson(x.exp()),
        "MixtureLogistic": mixture,
    }
    for name, build in by_hand.items():
        mine = backward(ours, getattr(layers, name)())
        yield Case(f"layers.{name}", f"{len(x):,} x 30", mine, "Pyro", backward(theirs, build))


def reversible(scale: int) -> Iterator[Case]:
    x = torch.randn(32 * scale, 32, requires_grad=True)
    loc, raw = (torch.randn(32, requires_grad=True) for _ in range(2))
    size, order = f"{len(x):,} x 32", torch.randperm(32)

    def ours(layer: layers.Reversible) -> Tensor:
        y, log_det = layer.forward_and_log_det(x)
        return y.sum() + log_det.sum()

    def theirs(build: Callable) -> Tensor:
        y = (transform := build())(x)
        return y.sum() + transform.log_abs_det_jacobian(x, y).sum()

    def affine() -> transforms.Transform:
        return transforms.AffineTransform(loc, raw.exp())

    for layer, build in (
        (layers.Exp(), transforms.ExpTransform),
        (layers.Sigmoid(), transforms.SigmoidTransform),
        (layers.Softplus(), transforms.SoftplusTransform),
        (layers.Tanh(), transforms.TanhTransform),
        (layers.Permute(order), partial(transforms.Permute, order)),
        (layers.Affine(32), affine),
        (layers.ActNorm(32), affine),
    ):
        name = f"layers.{type(layer).__name__}"
        yield Case(name, size, backward(ours, layer), "Pyro", backward(theirs, build))

    made, peer = layers.MADE(32, 1, 2, [128, 128]), AutoRegressiveNN(32, [128, 128], [2])
    yield Case("MADE", size, backward(made, x[..., None]), "Pyro", backward(peer, x))


def discrete_flows(scale: int) -> Iterator[Case]:
    length, states = 16, 10
    x = nn.functional.one_hot(torch.randint(states, (8 * scale, length)), states).float()
    base, size = layers.TrainableCategorical(length, states), f"{len(x):,} x {length} x {states}"
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(length * states, length * states), nn.Unflatten(1, (length, states))
    )
    for flow in (
        layers.DiscreteAutoregressiveFlow(layers.MADE(length, states, hidden_dims=[64])),
        layers.DiscreteBipartiteFlow(network, torch.arange(length) % 2),
    ):
        name, density = type(flow).__name__, flow.distribution(base)
        yield Case(f"{name}, score", size, backward(density.log_prob, x))
        yield Case(f"{name}, sample", size, partial(density.sample, x.shape[:1]))


GROUPS = embedding, outputs, reversible, discrete_flows
