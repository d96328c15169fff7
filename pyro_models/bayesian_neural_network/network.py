"""``BayesianNeuralNetwork``: a likelihood on the output of a network of Bayesian layers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import inference
from inference.options import check_count
from inference.program import seeded
from inference.program.errors import first_index
from inference.variational.fitted import Fit
from pyro_models.arrays import to_tensor
from pyro_models.bayesian_neural_network import summaries
from pyro_models.bayesian_neural_network.batches import (
    as_batches,
    chunked,
    require_every_row_in_order,
)
from pyro_models.bayesian_neural_network.draws import in_groups
from pyro_models.bayesian_neural_network.likelihoods import (
    ConstantNoise,
    parameters_of,
    rescaled,
    split_head,
)
from pyro_models.bayesian_neural_network.posteriors import as_result
from pyro_models.bayesian_neural_network.scaling import Scaling, Tally
from pyro_models.bayesian_neural_network.summaries import ClassPrediction, Prediction, Statistics
from pyro_models.layers import BayesianLayer, sample_posterior, sample_prior, stochastic
from pyro_models.layers.programs import bayesian_layers
from pyro_models.modules import evaluating, fingerprint, register_parameters


class BayesianNeuralNetwork(nn.Module):
    """``weights ~ prior``, ``y_n ~ likelihood(net(x_n))``, with the layers' own guide.

    The sites are the layers' (``net.0.weight`` and so on), ``noise`` if it is constant, and ``y``
    in plate ``data``. MacKay (1992); Blundell et al. (2015), Weight Uncertainty in Neural Networks.

    Args:
        net: A module from ``(rows, ...)`` to ``(rows, features)``. It is trained in place.
        likelihood: What the features mean. ``"normal"``: means, with constant noise.
            ``"heteroscedastic"``: means, then noise scales before a softplus. ``"categorical"``
            or ``"bernoulli"``: logits. ``"poisson"``: log rates. The default is the stochastic
            output layer that ends a ``Sequential``, or else ``"normal"``.
        outputs: The columns of ``y``. With one, ``y`` is ``(rows,)`` or ``(rows, 1)``.
    """

    _untrained_guide: list[float] | None = None  # its fingerprint, when it missed the training

    def __init__(self, net: nn.Module, likelihood: str | None = None, *, outputs: int = 1) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an nn.Module; got {type(net).__name__}.")
        _refuse_prior_processes(net)
        self.outputs = check_count("outputs", outputs)
        self.net, self.head = split_head(net, likelihood, outputs)
        if isinstance(self.head, stochastic.Categorical) and outputs != 1:
            raise ValueError("A categorical likelihood has one label a row; leave out outputs.")
        self.x_scaling, self.y_scaling = Scaling("x"), Scaling("y")
        self._reads_indices = any(
            isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in net.modules()
        )
        if (like := next((p for p in net.parameters() if p.is_floating_point()), None)) is not None:
            for part in (self.head, self.x_scaling, self.y_scaling):
                part.to(like.device, like.dtype)

    def model(self, x: Any, y: Any = None) -> Tensor:
        """The Pyro model, on data in its original units. Without ``y`` it draws the targets."""
        x, y = self._data(x, y)
        likelihood = self._likelihood(x, *self._sample_prior())
        with pyro.plate("data", len(x), dim=-1):
            return pyro.sample("y", likelihood.to_event(int(self.outputs > 1)), obs=y)

    def guide(self, x: Any = None, y: Any = None) -> None:
        """The Pyro guide: each layer's own posterior, and a log-normal for constant noise."""
        self._sample_posterior()

    def standardize(self, x: Any, y: Any = None) -> None:
        """Make the network see regression data with mean 0 and spread 1, as ``fit`` does.

        Call it before giving ``model`` to another engine. Only the first call has an effect, as
        the weights depend on it. Class labels and their inputs, counts and indices are left alone.
        """
        tallies = {part: Tally() for part in self._unmeasured()}
        for batch in as_batches(x, y, labelled=True) if tallies else ():
            data = dict(zip("xy", self._checked_data(*batch, torch.float64), strict=True))
            for part, tally in tallies.items():
                tally.add(data[part.name])
        measured = [(part, part.measure(tally)) for part, tally in tallies.items()]
        for part, moments in measured:
            part.adopt(moments)
        if measured:
            self._untrained_guide = self._guide_fingerprint()

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        guide: Callable | None = None,
        standardize: bool = True,
        **options: Any,
    ) -> Fit:
        """Train through ``inference.fit``, which takes ``options``, in batches of 128 by default.

        ``x`` may be a ``DataLoader`` of ``(x, y)`` batches, which then sets their size. Pass
        ``standardize=False`` for a network that was pretrained on the data as it is. ``guide``
        replaces the layers' own; pass the fit as ``posterior`` to the methods that predict.
        """
        guide = self.guide if guide is None else guide
        with seeded(options.get("seed")):  # reading a loader draws random numbers
            data: tuple = self._checked_data(*next(as_batches(x, y, labelled=True)))
        if isinstance(x, DataLoader):
            data, options["loader"] = (), x
        else:
            options.setdefault("batch_size", min(128, len(data[0])))
        unused = [part for part in (self.x_scaling, self.y_scaling) if not part.active]
        versions = {w: w._version for w in self.parameters() if w.requires_grad}
        untrained = self._untrained_guide
        try:
            if standardize:
                with seeded(options.get("seed")):
                    self.standardize(x, y)
            fit = inference.fit(self.model, guide, *data, **options)
        except BaseException:
            if all(weight._version == version for weight, version in versions.items()):
                for part in unused:  # data that was refused must not set the scale of the next fit
                    part.forget()
                self._untrained_guide = untrained
            raise
        self._untrained_guide = None if guide == self.guide else self._guide_fingerprint()
        return fit

    def predict(
        self, x: Any, posterior: Any = None, *, draws: int = 200, seed: int | None = None
    ) -> Prediction | ClassPrediction:
        """Each row's prediction, with its uncertainty split between noise and the model.

        Args:
            x: The inputs, or a ``DataLoader`` of inputs or of ``(x, y)`` batches.
            posterior: An ArviZ result, Pyro's ``MCMC`` or a dict of draws, all of which are used;
                or a fit or guide to take ``draws`` from. The default is the network's own guide.
        """
        require_every_row_in_order(x)
        batches = as_batches(x, None, labelled=False)
        parts = self._average(summaries.average_predictions, batches, posterior, draws, seed)
        return type(parts[0])(*map(torch.cat, zip(*parts, strict=True)))

    def log_predictive(
        self,
        x: Any,
        y: Any = None,
        posterior: Any = None,
        *,
        draws: int = 1000,
        seed: int | None = None,
    ) -> Tensor:
        """``log mean_s p(y_n | x_n, weights_s)``, shape ``(rows,)``, in the units of ``y``.

        The other arguments are those of :meth:`predict`.
        """
        require_every_row_in_order(x)
        batches = as_batches(x, y, labelled=True)
        return torch.cat(self._average(summaries.average_scores, batches, posterior, draws, seed))

    def _guide_fingerprint(self) -> list[float]:
        """Of the trainable parameters that only the network's own guide reads."""
        own = [p for _, layer in bayesian_layers(self.net) for p in layer.variational_parameters()]
        own += self.head.parameters() if isinstance(self.head, ConstantNoise) else []
        trainable = [p for p in own if p.requires_grad and not nn.parameter.is_lazy(p)]
        return fingerprint(nn.ParameterList(trainable))

    def _unmeasured(self) -> list[Scaling]:
        """The scalings that this likelihood calls for and that no data has set."""
        scaled = []
        if not isinstance(self.head, stochastic.Categorical | stochastic.Bernoulli):
            scaled += [] if self._reads_indices else [self.x_scaling]
        if isinstance(self.head, ConstantNoise | stochastic.Normal | stochastic.MixtureLogistic):
            scaled += [self.y_scaling]
        return [part for part in scaled if not part.active]

    def _sample_prior(self) -> tuple[Callable, Tensor | None]:
        if isinstance(self.head, ConstantNoise):
            return sample_prior(self.net), self.head.sample_prior()
        register_parameters(self.head, "head")
        return sample_prior(self.net), None

    def _sample_posterior(self) -> tuple[Callable, Tensor | None]:
        noise = self.head.sample_posterior() if isinstance(self.head, ConstantNoise) else None
        return sample_posterior(self.net), noise

    def _likelihood(self, x: Tensor, network: Callable, noise: Tensor | None) -> Any:
        """The distribution of ``y``, with batch shape ``(rows,)`` or ``(rows, outputs)``."""
        if (moments := self.x_scaling.current()) is not None:
            if moments.loc.dim() and moments.loc.shape != x.shape[1:]:
                raise ValueError(
                    f"x had {len(moments.loc)} columns in training; got shape {tuple(x.shape)}."
                )
            x = (x - moments.loc) / moments.scale
        parameters = parameters_of(self.head, network(x), len(x), self.outputs)
        if isinstance(self.head, ConstantNoise) and noise is not None:
            likelihood = self.head.around(parameters, noise)
        else:
            likelihood = self.head.build(parameters)
        moments = self.y_scaling.current()
        return likelihood if moments is None else rescaled(likelihood, *moments)

    def _data(self, x: Any, y: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Any]:
        """``x`` and ``y`` as tensors of the right shapes, in the dtype of the run."""
        like = self.x_scaling.declare("active")
        dtype = dtype or like.dtype
        x = x if isinstance(x, Tensor) else to_tensor(x, dtype)
        if x.dim() == 0 or len(x) == 0:
            raise ValueError(f"x needs at least one row; got shape {tuple(x.shape)}.")
        if self._reads_indices:
            x = x.to(like.device, dtype if x.is_floating_point() else torch.int64)
        else:
            x = (x[:, None] if x.dim() == 1 else x).to(like.device, dtype)
        if y is None:
            return x, None
        y = y if isinstance(y, Tensor) else to_tensor(y, dtype)
        shape = (len(x),) if self.outputs == 1 else (len(x), self.outputs)
        if y.shape not in (shape, (len(x), self.outputs)):
            raise ValueError(
                f"y must have shape {shape}, as x has {len(x)} rows and outputs={self.outputs}; "
                f"got {tuple(y.shape)}."
            )
        is_label = isinstance(self.head, stochastic.Categorical) and not y.is_floating_point()
        return x, y.reshape(shape).to(like.device, torch.int64 if is_label else dtype)

    def _checked_data(self, x: Any, y: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Any]:
        x, y = self._data(x, y, dtype)
        for name, values in {"x": x, "y": y}.items():
            if values is not None and not values.isfinite().all():
                index = first_index(~values.isfinite())
                raise ValueError(
                    f"{name} has the value {values[index].item()} at index {index}. Drop or fill "
                    "in missing values."
                )
        return x.detach(), y

    def _average(
        self, average: Callable, batches: Iterable, posterior: Any, draws: int, seed: int | None
    ) -> list:
        """``average`` over the posterior for each chunk of rows, so that memory stays flat."""
        draws = check_count("draws", draws)
        untrained = self._untrained_guide
        if posterior is None and untrained and untrained == self._guide_fingerprint():
            raise ValueError(
                "The network's own guide was not trained on this data. Pass the result of the "
                "other guide or engine as posterior, or call fit."
            )
        with evaluating(self, seed, posterior):
            chunks = chunked(self._checked_data(*batch) for batch in batches)
            guide = posterior.guide if isinstance(posterior, Fit) else posterior
            # A DataTree is not callable, and would compare entry by entry to something true.
            if guide is None or (callable(guide) and guide == self.guide):
                return [average(self._own_draws(*chunk, draws)) for chunk in chunks]
            # A guide may run the model, in which a missing y would be latent. Any likelihood
            # can score zeros.
            first = next(chunks)
            arguments = self._data(first[0][:1], torch.zeros(1, self.outputs))
            scaling = self.x_scaling.as_params() | self.y_scaling.as_params()
            result = as_result(posterior, arguments, draws, scaling)
            chunks = chain([first], chunks)
            return [average([self._result_draws(result, *chunk)]) for chunk in chunks]

    def _own_draws(self, x: Tensor, y: Any, draws: int) -> Iterator[Statistics]:
        return in_groups(lambda: self._statistics(x, y, *self._sample_posterior()), draws)

    def _result_draws(self, result: Any, x: Tensor, y: Any) -> Statistics:
        def program(x: Tensor, y: Any) -> None:
            for name, values in self._statistics(x, y, *self._sample_prior()).items():
                pyro.deterministic(name, values)

        drawn = inference.predict(program, result, x, y).posterior_predictive
        return {
            name: torch.from_numpy(drawn[name].values).flatten(0, 1).to(x.device)
            for name in drawn.data_vars
        }

    def _statistics(self, x: Tensor, y: Any, network: Callable, noise: Tensor | None) -> Statistics:
        likelihood = self._likelihood(x, network, noise)
        return summaries.describe(likelihood) if y is None else summaries.score(likelihood, y)


def _refuse_prior_processes(net: nn.Module) -> None:
    for path, layer in net.named_modules(prefix="net"):
        # Naming the class would load GPyTorch for every network.
        is_exact = isinstance(layer, BayesianLayer) and hasattr(layer, "log_marginal_likelihood")
        if is_exact and not len(layer.get_buffer("inputs")):
            raise ValueError(
                f"{path} is an exact Gaussian process without data, which would stay at its prior. "
                "Use SparseGaussianProcess, or the layer's own fit."
            )
