"""Gradient steps taken by torch, one at a time."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program import ModelError, is_rejection
from inference.program.sites import masked
from inference.variational.distributed import Team
from inference.variational.elbo import Loss
from inference.variational.fitted import Fit
from inference.variational.optimizers import Optimizer
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.schedule import Controls, Iterates
from inference.variational.sites import is_deterministic, log_prob
from inference.variational.stream import BatchStream

AVERAGE_EVERY = 5  # neighbouring iterates are too alike to be worth adding


class NonFiniteLoss(ModelError):
    """Training met a NaN or infinity. ``error.fit`` holds the last parameters that had none."""

    fit: Fit


class TorchSteps:
    """Steps for any programs, objective and optimiser. Given ``iterates``, it adds to them."""

    def __init__(
        self,
        pair: Pair,
        fit: Fit,
        loss: Loss,
        stream: BatchStream,
        optimizer: Optimizer,
        iterates: Iterates | None,
        team: Team | None,
    ) -> None:
        self.pair, self.fit, self.loss, self._stream = pair, fit, loss, stream
        self.optimizer, self.iterates, self._team = optimizer, iterates, team
        self.parameters: list[Tensor] = []
        self.last_finite: list[Tensor] = []
        self._store_size = -1
        self._add_new_parameters()
        if not self.parameters:
            raise ModelError(
                "Neither the model nor the guide has a parameter to train. To train a module, "
                "call pyro.module(name, module) in the program that uses it."
            )

    def advance(self, controls: Controls, batch: Batch | None = None) -> np.ndarray:
        """Take the first step that ``controls`` describe, on the next batch, and give its loss."""
        taken = len(self.fit.losses)
        gradients_before = {} if taken else self._gradient_versions()
        batch = (batch or next(self._stream))._replace(kl_weight=float(controls.kl_weights[0]))
        loss = self._step(batch, float(controls.rate_factors[0]))
        if not taken:
            self._warn_of_untrained_modules(gradients_before)
        if self.iterates and (taken + 1) % AVERAGE_EVERY == 0:
            self.iterates.add()
        return np.array([loss])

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
                    stacklevel=6,
                )

    def _add_new_parameters(self) -> None:
        """A program with branches can create a parameter at any step."""
        if len(self.pair.parameters.unconstrained) == self._store_size:
            return
        self._store_size = len(self.pair.parameters.unconstrained)
        known = set(self.parameters)
        if new := [tensor for tensor in self.pair.parameters.trainable() if tensor not in known]:
            for tensor in new:
                tensor.grad = None
            self.optimizer.add(new)
            if self.iterates:
                self.iterates.follow(new)
            self.parameters += new
            self.last_finite += [tensor.detach().clone() for tensor in new]

    def _step(self, batch: Batch, rate_factor: float) -> float:
        random_state = torch.get_rng_state()
        value = self._differentiate(batch)
        moved = [tensor for tensor in self.parameters if tensor.grad is not None]
        if not moved:
            raise ModelError("The loss depends on no parameter of the model or guide.")

        def again() -> float:
            torch.set_rng_state(random_state)
            for tensor in moved:
                tensor.grad = None
            with torch.enable_grad():
                return self._differentiate(batch)

        with torch.no_grad():
            gradients = [tensor.grad for tensor in moved if tensor.grad is not None]
            norms = torch._foreach_norm([g._values() if g.is_sparse else g for g in gradients])
            finite = math.isfinite(value) and math.isfinite(torch.stack(norms).sum())
            if finite:
                torch._foreach_copy_(self.last_finite, self.parameters)
                self.optimizer.step(moved, rate_factor, again)
        for tensor in moved:
            tensor.grad = None
        if not finite:
            torch.set_rng_state(random_state)
            raise self._failure(self._blame(batch))
        return value

    def _differentiate(self, batch: Batch) -> float:
        """The loss; its gradients are left with the parameters."""
        try:
            loss = self.loss(batch)
        except (ValueError, RuntimeError) as error:
            if not is_rejection(error):
                raise
            raise self._failure(str(error)) from error
        self._add_new_parameters()
        if loss.requires_grad:
            loss.backward()
        if self._team is None:
            return loss.item()
        return self._team.average(loss.item(), self.parameters, self.pair.parameters.buffers())

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "iterates": self.iterates.state() if self.iterates else [],
            "last_finite": self.last_finite,
            "baselines": self.pair.parameters.baselines,
            "stream": self._stream.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._add_new_parameters()
        self.optimizer.load_state_dict(state["optimizer"])
        tensors = (self.iterates.state() if self.iterates else []) + self.last_finite
        for tensor, saved in zip(tensors, state["iterates"] + state["last_finite"], strict=True):
            tensor.copy_(saved)
        baselines = self.pair.parameters.baselines
        baselines.update(
            {
                name: saved.to(baselines.get(name, saved))
                for name, saved in state["baselines"].items()
            }
        )
        self._stream.load_state_dict(state["stream"])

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
                    term, self.parameters, retain_graph=True, allow_unused=True
                )
                if not all(g is None or g.to_dense().norm().isfinite() for g in gradients):
                    return f"{label} has a gradient that is not finite."
        return "the objective or its gradient is not finite, although each site is."

    def _failure(self, cause: str) -> NonFiniteLoss:
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self.last_finite)
        error = NonFiniteLoss(
            f"Training stopped at step {len(self.fit.losses) + 1}: {cause} The last finite "
            "parameters are kept, in this error's .fit. Try a lower lr, standardised data, "
            "constraints on the parameters, or torch.set_default_dtype(torch.float64)."
        )
        error.fit = self.fit
        return error
