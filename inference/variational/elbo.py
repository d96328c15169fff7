"""The negative evidence lower bound, as a module."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from inference.options import check_count
from inference.program import PYRO_LOCK, ModelError, elbo_scope, seeded
from inference.program.arguments import map_arguments
from inference.variational.annealing import kl_weight
from inference.variational.enumeration import Enumeration, needs_enumeration
from inference.variational.estimator import Estimator
from inference.variational.guides import messenger_guides
from inference.variational.pair import Pair
from inference.variational.row_binding import RowBinding, is_row_bound
from inference.variational.rows import Batch
from inference.variational.unread import unread_draws

Loss = Callable[[Batch], Tensor]


def elbo_loss(pair: Pair, batch: Batch, particles: int, annealed: bool = False) -> Loss:
    """The negative ELBO of a prepared pair, as a function of a batch.

    If ``annealed``, the batch's ``kl_weight`` multiplies the KL term in the gradient.
    """
    one_draw: Callable[[Batch, Any], Tensor]
    if needs_enumeration(pair):
        one_draw = Enumeration(pair, batch).loss
    else:
        unread: frozenset[str] = frozenset()
        if not messenger_guides(pair.given_guide):
            with pair.on(batch):
                unread = unread_draws(pair.given_guide, batch.args, batch.kwargs)
        estimator = Estimator(tuple(pair.first_run[1].sites), unread, pair.parameters.baselines)

        def one_draw(batch: Batch, weight: Any) -> Tensor:
            model_run, guide_run = pair.run(batch)
            return estimator.loss(model_run.sites, guide_run.sites, weight)

    def loss(batch: Batch) -> Tensor:
        weight: Any = batch.kl_weight
        if not annealed or (not isinstance(weight, Tensor) and weight == 1):
            weight = None
        with elbo_scope():
            if particles == 1:
                return one_draw(batch, weight)
            return torch.stack([one_draw(batch, weight) for _ in range(particles)]).mean()

    return loss


def _layout(batch: Batch) -> tuple:
    """Each argument's axes, told apart only as broadcasting does: size one, or longer."""
    layout = []

    def note(value: Any, label: str) -> Any:
        layout.append((label, *(size > 1 for size in getattr(value, "shape", ()))))
        return value

    map_arguments(note, batch.args, batch.kwargs)
    return tuple(layout)


class ELBO(nn.Module):
    """``loss(*args)`` estimates -E_q[log p(x, z) - log q(z)], a scalar with an unbiased gradient.

    KL terms are analytic where that is valid. Discrete latents are summed out if the guide lacks
    them, and sites without ``rsample`` get a score-function gradient. The first call checks the
    model and guide, and creates their ``pyro.param`` values, which live in this module and not in
    Pyro's store: make that call before handing ``loss.parameters()`` to an optimiser.

    Args:
        guide: Any Pyro guide, or None for an automatic one.
        particles: Draws from the guide to average.
        kl_steps: Steps over which the weight of the KL term rises from 0 to 1. It changes the
            gradient only; the value is always the negative ELBO. In a loop of your own, a step
            is a call in training mode with gradients on.
    """

    particles: int
    kl_steps: int
    steps_taken: Tensor
    pair: Pair
    programs: nn.ModuleList
    free: nn.ParameterList

    def __init__(
        self, model: Callable, guide: Callable | None, particles: int = 1, kl_steps: int = 0
    ) -> None:
        super().__init__()
        self.particles = check_count("particles", particles)
        self.kl_steps = check_count("kl_steps", kl_steps, 0)
        self.register_buffer("steps_taken", torch.tensor(0), persistent=kl_steps > 0)
        self.pair = Pair(model, guide, "data")
        self.pair.arguments_vary = True
        self.programs = nn.ModuleList(dict.fromkeys(self.pair.parameters.owners))
        self.free = nn.ParameterList()
        self._losses: dict[tuple, Loss] = {}  # by the layout of the arguments
        self._listed_early: set[Tensor] | None = None

    def forward(
        self, *args: Any, kwargs: Mapping[str, Any] | None = None, seed: int | None = None
    ) -> Tensor:
        pair = self.pair
        with PYRO_LOCK:
            if pair.adopt_dtype() or not self._losses:
                self._prepare(args, kwargs, seed)
            batch = pair.arguments(args, kwargs)
            self._binding.check(batch)
            if (layout := _layout(batch)) not in self._losses:
                with seeded(0), pair.evaluating():
                    pair.inspect(batch)
                    with pair.scope():
                        self._losses[layout] = self.loss_for(pair, batch)
            if self.kl_steps and self.training and torch.is_grad_enabled():
                batch = batch._replace(kl_weight=self.kl_weight)
                self.steps_taken += 1
            # Each call may bring new data, so validation stays as the caller has it.
            default_dtype, known = torch.get_default_dtype(), len(pair.parameters.unconstrained)
            torch.set_default_dtype(pair.dtype)
            try:
                with seeded(seed), pair.parameters.scope():
                    loss = self._losses[layout](batch)
            finally:
                torch.set_default_dtype(default_dtype)
        if len(pair.parameters.unconstrained) > known:
            self._register_new_parameters()
        return loss

    def loss_for(self, pair: Pair, batch: Batch) -> Loss:
        """This objective for a pair that has been prepared on ``batch``."""
        return elbo_loss(pair, batch, self.particles, self.kl_steps > 0)

    @property
    def kl_weight(self) -> float:
        """The weight of the KL term at the next step."""
        return float(kl_weight(int(self.steps_taken) + 1, self.kl_steps))

    def __getstate__(self) -> dict[str, Any]:
        """A copy prepares itself afresh, or it would go on running the original's programs."""
        return {**super().__getstate__(), "_losses": {}, "_listed_early": None}

    @property
    def params(self) -> dict[str, Tensor]:
        """Copies of the ``pyro.param`` values, on their natural scale."""
        return self.pair.parameters.constrained()

    def scope(self) -> Any:
        """A context in which plain Pyro code sees these parameters."""
        return self.pair.parameters.scope()

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        listed = list(super().parameters(recurse))
        if not self._losses:
            self._listed_early = set(listed)
        return iter(listed)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for child in self.children():
            child.zero_grad(set_to_none)

    def _prepare(self, args: tuple, kwargs: Any, seed: int | None) -> None:
        pair = self.pair
        # The checks draw numbers too; the first call must use the same ones as any other.
        with seeded(torch.initial_seed() + 1 if seed is None else seed), pair.evaluating():
            pair.adopt_dtype(pair.arguments(args, kwargs))
            batch = pair.arguments(args, kwargs)
            pair.prepare(batch)
            with pair.scope():
                self._losses = {_layout(batch): self.loss_for(pair, batch)}
        self._binding = RowBinding.to(batch) if is_row_bound(pair, batch) else RowBinding()
        self.programs.extend(set(pair.parameters.owners) - set(self.programs))
        self._register_new_parameters()
        listed, self._listed_early = self._listed_early, None
        if listed is not None and set(self.parameters()) - listed:
            raise ModelError(
                "parameters() was read before the first call had created them all, so an "
                "optimiser would miss some. Call loss(*args) once, then build the optimiser."
            )

    def _register_new_parameters(self) -> None:
        known = set(super().parameters())
        for tensor in self.pair.parameters.trainable():
            if tensor not in known:
                self.free.append(tensor)
