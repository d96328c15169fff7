"""Draw a guide's Gamma, Beta and Dirichlet sites in log space where torch's would underflow."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Gamma

from inference.program.log_space import LogSpaceTensor, log_standard_gamma, simplex_draw
from inference.program.sites import Message, replace_base, unwrap

# At this concentration, three float32 draws in 1e8 underflow.
_SMALL = 0.2


def with_exact_draws(guide: Callable) -> Callable:
    @wraps(guide, updated=())
    def drawing(*args: Any, **kwargs: Any) -> Any:
        with _LogSpaceDraws():
            return guide(*args, **kwargs)

    return drawing


class _LogSpaceDraws(Messenger):
    def _pyro_sample(self, msg: Message) -> None:
        base = unwrap(msg["fn"])
        sampler = getattr(type(base), "rsample", None)
        if msg["value"] is not None or sampler not in _SAMPLERS or not base.has_rsample:
            return
        shapes = base._dirichlet.concentration if isinstance(base, Beta) else base.concentration
        if (shapes < _SMALL).any():
            exact = copy.copy(base)
            exact.rsample = partial(_SAMPLERS[sampler], base)
            msg["fn"] = replace_base(msg["fn"], exact)


def _gamma(fn: Gamma, sample_shape: Any = ()) -> Tensor:
    concentration = fn.concentration.expand(fn._extended_shape(sample_shape))
    return LogSpaceTensor.from_log(log_standard_gamma(concentration) - fn.rate.log())


def _dirichlet(fn: Dirichlet, sample_shape: Any = ()) -> Tensor:
    concentration = fn.concentration.expand(fn._extended_shape(sample_shape))
    return simplex_draw(log_standard_gamma(concentration))


def _beta(fn: Beta, sample_shape: Any = ()) -> Tensor:
    return _dirichlet(fn._dirichlet, sample_shape)[..., 0]


_SAMPLERS: dict[Any, Callable[..., Tensor]] = {
    Gamma.rsample: _gamma,
    Dirichlet.rsample: _dirichlet,
    Beta.rsample: _beta,
}
