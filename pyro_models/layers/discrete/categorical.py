"""Categorical bases whose log-probability passes a gradient to the value that it scores."""

import sys
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from inference.options import check_count
from inference.program.constraints import entrywise
from pyro_models.arrays import broadcast
from pyro_models.layers.discrete.one_hot import check_shape, codes_of, one_hot

# What the gradient takes as the log-probability of an impossible class.
IMPOSSIBLE = -30.0


class DifferentiableOneHotCategorical(dist.OneHotCategorical):
    """``OneHotCategorical`` with the gradient of ``sum(value * logits)`` for its value.

    Torch's takes the argmax of the value, so a flow in front of it would learn nothing.
    """

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        instance = self._get_checked_instance(DifferentiableOneHotCategorical, _instance)
        return super().expand(batch_shape, instance)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        codes = self._categorical.sample(torch.Size(sample_shape))
        return one_hot(codes[..., None], self.event_shape[0], self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            check_shape(value.shape, None, self.event_shape[0])
        value = value.to(self.logits.dtype)
        exact = self._categorical.log_prob(codes_of(value).squeeze(-1))
        if not value.requires_grad:
            return exact
        slopes = self.logits.detach().nan_to_num(neginf=IMPOSSIBLE)
        return exact + ((value - value.detach()) * slopes).sum(-1)


class TrainableCategorical(nn.Module):
    """Independent categorical positions with learned ``logits``, uniform at the start.

    Calling it gives a Pyro distribution with event shape ``(length, vocab_size)``.
    """

    def __init__(self, length: int, vocab_size: int) -> None:
        super().__init__()
        length = check_count("length", length)
        vocab_size = check_count("vocab_size", vocab_size)
        self.logits = nn.Parameter(torch.zeros(length, vocab_size))

    def forward(self) -> Any:
        return DifferentiableOneHotCategorical(logits=self.logits).to_event(1)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probabilities ``(...)`` of one-hot sequences ``(..., length, vocab_size)``."""
        check_shape(value.shape, *self.logits.shape)
        return self().log_prob(value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """One-hot sequences ``(*sample_shape, length, vocab_size)``."""
        return self().sample(torch.Size(sample_shape))

    def extra_repr(self) -> str:
        return "length={}, vocab_size={}".format(*self.logits.shape)


class _LiveCategorical(dist.TorchDistribution):
    """Reads the module at each call, as a flow's distribution does its layers."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.independent(constraints.one_hot, 1)

    def __init__(self, module: TrainableCategorical, batch_shape: Any = ()) -> None:
        self.module = module
        super().__init__(torch.Size(batch_shape), module.logits.shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return _LiveCategorical(self.module, batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.module.sample((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        score = self.module.log_prob(value)
        return score.expand(broadcast(score.shape, self.batch_shape))


class _FlowOutput(Tensor):
    """A plain tensor, except that torch's ``OneHotCategorical`` may not cut its gradient."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain tensor, since ``torch.load`` refuses other classes."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def max(self, *args: Any, **kwargs: Any) -> Any:
        scorer = torch.distributions.OneHotCategorical.log_prob.__code__
        if sys._getframe(1).f_code is scorer and torch.is_grad_enabled():
            raise ValueError(
                "OneHotCategorical.log_prob passes no gradient to its value, so the flow would "
                "learn nothing. Use flow.distribution(base).log_prob(y) or "
                "layers.DifferentiableOneHotCategorical, or only score, under torch.no_grad()."
            )
        return super().max(*args, **kwargs)


def guarded(values: Tensor) -> Tensor:
    """A flow's output, which refuses to be scored by the classic base that ignores its gradient."""
    return values.as_subclass(_FlowOutput) if values.requires_grad else values


def differentiable_base(base: Any) -> Any:
    """``base``, or its equal with a gradient for its value. One without either is refused."""
    if isinstance(base, TrainableCategorical):
        return _LiveCategorical(base)
    if not isinstance(base, torch.distributions.Distribution):
        raise TypeError(f"The base must be a distribution; got {type(base).__name__}.")
    if isinstance(base, torch.distributions.Independent):
        inner = differentiable_base(base.base_dist)
        return dist.Independent(inner, base.reinterpreted_batch_ndims)
    if isinstance(base, DifferentiableOneHotCategorical | _LiveCategorical):
        return base
    stock = torch.distributions.OneHotCategorical
    if isinstance(base, stock) and type(base).log_prob is stock.log_prob:
        return DifferentiableOneHotCategorical(logits=base.logits)
    if not _is_one_hot(base.support) or not _passes_gradient(base):
        raise ValueError(
            "A discrete flow needs a base over one-hot values whose log_prob passes a gradient to "
            f"its value, which {type(base).__name__} is not. Use layers.TrainableCategorical or "
            "OneHotCategorical, or build the base from layers.DifferentiableOneHotCategorical."
        )
    return base


def _is_one_hot(support: Any) -> bool:
    return isinstance(entrywise(support), type(constraints.one_hot))


@torch.enable_grad()
def _passes_gradient(base: Any) -> bool:
    if torch.is_inference_mode_enabled():
        return True
    with torch.random.fork_rng():
        value = base.sample().detach().requires_grad_()
    score = base.log_prob(value).sum()
    return (
        score.requires_grad and torch.autograd.grad(score, value, allow_unused=True)[0] is not None
    )
