"""Plain values that describe a run. They cross process boundaries and go into checkpoints."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from inference.mcmc.layout import STATISTIC_COUNT
from inference.options import check_count

MAX_DEPTH = 30  # a billion gradients for one draw


@dataclass(frozen=True)
class Settings:
    warmup: int
    target_accept: float
    max_depth: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "warmup", check_count("warmup", self.warmup, 0))
        object.__setattr__(
            self, "max_depth", check_count("max_depth", self.max_depth, 1, MAX_DEPTH)
        )
        if not isinstance(self.target_accept, Real) or not 0 < self.target_accept < 1:
            raise ValueError(
                f"target_accept must lie strictly between 0 and 1, but is {self.target_accept!r}."
            )


class Metric(NamedTuple):
    """The map from whitened to unconstrained coordinates; see `inference.mcmc.leapfrog`."""

    kind: str
    scale: np.ndarray  # (size,)
    basis: np.ndarray  # (rank, size) directions, or the (size, size) dense matrix
    weights: np.ndarray  # (rank,) stretch - 1

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        return cls("diagonal", scale, np.zeros((0, len(scale))), np.zeros(0))


class ChainState(NamedTuple):
    """All that a chain needs to go on, either before its warm-up or after it."""

    position: np.ndarray  # (size,) unconstrained
    random: np.ndarray  # four uint64 words
    metric: Metric
    step_size: float
    iteration: int = 0
    warmup_steps: int = 0


class Run(NamedTuple):
    """A chain's draws so far and the state after them."""

    state: ChainState
    draws: np.ndarray  # (draw, size) unconstrained
    statistics: np.ndarray  # (draw, statistic)

    @classmethod
    def empty(cls, state: ChainState) -> "Run":
        return cls(state, np.zeros((0, len(state.position))), np.zeros((0, STATISTIC_COUNT)))

    def followed_by(self, later: "Run") -> "Run":
        if not len(self.draws):
            return later
        draws = np.concatenate([self.draws, later.draws])
        return Run(later.state, draws, np.concatenate([self.statistics, later.statistics]))


def random_words(seed: int | np.random.SeedSequence) -> np.ndarray:
    return np.random.SFC64(seed).state["state"]["state"]


def initial_state(position: np.ndarray, gradient: np.ndarray, random: np.ndarray) -> ChainState:
    """A state before warm-up. Steep coordinates get a small scale, so first steps are modest."""
    scale = np.maximum(np.abs(gradient), 1.0) ** -0.5
    return ChainState(position, random, Metric.diagonal(scale), step_size=0.25)
