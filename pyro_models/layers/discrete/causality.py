"""Testing that a network's output at each position ignores that position and later ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pyro_models.layers.discrete.one_hot import one_hot

# Short sequences repeat their steps, since a leak may show only for some classes.
PROBES = 32
CHUNK_ENTRIES = 2**22
# Convolutions by FFT or Winograd's method spread rounding errors over all positions.
ROUNDING = 1e-5
# Logits this large rule a class out, and say nothing of the others' rounding.
MASKED = 1e4


class CausalityCheck:
    """Changes random sequences from some step on, and compares the outputs up to that step.

    A network that starts at zero shows its leaks only once it is trained, so the check repeats
    when parameters change: at ``PROBES`` steps during training, and at every step otherwise.
    """

    def __init__(self) -> None:
        self.state: tuple = ()
        self.complete = False
        self.count = 0

    def __call__(
        self, network: nn.Module, run: Callable[[Tensor], Tensor], like: Tensor, order: list[int]
    ) -> None:
        """``run`` applies ``network`` to rows with the length, vocabulary and dtype of ``like``."""
        shape = like.shape[-2:]
        state = (shape, [_version(parameter) for parameter in network.parameters()])
        training = torch.is_grad_enabled() and network.training and self.state[:1] == (shape,)
        if state == self.state and (self.complete or training):
            return
        generator = torch.Generator().manual_seed(self.count)
        steps = torch.randperm(max(len(order), PROBES), generator=generator) % len(order)
        steps = steps[:PROBES] if training else steps
        with torch.no_grad():
            for chunk in steps.split(max(CHUNK_ENTRIES // shape.numel(), 1)):
                _probe(run, like, order, chunk, generator)
        self.state, self.complete, self.count = state, not training, self.count + 1


def _version(parameter: Tensor) -> float:
    # Fused optimisers and writes to .data leave torch's own version counter as it was.
    return 0.0 if nn.parameter.is_lazy(parameter) else float(parameter.detach().norm())


def _probe(
    run: Callable[[Tensor], Tensor],
    like: Tensor,
    order: list[int],
    steps: Tensor,
    generator: torch.Generator,
) -> None:
    length, vocab_size = like.shape[-2:]
    rank = torch.tensor(order).argsort()
    codes = torch.randint(vocab_size, (len(steps), length), generator=generator)
    change = torch.randint(1, max(vocab_size, 2), codes.shape, generator=generator)
    changed = (codes + change * (rank >= steps[:, None])) % vocab_size
    before, after = (
        run(one_hot(rows[..., None].to(like.device), vocab_size, like.dtype))
        for rows in (codes, changed)
    )
    sizes = before.abs()
    differs = ((before - after).abs() > ROUNDING * sizes.where(sizes < MASKED, 0).amax()).any(-1)
    leaks = differs.cpu() & (rank <= steps[:, None])
    if leaks.any():
        raise ValueError(
            f"The network is not autoregressive in the flow's order: its output at position "
            f"{leaks.nonzero()[0, 1]} is random or depends on the input there or later, so "
            "probabilities would be wrong. Shift a causal network's input by one position, pass "
            "the order that it follows as order=, or use layers.MADE."
        )
