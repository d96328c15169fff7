"""The registry that the topical files fill."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Model = Callable[..., Any]
Simulator = Callable[[np.random.Generator], tuple[Any, ...]]


@dataclass(frozen=True)
class Example:
    """A Pyro program and the simulator of its arguments."""

    model: Model
    simulate: Simulator

    def arguments(self) -> tuple[Any, ...]:
        """The same synthetic data on every call."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.simulate(np.random.default_rng(0))


EXAMPLES: dict[str, Example] = {}


def example(simulate: Simulator) -> Callable[[Model], Model]:
    """Register the decorated model under its own name."""

    def register(model: Model) -> Model:
        EXAMPLES[model.__name__] = Example(model, simulate)
        return model

    return register


def floats(values: Any) -> torch.Tensor:
    """Single precision, in which Pyro's users usually hold their data."""
    return torch.tensor(values, dtype=torch.float32)
