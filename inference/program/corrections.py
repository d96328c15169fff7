"""Score stock distributions where torch's own arithmetic rounds the answer away."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from inference.program.callers import is_watched
from inference.program.repair_mode import RepairMode
from inference.program.sites import Message, replace_base, unwrap

# Below the logarithm of any float. Minus infinity would end a fit whenever a probability rounds
# to zero on the way.
_LOG_ZERO = -1000.0
_BINARY = distributions.Bernoulli, distributions.Binomial
# A count k has terms of size k log(k) that nearly cancel.
_COUNTS = (
    distributions.Poisson,
    distributions.Binomial,
    distributions.NegativeBinomial,
    dist.BetaBinomial,
    dist.DirichletMultinomial,
    dist.GammaPoisson,
    dist.ZeroInflatedPoisson,
    dist.ZeroInflatedNegativeBinomial,
)
LARGEST_FLOAT32_COUNT = 1000  # up to here, float32 errs by about 0.001 nats
_MANY_ENTRIES = 4096  # from here, it pays to look whether the counts are that small
CORRECTING = ContextVar("correcting", default=True)


@contextmanager
def uncorrected() -> Iterator[None]:
    """Torch's own scores and draws, by which a program is recognised whatever is corrected."""
    token = CORRECTING.set(False)
    try:
        yield
    finally:
        CORRECTING.reset(token)


class Corrections:
    """For one run of a program: gives each site a distribution whose `log_prob` keeps its digits.

    Torch clamps probabilities to [eps, 1 - eps], so that the impossible scores -15.94 in float32
    and passes no gradient. `mode`, if there is one, knows what a probability is the sigmoid or
    the probit of.
    """

    def __init__(self, mode: RepairMode | None) -> None:
        self.mode, self.met_discrete = mode, False

    def __call__(self, msg: Message) -> None:
        given = base = unwrap(msg["fn"])
        if not msg["is_observed"] and getattr(base, "has_enumerate_support", False):
            self.met_discrete = True
        if not (CORRECTING.get() and type(base).__module__.startswith(("torch.", "pyro."))):
            return
        if isinstance(base, distributions.OneHotCategorical) and _has_probs(base._categorical):
            base = _with(base, _categorical=_with(base._categorical, logits=_log(base.probs)))
        elif isinstance(base, distributions.Categorical) and _has_probs(base):
            base = _with(base, logits=_log(base.probs))
        elif isinstance(base, _BINARY) and _has_probs(base):
            base = self._binary(base, msg["is_observed"])
        if isinstance(base, _COUNTS) and torch.get_default_dtype() != torch.float64:
            base = _with(base, log_prob=partial(_validated, base, partial(_score_counts, base)))
        if base is not given:
            msg["fn"] = replace_base(msg["fn"], base)

    def _binary(self, fn: Any, is_observed: bool) -> Any:
        link = self.mode.link_of(fn.probs) if self.mode is not None else None
        if link is None:
            # With no state to rule out, a float32 zero is most likely rounding.
            is_exact = self.met_discrete or fn.probs.dtype == torch.float64
            log_zero = _LOG_ZERO if is_exact else math.log(torch.finfo(fn.probs.dtype).eps)
            if_one, if_zero = _log(fn.probs, log_zero), _log(1 - fn.probs, log_zero)
        elif link.log_cdf is logsigmoid:
            return _with(fn, logits=link.source)
        else:
            if_one, if_zero = link.log_cdf(link.source), link.log_cdf(-link.source)

        def score(value: Tensor) -> Tensor:
            if link is not None and is_observed and not value.requires_grad:
                return link.log_cdf((2 * value - 1) * link.source)  # half the work, once compiled
            return value * if_one + (1 - value) * if_zero

        exact = _with(fn, logits=if_one - if_zero)
        if type(fn).log_prob is distributions.Bernoulli.log_prob:
            exact.log_prob = partial(_validated, fn, score)
        return exact


def _has_probs(fn: Any) -> bool:
    """Whether it was built from probabilities."""
    return fn._param is vars(fn).get("probs")


def _with(fn: Any, **attributes: Any) -> Any:
    fn = copy.copy(fn)
    vars(fn).update(attributes)
    return fn


def _log(probs: Tensor, log_zero: float = _LOG_ZERO) -> Tensor:
    """The floor keeps the slope, 1 / p, from overflowing."""
    limits = torch.finfo(probs.dtype)
    return torch.where(probs == 0, log_zero, probs.clamp(min=limits.tiny / limits.eps).log())


def _validated(fn: Any, score: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    if fn._validate_args:
        fn._validate_sample(value)
    return score(value)


def _score_counts(fn: Any, value: Tensor) -> Tensor:
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    if not is_watched():
        if isinstance(fn, distributions.Poisson) and not fn.rate.all():
            # A count of zero at a rate that underflowed would have the slope 0 / 0.
            fn = _with(fn, rate=fn.rate + torch.finfo(fn.rate.dtype).tiny * (value == 0))
        if value.numel() >= _MANY_ENTRIES and _is_small(value) and _is_small(fn):
            return _with(fn, _validate_args=False).log_prob(value).to(dtype)
    return _widened(fn).log_prob(value.double()).to(dtype)


def _is_small(part: Any) -> bool:
    if isinstance(part, distributions.Distribution):
        return all(map(_is_small, vars(part).values()))
    return not isinstance(part, Tensor) or bool(part.detach().amax() < LARGEST_FLOAT32_COUNT)


def _widened(part: Any) -> Any:
    if isinstance(part, distributions.Distribution):
        fields = {name: _widened(field) for name, field in vars(part).items()}
        return _with(part, **fields | {"_validate_args": False})
    return part.double() if isinstance(part, Tensor) and part.is_floating_point() else part
