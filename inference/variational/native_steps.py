"""Gradient steps as native code, many at a time."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from inference import collector
from inference.program import seeded
from inference.variational.adam import Adam
from inference.variational.batches import Data, Slices, Whole
from inference.variational.rows import Batch
from inference.variational.schedule import Controls
from inference.variational.side_effects import buffers_restored, reaches_outside
from inference.variational.snapshot import Snapshot
from inference.variational.torch_steps import TorchSteps

# Beyond this many weights, torch's float32 matrix products outrun the compiled float64 ones.
LARGEST_NETWORK = 20_000
# Compiling costs about as much as this many steps on torch.
FEWEST_STEPS = 20
# A program may fill caches, or check itself, on its first few calls.
WARM_UP_CALLS = 4


class NativeSteps:
    """Does the work of ``steps`` through the compiler, and leaves to it what that cannot do."""

    def __init__(self, steps: TorchSteps, data: Whole | Slices, adam: Adam) -> None:
        self._steps, self._data, self._compiler = steps, data, collector.load("inference.compiler")
        # The inputs of the compiled step. Rows are numbered only if there are batches.
        rate_factor, kl_weight = (torch.ones((), dtype=torch.float64) for _ in range(2))
        rows = torch.arange(data.size if isinstance(data, Slices) else 0)
        pair, whole = steps.pair, data.whole
        self._parameters = list(steps.parameters)
        roots = [pair.given_model, pair.given_guide, whole.args, whole.kwargs]
        stores = pair.parameters.unconstrained, pair.parameters.baselines
        self._snapshot = Snapshot([*roots, *stores], self._parameters)
        for _ in range(WARM_UP_CALLS):
            batch = data.first_batch()._replace(kl_weight=torch.ones(()))  # as when it is recorded
            if reaches_outside(partial(steps.loss, batch)):
                raise self._compiler.Unsupported("the programs depend on more than their inputs")
            if not self._is_stale():
                break
            self._snapshot.renew()
        else:
            raise self._compiler.Unsupported("the programs change from call to call")

        def update(gradients: list[Tensor]) -> None:
            for kept, parameter in zip(steps.last_finite, steps.parameters, strict=True):
                kept.copy_(parameter)
            adam.update(dict(zip(steps.parameters, gradients, strict=True)), rate_factor)
            if steps.iterates:
                steps.iterates.add()

        self._descent = self._compiler.Descent(
            lambda: steps.loss(self._batch(rows)._replace(kl_weight=kl_weight)),
            update,
            steps.parameters,
            steps.last_finite
            + adam.state_dict()
            + (steps.iterates.state() if steps.iterates else []),
            [rate_factor, kl_weight, rows],
        )
        self._descent.check(self._inputs(Controls(np.array([1.0, 0.5]), np.array([0.5, 1.0]))))
        if self._is_stale():
            raise self._compiler.Unsupported("the programs change from call to call")
        self.interruptions: float = 0

    def _is_stale(self) -> bool:
        hooked = (p._backward_hooks or p._post_accumulate_grad_hooks for p in self._parameters)
        return any(hooked) or self._snapshot.is_stale()

    def _batch(self, rows: Tensor) -> Batch:
        return self._data.take(rows) if isinstance(self._data, Slices) else self._data.first_batch()

    def _inputs(self, controls: Controls) -> Tensor:
        inputs = torch.from_numpy(np.stack(controls, 1))
        if not isinstance(self._data, Slices):
            return inputs
        epochs = math.ceil(len(inputs) / self._data.steps_per_epoch)
        rows = torch.cat([self._data.epoch_rows() for _ in range(epochs)])
        return torch.cat([inputs, rows[: len(inputs)]], 1)

    def advance(self, controls: Controls) -> np.ndarray:
        """Take some or all of the steps that ``controls`` describe, and give their losses."""
        inputs = self._inputs(controls)
        losses, noise = self._descent.run(inputs)
        if noise is None:
            return losses
        # Torch takes that very step: another draw would bias the fit, or hide what went wrong.
        self.interruptions += 1
        fit, failed = self._steps.fit, len(losses)
        fit.losses = np.concatenate([fit.losses, losses])
        self._snapshot.renew()
        with self._compiler.ReplayNoise(noise):
            batch = self._batch(inputs[failed, 2:].long())
            last = self._steps.advance(Controls(*(x[failed:] for x in controls)), batch)
        if self._is_stale():  # the other branch made a parameter, or changed the programs
            self.interruptions = math.inf
        return np.concatenate([losses, last])


def compile_steps(steps: TorchSteps, data: Data, count: int) -> tuple[NativeSteps | None, bool]:
    """Native steps in place of ``count`` of torch's, if they are possible and worth it.

    The flag tells whether another try, at better parameters, may succeed.
    """
    parameters, adam = steps.pair.parameters, steps.optimizer
    model_run, _ = steps.pair.first_run
    network = parameters.layer_weights().intersection(steps.parameters)
    if (
        count < FEWEST_STEPS
        or not (isinstance(data, Whole | Slices) and isinstance(adam, Adam))
        or sum(weight.numel() for weight in network) > LARGEST_NETWORK
        # The compiler would refuse sparse data, but only after copying every parameter many times.
        or any(getattr(site["value"], "is_sparse_csr", False) for site in model_run.sites.values())
    ):
        return None, False
    compiler = collector.load("inference.compiler")
    try:
        # The checks must not move the run's own random stream.
        with seeded(0), buffers_restored(parameters.modules.values()):
            return NativeSteps(steps, data, adam), False
    except compiler.Mismatch:
        # Far from the optimum, float32 saturates where the compiled float64 does not.
        return None, steps.pair.dtype != torch.float64
    except (compiler.Unsupported, ValueError, RuntimeError):
        return None, False
