"""The loop that takes optimisation steps until it is time to stop."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

from inference.variational.batches import Data
from inference.variational.elbo import Loss
from inference.variational.fitted import Fit
from inference.variational.joint_normal import JointNormal
from inference.variational.native_steps import NativeSteps, compile_steps
from inference.variational.optimizers import Optimizer
from inference.variational.pair import Pair
from inference.variational.schedule import (
    MAX_STEPS,
    Controls,
    Drift,
    EarlyStopping,
    Iterates,
    Plateaus,
    annealed_rates,
)
from inference.variational.torch_steps import TorchSteps

MIN_WINDOW, MAX_WINDOW = 100, 2000
# Native steps between two updates of the progress bar, or chances to interrupt.
NATIVE_BLOCK = 2000
# A guide that keeps leaving the compiled branch is better off on torch.
MOST_INTERRUPTIONS = 20


@dataclass
class Training:
    """One run of stochastic gradient steps. ``steps=None`` runs until the loss has settled.

    ``kl_steps`` is how many it takes for the weight of the KL term to rise to one. A run is
    compiled only if ``compilable``, and if it has no callbacks, which could change anything.
    """

    pair: Pair
    fit: Fit
    loss: Loss
    data: Data
    optimizer: Optimizer
    steps: int | None
    anneal: bool
    validate: Callable[[], float] | None
    callbacks: Sequence[Callable[[Fit], object]]
    compilable: bool
    kl_steps: int = 0

    def run(self, progress: bool) -> None:
        self._prepare()
        history = np.empty(self._limit)
        step, done = 0, False
        with tqdm(total=self.steps, desc="fit", disable=not progress, delay=0.5) as bar:
            while step < self._limit and not done:
                losses = self._advance(step)
                history[step : step + len(losses)] = losses
                step += len(losses)
                self.fit.losses = history[:step]
                if len(losses) > 1 or step % 20 == 0:
                    bar.set_postfix_str(f"loss {history[:step][-20:].mean():.6g}", refresh=False)
                bar.update(len(losses))
                done = self._should_stop(step)
        self._early_stopping.restore()
        if self.steps is None and not done:
            warnings.warn(
                f"The loss was still falling after {step:,} steps. Standardise the data, "
                "or choose lr and steps yourself.",
                stacklevel=3,
            )
        if self._warming_up():
            warnings.warn(
                "The fit ended before its annealing did, so the result is not the posterior. "
                "Take more steps, or anneal over fewer.",
                stacklevel=3,
            )

    def _prepare(self) -> None:
        pair = self.pair
        self._limit = MAX_STEPS if self.steps is None else self.steps
        self._iterates = Iterates() if self.steps is None else None
        self._torch = TorchSteps(
            pair, self.fit, self.loss, self.data, self.optimizer, self._iterates
        )
        self._native: NativeSteps | None = None
        # Whole epochs, so that windows hold the same rows and differ only by progress.
        epoch = self.data.steps_per_epoch
        self._window = min(epoch * math.ceil(MIN_WINDOW / epoch), MAX_WINDOW)
        has_network = not pair.parameters.layer_weights().isdisjoint(self._torch.parameters)
        normals = [guide for guide in pair.autoguides if isinstance(guide, JointNormal)]
        drifts = [] if has_network else [Drift(normal) for normal in normals]
        # A network goes on gaining a little for a very long time.
        self._plateaus = Plateaus(self._window, 1e-3 if has_network else 1e-5, drifts)
        self._early_stopping = EarlyStopping()

    def _advance(self, step: int) -> np.ndarray:
        """Take one or more steps, but not past the next point at which something is decided."""
        # The first step is torch's: it makes the last checks, and fills the optimiser's averages.
        if step == 1 and self.compilable and not self.callbacks:
            self._native = compile_steps(self._torch, self._limit - step)
        if self._native and self._native.interruptions > MOST_INTERRUPTIONS:
            self._native = None
        self.fit.backend = "native" if self._native else "torch"
        block = self._window
        if self.steps is not None and not self.validate:
            block *= math.ceil(NATIVE_BLOCK / block)
        end = min((step // block + 1) * block, self._limit) if self._native else step + 1
        numbers = np.arange(step, end)
        rates = np.full(len(numbers), self._plateaus.rate_factor)
        controls = Controls(
            annealed_rates(numbers, self._limit) if self.anneal else rates,
            np.minimum((numbers + 1) / max(self.kl_steps, 1), 1.0),
        )
        return (self._native or self._torch).advance(controls)

    def _should_stop(self, step: int) -> bool:
        done, ends_window = False, step % self._window == 0
        if ends_window and self._iterates:
            means = self._iterates.pop_means()
            done = not self._warming_up() and self._plateaus.settled(self.fit.losses, means)
        if self.validate and (ends_window or step == self._limit):
            done |= self._validation_has_stalled()
        requests = [callback(self.fit) for callback in self.callbacks]
        return done or any(request is True or request is np.True_ for request in requests)

    def _warming_up(self) -> bool:
        """Whether the objective is still changing, so that losses cannot be compared."""
        by_callback = any(getattr(callback, "warming_up", False) for callback in self.callbacks)
        return by_callback or len(self.fit.losses) < self.kl_steps

    def _validation_has_stalled(self) -> bool:
        assert self.validate is not None
        loss = self.validate()
        self.fit.validation_losses = np.append(self.fit.validation_losses, loss)
        if self.steps is not None or self._warming_up():
            return False
        state = [*self._torch.parameters, *self.pair.parameters.module_state().values()]
        return self._early_stopping.should_stop(loss, state)
