"""Draw a guide's Gamma, Beta and Dirichlet sites in log space where torch's would underflow."""

import copy
import math
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch.distributions import Beta, Gamma

from inference.program.corrections import CORRECTING
from inference.program.log_space import SAMPLERS, LogSpaceTensor
from inference.program.sites import Message, replace_base, unwrap
from inference.variational.sites import Site, Sites

# At this concentration, three float32 draws in 1e8 underflow.
_SMALL = 0.2


def with_exact_draws(guide: Callable, prior: Sites) -> Callable:
    reads_floor = cache(lambda name: name in prior and _reads_floor(prior[name]))

    @wraps(guide, updated=())
    def drawing(*args: Any, **kwargs: Any) -> Any:
        with _LogSpaceDraws(reads_floor):
            return guide(*args, **kwargs)

    return drawing


@torch.no_grad()
def _reads_floor(site: Site) -> bool:
    """Whether a prior still varies at the smallest float, but cannot see the logarithm below it.

    Such is a transformed Gamma. Only if the guide stops at that floor too do the errors cancel.
    """
    at_floor = torch.full_like(site["value"], math.log(torch.finfo(site["value"].dtype).tiny))
    try:
        far_below, below, above = (
            site["fn"].log_prob(LogSpaceTensor.from_log(at_floor + gap)) for gap in (-200, -100, 5)
        )
    except ValueError:  # its support does not reach down to zero
        return False
    return torch.equal(far_below, below) and not torch.allclose(below, above)


class _LogSpaceDraws(Messenger):
    def __init__(self, reads_floor: Callable[[str], bool]) -> None:
        super().__init__()
        self.reads_floor = reads_floor

    def _pyro_sample(self, msg: Message) -> None:
        if not CORRECTING.get():
            return
        base = unwrap(msg["fn"])
        sampler = getattr(type(base), "rsample", None)
        if msg["value"] is not None or sampler not in SAMPLERS or not base.has_rsample:
            return
        shapes = base._dirichlet.concentration if isinstance(base, Beta) else base.concentration
        if (shapes < _SMALL).any() and not (
            isinstance(base, Gamma) and self.reads_floor(msg["name"])
        ):
            exact = copy.copy(base)
            exact.rsample = partial(SAMPLERS[sampler], base)
            msg["fn"] = replace_base(msg["fn"], exact)
