"""The sparse Gamma deep exponential family of Ranganath, Tang, Charlin and Blei (2015)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn

import inference
from inference.program import seeded
from inference.program.sparse import as_scipy
from inference.variational.fitted import Fit
from pyro_models.arrays import as_float_tensor
from pyro_models.counts import as_counts
from pyro_models.deep_exponential_family.guide import DocumentGuide, weight_factors
from pyro_models.deep_exponential_family.start import rough_posterior
from pyro_models.distributions import FactorizedPoisson, Gamma
from pyro_models.distributions.poisson import rates_at_counts
from pyro_models.modules import fingerprint

WEIGHT_PRIOR = (0.1, 0.3)
TOP_LAYER_PRIOR = (0.1, 0.1)
# Up to this many cells, plain operations on a dense matrix are quicker, and NUTS can compile them.
DENSE_CELLS = 2**14
_WEIGHT_DRAWS = 200  # for the mean under another guide


class DeepExponentialFamily(nn.Module):
    """Counts explained by layers of sparse positive activations: topics, and topics of topics.

    With shapes and rates, and layer 0 next to the data::

        w[l]   ~ Gamma(0.1, 0.3)
        z[top] ~ Gamma(0.1, 0.1)
        z[l]   ~ Gamma(shape, shape / (z[l + 1] @ w[l + 1]))
        x      ~ Poisson(z[0] @ w[0])

    The sites are ``w0`` ``(units[0], feature_size)``, ``w1`` ``(units[1], units[0])`` and so on,
    and in plate ``data``, ``z0`` ``(documents, units[0])``, ``z1``, ... and ``x``. Counts are a
    ``(documents, feature_size)`` matrix, dense or SciPy sparse. Ranganath, Tang, Charlin and Blei
    (2015), Deep Exponential Families.

    Args:
        feature_size: Number of terms.
        units: Size of each layer, from the one next to the data upward.
        shape: Concentration of the lower layers; under one, it makes them sparse.
    """

    _bypassed_guide: list[float] | None = None  # its fingerprint, after another guide's fit

    def __init__(self, feature_size: int, units: Sequence[int], shape: float = 0.1) -> None:
        super().__init__()
        sizes = [feature_size, *(units if np.ndim(units) == 1 else [])]
        if len(sizes) < 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
            raise ValueError(
                "feature_size must be a positive integer and units a list of them, such as "
                f"[100, 30, 15]; got {feature_size!r} and {units!r}."
            )
        if not 0 < shape < np.inf:
            raise ValueError(f"shape must be a positive number; got {shape!r}.")
        self.feature_size, *self.units = map(int, sizes)
        self.shape = float(shape)
        self.weight_guide: Any = weight_factors(self.feature_size, self.units)
        self.document_guide = DocumentGuide(self.units)

    def model(self, x: Any = None, rows: int = 1) -> Tensor:
        """The Pyro model. It observes ``x`` or, without it, generates ``rows`` documents."""
        weights = [
            pyro.sample(factor.site, self._prior(*WEIGHT_PRIOR, factor.raw_mean.shape))
            for factor in self.weight_guide
        ]
        return self._documents(weights, x, rows)

    def guide(self, x: Any) -> None:
        """The Gamma mean-field Pyro guide. Its first call fixes the number of documents."""
        for factor in self.weight_guide:
            pyro.sample(factor.site, factor.distribution(event_dim=2))
        self.document_guide(x)

    def fit(self, data: Any, *, guide: Callable | None = None, **options: Any) -> Fit:
        """Train through ``inference.fit``, which takes ``options``, on the non-zero counts.

        A later call carries on from the present topics, with the same or with other documents.
        ``guide`` replaces the model's own, and gets dense data as a tensor and sparse data as a
        SciPy matrix; pass the fit as ``posterior`` to the summaries.
        """
        counts = self._counts(data)
        if guide not in (None, self.guide):
            given = counts if counts.layout == torch.strided else as_scipy(counts)
            fit = inference.fit(self.model, guide, given, **options)
            self._bypassed_guide = fingerprint(self.weight_guide)
            return fit
        if self.document_guide.documents not in (None, counts.shape[0]):
            self.document_guide = DocumentGuide(self.units).to(self._like)
        return inference.fit(self.model, self.guide, as_scipy(counts), **options)

    def topics(self, posterior: Any = None) -> Tensor:
        """Each topic's distribution over terms, shape ``(units[0], feature_size)``.

        It is the posterior mean of ``w0`` with rows normalised. ``posterior`` is a fit, an ArviZ
        result or a dictionary of draws by site; the default is this model's own guide.
        """
        terms = self._mean_weights(posterior, layers=1)[0]
        return terms / terms.sum(-1, keepdim=True)

    def subtopics(self, posterior: Any = None, *, layer: int = 1) -> Tensor:
        """The share of each upper unit's words that passes through each unit of the layer below.

        The shape is ``(units[layer], units[layer - 1])``, and rows sum to one.
        """
        if not 1 <= layer < len(self.units):
            raise ValueError(f"With units={self.units} there is no upper layer {layer}.")
        words, *above = self._mean_weights(posterior, layers=layer + 1)
        for weights in above:
            words = weights * words.sum(-1)
        return words / words.sum(-1, keepdim=True)

    def top_words(
        self, vocabulary: Iterable[str], count: int = 10, posterior: Any = None
    ) -> list[list[str]]:
        """The ``count`` most probable words of each row of :meth:`topics`."""
        words = list(vocabulary)
        if isinstance(vocabulary, Mapping):  # scikit-learn's vocabulary_ maps words to columns
            words.sort(key=vocabulary.__getitem__)
        if len(words) != self.feature_size:
            raise ValueError(f"Expected {self.feature_size} words, one a column; got {len(words)}.")
        best = self.topics(posterior).topk(min(count, self.feature_size)).indices
        return [[str(words[term]) for term in topic] for topic in best.tolist()]

    def transform(
        self, x: Any, posterior: Any = None, *, steps: int | None = 200, seed: int | None = None
    ) -> Tensor:
        """The share of each document's words that each topic explains, ``(documents, units[0])``.

        The weights are held at their posterior mean while a fresh guide is fitted to ``x``.
        """
        weights = self._mean_weights(posterior)
        expected = self._activations(weights, x, steps, seed) * weights[0].sum(-1)
        return expected / expected.sum(-1, keepdim=True)

    def perplexity(
        self,
        seen: Any,
        scored: Any,
        posterior: Any = None,
        *,
        steps: int | None = 200,
        seed: int | None = None,
    ) -> float:
        """``exp(-mean log p(word | document))`` over the words in ``scored``.

        Row ``d`` of ``seen`` and of ``scored`` are two parts of one held-out document. Its topics
        are inferred from the first as in :meth:`transform`, and ``p(word | document)`` is the
        word's share of the mean Poisson rate.
        """
        seen, scored = self._counts(seen), self._counts(as_scipy(self._counts(scored)))
        if seen.shape != scored.shape or not scored.values().any():
            raise ValueError(
                "seen and scored need one row for each document, and scored at least one word; "
                f"got {len(seen)} and {len(scored)} rows, and {scored.values().sum():g} words."
            )
        weights = self._mean_weights(posterior)
        activations, terms = self._activations(weights, seen, steps, seed), weights[0]
        activations = activations / (activations @ terms.sum(-1, keepdim=True))
        log_probabilities = rates_at_counts(activations, terms, scored).log().double()
        counts = scored.values().double()
        return float(torch.exp(-(counts @ log_probabilities) / counts.sum()))

    def _documents(self, weights: list[Tensor], x: Any = None, rows: int = 1) -> Tensor:
        """The model below the weights."""
        if x is not None:
            x = self._counts(x)
            if x.layout != torch.strided and x.numel() <= DENSE_CELLS:
                x = x.to_dense()
        # Vectorised draws of a weight have a size-one axis where documents go.
        weights = [w.squeeze(-3) if w.dim() > 2 else w for w in weights]
        top = len(self.units) - 1
        with pyro.plate("data", rows if x is None else len(x), dim=-1):
            z = pyro.sample(f"z{top}", self._prior(*TOP_LAYER_PRIOR, [self.units[top]]))
            for layer in reversed(range(top)):
                # The floor keeps the rate and its gradient finite if every parent underflows.
                mean = z @ weights[layer + 1] + torch.finfo(z.dtype).tiny ** 0.5
                prior = Gamma(self.shape, self.shape / mean, validate_args=False)
                z = pyro.sample(f"z{layer}", prior.to_event(1))
            return pyro.sample("x", FactorizedPoisson(z, weights[0], validate_args=False), obs=x)

    def _activations(
        self, weights: list[Tensor], x: Any, steps: int | None, seed: int | None
    ) -> Tensor:
        """The posterior mean of ``z0`` given ``weights``."""
        guide: Any = DocumentGuide(self.units).to(self._like)
        model, counts = partial(self._documents, weights), as_scipy(self._counts(x))
        start = rough_posterior(self._counts(counts), weights, self.shape, TOP_LAYER_PRIOR)
        with seeded(seed):
            guide.start_from(*start)
        inference.fit(model, guide, counts, steps=steps, seed=seed, progress=False)
        return guide.factors[0].mean.detach()

    def _mean_weights(self, posterior: Any, layers: int | None = None) -> list[Tensor]:
        factors = list(self.weight_guide)[:layers]
        if isinstance(posterior, Fit):
            if posterior.guide == self.guide:
                with posterior.scope():  # its own weights, whatever was trained since
                    return [factor.mean.detach() for factor in factors]
            sites = [factor.site for factor in factors]
            posterior = posterior.sample(draws=_WEIGHT_DRAWS, keep=sites, seed=0)
        if posterior is None:
            if self._bypassed_guide and self._bypassed_guide == fingerprint(self.weight_guide):
                raise ValueError("The last fit used another guide. Pass that fit as posterior.")
            if self.document_guide.documents is None:
                raise ValueError("Fit the model first, or pass a posterior.")
            return [factor.mean.detach() for factor in factors]
        draws = getattr(posterior, "posterior", posterior)
        means = []
        for factor in factors:
            shape = factor.raw_mean.shape
            if factor.site not in draws or np.shape(draws[factor.site])[-2:] != shape:
                raise ValueError(
                    f"The posterior needs draws of {factor.site!r} with shape (..., {shape[0]}, "
                    f"{shape[1]})."
                )
            values = as_float_tensor(draws[factor.site], self._like)
            means.append(values.detach().reshape(-1, *shape).mean(0))
        return means

    def _prior(self, concentration: float, rate: float, shape: Sequence[int]) -> Any:
        parameters = self._like.new_tensor(concentration), self._like.new_tensor(rate)
        return Gamma(*parameters, validate_args=False).expand(shape).to_event(len(shape))

    def _counts(self, data: Any) -> Tensor:
        return as_counts(data, self.feature_size, self._like)

    @property
    def _like(self) -> Tensor:
        """A tensor with the model's dtype and device."""
        return self.weight_guide[0].raw_mean
