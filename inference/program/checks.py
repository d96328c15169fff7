"""Checks on one site of a model."""

import math

import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from inference.program.dependence import LATENT, PARAMETER, Dependence
from inference.program.errors import ModelError, at_index, first_index
from inference.program.mixtures import allow_partial_support
from inference.program.sites import Message, entry_mask, unwrap
from inference.program.transforms import base_support


def check_observed_shape(msg: Message) -> None:
    """Refuse data that broadcasting would count more than once."""
    fn, shape = msg["fn"], tuple(msg["value"].shape)
    expected = tuple(fn.batch_shape + fn.event_shape)
    problem = (
        f"Site {msg['name']!r} observes a value of shape {shape} under a distribution of "
        f"shape {expected}"
    )
    remedy = "Give both the same shape, for example with .squeeze(-1)."
    try:
        joint = broadcast_shape(shape, expected)
    except ValueError:
        raise ModelError(f"{problem}, which do not match. {remedy}") from None
    if math.prod(shape) in (1, math.prod(joint)):
        return
    # Repeating data is taken as meant only if plates declare every batch axis.
    batch_dims = len(joint) - len(fn.event_shape)
    declared = {batch_dims + frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized}
    whole_events = shape[len(shape) - len(fn.event_shape) :] == tuple(fn.event_shape)
    if not whole_events or any(
        size > 1 and axis not in declared for axis, size in enumerate(joint[:batch_dims])
    ):
        raise ModelError(
            f"{problem}. They broadcast to {joint}, which counts each observation "
            f"{math.prod(joint) // math.prod(shape)} times. {remedy}"
        )


def check_weight_shapes(msg: Message, batch_shape: tuple[int, ...]) -> None:
    """Refuse a mask or scale that would multiply the number of terms."""
    for what in ("mask", "scale"):
        if not isinstance(msg[what], Tensor):
            continue
        shape = tuple(msg[what].shape)
        try:
            terms = math.prod(broadcast_shape(shape, batch_shape))
        except ValueError:
            terms = -1
        if terms != math.prod(batch_shape):
            raise ModelError(
                f"Site {msg['name']!r} has a {what} of shape {shape} but a batch shape of "
                f"{batch_shape}. Give the {what} the site's batch shape."
            )


def check_observed_values(msg: Message, dependence: Dependence) -> None:
    """Refuse unmasked data that no value of the latents could explain."""
    value, mask = msg["value"], entry_mask(msg)
    if mask is False or dependence.of(value) & LATENT or value.layout != torch.strided:
        return
    _refuse_entries(
        msg, ~value.isfinite() & mask, "Drop the entry, or hide it with poutine.mask or obs_mask."
    )
    base = unwrap(msg["fn"])
    support = base_support(base)
    if support is None or torch.distributions.constraints.is_dependent(support):
        return
    if allow_partial_support(base) is not base:
        return  # Its declared support is only the part that all components share.
    valid = support.check(value if value.is_floating_point() else value.long())
    if dependence.of(valid) & (LATENT | PARAMETER):
        if not support.is_discrete:
            return
        valid = (value % 1 == 0) if support.event_dim == 0 else torch.tensor(True)
    valid = valid.reshape(valid.shape + (1,) * support.event_dim)
    remedy = "Correct the data, or choose a distribution that can produce it."
    if isinstance(base, torch.distributions.Bernoulli):
        remedy = (
            "Use zeros and ones; for grey pixels, binarise each batch with torch.bernoulli or "
            "choose a continuous likelihood such as ContinuousBernoulli."
        )
    _refuse_entries(
        msg, ~valid & mask, f"That is outside the support of {type(base).__name__}. {remedy}"
    )


def _refuse_entries(msg: Message, bad: Tensor, remedy: str) -> None:
    if bad.any():
        bad, value = torch.broadcast_tensors(bad, msg["value"])
        index = first_index(bad)
        raise ModelError(
            f"Site {msg['name']!r} observes {value[index].item():g}{at_index(index)}. {remedy}"
        )
