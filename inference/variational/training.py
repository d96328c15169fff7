"""The loop that takes optimisation steps until it is time to stop."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from inference.program import ModelError, is_rejection
from inference.variational.batches import Data
from inference.variational.elbo import Loss
from inference.variational.fitted import Fit
from inference.variational.joint_normal import JointNormal
from inference.variational.optimizers import Optimizer
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.schedule import MAX_STEPS, Drift, EarlyStopping, Plateaus, annealed_rate
from inference.variational.sites import is_deterministic, log_prob, masked

MIN_WINDOW, MAX_WINDOW = 100, 2000


class NonFiniteLoss(ModelError):
    """Training met a NaN or infinity. ``error.fit`` holds the last parameters that had none."""

    fit: Fit


@dataclass
class Training:
    """One run of stochastic gradient steps. ``steps=None`` runs until the loss has settled."""

    pair: Pair
    fit: Fit
    loss: Loss
    data: Data
    optimizer: Optimizer
    steps: int | None
    anneal: bool
    validate: Callable[[], float] | None
    callbacks: Sequence[Callable[[Fit], object]]

    def run(self, progress: bool) -> None:
        self._parameters: list[Tensor] = []
        self._last_finite: list[Tensor] = []
        self._store_size = -1
        self._add_new_parameters()
        if not self._parameters:
            raise ModelError("Neither the model nor the guide has a parameter to train.")
        # Whole epochs, so that windows hold the same rows and differ only by progress.
        epoch = self.data.steps_per_epoch
        window = min(epoch * math.ceil(MIN_WINDOW / epoch), MAX_WINDOW)
        has_network = not self.pair.parameters.layer_weights().isdisjoint(self._parameters)
        # A network goes on gaining a little for a very long time.
        tolerance = 1e-3 if has_network else 1e-5
        normals = [guide for guide in self.pair.autoguides if isinstance(guide, JointNormal)]
        drifts = [] if has_network else [Drift(normal) for normal in normals]
        plateaus = Plateaus(window, tolerance, drifts)
        early_stopping = EarlyStopping()
        limit = MAX_STEPS if self.steps is None else self.steps
        history = np.empty(limit)
        gradients_before = self._gradient_versions()
        with tqdm(total=self.steps, desc="fit", disable=not progress, delay=0.5) as bar:
            for step, batch in enumerate(itertools.islice(self._batches(), limit), 1):
                factor = annealed_rate(step - 1, limit) if self.anneal else plateaus.rate_factor
                history[step - 1] = self._step(batch, factor)
                losses = self.fit.losses = history[:step]
                if step == 1:
                    self._warn_of_untrained_modules(gradients_before)
                if step % 20 == 0:
                    bar.set_postfix_str(f"loss {losses[-20:].mean():.6g}", refresh=False)
                bar.update()
                may_stop = self.steps is None and not self._warming_up()
                done = may_stop and plateaus.settled(losses, self._parameters)
                if self.validate and (done or step % window == 0 or step == limit):
                    done |= self._validation_has_stalled(early_stopping)
                requests = [callback(self.fit) for callback in self.callbacks]
                if done or any(r is True or r is np.True_ for r in requests):
                    break
            else:
                if self.steps is None:
                    warnings.warn(
                        f"The loss was still falling after {limit:,} steps. Standardise the data, "
                        "or choose lr and steps yourself.",
                        stacklevel=3,
                    )
        early_stopping.restore()
        if self._warming_up():
            warnings.warn(
                "The fit ended before its annealing did, so the result is not the posterior. "
                "Take more steps, or anneal over fewer.",
                stacklevel=3,
            )

    def _warming_up(self) -> bool:
        """Whether a callback is still changing the objective, so that losses cannot be compared."""
        return any(getattr(callback, "warming_up", False) for callback in self.callbacks)

    def _gradient_versions(self) -> dict[Tensor, int]:
        modules = self.pair.parameters.modules.values()
        weights = (weight for module in modules for weight in module.parameters())
        return {weight: weight.grad._version for weight in weights if weight.grad is not None}

    def _warn_of_untrained_modules(self, before: dict[Tensor, int]) -> None:
        """A gradient that outlives a step belongs to a weight that no optimiser holds."""
        after = self._gradient_versions()
        for label, module in self.pair.parameters.modules.items():
            if any(w in after and after[w] != before.get(w) for w in module.parameters()):
                name = label.rpartition("/")[2]
                warnings.warn(
                    f"The module {name!r} affects the loss but is not trained. Register it with "
                    f"pyro.module({name!r}, {name}), or freeze it with .requires_grad_(False).",
                    stacklevel=4,
                )

    def _batches(self) -> Iterator[Batch]:
        while True:
            yield from self.data.epoch()

    def _add_new_parameters(self) -> None:
        """A program with branches can create a parameter at any step."""
        if len(self.pair.parameters.unconstrained) == self._store_size:
            return
        self._store_size = len(self.pair.parameters.unconstrained)
        known = set(self._parameters)
        if new := [tensor for tensor in self.pair.parameters.trainable() if tensor not in known]:
            for tensor in new:
                tensor.grad = None
            self.optimizer.add(new)
            self._parameters += new
            self._last_finite += [tensor.detach().clone() for tensor in new]

    def _step(self, batch: Batch, rate_factor: float) -> float:
        random_state = torch.get_rng_state()
        try:
            loss = self.loss(batch)
        except (ValueError, RuntimeError) as error:
            if not is_rejection(error):
                raise
            raise self._failure(str(error)) from error
        self._add_new_parameters()
        if loss.requires_grad:
            loss.backward()
        moved = [tensor for tensor in self._parameters if tensor.grad is not None]
        if not moved:
            raise ModelError("The loss depends on no parameter of the model or guide.")
        value = loss.item()
        with torch.no_grad():
            gradients = [tensor.grad for tensor in moved if tensor.grad is not None]
            norms = torch._foreach_norm([g._values() if g.is_sparse else g for g in gradients])
            finite = math.isfinite(value) and math.isfinite(torch.stack(norms).sum())
            if finite:
                torch._foreach_copy_(self._last_finite, self._parameters)
                self.optimizer.step(moved, rate_factor)
        for tensor in moved:
            tensor.grad = None
        if not finite:
            torch.set_rng_state(random_state)
            raise self._failure(self._blame(batch))
        return value

    def _blame(self, batch: Batch) -> str:
        """Repeat the failed draw, and find the first site that is not finite."""
        model_run, guide_run = self.pair.run(batch)
        terms = {
            f"site {name!r} of the {program}": masked(log_prob(site), site).sum()
            for program, run in (("guide", guide_run), ("model", model_run))
            for name, site in run.sites.items()
            if not is_deterministic(site)
        }
        for label, term in terms.items():
            if not term.isfinite():
                return f"{label} has a log-probability of {term.item()}."
        for label, term in terms.items():
            if term.requires_grad:
                gradients = torch.autograd.grad(
                    term, self._parameters, retain_graph=True, allow_unused=True
                )
                if not all(g is None or g.to_dense().norm().isfinite() for g in gradients):
                    return f"{label} has a gradient that is not finite."
        return "the objective or its gradient is not finite, although each site is."

    def _failure(self, cause: str) -> NonFiniteLoss:
        with torch.no_grad():
            torch._foreach_copy_(self._parameters, self._last_finite)
        error = NonFiniteLoss(
            f"Training stopped at step {len(self.fit.losses) + 1}: {cause} The last finite "
            "parameters are kept, in this error's .fit. Try a lower lr, standardised data, or "
            "constraints on the parameters."
        )
        error.fit = self.fit
        return error

    def _validation_has_stalled(self, early_stopping: EarlyStopping) -> bool:
        assert self.validate is not None
        loss = self.validate()
        self.fit.validation_losses = np.append(self.fit.validation_losses, loss)
        if self.steps is not None or self._warming_up():
            return False
        state = [*self._parameters, *self.pair.parameters.module_state().values()]
        return early_stopping.should_stop(loss, state)
