"""The default optimiser: Adam (Kingma and Ba 2015), with steps that adapt to a parameter's units.

``torch.optim`` would first import torch's compiler stack, which takes longer than a small fit.
All that changes from step to step lives in tensors that are updated in place, so the same code
can be recorded and compiled. It then gets the rate factor as a tensor, and may not branch on it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from inference.variational.joint_normal import to_cholesky

NETWORK_RATE, DISTRIBUTION_RATE = 1e-3, 0.05
# Steps over which squared gradients are averaged. Those of a location or a scale shrink by orders
# of magnitude early in a fit, and a long memory of the first ones would stall it.
NETWORK_MEMORY, DISTRIBUTION_MEMORY = 1000, 100
FLOW_RATE = 5e-3
# The root mean square of a normal's whitened gradients is about one at its optimum.
CALM_GRADIENT = 3.0
MAX_MEMORY = 1e6  # 1 - 1 / memory must stay below one in float32
MOMENTUM, EPSILON = 0.9, 1e-8
REVIEW_EVERY = 20
MIN_STRIDE = 2**-12

Gradients = dict[Tensor, Tensor]
# A Python number when torch takes the step, and a scalar tensor when the step is recorded.
Scalar = Any


class Adam:
    """Adam with a rate and a memory for each kind of parameter.

    A memory shorter than the gaps between large gradients would clip them, and so move the optimum.
    It therefore grows as the rate falls, and spans many epochs for ``row_tables``, whose entries
    have a gradient once in ``steps_per_epoch`` steps.
    """

    def __init__(
        self, lr: float | None, weights: set[Tensor], row_tables: set[Tensor], steps_per_epoch: int
    ) -> None:
        self.lr, self.weights, self.row_tables = lr, weights, row_tables
        self.steps_per_epoch = steps_per_epoch
        self._groups: dict[tuple, _Group] = {}
        self._whitened: list[_Whitened] = []
        # These never need long strides, and under heavy-tailed gradients would run away with them.
        self.unit_free: set[Tensor] = set()

    def whiten(self, loc: Tensor, factor: Tensor, flow: Sequence[Tensor] = ()) -> None:
        """Step a ``JointNormal`` in its own coordinates, along with the ``flow`` of its noise."""
        weights = _Group(self.lr or FLOW_RATE, NETWORK_MEMORY, roams=False, forgets=False)
        for weight in flow:
            weights.add(weight)
        self._whitened.append(_Whitened(loc, factor, self.lr or DISTRIBUTION_RATE, weights))

    @property
    def holds_flows(self) -> bool:
        """Flows start at rest. Or they would contort themselves to do their normal's travelling."""
        return any(normal.flow.moments and not normal.released for normal in self._whitened)

    def release_flows(self) -> None:
        for normal in self._whitened:
            normal.released.fill_(1)

    def add(self, parameters: list[Tensor]) -> None:
        taken = {tensor for normal in self._whitened for tensor in (normal.loc, normal.factor)}
        taken |= {m.value for normal in self._whitened for m in normal.flow.moments}
        for parameter in parameters:
            if parameter in taken:
                continue
            rate, memory = self.lr or DISTRIBUTION_RATE, DISTRIBUTION_MEMORY
            adapts, period = self.lr is None, REVIEW_EVERY
            if parameter in self.weights:
                rate, memory, adapts = self.lr or NETWORK_RATE, NETWORK_MEMORY, False
            elif parameter in self.row_tables:
                # One visit moves an entry by about sqrt(steps_per_epoch) times the rate.
                rate *= min(1, math.sqrt(25 / self.steps_per_epoch))
                memory, period = memory * self.steps_per_epoch, period * self.steps_per_epoch
            key = rate, memory, adapts, parameter.dtype, parameter.device
            group = _Group(rate, memory, roams=adapts, forgets=adapts, period=period)
            self._groups.setdefault(key, group).add(parameter, parameter in self.unit_free)

    def step(self, parameters: list[Tensor], rate_factor: float, again: object) -> None:
        gradients = {p: p.grad.to_dense() for p in parameters if p.grad is not None}
        self.update(gradients, rate_factor)

    def update(self, gradients: Gradients, rate_factor: Scalar) -> None:
        """Move the parameters that have a gradient."""
        for part in self._parts():
            part.update(gradients, rate_factor)

    def state_dict(self) -> list[Tensor]:
        """Every tensor that an update changes, the parameters aside."""
        return [tensor for part in self._parts() for tensor in part.state()]

    def describe(self) -> str:
        return "the default"

    def end_window(self, loss: float) -> None:
        """Its rates follow only the factor that it is given."""

    def load_state_dict(self, state: list[Tensor]) -> None:
        for tensor, saved in zip(self.state_dict(), state, strict=True):
            tensor.copy_(saved)

    def _parts(self) -> "list[_Group | _Whitened]":
        return [*self._groups.values(), *self._whitened]


def _when(condition: Scalar, tensors: list[Tensor]) -> Iterator[None]:
    """A loop whose body changes ``tensors`` only if ``condition`` holds; recorded, by undoing."""
    if not isinstance(condition, Tensor):
        yield from [None] * bool(condition)
        return
    before = [tensor.clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        tensor.copy_(tensor.where(condition, old))


class _Moments:
    """What Adam remembers of one parameter."""

    def __init__(self, value: Tensor, roams: bool, forgets: bool, unit_free: bool) -> None:
        self.value, self.longest_stride = value, 1.0 if unit_free else None
        self.mean, self.square = torch.zeros_like(value), torch.zeros_like(value)
        self.count = torch.zeros((), dtype=torch.float32, device=value.device)
        # A multiple of the rate for each entry, and where the entry was at the last review.
        self.roaming = [torch.ones_like(value), value.detach().clone()] if roams else []
        self.reviewed_square = [torch.zeros_like(value)] if forgets else []

    def state(self) -> list[Tensor]:
        return [self.mean, self.square, self.count, *self.roaming, *self.reviewed_square]

    def adapt_stride(self, reach: Scalar) -> None:
        """Lengthen the steps of entries that travel, and shorten those of entries that bounce.

        As in Rprop (Riedmiller and Braun 1993), this frees the fit from the units of the data.
        ``reach`` is how far steps of stride one could have gone since the last review.
        """
        stride, start = self.roaming
        moved, full = (self.value - start).abs(), stride * reach
        # Under pure noise, moved / full is half-normal with scale 0.17. It must mostly lengthen a
        # short stride, or strides wander down by chance and freeze entries short of the optimum.
        longer = moved > full * torch.where(stride < 1, 0.08, 0.6)
        longer |= (moved == 0) & (stride < 1)  # the steps were lost to rounding
        shorter = moved < full * torch.where(stride > 1, 0.2, 0.04)
        stride.mul_(torch.where(longer, 2.0, torch.where(shorter, 0.5, 1.0))).clamp_(
            MIN_STRIDE, self.longest_stride
        )
        start.copy_(self.value)

    def forget(self, kept: Scalar) -> None:
        """Drop the memory of gradients far larger than those since the last review."""
        (before,) = self.reviewed_square
        recent = (self.square - kept * before) / (1 - kept)
        self.square.copy_((10 * recent).clamp(self.square / 1000, self.square))
        before.copy_(self.square)


def _descend(moments: list[_Moments], gradients: list[Tensor], rate: Scalar, decay: Scalar) -> None:
    """Plain Adam. Torch's fused kernel takes only numbers, so a recording gets the formula."""
    if isinstance(rate, Tensor):
        for m in moments:
            m.count += 1
        counts = torch.stack([m.count for m in moments]).double()
        rates, scales = rate / (1 - MOMENTUM**counts), 1 / (1 - decay**counts)
        for m, gradient, own_rate, scale in zip(moments, gradients, rates, scales, strict=True):
            m.mean.lerp_(gradient, 1 - MOMENTUM)
            m.square += (1 - decay) * (gradient.square() - m.square)
            m.value -= own_rate * m.mean / ((m.square * scale).sqrt() + EPSILON)
        return
    torch._foreach_add_([m.count for m in moments], 1)
    torch._fused_adam_(
        [m.value for m in moments],
        gradients,
        [m.mean for m in moments],
        [m.square for m in moments],
        [],
        [m.count for m in moments],
        lr=rate,
        beta1=MOMENTUM,
        beta2=decay,
        weight_decay=0.0,
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )


class _Group:
    """Parameters that share a rate and a memory."""

    def __init__(
        self, rate: float, memory: float, roams: bool, forgets: bool, period: int = REVIEW_EVERY
    ) -> None:
        self.rate, self.memory, self.period = rate, memory, period
        self.roams, self.forgets = roams, forgets
        self.moments: list[_Moments] = []
        # Steps since the last review, and the factor by which the memory has been stretched.
        self._clock = torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")

    def add(self, parameter: Tensor, unit_free: bool = False) -> None:
        self.moments.append(_Moments(parameter, self.roams, self.forgets, unit_free))

    def state(self) -> list[Tensor]:
        return [self._clock, *(tensor for m in self.moments for tensor in m.state())]

    def update(self, gradients: Gradients, rate_factor: Scalar, brake: Scalar = 1.0) -> Scalar:
        """Take a step, and say whether it ended with a review."""
        moments = [m for m in self.moments if m.value in gradients]
        if not moments:
            return False
        recorded = isinstance(rate_factor, Tensor)
        steps, old_stretch = self._clock.clone() if recorded else self._clock.tolist()
        stretch = 1 / (torch.clamp if recorded else max)(rate_factor, self.memory / MAX_MEMORY)
        counts = [m.count for m in self.moments]
        for _ in _when(stretch != old_stretch, counts):
            for count in counts:  # keeps the correction for the zero start as it was
                count *= stretch / old_stretch
        rate, decay = self.rate * rate_factor, 1 - 1 / (self.memory * stretch)
        starts = [m.value.clone() for m in moments if self.roams]
        _descend(moments, [gradients[m.value] for m in moments], rate * brake, decay)
        for m, start in zip(moments, starts, strict=False):
            m.value.copy_(start.lerp(m.value, m.roaming[0]))
        due = steps + 1 == self.period
        self._clock[0], self._clock[1] = (steps + 1) * (steps + 1 != self.period), stretch
        for m in moments if self.roams else ():
            for _ in _when(due, m.roaming):
                m.adapt_stride(rate * math.sqrt(REVIEW_EVERY * self.period))
        for m in moments if self.forgets else ():
            for _ in _when(due & (rate_factor == 1), [m.square, *m.reviewed_square]):
                m.forget(decay**self.period)
        return due


class _Whitened:
    """Steps for N(loc, L L^T) taken in its own coordinates: loc + L shift, and L change.

    Like a natural gradient (Amari 1998), they do not slow down on a narrow, tilted posterior.
    """

    def __init__(self, loc: Tensor, factor: Tensor, rate: float, flow: _Group) -> None:
        self.loc, self.factor, self.flow = loc, factor, flow
        self.shift, self.change = torch.zeros_like(loc), torch.zeros_like(factor)
        self.rounded_off = torch.zeros_like(loc)
        self.groups = [_Group(rate, DISTRIBUTION_MEMORY, roams, True) for roams in (True, False)]
        for group, tensor in zip(self.groups, (self.shift, self.change), strict=True):
            group.add(tensor)
        self.released = loc.new_zeros(())
        self.on_diagonal = torch.eye(len(loc), dtype=torch.bool, device=loc.device)
        # The noise of a whole row of the factor adds up in one variance.
        self.damping = torch.full_like(factor, min(1, 4 / len(loc))).fill_diagonal_(1)

    def state(self) -> list[Tensor]:
        own = [self.shift, self.change, self.rounded_off]
        own += [tensor for group in self.groups for tensor in group.state()]
        return [*own, self.released, *self.flow.state()] if self.flow.moments else own

    def update(self, gradients: Gradients, rate_factor: Scalar) -> None:
        if self.loc not in gradients or self.factor not in gradients:
            return
        cholesky = to_cholesky(self.factor)
        gradient = gradients[self.factor] / cholesky.where(self.on_diagonal, 1.0)
        whitened = {
            self.shift: cholesky.T @ gradients[self.loc],
            self.change: (cholesky.T @ gradient).tril(),
        }
        start = self.shift.clone()
        self.change.zero_()
        reviewed, _ = [group.update(whitened, rate_factor) for group in self.groups]
        if self.flow.moments:
            self._update_flow(gradients, rate_factor)
        # A move can be below the precision of a large location, so what is rounded off is carried.
        move = cholesky @ (self.shift - start) + self.rounded_off
        moved = self.loc + move
        self.rounded_off.copy_(move - (moved - self.loc))
        self.loc.copy_(moved)
        totals = [self.shift, self.groups[0].moments[0].roaming[1]]
        for _ in _when(reviewed, totals):  # a large total would round later steps off
            for total in totals:
                total.zero_()
        change = self.change * self.damping
        log_diagonal = self.factor.diagonal() + change.diagonal()
        self.factor.copy_((cholesky @ to_cholesky(change)).tril(-1) + log_diagonal.diag())

    def _update_flow(self, gradients: Gradients, rate_factor: Scalar) -> None:
        """It slows down, and scales down what it remembers, while the normal is far off."""
        square = self.groups[0].moments[0].square.mean()
        brake: Scalar = (CALM_GRADIENT**2 / square).clamp(max=1).sqrt()
        weights = (m.value for m in self.flow.moments)
        calmed = {weight: gradients[weight] * brake for weight in weights if weight in gradients}
        brake = brake * self.released
        self.flow.update(
            calmed, rate_factor, brake if torch.is_tensor(rate_factor) else brake.item()
        )
