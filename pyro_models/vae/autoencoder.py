"""The variational autoencoder of Kingma and Welling (2014)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import inference
from inference.options import check_count
from inference.variational import Fit
from pyro_models.arrays import as_float_tensor
from pyro_models.modules import evaluating, fingerprint, register_parameter, register_parameters
from pyro_models.vae.data import (
    as_matrix,
    binarized,
    check_finite,
    check_probabilities,
    check_same_rows,
    check_scorable,
)
from pyro_models.vae.networks import Decoder, Encoder
from pyro_models.vae.priors import code_flow, context_features, normal_parameters, split_prior

LIKELIHOODS = ("bernoulli", "normal")
# Without a floor, a constant feature drives its noise to zero and the likelihood to infinity.
_LEAST_NOISE = 0.01
_ELEMENTS_PER_CHUNK = 2**20
_FLOW_PARTICLES = 100
_CODE_DRAWS = 200


class VariationalAutoencoder(nn.Module):
    """``z ~ prior``, ``x ~ likelihood(decoder(z))``, with the guide ``q(z | x)`` from an encoder.

    The sites are ``z`` ``(rows, latent_dim)`` and ``x`` ``(rows, input_dim)``, in plate ``data``.
    Kingma and Welling (2014), Auto-Encoding Variational Bayes.

    Args:
        input_dim: Features in a row. Data ``(rows, ...)`` with that many is flattened.
        hidden_dims: The encoder's hidden sizes; the decoder's mirror them. May be empty.
        latent_dim: Size of the code.
        likelihood: ``"bernoulli"`` on the decoder's logits, or ``"normal"`` around its output
            with a learned scale for each feature.
        activation: The class of the hidden layers' activation, such as ``nn.SiLU``.
        prior: A ``Normal`` or ``MultivariateNormal`` over codes, or a flow's distribution with
            one as its base. The default is standard.
        prior_flow: A reversible layer or transform that the prior's draws pass through. It is
            trained with the decoder.
        posterior_flow: One that the encoder's draws pass through (Rezende and Mohamed 2015). If
            it has ``context_features``, the encoder also supplies that context.
        encoder: A module from ``(rows, input_dim)`` to the code's mean and log variance,
            and perhaps a context for ``posterior_flow``.
        decoder: A module from ``(rows, latent_dim)`` to ``(rows, input_dim)``.
    """

    prior_loc: Tensor
    prior_scale: Tensor
    standardized: Tensor
    _bypassed_encoder: list[float] | None = None  # its fingerprint, after another guide's fit

    def __init__(
        self,
        input_dim: int,
        hidden_dims: Sequence[int],
        latent_dim: int,
        *,
        likelihood: str = "bernoulli",
        activation: type[nn.Module] = nn.Tanh,
        prior: Any = None,
        prior_flow: Any = None,
        posterior_flow: Any = None,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if likelihood not in LIKELIHOODS:
            raise ValueError(f"likelihood must be one of {LIKELIHOODS}; got {likelihood!r}.")
        self.input_dim, self.latent_dim, self.likelihood = input_dim, latent_dim, likelihood
        prior, own_flow = split_prior(prior)
        if own_flow is not None:
            prior_flow = own_flow if prior_flow is None else [own_flow, prior_flow]
        self.prior_flow = code_flow(prior_flow, "The prior's flow")
        self.posterior_flow = code_flow(posterior_flow, "posterior_flow")
        self._context_features = context_features(self.posterior_flow)
        if context_features(self.prior_flow):
            raise ValueError("The prior's flow has no context to read. Leave out context_features.")
        if encoder is None:
            encoder = Encoder(
                input_dim, hidden_dims, latent_dim, activation, self._context_features
            )
        if decoder is None:
            decoder = Decoder(latent_dim, list(reversed(hidden_dims)), input_dim, activation)
        self.encoder, self.decoder = encoder, decoder

        loc, scale = normal_parameters(prior, latent_dim)
        self.register_buffer("prior_loc", loc)
        self.register_buffer("prior_scale", scale)
        if likelihood == "normal":
            self.log_noise = nn.Parameter(torch.zeros(input_dim))
            # Frozen parameters rather than buffers, so that they travel in a fit's results.
            self.data_loc = nn.Parameter(torch.zeros(input_dim), requires_grad=False)
            self.data_scale = nn.Parameter(torch.ones(input_dim), requires_grad=False)
            self.register_buffer("standardized", torch.tensor(False))
        if any(map(nn.parameter.is_lazy, self.parameters())):
            self.reconstruct(torch.zeros(2, input_dim))  # gives lazy layers their shapes

    def model(self, x: Any = None, rows: int = 1) -> Tensor:
        """The Pyro model. It observes ``x`` or, without it, generates ``rows`` rows."""
        register_parameters(self, "vae", exclude=("encoder", "posterior_flow"))
        if self.likelihood == "normal":
            register_parameter(self.data_loc, "vae", "data_loc")
            register_parameter(self.data_scale, "vae", "data_scale")
        if x is not None:
            x = self._observations(x)
        with pyro.plate("data", rows if x is None else len(x), dim=-1):
            z = pyro.sample("z", self.prior)
            return pyro.sample("x", self.decode(z), obs=x)

    def guide(self, x: Any) -> Tensor:
        """The amortised Pyro guide, ``z ~ encode(x)``."""
        register_parameters(self.encoder, "vae.encoder")
        if self.posterior_flow is not None:
            register_parameters(self.posterior_flow, "vae.posterior_flow")
        posterior = self._encode(self._matrix(x))  # the model checks the values
        with pyro.plate("data", posterior.batch_shape[0], dim=-1):
            return pyro.sample("z", posterior)

    def fit(
        self, data: Any, *, guide: Callable | None = None, binarize: bool = False, **options: Any
    ) -> Fit:
        """Train through ``inference.fit``, which takes ``options``, in batches of 128 by default.

        With ``binarize``, values in [0, 1] are the probabilities of pixels redrawn at each step.
        The first fit of a normal likelihood records each feature's mean and spread, so that the
        networks see standardised data; results stay in the data's units. ``guide`` replaces
        the encoder; pass the fit as ``posterior`` to the methods that need codes.
        """
        if isinstance(data, DataLoader):
            raise TypeError(
                "fit takes an array. For a DataLoader, call "
                "inference.fit(vae.model, vae.guide, loader=loader)."
            )
        if binarize:
            if self.likelihood != "bernoulli":
                raise ValueError("binarize=True is for likelihood='bernoulli'.")
            data = self._matrix(data)
            check_probabilities(data)
            options["batch_fn"] = binarized
        else:
            data = self._observations(data)
        if self.likelihood == "normal" and not self.standardized:
            spread = data.std(0, correction=0)
            self.data_loc.copy_(data.mean(0))
            self.data_scale.copy_(spread.where(data.amax(0) > data.amin(0), 1.0))
            self.standardized.fill_(True)
        options.setdefault("batch_size", min(128, len(data)))
        before = fingerprint(self.encoder)
        fit = inference.fit(self.model, self.guide if guide is None else guide, data, **options)
        trainable = any(weight.requires_grad for weight in self.encoder.parameters())
        self._bypassed_encoder = before if guide not in (None, self.guide) and trainable else None
        return fit

    @property
    def prior(self) -> Any:
        """``p(z)``, with event shape ``(latent_dim,)``."""
        loc, scale = self.prior_loc, self.prior_scale
        base: Any
        if scale.dim() == 2:
            base = dist.MultivariateNormal(loc, scale_tril=scale, validate_args=False)
        else:
            base = _normal(loc, scale)
        return base if self.prior_flow is None else self.prior_flow.distribution(base)

    def encode(self, x: Any, posterior: Any = None) -> Any:
        """``q(z | x)``: a distribution with batch ``(rows,)`` and event ``(latent_dim,)``.

        It is the encoder's or, given ``posterior`` (a fit, or an ArviZ result for these rows), the
        normal with the mean and spread of each code's draws.
        """
        x = self._matrix(x)
        check_finite(x)
        if posterior is not None:
            return self._normal_of_draws(x, posterior)
        self._check_encoder()
        return self._encode(x)

    def decode(self, z: Any) -> Any:
        """``p(x | z)`` for codes ``(..., latent_dim)``: batch ``(...)``, event ``(input_dim,)``."""
        z = as_float_tensor(z, self.prior_loc)
        if z.shape[-1:] != (self.latent_dim,):
            raise ValueError(f"Codes need shape (..., {self.latent_dim}); got {tuple(z.shape)}.")
        output = self.decoder(z.reshape(-1, self.latent_dim))
        if output.shape[1:].numel() != self.input_dim:
            raise ValueError(
                f"The decoder must return shape (rows, {self.input_dim}); "
                f"got {tuple(output.shape)}."
            )
        output = output.reshape(*z.shape[:-1], self.input_dim)
        if self.likelihood == "bernoulli":
            return dist.Bernoulli(logits=output, validate_args=False).to_event(1)
        loc = self.data_loc + self.data_scale * output
        scale = self.data_scale * (_LEAST_NOISE + self.log_noise.exp())
        return _normal(loc, scale)

    def reconstruct(self, x: Any, posterior: Any = None) -> Tensor:
        """The mean of ``p(x | z)`` at the mean code of each row; shape ``(rows, input_dim)``.

        With a posterior flow, the code is the encoder's mean passed through it. ``posterior`` is
        as for :meth:`encode`.
        """
        with evaluating(self, posterior=posterior):
            codes = self.encode(x, posterior)
            if self.posterior_flow is None or posterior is not None:
                return self.decode(codes.mean).mean
            return self.decode(self.posterior_flow(codes.base.mean, codes.context)).mean

    def sample(self, n: int, *, mean: bool = False, seed: int | None = None) -> Tensor:
        """``n`` new rows, ``(n, input_dim)``; with ``mean``, their means given the drawn codes."""
        with evaluating(self, seed):
            likelihood = self.decode(self.prior.sample([n]))
            return likelihood.mean if mean else likelihood.sample()

    def kl_divergence(self, x: Any, particles: int | None = None) -> Tensor:
        """``KL(q(z | x) || p(z))`` of each row: analytic, or averaged over ``particles`` draws.

        Against the standard prior it is ``-sum(1 + log_variance - mean^2 - variance) / 2``. A
        flow has no such formula, so ``particles`` is then 100 by default.
        """
        posterior = self.encode(x)
        if particles is None and (self.prior_flow, self.posterior_flow) != (None, None):
            particles = _FLOW_PARTICLES
        if particles is None:
            return torch.distributions.kl_divergence(posterior, self.prior)
        z = posterior.rsample([check_count("particles", particles)])
        return (posterior.log_prob(z) - self.prior.log_prob(z)).mean(0)

    def log_likelihood(
        self, x: Any, particles: int = 1000, *, posterior: Any = None, seed: int | None = None
    ) -> Tensor:
        """``log p(x)`` of each row, estimated as ``log mean_k p(x, z_k) / q(z_k | x)``.

        A lower bound in expectation, which tightens with ``particles`` (Burda, Grosse and
        Salakhutdinov 2016). Rows and particles are taken in chunks, so memory stays flat. The
        proposal ``q`` is ``encode(x, posterior)``.
        """
        x = self._observations(x)
        per_chunk = max(_ELEMENTS_PER_CHUNK // max(self.input_dim, self.latent_dim, 256), 1)
        draws = min(check_count("particles", particles), per_chunk)
        chunks = [min(draws, particles - start) for start in range(0, particles, draws)]
        size = per_chunk // draws
        with evaluating(self, seed, posterior):
            if posterior is None:
                self._check_encoder()
                proposals = map(self._encode, x.split(size))
            else:
                codes = self.encode(x, posterior)
                proposals = map(_normal, codes.mean.split(size), codes.stddev.split(size))
            parts = zip(x.split(size), proposals, strict=True)
            sums = [self._log_weight_sum(rows, proposal, chunks) for rows, proposal in parts]
        return torch.cat(sums) - math.log(particles)

    def _check_encoder(self) -> None:
        if self._bypassed_encoder and self._bypassed_encoder == fingerprint(self.encoder):
            raise ValueError(
                "The last fit used another guide, and did not train the encoder. Pass that fit "
                "as posterior to encode, reconstruct or log_likelihood."
            )

    def _normal_of_draws(self, x: Tensor, posterior: Any) -> Any:
        if isinstance(posterior, Fit):
            posterior = posterior.sample(x, draws=_CODE_DRAWS, keep=["z"], seed=0)
        else:
            check_same_rows(x, posterior, self.likelihood)
        draws, shape = getattr(posterior, "posterior", {}), (len(x), self.latent_dim)
        if "z" not in draws or draws["z"].shape[2:] != shape:
            raise ValueError(
                f"posterior must be a fit, or an ArviZ result whose site 'z' has shape {shape}."
            )
        z = as_float_tensor(draws["z"].values, self.prior_loc).flatten(0, 1)
        # A point estimate has no spread.
        return _normal(z.mean(0), z.std(0, correction=0).clamp(min=torch.finfo(z.dtype).eps))

    def _log_weight_sum(self, x: Tensor, posterior: Any, chunks: list[int]) -> Tensor:
        total = x.new_full([len(x)], -math.inf)
        for draws in chunks:
            z = posterior.rsample([draws])  # a flow scores such a draw without its inverse
            weights = self.decode(z).log_prob(x) + self.prior.log_prob(z) - posterior.log_prob(z)
            total = total.logaddexp(weights.logsumexp(0))
        return total

    def _encode(self, x: Tensor) -> Any:
        if self.likelihood == "normal":
            x = (x - self.data_loc) / self.data_scale
        output, shape = self.encoder(x), (len(x), self.latent_dim)
        if isinstance(output, Tensor) or [part.shape for part in output[:2]] != [shape, shape]:
            raise ValueError(
                f"The encoder must return a mean and a log variance, each of shape {shape}."
            )
        mean, log_variance, *extra = output
        base = _normal(mean, (0.5 * log_variance).exp())
        if self.posterior_flow is None:
            return base
        context = extra[0] if extra else None
        if context is None and self._context_features:
            context = torch.cat([mean, log_variance], -1)
            if context.shape[-1] != self._context_features:
                raise ValueError(
                    f"posterior_flow reads {self._context_features} context features. Return them "
                    "as the encoder's third output, or give the flow context_features="
                    f"{context.shape[-1]} to read the mean and log variance."
                )
        return self.posterior_flow.distribution(base, context)

    def _matrix(self, x: Any) -> Tensor:
        return as_matrix(x, self.input_dim, self.prior_loc)

    def _observations(self, x: Any) -> Tensor:
        x = self._matrix(x)
        check_scorable(x, self.likelihood)
        return x


def _normal(loc: Tensor, scale: Tensor) -> Any:
    return dist.Normal(loc, scale, validate_args=False).to_event(1)
