"""The distribution of a reversible layer's output."""

import math
from copy import copy
from typing import TYPE_CHECKING, Any, cast

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import ComposeTransform, biject_to, constraints, transform_to

from inference.program.constraints import bounds, ungrouped
from pyro_models.layers.reversible.inputs import context_for, floats_for, marked
from pyro_models.layers.reversible.passes import Pass, seen_to_hold
from pyro_models.layers.reversible.shapes import is_real, sum_last, widened, with_event_dim

if TYPE_CHECKING:
    from pyro_models.layers.reversible.base import Reversible


class FlowDistribution(TorchDistribution):
    """``y = layer(x)`` for ``x ~ base``. Made by ``layer.distribution(base, context)``.

    Batch axes of the base that the layer mixes become event axes, and the leading axes of the
    context join the batch.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, base: Any, layer: "Reversible", context: Tensor | None = None) -> None:
        _check_base(base, layer)
        base_axes = len(base.event_shape)
        axes = max(base_axes, layer.event_dim)
        shape = torch.Size(base.batch_shape + base.event_shape)
        context = context_for(layer, context) if layer.reads_context else None
        if context is not None:
            shape = widened(shape, context, layer.event_dim)
        if len(shape) < axes:
            raise ValueError(
                f"{type(layer).__name__} mixes the last {axes} axes, but the distribution has "
                f"shape {tuple(shape)}. Give it those axes, as in Normal(torch.zeros(4), 1.0)."
            )
        output = layer.forward_shape(shape, context)
        shape = layer.reverse_shape(output, context)  # widened by what the layer broadcasts
        if shape[len(shape) - base_axes :] != base.event_shape:
            raise ValueError(
                f"{type(layer).__name__} takes values of shape {tuple(shape)}, but the "
                f"distribution's events have shape {tuple(base.event_shape)}."
            )
        batch = shape[: len(shape) - base_axes]
        self.base = base if batch == base.batch_shape else base.expand(batch)
        self.layer, self.context = layer, context
        self._axes = axes
        self._last: Pass | None = None
        cut = len(shape) - axes
        super().__init__(output[:cut], output[cut:])

    @property
    def has_rsample(self) -> bool:
        return vars(self).get("_has_rsample", self.base.has_rsample and not self.layer.discrete)

    @has_rsample.setter
    def has_rsample(self, value: bool) -> None:
        self._has_rsample = value

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        event_dim = len(self.event_shape)
        if self.layer.discrete:
            return with_event_dim(self.base.support, event_dim)
        if self._fills_codomain():
            return with_event_dim(cast(Any, self.layer.codomain), event_dim)
        return Image(self)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FlowDistribution":
        mixed = self._axes - len(self.base.event_shape)
        kept = self.base.batch_shape[len(self.base.batch_shape) - mixed :]
        expanded = copy(self)
        expanded.base = self.base.expand(torch.Size(batch_shape) + kept)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad(), marked(is_data=False):
            return self.layer.forward_value(self.base.sample(sample_shape), self.context)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.push(self.base.rsample(sample_shape))

    def push(self, x: Tensor) -> Tensor:
        """``layer(x)``, remembered so that scoring it needs no reverse pass."""
        if self.layer.discrete:  # its gradients come from the reverse pass
            return self.layer.forward_value(x, self.context)
        with marked(is_data=False):
            y, log_det = self.layer.forward_and_log_det(x, self.context)
        self._last = Pass(self.layer, self.context, x, y, log_det)
        return y

    def log_prob(self, value: Any) -> Tensor:
        y = floats_for(self.layer, value)
        if self._last is not None and self._last.y is y and self._last.still_holds():
            return self._density(self._last.x, -self._last.log_det)
        if y.shape[max(y.dim() - len(self.event_shape), 0) :] != self.event_shape:
            raise ValueError(
                f"The flow's events have shape {tuple(self.event_shape)}, which must be the last "
                f"axes of the value; got {tuple(y.shape)}."
                + (" Encode classes with torch.nn.functional.one_hot." * self.layer.discrete)
            )
        if self.layer.discrete:
            return self._density(*self.layer.reverse_and_log_det(y, self.context))
        with marked(is_data=not y.requires_grad):
            return self._scored(y)

    def _scored(self, y: Tensor) -> Tensor:
        if self._fills_codomain() or not y.numel():
            if self._validate_args and y.numel():  # torch cannot check an empty batch
                self._validate_sample(y)
            return self._density(*self.layer.reverse_and_log_det(y, self.context))
        x, log_det, reached = self._origin(y)
        anywhere = transform_to(self.base.support)(torch.zeros_like(x))
        if (x.requires_grad or log_det.requires_grad) and seen_to_hold(lambda: ~reached):
            # The NaNs of one unreachable value would spoil the gradient of all the others.
            stand_in = self.layer.forward_value(anywhere, self.context).detach()
            safe = y.where(reached[(..., *[None] * len(self.event_shape))], stand_in)
            x, log_det = self.layer.reverse_and_log_det(safe, self.context)
        x = x.where(reached[(..., *[None] * self._axes)], anywhere)
        missing = ~with_event_dim(constraints.real, len(self.event_shape)).check(y)
        return self._density(x, log_det).where(reached, -math.inf).where(~missing, math.nan)

    def _origin(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reverse pass, and whether the base can produce what it found."""
        x, log_det = self.layer.reverse_and_log_det(y, self.context)
        possible = with_event_dim(self.base.support, self._axes).check(x)
        return (
            x,
            log_det,
            possible & sum_last(log_det, self._axes - self.layer.event_dim).isfinite(),
        )

    def _density(self, x: Tensor, log_det: Tensor) -> Tensor:
        density = sum_last(self.base.log_prob(x), self._axes - len(self.base.event_shape))
        return density + sum_last(log_det, self._axes - self.layer.event_dim)

    def _fills_codomain(self) -> bool:
        support, domain = self.base.support, self.layer.domain
        fills_domain = support is domain or (is_real(support) and is_real(domain))
        return fills_domain and self.layer.codomain is not None

    def __getstate__(self) -> dict:
        return {**vars(self), "_last": None}

    def __repr__(self) -> str:
        return f"FlowDistribution({self.base}, {type(self.layer).__name__})"


class Image(constraints.Constraint):
    """The values that a flow reaches from its base's support, when no named constraint fits."""

    def __init__(self, flow: FlowDistribution) -> None:
        self.flow, self.event_dim = flow, len(flow.event_shape)

    def check(self, value: Tensor) -> Tensor:
        with marked(is_data=False):
            return self.flow._origin(value)[2]

    @property
    def lower_bound(self) -> Tensor:
        """Minus infinity, needing a gradient if the image moves: guides ask this of a bound."""
        onto = _onto_image(self)
        shape = onto.inverse_shape(self.flow.batch_shape + self.flow.event_shape)
        with marked(is_data=False):
            point = onto(next(self.flow.layer.parameters(), torch.empty(0)).new_zeros(shape))
        return point.new_full((), -math.inf).requires_grad_(point.requires_grad)

    def __repr__(self) -> str:
        return f"Image({self.flow.base.support} under {type(self.flow.layer).__name__})"


@biject_to.register(Image)
@transform_to.register(Image)
def _onto_image(image: Image) -> ComposeTransform:
    flow = image.flow
    onto_base = biject_to(with_event_dim(flow.base.support, flow._axes))
    return ComposeTransform([onto_base, flow.layer.transform(flow.context)])


def _check_base(base: Any, layer: "Reversible") -> None:
    name = type(layer).__name__
    if not isinstance(base, torch.distributions.Distribution):
        raise TypeError(f"The base must be a distribution; got {type(base).__name__}.")
    if constraints.is_dependent(base.support):
        return
    if cast(Any, base.support).is_discrete and not layer.discrete:
        raise ValueError(
            f"{name} changes volumes, so it needs a continuous distribution; got "
            f"{type(base).__name__}. Use a discrete flow, or pass the variable's .value."
        )
    if is_real(base.support) and not layer.discrete:
        layer.fills_reals()
    elif layer.domain is not None and not (layer.discrete or is_real(layer.domain)):
        (low, high), (least, most) = _bounds(base.support), _bounds(layer.domain)
        if seen_to_hold(lambda: (low < least) | (high > most)):
            raise ValueError(
                f"{name} is defined on {layer.domain}, but {type(base).__name__} takes values in "
                f"{base.support}. Choose a distribution within that domain."
            )


def _bounds(support: Any) -> tuple[Any, Any]:
    """The ends of an interval or half line; NaN, which fails every comparison, for other sets."""
    support = ungrouped(support)
    if not {"lower_bound", "upper_bound"} & vars(support).keys():
        return math.nan, math.nan
    return bounds(support)
