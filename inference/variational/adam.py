"""The default optimiser: Adam (Kingma and Ba 2015) on torch's fused kernel.

``torch.optim`` would first import torch's compiler stack, which takes longer than a small fit.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from inference.variational.joint_normal import to_cholesky

NETWORK_RATE, DISTRIBUTION_RATE = 1e-3, 0.05
# Steps over which squared gradients are averaged. Those of a location or a scale shrink by orders
# of magnitude early in a fit, and a long memory of the first ones would stall it.
NETWORK_MEMORY, DISTRIBUTION_MEMORY = 1000, 100
MAX_MEMORY = 1e6  # 1 - 1 / memory must stay below one in float32
REVIEW_EVERY = 20
MIN_STRIDE = 2**-12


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

    def whiten(self, loc: Tensor, factor: Tensor) -> None:
        """Step the parameters of a ``JointNormal`` in its own coordinates."""
        self._whitened.append(_Whitened(loc, factor, self.lr or DISTRIBUTION_RATE))

    def add(self, parameters: list[Tensor]) -> None:
        taken = {tensor for normal in self._whitened for tensor in (normal.loc, normal.factor)}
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
            self._groups.setdefault(key, group).add(parameter)

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        for group in self._groups.values():
            group.step(rate_factor)
        for normal in self._whitened:
            normal.step(rate_factor)


class _State:
    def __init__(self, value: Tensor) -> None:
        self.value = value
        self.mean, self.square = torch.zeros_like(value), torch.zeros_like(value)
        self.count = torch.zeros((), dtype=torch.float32, device=value.device)
        self.stride: Tensor | None = None  # a multiple of the rate for each entry; None for ones
        self.start, self._old_square = value.detach().clone(), torch.zeros_like(self.count)

    def adapt_stride(self, reach: float) -> None:
        """Lengthen the steps of entries that travel, and shorten those of entries that bounce.

        As in Rprop (Riedmiller and Braun 1993), this frees the fit from the units of the data.
        ``reach`` is how far steps of stride one could have gone since the last review.
        """
        stride = torch.ones_like(self.value) if self.stride is None else self.stride
        speed = (self.value - self.start).abs() / (stride * reach)
        # Under pure noise the speed is half-normal with scale 0.17. It must mostly lengthen a
        # short stride, or strides wander down by chance and freeze entries short of the optimum.
        longer = speed > torch.where(stride < 1, 0.08, 0.6)
        longer |= (speed == 0) & (stride < 1)  # the steps were lost to rounding
        shorter = speed < torch.where(stride > 1, 0.2, 0.04)
        stride = torch.where(longer, stride * 2, torch.where(shorter, stride / 2, stride))
        self.stride = stride.clamp(min=MIN_STRIDE) if (stride != 1).any() else None
        self.start = self.value.clone()

    def forget(self, kept: float) -> None:
        """Drop the memory of gradients far larger than those since the last review."""
        recent = (self.square - kept * self._old_square) / (1 - kept)
        self.square.copy_((10 * recent).clamp(self.square / 1000, self.square))
        self._old_square = self.square.clone()


@dataclass
class _Group:
    rate: float
    memory: float
    roams: bool
    forgets: bool
    states: list[_State] = field(default_factory=list)
    period: int = REVIEW_EVERY
    steps: int = 0
    stretch: float = 1.0

    def add(self, parameter: Tensor) -> None:
        self.states.append(_State(parameter))

    def step(self, rate_factor: float) -> None:
        states = [state for state in self.states if state.value.grad is not None]
        if not states:
            return
        stretch = min(1 / rate_factor, MAX_MEMORY / self.memory)
        if stretch != self.stretch:  # keeps the correction for the zero start as it was
            torch._foreach_mul_([state.count for state in self.states], stretch / self.stretch)
            self.stretch = stretch
        rate, decay = self.rate * rate_factor, 1 - 1 / (self.memory * stretch)
        starts = [(state, state.value.clone()) for state in states if state.stride is not None]
        counts = [state.count for state in states]
        torch._foreach_add_(counts, 1)
        torch._fused_adam_(
            [state.value for state in states],
            [state.value.grad.to_dense() for state in states],  # type: ignore[union-attr]
            [state.mean for state in states],
            [state.square for state in states],
            [],
            counts,
            lr=rate,
            beta1=0.9,
            beta2=decay,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        for state, start in starts:
            state.value.copy_(start.lerp(state.value, state.stride))  # type: ignore[arg-type]
        self.steps += 1
        if self.steps % self.period == 0:
            for state in states:
                if self.roams:
                    state.adapt_stride(rate * math.sqrt(REVIEW_EVERY * self.period))
                if self.forgets and rate_factor == 1:
                    state.forget(decay**self.period)


class _Whitened:
    """Steps for N(loc, L L^T) taken in its own coordinates: loc + L shift, and L change.

    Like a natural gradient (Amari 1998), they do not slow down on a narrow, tilted posterior.
    """

    def __init__(self, loc: Tensor, factor: Tensor, rate: float) -> None:
        self.loc, self.factor = loc, factor
        self.shift, self.change = torch.zeros_like(loc), torch.zeros_like(factor)
        self.rounded_off = torch.zeros_like(loc)
        self.groups = [
            _Group(rate, DISTRIBUTION_MEMORY, roams, True, [_State(tensor)])
            for tensor, roams in ((self.shift, True), (self.change, False))
        ]
        # The noise of a whole row of the factor adds up in one variance.
        self.damping = torch.full_like(factor, min(1, 4 / len(loc))).fill_diagonal_(1)

    def step(self, rate_factor: float) -> None:
        if self.loc.grad is None or self.factor.grad is None:
            return
        cholesky = to_cholesky(self.factor)
        gradient = self.factor.grad.clone()
        gradient.diagonal().div_(cholesky.diagonal())
        self.shift.grad = cholesky.T @ self.loc.grad
        self.change.grad = (cholesky.T @ gradient).tril()
        start = self.shift.clone()
        self.change.zero_()
        for group in self.groups:
            group.step(rate_factor)
        # A move can be below the precision of a large location, so what is rounded off is carried.
        move = cholesky @ (self.shift - start) + self.rounded_off
        moved = self.loc + move
        self.rounded_off = move - (moved - self.loc)
        self.loc.copy_(moved)
        if self.groups[0].steps % REVIEW_EVERY == 0:  # a large total would round later steps off
            self.shift.zero_()
            self.groups[0].states[0].start.zero_()
        change = self.change * self.damping
        log_diagonal = self.factor.diagonal() + change.diagonal()
        self.factor.copy_((cholesky @ to_cholesky(change)).tril(-1) + log_diagonal.diag())
