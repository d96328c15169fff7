"""The multilayer perceptrons of Kingma and Welling (2014), appendix C."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from pyro_models.vae.linear import Linear


class Encoder(nn.Module):
    """Maps data ``(..., input_dim)`` to the mean and log variance, each ``(..., latent_dim)``.

    With ``context_features``, a third output of that width is there for a flow to read.
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dims: Sequence[int],
        latent_dim: int,
        activation: type[nn.Module] = nn.Tanh,
        context_features: int = 0,
    ) -> None:
        super().__init__()
        self._widths = [latent_dim, latent_dim] + ([context_features] if context_features else [])
        self.layers = _perceptron([input_dim, *hidden_dims, sum(self._widths)], activation)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.layers(x).split_with_sizes(self._widths, -1)


class Decoder(nn.Module):
    """Maps codes ``(..., latent_dim)`` to logits or means ``(..., output_dim)``."""

    def __init__(
        self,
        latent_dim: int,
        hidden_dims: Sequence[int],
        output_dim: int,
        activation: type[nn.Module] = nn.Tanh,
    ) -> None:
        super().__init__()
        self.layers = _perceptron([latent_dim, *hidden_dims, output_dim], activation)

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(z)


def _perceptron(sizes: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """Linear layers with activations between them, started as in Glorot and Bengio (2010)."""
    if min(sizes) < 1:
        raise ValueError(f"Every layer needs at least one unit; got sizes {list(sizes)}.")
    if not (isinstance(activation, type) and issubclass(activation, nn.Module)):
        raise TypeError(f"activation must be a class, such as torch.nn.SiLU; got {activation!r}.")
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        linear = Linear(inputs, outputs)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, activation()]
    return nn.Sequential(*layers[:-1])
