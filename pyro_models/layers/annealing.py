"""Raise the weight of the KL term as a fit goes on."""

from torch import nn

from inference.variational.annealing import kl_weight
from pyro_models.layers.programs import bayesian_layers


class KLAnnealing:
    """Takes each layer's ``kl_weight`` from 0 to 1 in a straight line (Bowman et al. 2016).

    Give it to ``inference.fit`` among the ``callbacks``, or call it after each step of a loop.
    """

    def __init__(self, net: nn.Module, steps: int) -> None:
        if steps < 1:
            raise ValueError(f"steps must be positive; got {steps!r}.")
        self.layers = [layer for _, layer in bayesian_layers(net)]
        self.steps, self.taken = steps, 0
        self._set_weights()

    @property
    def warming_up(self) -> bool:
        """While this is true, ``inference.fit`` does not stop by itself."""
        return self.taken < self.steps

    def __call__(self, fit: object = None) -> None:
        if self.warming_up:
            self.taken += 1
            self._set_weights()

    def state_dict(self) -> dict[str, int]:
        """What a checkpoint keeps."""
        return {"taken": self.taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from what ``state_dict`` returned."""
        self.taken = state["taken"]
        self._set_weights()

    def _set_weights(self) -> None:
        for layer in self.layers:
            layer.kl_weight = float(kl_weight(self.taken, self.steps))
