"""Discrete flows. Tran, Vafa, Agrawal, Dinh and Poole (2019), arXiv:1905.10347."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_models.arrays import broadcast
from pyro_models.layers.discrete.categorical import differentiable_base, guarded
from pyro_models.layers.discrete.causality import CausalityCheck
from pyro_models.layers.discrete.modular import ModularAffine
from pyro_models.layers.discrete.one_hot import REMEDY, check_shape, codes_of, one_hot
from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.made import MADE, ordered_positions


@contextmanager
def _as_fixed_function(network: nn.Module) -> Iterator[None]:
    """Eval mode, since with dropout or batch statistics the flow would be no bijection."""
    switched = [
        module
        for module in network.modules()
        # cuDNN differentiates a recurrent layer only in training mode.
        if module.training and not (isinstance(module, nn.RNNBase) and not module.dropout)
    ]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True


class DiscreteFlow(Reversible):
    """``y = location + scale * x (mod vocab_size)`` on one-hot ``(..., length, vocab_size)``.

    A subclass says what the network reads. It reads exact classes without their gradient, since
    a slope says little about what the network would do with another class.
    """

    event_dim = 2
    discrete = True

    def __init__(self, network: nn.Module, temperature: float) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be an nn.Module; got {type(network).__name__}.")
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite; got {temperature}.")
        self.network, self.temperature = network, temperature

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y = self._move(x, context, forward=True)
        return y, y.new_zeros(y.shape[:-2])

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = self._move(y, context, forward=False)
        return x, x.new_zeros(x.shape[:-2])

    def log_det_jacobian(self, x: Any, context: Tensor | None = None) -> Tensor:
        """Zero for each sequence: a discrete bijection moves mass and changes no volume."""
        values = self._checked(torch.as_tensor(x), context)
        return values.new_zeros(values.shape[:-2])

    def forward_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        check_shape(shape, *self._sizes())
        return shape

    def reverse_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        return self.forward_shape(shape)

    def prepare_base(self, base: Any) -> Any:
        return differentiable_base(base)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"

    def _sizes(self) -> tuple[int | None, int | None]:
        """The length and the vocabulary size, as far as they are known."""
        if isinstance(self.network, MADE):
            return self.network.length, self.network.in_features
        return None, None

    def _forward_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        """``values`` is ``(rows, length, vocab_size)`` and ``codes`` is ``(rows, length, 1)``."""
        raise NotImplementedError

    def _reverse_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _move(self, values: Tensor, context: Tensor | None, forward: bool) -> Tensor:
        values = self._checked(values, context)
        shape = values.shape
        # One batch axis is what every network takes, whether it flattens, convolves or recurs.
        codes = codes_of(values).reshape(-1, shape[-2], 1)
        if not len(codes):
            return values
        rows = one_hot(codes, shape[-1], values.dtype)
        if values.requires_grad:
            rows = rows + (values - values.detach()).reshape(rows.shape)
        if context is not None:
            context = context.expand(*shape[:-2], -1).reshape(len(rows), -1)
        move = self._forward_rows if forward else self._reverse_rows
        return guarded(move(rows, codes, context).reshape(shape))

    def _checked(self, values: Tensor, context: Tensor | None) -> Tensor:
        """``values`` in the network's dtype, with the batch axes of the context too."""
        check_shape(values.shape, *self._sizes())
        weight = next(self.network.parameters(), values)
        values = values.to(weight.dtype if weight.is_floating_point() else torch.float32)
        if context is None:
            return values
        return values.expand(broadcast(values.shape, (*context.shape[:-1], 1, 1)))

    def _outputs(self, inputs: Tensor, context: Tensor | None) -> Tensor:
        try:
            with _as_fixed_function(self.network):
                outputs = self.network(inputs) if context is None else self.network(inputs, context)
        except RuntimeError as error:
            error.add_note(
                f"The flow gave its network one-hot rows of shape {tuple(inputs.shape)}. Check "
                f"that the network was built for that length and vocabulary. {REMEDY}"
            )
            raise
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"The network must return one tensor of logits, not a {type(outputs).__name__}. "
                "Wrap it in a module that picks them out."
            )
        rows, length, size = inputs.shape
        if outputs.shape not in ((rows, length, size), (rows, length, 2 * size)):
            raise ValueError(
                f"For one-hot rows of shape {(rows, length, size)} the network must return "
                f"{(rows, length, size)} for locations or {(rows, length, 2 * size)} for locations "
                f"and scales, but returned {tuple(outputs.shape)}. Check the vocabulary size."
            )
        return outputs

    def _transform(self, values: Tensor, codes: Tensor, outputs: Tensor, forward: bool) -> Tensor:
        affine = ModularAffine(values.shape[-1], values.device)
        if values.requires_grad or outputs.requires_grad:
            move = affine.forward if forward else affine.reverse
            return move(values, codes, outputs.to(values.dtype), self.temperature)
        moved = (affine.forward_codes if forward else affine.reverse_codes)(codes, outputs)
        return one_hot(moved, values.shape[-1], values.dtype)


class DiscreteAutoregressiveFlow(DiscreteFlow):
    """``y[d] = location(y[:d]) + scale(y[:d]) * x[d] (mod vocab_size)``, on one-hot sequences.

    ``reverse``, which scores, is one parallel pass. ``forward``, which samples, is sequential.
    Tran, Vafa, Agrawal, Dinh and Poole (2019), Discrete Flows.

    Args:
        network: Maps ``(rows, length, vocab_size)`` to the logits of the locations, of the same
            shape, or to twice that width with the logits of the scales second. Its output at a
            position may depend only on earlier positions, which is tested.
        temperature: Of the softmax that lends the argmax its gradient. It changes no value.
        order: ``"left-to-right"``, ``"right-to-left"`` or the positions, first generated first.
            By default a ``MADE``'s own order, and left to right for any other network.
    """

    def __init__(
        self,
        network: nn.Module,
        temperature: float = 0.1,
        *,
        order: str | Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__(network, temperature)
        self.order = order
        self._check_causality = CausalityCheck()
        if isinstance(network, MADE):
            if order is not None and ordered_positions(order, network.length) != network.order:
                raise ValueError("order differs from the MADE's own. Give it to the MADE alone.")
            if network.out_features not in (network.in_features, 2 * network.in_features):
                raise ValueError(
                    f"The MADE needs out_features={network.in_features} for locations or "
                    f"{2 * network.in_features} for locations and scales; got "
                    f"{network.out_features}."
                )

    def _forward_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        order = self._verified_order(values, context)
        affine = ModularAffine(values.shape[-1], values.device)

        def choose(position: int, output: Tensor) -> Tensor:
            moved = affine.forward_codes(codes[:, position], output)
            return one_hot(moved, affine.vocab_size, values.dtype)

        with torch.no_grad():
            if type(self.network) is MADE:
                with _as_fixed_function(self.network):
                    y = self.network.generate(choose, (len(values),), context)
            else:
                y = values.clone()
                for position in order:
                    y[:, position] = choose(position, self._outputs(y, context)[:, position])
        if not torch.is_grad_enabled():
            return y
        # With y known, one parallel pass gives the gradients of all positions.
        return self._transform(values, codes, self._outputs(y, context), forward=True)

    def _reverse_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        self._verified_order(values, context)
        outputs = self._outputs(values.detach(), context)
        return self._transform(values, codes, outputs, forward=False)

    def _verified_order(self, values: Tensor, context: Tensor | None) -> list[int]:
        network = self.network
        if isinstance(network, MADE):
            order = network.order
        else:
            stated = "left-to-right" if self.order is None else self.order
            order = ordered_positions(stated, values.shape[-2])
        if type(network) is not MADE:
            self._check_causality(network, partial(self._probe, context=context), values, order)
        return order

    def _probe(self, inputs: Tensor, context: Tensor | None) -> Tensor:
        if context is not None:
            context = context[torch.arange(len(inputs)) % len(context)]
        return self._outputs(inputs, context)


class DiscreteBipartiteFlow(DiscreteFlow):
    """Keeps the positions in ``mask``, and shifts and scales the others by what those show.

    Both directions are one parallel pass. Tran, Vafa, Agrawal, Dinh and Poole (2019).

    Args:
        network: Any map from ``(rows, length, vocab_size)``, with zeros at the positions that
            change, to logits as for :class:`DiscreteAutoregressiveFlow`.
        mask: Shape ``(length,)``: 1 where the position is kept and read, 0 where it changes.
        temperature: Of the softmax that lends the argmax its gradient. It changes no value.
    """

    mask: Tensor

    def __init__(self, network: nn.Module, mask: Any, temperature: float = 0.1) -> None:
        super().__init__(network, temperature)
        mask = torch.as_tensor(mask)
        if mask.dim() != 1 or not ((mask == 0) | (mask == 1)).all() or mask.all():
            raise ValueError(
                "mask must hold a 1 (kept) or a 0 (changed) for each position, and at least one "
                f"0, as in torch.arange(length) % 2; got {mask}."
            )
        self.register_buffer("mask", mask != 0)

    def _forward_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        return self._couple(values, codes, context, forward=True)

    def _reverse_rows(self, values: Tensor, codes: Tensor, context: Tensor | None) -> Tensor:
        return self._couple(values, codes, context, forward=False)

    def _sizes(self) -> tuple[int | None, int | None]:
        return len(self.mask), super()._sizes()[1]

    def _couple(
        self, values: Tensor, codes: Tensor, context: Tensor | None, forward: bool
    ) -> Tensor:
        outputs = self._outputs(values.detach() * self.mask[:, None], context)
        changed = (~self.mask).nonzero()[:, 0]
        values_in, codes, outputs = (t.index_select(1, changed) for t in (values, codes, outputs))
        return values.index_copy(1, changed, self._transform(values_in, codes, outputs, forward))
