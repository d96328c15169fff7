"""What is kept of each posterior draw's likelihood, and its averages over the draws."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

Statistics = dict[str, Tensor]


class Prediction(NamedTuple):
    """The predictive moments of each target, ``(rows,)`` or ``(rows, outputs)``, in its units.

    Attributes:
        mean: ``E[y]``.
        noise_variance: ``E[Var(y | weights)]``, which more data would not remove.
        model_variance: ``Var(E[y | weights])``, which comes from not knowing the weights.
    """

    mean: Tensor
    noise_variance: Tensor
    model_variance: Tensor

    @property
    def variance(self) -> Tensor:
        """``Var(y)``, the sum of the noise's part and the model's."""
        return self.noise_variance + self.model_variance

    @property
    def stddev(self) -> Tensor:
        """The square root of ``variance``."""
        return self.variance.sqrt()


class ClassPrediction(NamedTuple):
    """Class probabilities, and their entropy in nats split as by Depeweg et al. (2018).

    Attributes:
        probs: ``(rows, classes)``; for a Bernoulli likelihood, the probability of each one.
        noise_entropy: ``E[H(y | weights)]``, one value a label.
        model_entropy: The mutual information between the label and the weights.
    """

    probs: Tensor
    noise_entropy: Tensor
    model_entropy: Tensor

    @property
    def entropy(self) -> Tensor:
        """The entropy of ``probs``, the sum of the noise's part and the model's."""
        return self.noise_entropy + self.model_entropy


def describe(likelihood: Any) -> Statistics:
    """What a prediction needs of one draw."""
    if isinstance(likelihood, dist.Categorical | dist.Bernoulli):
        return {"mean": likelihood.probs, "entropy": likelihood.entropy()}
    return {"mean": likelihood.mean, "variance": likelihood.variance}


def score(likelihood: Any, y: Tensor) -> Statistics:
    """Each row's log-likelihood at one draw."""
    if likelihood.support.is_discrete and (invalid := ~likelihood.support.check(y)).any():
        raise ValueError(
            f"y holds {y[invalid][0].item():g}, which is outside the likelihood's support, "
            f"{likelihood.support}. Classes are numbered from zero."
        )
    return {"score": likelihood.log_prob(y).reshape(len(y), -1).sum(1)}


def average_predictions(chunks: Iterable[Statistics]) -> Prediction | ClassPrediction:
    """Merge chunks of :func:`describe`, each with a leading axis of draws."""
    count, origin = 0, None
    sums: Statistics = {}
    for chunk in chunks:
        # Sums about the first draw keep a small variance beside a large mean.
        origin = chunk["mean"][0] if origin is None else origin
        shift = chunk["mean"] - origin
        for name, values in {**chunk, "mean": shift, "square": shift.square()}.items():
            sums[name] = sums.get(name, 0) + values.sum(0)
        count += len(shift)
    assert origin is not None
    means = {name: total / count for name, total in sums.items()}
    mean = origin + means["mean"]
    if "variance" in means:
        spread = (means["square"] - means["mean"].square()).clamp(min=0)
        return Prediction(mean, means["variance"], spread)
    probs = mean.clamp(0, 1)
    if probs.shape == means["entropy"].shape:
        entropy = torch.special.entr(probs) + torch.special.entr(1 - probs)
    else:
        entropy = torch.special.entr(probs).sum(-1)
    return ClassPrediction(probs, means["entropy"], (entropy - means["entropy"]).clamp(min=0))


def average_scores(chunks: Iterable[Statistics]) -> Tensor:
    """``log mean_s p(y | weights_s)`` from chunks of :func:`score`."""
    count, total = 0, torch.tensor(-math.inf)
    for chunk in chunks:
        total = chunk["score"].logsumexp(0).logaddexp(total.to(chunk["score"]))
        count += len(chunk["score"])
    return total - math.log(count)
