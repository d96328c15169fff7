"""What every stochastic output layer does: project, build a distribution, draw or observe."""

from typing import Any

from torch import Tensor, nn

from inference.options import check_count
from pyro_models.arrays import as_float_tensor
from pyro_models.rv import RandomVariable, random_variable


class StochasticOutput(nn.Module):
    """A layer whose input holds the parameters of a distribution, and whose output is a draw.

    Tran, Dusenberry, van der Wilk and Hafner (2019), Bayesian Layers. A subclass sets
    ``parameters_per_unit`` and writes :meth:`build`.

    Args:
        units: Adds a trainable linear map from the features to the parameters of this many units.
        in_features: The width that this map reads. By default it is taken from the first input.
        dim: The axis of the features; 1 after a convolution.
        name: Makes the output a Pyro site, which ``condition`` can observe.
    """

    parameters_per_unit = 1

    def __init__(
        self,
        units: int | None = None,
        *,
        in_features: int | None = None,
        dim: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.units, self.dim, self.name = units, dim, name
        self.projection: nn.Module | None = None
        if units is None:
            if in_features is not None:
                raise ValueError("in_features is the width of the projection; give units too.")
            return
        width = check_count("units", units) * self.parameters_per_unit
        if in_features is None:
            self.projection = nn.LazyLinear(width)
        else:
            self.projection = nn.Linear(check_count("in_features", in_features), width)

    def forward(self, features: Tensor, value: Any = None) -> RandomVariable:
        """A draw from :meth:`distribution`, or ``value``, which a named layer then observes."""
        return random_variable(self.distribution(features), value=value, name=self.name)

    def distribution(self, features: Tensor) -> Any:
        """The output's distribution. Nothing is drawn, and no site is declared."""
        return self.build(self.split(features))

    def split(self, features: Tensor) -> Tensor:
        """The projected features, with shape ``(parameters_per_unit, ..., units)``."""
        parameters = as_float_tensor(features).movedim(self.dim, -1)
        if self.projection is not None:
            parameters = self.projection(parameters)
        count = self.parameters_per_unit
        if parameters.shape[-1] % count or not parameters.shape[-1]:
            raise ValueError(
                f"{type(self).__name__} needs {count} features for each unit along axis "
                f"{self.dim}; got shape {tuple(features.shape)}. Resize the layer before it, or "
                "pass units= to add a projection."
            )
        return parameters.unflatten(-1, (count, -1)).movedim(-2, 0)

    def build(self, parameters: Tensor) -> Any:
        """The distribution for what :meth:`split` returns."""
        raise NotImplementedError

    def in_input_order(self, parameters: Tensor) -> Tensor:
        """``parameters`` with the units moved from the last axis to where the features were."""
        return parameters.movedim(-1, self.dim if self.dim < 0 else self.dim + 1)

    def extra_repr(self) -> str:
        return f"units={self.units}, dim={self.dim}, name={self.name!r}"
