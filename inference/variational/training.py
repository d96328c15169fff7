"""The loop that takes optimisation steps until it is time to stop."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program import seeded
from inference.program.corrections import uncorrected
from inference.progress import tqdm
from inference.variational.adam import Adam
from inference.variational.annealing import kl_weight
from inference.variational.batches import Data, Loaded
from inference.variational.checkpoint import Checkpoint
from inference.variational.distributed import Team, with_own_noise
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
from inference.variational.side_effects import buffers_restored
from inference.variational.stream import BatchStream
from inference.variational.torch_steps import TorchSteps

MIN_WINDOW, MAX_WINDOW = 100, 2000
# A flow gains slowly, so it takes a long window to tell progress from noise. On torch, whose
# steps cost far more, the last hundredths of a nat are not worth that.
FLOW_WINDOWS = {"native": 600, "torch": 200}
LONGEST_HOLD = 3000  # steps for which a flow waits, in a run of known length
# Native steps between two updates of the progress bar, or chances to interrupt.
NATIVE_BLOCK = 2000
# A guide that keeps leaving the compiled branch is better off on torch.
MOST_INTERRUPTIONS = 20
# The step at which compiled code that differed from torch at the start is compared again.
SECOND_TRY = 200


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
    checkpoint: Checkpoint | None
    team: Team | None
    kl_steps: int = 0

    def run(self, progress: bool) -> None:
        self._prepare()
        done = self.checkpoint is not None and self._resume(self.checkpoint)
        step, history = len(self.fit.losses), np.empty(self._limit)
        history[:step] = self.fit.losses
        hidden = not progress or bool(self.team and self.team.rank)
        with tqdm(total=self.steps, initial=step, desc="fit", disable=hidden, delay=0.5) as bar:
            while step < self._limit and not done:
                losses = self._advance(step)
                history[step : step + len(losses)] = losses
                step += len(losses)
                self.fit.losses = history[:step]
                if len(losses) > 1 or step % 20 == 0:
                    bar.set_postfix_str(f"loss {history[:step][-20:].mean():.6g}", refresh=False)
                bar.update(len(losses))
                settled = self._has_settled(step)
                self._release_flows(step)
                done = self._is_asked_to_stop() or settled
                if self.checkpoint and self.checkpoint.is_due(done or step == self._limit):
                    self.checkpoint.save(self.fit, self._state_dict(settled))
        self._early_stopping.restore()
        if self.team and self.checkpoint:
            self.team.any(False)  # no process may read the file before the last save is done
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
        stream = BatchStream(self.data, resumable=self.checkpoint is not None)
        loss = with_own_noise(self.loss, self.data)
        self._torch = TorchSteps(
            pair, self.fit, loss, stream, self.optimizer, self._iterates, self.team
        )
        if self.team:
            self.team.follow_first(self._tensors())
        self._native: NativeSteps | None = None
        self._may_retry = False
        normals = [guide for guide in pair.autoguides if isinstance(guide, JointNormal)]
        self._has_flow = any(normal.flow_weights() for normal in normals)
        self._window = self._whole_epochs(MIN_WINDOW)
        has_network = not pair.parameters.layer_weights().isdisjoint(self._torch.parameters)
        drifts = [] if has_network else [Drift(normal) for normal in normals]
        # A network goes on gaining a little for a very long time.
        self._plateaus = Plateaus(self._window, 1e-3 if has_network else 1e-5, drifts)
        self._early_stopping = EarlyStopping()
        self._pace_for_flows()

    def _holds_flows(self) -> bool:
        return self._has_flow and isinstance(self.optimizer, Adam) and self.optimizer.holds_flows

    def _release_step(self) -> int:
        """The last step at which flows may still wait for their normals."""
        return self._limit if self.steps is None else min(self.steps // 3, LONGEST_HOLD)

    def _release_flows(self, step: int) -> None:
        """Once the normals have stalled, let the flows move too."""
        if self._holds_flows() and (self._plateaus.reductions or step >= self._release_step()):
            assert isinstance(self.optimizer, Adam)
            self.optimizer.release_flows()
            self._pace_for_flows()

    def _pace_for_flows(self) -> None:
        """Start the schedule anew. It ignores drift, as a flow and its normal can trade shifts."""
        if self._has_flow and self.steps is None and not self._holds_flows():
            self._window = self._whole_epochs(FLOW_WINDOWS["native" if self._native else "torch"])
            self._plateaus = Plateaus(self._window, self._plateaus.relative_tolerance)

    def _whole_epochs(self, steps: int) -> int:
        """A length at which windows hold the same rows, and differ only by progress."""
        epoch = self.data.steps_per_epoch
        return min(epoch * math.ceil(steps / epoch), MAX_WINDOW)

    def _advance(self, step: int) -> np.ndarray:
        """Take one or more steps, but not past the next point at which something is decided."""
        # The first step is torch's: it makes the last checks, and fills the optimiser's averages.
        if self._native is None and (step == 1 or (step == SECOND_TRY and self._may_retry)):
            self._compile(step)
        if self._native and self._native.interruptions > MOST_INTERRUPTIONS:
            self._native = None
        self.fit.backend = "native" if self._native else "torch"
        block = self._window
        if self.steps is not None and not self.validate:
            block *= math.ceil(NATIVE_BLOCK / block)
        end = min((step // block + 1) * block, self._limit) if self._native else step + 1
        if self._holds_flows():
            end = min(end, max(self._release_step(), step + 1))
        numbers = np.arange(step, end)
        rates = np.full(len(numbers), self._plateaus.rate_factor)
        controls = Controls(
            annealed_rates(numbers, self._limit) if self.anneal else rates,
            kl_weight(numbers + 1, self.kl_steps),
        )
        return (self._native or self._torch).advance(controls)

    def _compile(self, step: int) -> None:
        if self.compilable and not (self.callbacks or self.team):
            self._native, self._may_retry = compile_steps(
                self._torch, self.data, self._limit - step
            )

    def _has_settled(self, step: int) -> bool:
        done, ends_window = False, step % self._window == 0
        if ends_window and self._iterates:
            means = self._iterates.pop_means()
            done = not self._warming_up() and self._plateaus.settled(self.fit.losses, means)
        if self.validate and (ends_window or step == self._limit):
            done |= self._validation_has_stalled()
        if ends_window:
            latest = self.fit.validation_losses[-1:] if self.validate else self.fit.losses
            self.optimizer.end_window(float(latest[-self._window :].mean()))
        return done

    def _is_asked_to_stop(self) -> bool:
        requests = [callback(self.fit) for callback in self.callbacks]
        asked = any(request is True or request is np.True_ for request in requests)
        return self.team.any(asked) if self.team and self.callbacks else asked

    def _stateful_callbacks(self) -> list[Any]:
        return [callback for callback in self.callbacks if hasattr(callback, "state_dict")]

    def _tensors(self) -> list[Tensor]:
        return [*self._torch.parameters, *self.pair.parameters.module_state().values()]

    def _probe(self) -> float:
        """A loss with fixed noise, which tells one model from another. A loader may shuffle."""
        if isinstance(self.data, Loaded):
            return 0.0
        modules = self.pair.parameters.modules.values()
        with torch.no_grad(), seeded(0), self.pair.evaluating(), buffers_restored(modules):
            return self.loss(self.data.first_batch()).item()

    def _is_rescored(self, checkpoint: Checkpoint, saved_probe: float) -> bool:
        """Whether the programs are the saved ones, but their losses then lacked our corrections."""

        def matches() -> bool:
            return bool(np.isclose(self._probe(), saved_probe, 1e-4, 1e-4, equal_nan=True))

        if (self.team and self.team.rank) or matches():
            return False
        with uncorrected():
            if matches():
                return True
        raise checkpoint.refusal("the model, guide or objective gives another loss")

    def _options(self) -> dict[str, Any]:
        return {
            "optimizer or scheduler": self.optimizer.describe(),
            "annealing": self.kl_steps,
            "use of validation": self.validate is not None,
            "set of callbacks with a state": [type(c).__name__ for c in self._stateful_callbacks()],
        }

    def _state_dict(self, settled: bool) -> dict[str, Any]:
        return {
            "settled": settled,
            "probe": self._probe(),
            "steps": self._torch.state_dict(),
            "interruptions": self._native.interruptions if self._native else 0,
            "plateaus": self._plateaus.state_dict(),
            "early_stopping": self._early_stopping.state_dict(),
            "callbacks": [callback.state_dict() for callback in self._stateful_callbacks()],
        }

    def _resume(self, checkpoint: Checkpoint) -> bool:
        """Take the first step again, which builds all that the saved state then overwrites."""
        if self.team and self.team.any(checkpoint.exists) and self.team.any(not checkpoint.exists):
            raise ValueError(f"Only some processes see {checkpoint.path}. Use a shared folder.")
        checkpoint.require(self._options())
        if not checkpoint.exists:
            return False
        self._advance(0)
        self._compile(1)
        state = checkpoint.restore(self.fit)
        if len(self.fit.losses) > self._limit:
            raise checkpoint.refusal(f"it has taken {len(self.fit.losses)} steps already")
        if self._may_retry and self.fit.backend == "native":
            self._compile(len(self.fit.losses))
        if self._native and self.fit.backend == "native":
            self._native.interruptions = state["interruptions"]
        elif len(self.fit.losses) > 1:
            self._native = None
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            callback.load_state_dict(saved)
        rescored = self._is_rescored(checkpoint, state["probe"])
        self._torch.load_state_dict(state["steps"])
        self._pace_for_flows()
        if self.team.any(rescored) if self.team else rescored:
            return False  # the stopping rules start anew, as the best losses so far do not compare
        self._plateaus.load_state_dict(state["plateaus"], self._torch.parameters)
        self._early_stopping.load_state_dict(state["early_stopping"], self._tensors())
        return state["settled"]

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
        return self._early_stopping.should_stop(loss, self._tensors())
