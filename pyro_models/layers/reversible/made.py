"""A network whose output at each position sees only the positions before it."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from inference.options import check_count
from pyro_models.layers.reversible.inputs import context_for, floats_for, promoted_linear
from pyro_models.layers.reversible.permutation import checked_permutation
from pyro_models.layers.reversible.shapes import check_features, checked_context, joined


class MaskedLinear(nn.Linear):
    """A linear map in which an output reads the inputs that are ready no later than it is.

    ``ready_in`` and ``ready_out`` give, in ascending order, the number of positions that each
    unit waits for.
    """

    mask: Tensor

    def __init__(self, ready_in: Tensor, ready_out: Tensor) -> None:
        super().__init__(len(ready_in), len(ready_out))
        mask = (ready_in <= ready_out[:, None]).to(self.weight)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return promoted_linear(input, self.weight * self.mask, self.bias)


class MADE(nn.Module):
    """Maps ``(..., length, in_features)`` to ``(..., length, out_features)`` autoregressively.

    Germain, Gregor, Murray and Larochelle (2015), MADE: Masked Autoencoder for Distribution
    Estimation.

    Args:
        length: The number of positions.
        in_features: Values at each position; for one-hot inputs, the vocabulary size.
        out_features: Outputs at each position; by default ``in_features``.
        hidden_dims: Hidden sizes, maybe none. With fewer units than positions, some positions do
            not see their nearest predecessors.
        order: ``"left-to-right"``, ``"right-to-left"``, or the positions, first generated first.
        activation: The class of an elementwise activation.
        context_features: The width of a context that every position sees.
    """

    positions: Tensor
    _steps: Tensor

    def __init__(
        self,
        length: int,
        in_features: int,
        out_features: int | None = None,
        hidden_dims: Sequence[int] = (),
        *,
        order: str | Sequence[int] | Tensor = "left-to-right",
        activation: type[nn.Module] = nn.ReLU,
        context_features: int = 0,
    ) -> None:
        super().__init__()
        self.length = length = check_count("length", length)
        self.in_features = in_features = check_count("in_features", in_features)
        self.out_features = check_count(
            "out_features", in_features if out_features is None else out_features
        )
        self.context_features = context_features
        self.register_buffer("positions", torch.tensor(ordered_positions(order, length)))
        self.register_load_state_dict_post_hook(MADE._read_order)
        self._read_order()

        steps = torch.arange(length)
        first = 0 if context_features else 1  # without a context, step 0 has nothing to read
        widths = [check_count("hidden_dims", width) for width in hidden_dims]
        ready = [
            functional.pad((steps + 1).repeat_interleave(in_features), (context_features, 0)),
            *(first + torch.arange(width) * (length - first) // width for width in widths),
            steps.repeat_interleave(self.out_features),
        ]
        self.linears = nn.ModuleList(MaskedLinear(*pair) for pair in pairwise(ready))
        self.activations = nn.ModuleList(activation() for _ in widths)
        # For each layer, how many units become ready at each step.
        self._counts = [units.bincount(minlength=length + 1).tolist() for units in ready[1:]]

    @property
    def output(self) -> MaskedLinear:
        """The last layer. Its rows are grouped by position, in the order of generation."""
        return cast(MaskedLinear, self.linears[-1])

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """Every position's output, from one pass."""
        x, context = floats_for(self, x), context_for(self, context)
        check_features(self, x, (self.length, self.in_features))
        context = checked_context(self, context, self.context_features)
        hidden = joined(context, self._rearranged(x, self.positions).flatten(-2))
        for linear, activation in zip(self.linears, self.activations, strict=False):
            hidden = activation(linear(hidden))
        output = self.output(hidden).unflatten(-1, (self.length, self.out_features))
        return self._rearranged(output, self._steps)

    def generate(
        self,
        choose: Callable[[int, Tensor], Tensor],
        batch_shape: Sequence[int],
        context: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Build an input ``(*batch_shape, length, in_features)``, position by position.

        ``choose(position, output)`` maps that position's output ``(rows, out_features)`` to its
        input ``(rows, in_features)``, with the batch flattened. Each unit is computed once, when
        its inputs are ready, so the loop does the arithmetic of one ``forward``. It runs in
        ``dtype`` if that is wider than the weights'.
        """
        rows, width = math.prod(batch_shape), self.context_features
        first, *later = cast(list[MaskedLinear], self.linears)
        dtype = torch.promote_types(dtype or first.weight.dtype, first.weight.dtype)
        sizes = [width, *[self.in_features] * self.length]
        from_context, *from_step = _in(dtype, first.weight).split(sizes, 1)
        # Units run down the first axis, so that the ready ones are contiguous.
        pending = _in(dtype, first.bias)[:, None].expand(-1, rows)
        if (context := checked_context(self, context, width)) is not None:
            context = context.to(pending.dtype).expand(*batch_shape, width)
            pending = pending.addmm(from_context, context.reshape(rows, width).T)
        blocks = [
            (
                _in(dtype, linear.weight).split(counts),
                _in(dtype, linear.bias)[:, None].split(counts),
            )
            for linear, counts in zip(later, self._counts[1:], strict=True)
        ]
        known = [pending[:0]] * len(later)
        chosen: dict[int, Tensor] = {}
        for step, position in enumerate(self.order):
            count = self._counts[0][step]
            units, pending = pending[:count], pending[count:]
            for depth, activation in enumerate(self.activations):
                if len(units):
                    known[depth] = torch.cat([known[depth], activation(units.clone())])
                weights, biases = blocks[depth]
                units = biases[step].addmm(weights[step][:, : len(known[depth])], known[depth])
            chosen[position] = value = choose(position, units.T)
            pending = pending.addmm(from_step[step][len(first.weight) - len(pending) :], value.T)
        inputs = torch.stack([chosen[position] for position in range(self.length)], 1)
        return inputs.reshape(*batch_shape, self.length, self.in_features)

    def _rearranged(self, values: Tensor, positions: Tensor) -> Tensor:
        if self._direction:
            return values if self._direction > 0 else values.flip(-2)
        return values.index_select(-2, positions)

    def _read_order(self, *_: object) -> None:
        self.order: list[int] = self.positions.tolist()
        self.register_buffer("_steps", self.positions.argsort(), persistent=False)
        rising = sorted(self.order)
        self._direction = 1 if self.order == rising else -1 if self.order == rising[::-1] else 0


def _in(dtype: torch.dtype, weight: Tensor) -> Tensor:
    return weight if weight.dtype == dtype else weight.to(dtype)


def ordered_positions(order: str | Sequence[int] | Tensor, length: int) -> list[int]:
    if not isinstance(order, str):
        return checked_permutation(order, length)
    if order not in ("left-to-right", "right-to-left"):
        raise ValueError(
            f"order must be 'left-to-right', 'right-to-left' or a list of positions; got {order!r}."
        )
    return list(range(length))[:: 1 if order == "left-to-right" else -1]
