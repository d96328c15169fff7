"""The methods of the ready models. A peer is the least torch code that does the same sums."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import pyro.distributions as dist
import torch
from sklearn.decomposition import LatentDirichletAllocation
from torch import nn

from benchmarks.entry_points.case import Case
from pyro_models import BayesianNeuralNetwork, DeepExponentialFamily, VariationalAutoencoder, layers


def tanh_network(*sizes: int) -> nn.Sequential:
    pairs = pairwise(sizes)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.Tanh())))[:-1]


def autoencoder(scale: int) -> Iterator[Case]:
    x, z = torch.rand(10 * scale, 784).round(), torch.randn(10 * scale, 50)
    vae, size, particles = VariationalAutoencoder(784, [200], 50), f"{len(x):,} images", 20
    encoder, decoder = tanh_network(784, 200, 100), tanh_network(50, 200, 784)

    def encode() -> dist.Normal:
        loc, raw = encoder(x).chunk(2, -1)
        return dist.Normal(loc, nn.functional.softplus(raw))

    def log_likelihood() -> torch.Tensor:
        draws = (posterior := encode()).sample((particles,))
        ratio = dist.Normal(0.0, 1.0).log_prob(draws) - posterior.log_prob(draws)
        likelihood = dist.Bernoulli(logits=decoder(draws)).log_prob(x)
        return (ratio.sum(-1) + likelihood.sum(-1)).logsumexp(0)

    def divergence() -> torch.Tensor:
        return torch.distributions.kl_divergence(encode(), dist.Normal(0.0, 1.0)).sum(-1)

    for name, arguments, theirs in (
        ("encode", (x,), encode),
        ("decode", (z,), lambda: dist.Bernoulli(logits=decoder(z))),
        ("reconstruct", (x,), lambda: decoder(encode().mean).sigmoid()),
        ("sample", (len(x),), lambda: decoder(torch.randn_like(z)).sigmoid().bernoulli()),
        ("kl_divergence", (x,), divergence),
        ("log_likelihood", (x, particles), log_likelihood),
    ):
        with torch.no_grad():
            yield Case(
                f"VAE.{name}", size, partial(getattr(vae, name), *arguments), "torch", theirs
            )


def neural_network(scale: int) -> Iterator[Case]:
    x, draws = torch.randn(100 * scale, 10), 200
    y, size = x[:, 0], f"{len(x):,} rows, {draws} draws"
    net = nn.Sequential(layers.LinearFlipout(10, 50), nn.Tanh(), layers.LinearFlipout(50, 1))
    bnn = BayesianNeuralNetwork(net)
    bnn.fit(x, y, steps=2, progress=False)

    def outputs() -> torch.Tensor:
        def output() -> torch.Tensor:
            hidden = torch.addmm(torch.randn(50), x, torch.randn(10, 50)).tanh()
            return hidden @ torch.randn(50) + torch.randn(())

        return torch.stack([output() for _ in range(draws)])

    predict = partial(bnn.predict, x, draws=draws)
    yield Case("BNN.predict", size, predict, "torch", lambda: torch.var_mean(outputs(), 0))
    yield Case(
        "BNN.log_predictive",
        size,
        partial(bnn.log_predictive, x, y, draws=draws),
        "torch",
        lambda: dist.Normal(outputs(), 1.0).log_prob(y).logsumexp(0),
    )


def topic_model(scale: int) -> Iterator[Case]:
    seen, scored = torch.poisson(torch.full((2, 10 * scale, 1000), 0.05))
    model, size = DeepExponentialFamily(1000, [20, 10]), f"{len(seen):,} documents"
    model.fit(seen, steps=2, progress=False)
    lda = LatentDirichletAllocation(20, max_iter=2, random_state=0).fit(seen.numpy())
    ours, theirs = partial(model.transform, seen), partial(lda.transform, seen.numpy())
    yield Case("DEF.transform", size, ours, "LDA", theirs)
    ours, theirs = partial(model.perplexity, seen, scored), partial(lda.perplexity, scored.numpy())
    yield Case("DEF.perplexity", size, ours, "LDA", theirs)
    words = [str(index) for index in range(500 * scale)]
    wide, size = DeepExponentialFamily(len(words), [20, 10]), f"{len(words):,} terms"
    wide.fit(torch.poisson(torch.full((10, len(words)), 0.05)), steps=2, progress=False)
    yield Case("DEF.topics", size, wide.topics)
    yield Case("DEF.top_words", size, partial(wide.top_words, words))


GROUPS = autoencoder, neural_network, topic_model
