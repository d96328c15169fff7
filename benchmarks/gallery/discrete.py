"""Discrete latents that enumeration sums out."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.ops.indexing import Vindex

from .registry import example, floats


def clusters(rng):
    centres = np.array([[-8, -8], [8, 8], [1.5, 1.5], [-0.5, 1]])
    return (floats(rng.normal(np.repeat(centres, 50, axis=0))),)


@example(clusters)
@config_enumerate
def stick_breaking(y):
    """After Pyro's Dirichlet process mixture tutorial."""
    with pyro.plate("sticks", 5):
        beta = pyro.sample("beta", dist.Beta(1, 1.0))
    with pyro.plate("components", 6):
        mu = pyro.sample("mu", dist.MultivariateNormal(torch.zeros(2), 25 * torch.eye(2)))
    pad = torch.nn.functional.pad
    weights = pad(beta, (0, 1), value=1) * pad((1 - beta).cumprod(-1), (1, 0), value=1)
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.MultivariateNormal(mu[z], torch.eye(2)), obs=y)


def chorales(rng):
    return floats(rng.random((20, 50, 12)) < 0.25), torch.tensor(rng.integers(25, 51, 20))


@example(chorales)
def hidden_markov(notes, lengths):
    """After Pyro's hidden Markov model of chorales, on a subset's size."""
    move = pyro.sample("move", dist.Dirichlet(0.9 * torch.eye(4) + 0.5).to_event(1))
    emit = pyro.sample("emit", dist.Beta(0.5, 0.9).expand([4, 12]).to_event(2))
    tones = pyro.plate("tones", 12, dim=-1)
    with pyro.plate("songs", len(notes), dim=-2) as batch:
        x = 0
        for t in pyro.markov(range(lengths.max())):
            with poutine.mask(mask=(t < lengths[batch]).unsqueeze(-1)):
                x = pyro.sample(
                    f"x_{t}", dist.Categorical(move[x]), infer={"enumerate": "parallel"}
                )
                with tones:
                    pyro.sample(f"y_{t}", dist.Bernoulli(emit[x.squeeze(-1)]), obs=notes[batch, t])


@example(lambda rng: (floats(rng.normal(np.repeat(rng.choice([-2, 0, 2], 50), 10))),))
def discrete_hmm(y):
    """After posteriordb's Gaussian hidden Markov model, through Pyro's DiscreteHMM."""
    move = pyro.sample("move", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
    means = pyro.sample("means", dist.Normal(torch.tensor([-2.0, 0.0, 2.0]), 1.0).to_event(1))
    pyro.sample("y", dist.DiscreteHMM(torch.zeros(3), move.log(), dist.Normal(means, 1.0)), obs=y)


def dippers(rng):
    age = np.arange(7) - rng.integers(6, size=(294, 1))
    alive = (age >= 0) & (age < rng.geometric(0.44, (294, 1)))
    return (floats(alive & ((age == 0) | (rng.random((294, 7)) < 0.9))),)


@example(dippers)
def capture_recapture(history):
    """After Pyro's Cormack-Jolly-Seber example."""
    survival = pyro.sample("survival", dist.Uniform(0.0, 1.0))
    recapture = pyro.sample("recapture", dist.Uniform(0.0, 1.0))
    with pyro.plate("animals", len(history), dim=-1):
        z, marked = torch.ones(len(history)), torch.zeros(len(history)).bool()
        for t in pyro.markov(range(history.shape[1])):
            with poutine.mask(mask=marked):
                alive = marked.float() * survival * z + (1 - marked.float())
                z = pyro.sample(f"z_{t}", dist.Bernoulli(alive), infer={"enumerate": "parallel"})
                pyro.sample(f"y_{t}", dist.Bernoulli(recapture * z), obs=history[:, t])
            marked = marked | history[:, t].bool()


def judgements(rng):
    truth = rng.integers(4, size=(45, 1))
    labels = np.where(rng.random((45, 7)) < 0.8, truth, rng.integers(4, size=(45, 7)))
    return torch.tensor([0, 0, 0, 1, 2, 3, 4]), torch.tensor(labels)


@example(judgements)
@config_enumerate
def dawid_skene(rater, labels):
    """After NumPyro's example of annotation models."""
    with pyro.plate("raters", 5, dim=-2), pyro.plate("classes", 4, dim=-1):
        confusion = pyro.sample("confusion", dist.Dirichlet(torch.ones(4)))
    prevalence = pyro.sample("prevalence", dist.Dirichlet(torch.ones(4)))
    with pyro.plate("items", len(labels), dim=-2):
        c = pyro.sample("c", dist.Categorical(prevalence))
        with pyro.plate("positions", len(rater), dim=-1):
            pyro.sample("y", dist.Categorical(Vindex(confusion)[rater, c, :]), obs=labels)


def corpus(rng):
    words = rng.dirichlet(np.ones(5), 25) @ rng.dirichlet(np.full(50, 0.2), 5)
    return (torch.tensor(np.stack([rng.choice(50, 40, p=p) for p in words], axis=1)),)


@example(corpus)
def topics(words):
    """After Pyro's latent Dirichlet allocation, on a small corpus as in posteriordb."""
    with pyro.plate("topics", 5):
        vocabulary = pyro.sample("vocabulary", dist.Dirichlet(torch.ones(50) / 2))
    with pyro.plate("documents", words.shape[1]):
        mixture = pyro.sample("mixture", dist.Dirichlet(torch.ones(5)))
        with pyro.plate("words", words.shape[0]):
            z = pyro.sample("z", dist.Categorical(mixture), infer={"enumerate": "parallel"})
            pyro.sample("w", dist.Categorical(vocabulary[z]), obs=words)


def surveys(rng):
    cover = rng.normal(size=200)
    return floats(cover), floats(rng.binomial(3, 0.5 * (rng.logistic(cover) > 0)))


@example(surveys)
def occupancy(cover, detections):
    """After the site-occupancy model of Kery and Schaub; NUTS enumerates it unasked."""
    a = pyro.sample("a", dist.Normal(0.0, 2.0))
    b = pyro.sample("b", dist.Normal(0.0, 2.0))
    p = pyro.sample("p", dist.Beta(1.0, 1.0))
    with pyro.plate("sites", len(cover)):
        z = pyro.sample("z", dist.Bernoulli(logits=a + b * cover))
        pyro.sample("y", dist.Binomial(3, z * p), obs=detections)
