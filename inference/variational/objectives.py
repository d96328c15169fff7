"""What ``objective=`` may be: one of ours, its name, or one of Pyro's."""

from collections.abc import Callable
from typing import Any

import pyro.infer
import torch
from torch import Tensor

from inference.program import ModelError
from inference.variational.elbo import ELBO
from inference.variational.enumeration import Enumeration
from inference.variational.iwae import IWAE
from inference.variational.pair import Pair
from inference.variational.pyro_sums import with_exact_sums
from inference.variational.rows import Batch

NAMED = {"elbo": ELBO, "iwae": IWAE}


def named_objective(objective: Any, model: Callable) -> Any:
    """Build one of our objectives from its name or class; pass any other through."""
    if isinstance(objective, str):
        if objective.lower() not in NAMED:
            raise ValueError(f"The objectives with a name are {list(NAMED)}; got {objective!r}.")
        objective = NAMED[objective.lower()]
    is_class = isinstance(objective, type) and issubclass(objective, ELBO)
    return objective(model, None) if is_class else objective


def pyro_loss(objective: Any, pair: Pair, batch: Batch) -> Callable[[Batch], Tensor]:
    """Use ``loss_and_grads``, the one method that all of them have; it leaves the gradients."""
    name = type(objective).__name__
    if not issubclass(type(objective), pyro.infer.ELBO):
        raise TypeError(
            f"objective must be one of {list(NAMED)}, an inference.ELBO or IWAE, or an instance of "
            f"one of Pyro's, such as Trace_ELBO(); got {objective!r}."
        )
    if pair.summed_out and not isinstance(objective, pyro.infer.TraceEnum_ELBO):
        raise ModelError(
            f"The guide does not draw {pair.summed_out}, and {name} does not sum them out. "
            "Leave out objective."
        )
    if pair.shared_masks:
        raise ModelError(
            f"Site {pair.shared_masks[0][0]!r} is masked in the model, so {name} needs the same "
            "poutine.mask in the guide. Add it, or leave out objective."
        )
    model = pair.model
    if pair.summed_out:
        model, objective = Enumeration(pair, batch).model, with_exact_sums(objective)
    # Pyro recognises a guide that runs the model by its class, which a repair would hide.
    guide = pair.given_guide if pair.guide_runs_model else pair.guide

    def loss(batch: Batch) -> Tensor:
        method = objective.loss_and_grads if torch.is_grad_enabled() else objective.loss
        with pair.on(batch):
            value = method(model, guide, *batch.args, **batch.kwargs)
        return torch.tensor(float(value), dtype=torch.float64)

    return loss
