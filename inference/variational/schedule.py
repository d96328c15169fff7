"""When to lower the learning rate, and when to stop."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from inference.variational.joint_normal import JointNormal, to_cholesky

MAX_STEPS = 100_000
PATIENCE = 3  # windows without a new best loss that make a plateau
REDUCTION = 0.3
MIN_REDUCTIONS, MAX_REDUCTIONS = 3, 8
FINAL_FACTOR = 0.02
AVERAGE_EVERY = 5  # neighbouring iterates are too alike to be worth adding
TREND_WINDOWS = 10


def annealed_rate(step: int, steps: int) -> float:
    """The full rate for half of a run of known length, then a geometric fall."""
    return FINAL_FACTOR ** max(2 * step / steps - 1, 0)


class Drift:
    """Notice a location that creeps along a ridge, gaining too little to show in a noisy loss."""

    def __init__(self, normal: JointNormal) -> None:
        self.normal = normal
        self._window: list[Tensor] = []
        self._means: deque[Tensor] = deque(maxlen=TREND_WINDOWS)

    def note(self) -> None:
        self._window.append(self.normal.loc.detach().to("cpu", torch.float64, copy=True))

    def end_window(self) -> bool:
        """Whether an entry has moved steadily, by half of its sd, over the latest windows."""
        self._means.append(torch.stack(self._window).mean(0))
        self._window = []
        if len(self._means) < TREND_WINDOWS:
            return False
        means = torch.stack(list(self._means), -1)
        time = torch.arange(TREND_WINDOWS, dtype=means.dtype)
        correlation = torch.corrcoef(torch.vstack([time, means]))[0, 1:]
        sd = to_cholesky(self.normal.factor.detach().cpu()).norm(dim=-1)
        far = (means[:, -1] - means[:, 0]).abs() > sd / 2
        return bool((far & (correlation.abs() > 0.85)).any())


class Plateaus:
    """Lower the rate whenever the loss stalls, and stop once a lower rate no longer helps.

    The result is the mean of the iterates on the last plateau (Polyak and Juditsky 1992).
    """

    def __init__(
        self, window: int, relative_tolerance: float, drifts: Sequence[Drift] = ()
    ) -> None:
        self.drifts = drifts
        self.window, self.relative_tolerance = window, relative_tolerance
        self.reductions = 0
        self._best = self._previous_plateau = math.inf
        self._stalled = 0
        self._mean: dict[Tensor, Tensor] = {}
        self._count = 0

    @property
    def rate_factor(self) -> float:
        return REDUCTION**self.reductions

    def settled(self, losses: np.ndarray, parameters: list[Tensor]) -> bool:
        """Take note of one more step. If it is the last, set the parameters to their mean."""
        if len(losses) % AVERAGE_EVERY == 0:
            for drift in self.drifts:
                drift.note()
            if self.reductions >= MIN_REDUCTIONS:
                self._accumulate(parameters)
        if len(losses) % self.window:
            return False
        level = losses[-self.window :].mean()
        tolerance = max(1e-3, self.relative_tolerance * abs(level))
        drifting = [drift.end_window() for drift in self.drifts]
        if level < self._best - tolerance or any(drifting):
            self._restart(min(level, self._best))
            return False
        self._stalled += 1
        if self._stalled < PATIENCE:
            return False
        plateau = losses[-PATIENCE * self.window :]
        noise = plateau.std() * math.sqrt(2 / len(plateau))
        helped = self._previous_plateau - plateau.mean() > 2 * noise + tolerance
        if self.reductions < (MAX_REDUCTIONS if helped else MIN_REDUCTIONS):
            self.reductions += 1
            self._previous_plateau = plateau.mean()
            self._restart(math.inf)
            return False
        for parameter, mean in self._mean.items():
            parameter.detach().copy_(mean)
        return True

    def _restart(self, best: float) -> None:
        self._best, self._stalled = best, 0
        self._mean, self._count = {}, 0

    @torch.no_grad()
    def _accumulate(self, parameters: list[Tensor]) -> None:
        self._count += 1
        for parameter in parameters:
            if parameter in self._mean:
                self._mean[parameter].lerp_(parameter, 1 / self._count)
            else:
                self._mean[parameter] = parameter.clone()


class EarlyStopping:
    """Stop when the validation loss has stalled, and go back to the best state seen."""

    def __init__(self) -> None:
        self._best, self._stalled = math.inf, 0
        self._state: dict[Tensor, Tensor] = {}

    def should_stop(self, validation_loss: float, state: list[Tensor]) -> bool:
        self._stalled += 1
        if validation_loss < self._best:
            self._best, self._stalled = validation_loss, 0
            self._state = {tensor: tensor.detach().clone() for tensor in state}
        return self._stalled >= 4 * PATIENCE

    def restore(self) -> None:
        for tensor, value in self._state.items():
            tensor.detach().copy_(value)
