"""When to lower the learning rate, and when to stop."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.variational.joint_normal import JointNormal, to_cholesky

MAX_STEPS = 100_000
PATIENCE = 3  # windows without a new best loss that make a plateau
REDUCTION = 0.3
MIN_REDUCTIONS, MAX_REDUCTIONS = 3, 8
FINAL_FACTOR = 0.02
TREND_WINDOWS = 10


class Controls(NamedTuple):
    """For each of several steps: the multiple of the starting rate, and the KL term's weight."""

    rate_factors: np.ndarray
    kl_weights: np.ndarray


def annealed_rates(numbers: np.ndarray, steps: int) -> np.ndarray:
    """The full rate for half of a run of known length, then a geometric fall."""
    return FINAL_FACTOR ** np.maximum(2 * numbers / steps - 1, 0)


class Iterates:
    """Running totals of the parameters, for their means over a window of steps."""

    def __init__(self) -> None:
        self._totals: dict[Tensor, Tensor] = {}
        self._count = torch.zeros((), dtype=torch.float64, device="cpu")

    def follow(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self._totals[parameter] = parameter.detach().double() * self._count

    def state(self) -> list[Tensor]:
        return [self._count, *self._totals.values()]

    @torch.no_grad()
    def add(self) -> None:
        self._count += 1
        for parameter, total in self._totals.items():
            total += parameter

    def pop_means(self) -> dict[Tensor, Tensor]:
        means = {parameter: total / self._count for parameter, total in self._totals.items()}
        torch._foreach_zero_(self.state())
        return means


class Drift:
    """Notice a location that creeps along a ridge, gaining too little to show in a noisy loss."""

    def __init__(self, normal: JointNormal) -> None:
        self.normal = normal
        self.means: deque[Tensor] = deque(maxlen=TREND_WINDOWS)

    def end_window(self, means: dict[Tensor, Tensor]) -> bool:
        """Whether an entry has moved steadily, by half of its sd, over the latest windows."""
        self.means.append(means[self.normal.loc].cpu())
        if len(self.means) < TREND_WINDOWS:
            return False
        path = torch.stack(list(self.means), -1)
        time = torch.arange(TREND_WINDOWS, dtype=path.dtype)
        correlation = torch.corrcoef(torch.vstack([time, path]))[0, 1:]
        sd = to_cholesky(self.normal.factor.detach().cpu()).norm(dim=-1)
        far = (path[:, -1] - path[:, 0]).abs() > sd / 2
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

    def settled(self, losses: np.ndarray, means: dict[Tensor, Tensor]) -> bool:
        """Take note of one more window, in which the parameters had these means.

        If it is the last, set the parameters to their mean over the plateau.
        """
        if self.reductions >= MIN_REDUCTIONS:
            self._count += 1
            for parameter, mean in means.items():
                self._mean.setdefault(parameter, mean).lerp_(mean, 1 / self._count)
        level = losses[-self.window :].mean()
        tolerance = max(1e-3, self.relative_tolerance * abs(level))
        drifting = [drift.end_window(means) for drift in self.drifts]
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

    def state_dict(self) -> list[Any]:
        numbers = self.reductions, self._best, self._previous_plateau, self._stalled, self._count
        return [numbers, list(self._mean.values()), [list(drift.means) for drift in self.drifts]]

    def load_state_dict(self, state: list[Any], parameters: list[Tensor]) -> None:
        numbers, means, paths = state
        self.reductions, self._best, self._previous_plateau, self._stalled, self._count = numbers
        self._mean = {p: mean.to(p.device) for p, mean in zip(parameters, means, strict=False)}
        for drift, path in zip(self.drifts, paths, strict=True):
            drift.means.extend(path)

    def _restart(self, best: float) -> None:
        self._best, self._stalled = best, 0
        self._mean, self._count = {}, 0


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

    def state_dict(self) -> list[Any]:
        return [self._best, self._stalled, list(self._state.values())]

    def load_state_dict(self, saved: list[Any], state: list[Tensor]) -> None:
        self._best, self._stalled, values = saved
        self._state = dict(zip(dict.fromkeys(state), values, strict=False))

    def restore(self) -> None:
        for tensor, value in self._state.items():
            tensor.detach().copy_(value)
