"""A log density and its gradient as one C function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference import collector
from inference.compiler.agreement import agrees
from inference.compiler.emit.machine import MachineCode
from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.optimize.differentiate import pullback
from inference.compiler.optimize.prepare import prepare
from inference.compiler.optimize.rules import FINAL
from inference.compiler.optimize.simplify import simplify
from inference.compiler.record import record

LogDensity = Callable[[Tensor], Tensor]

_MOST_BRANCHES = 8
_NUDGE = 1e-13
_SATURATED_TOLERANCE = 0.1


class CompiledDensity:
    """`int32 f(double* position, double* value, double* gradient, double* workspace)`.

    The status is 0, or 1 where the program takes a Python branch that was not compiled. The value
    is minus infinity where torch would reject a distribution's arguments. `cost` estimates the
    processor cycles of a call.
    """

    def __init__(self, code: MachineCode) -> None:
        self._code = code
        self._workspace = code.new_workspace()
        self.address = code.address
        self.cost = code.cost
        self.calls_blas = code.calls_blas

    def new_workspace(self) -> np.ndarray:
        """Scratch memory; each thread needs its own."""
        return self._code.new_workspace()

    def value_and_gradient(self, position: np.ndarray) -> tuple[float, np.ndarray] | None:
        """One evaluation, for one thread at a time; None on a branch that was not compiled."""
        position = np.ascontiguousarray(position, np.float64)
        value, gradient = np.empty(()), np.empty_like(position)
        arrays = position, value, gradient, self._workspace
        failed = self._code.call(*(array.ctypes.data for array in arrays))
        return None if failed else (float(value), gradient)


def compile_density(log_density: LogDensity, points: Sequence[Tensor]) -> CompiledDensity:
    """Compile a map from a float64 vector to a scalar, and compare it with torch at `points`.

    The first eight Python branches that the points take are compiled. Raises `Unsupported` if the
    function cannot be compiled, or if the comparison fails.
    """
    if points[0].device.type != "cpu":
        raise Unsupported(f"the model is on {points[0].device}")
    code = _compile_branch(log_density, points[0], None)
    branches = 1
    for point in points:
        is_new = CompiledDensity(code).value_and_gradient(point.numpy()) is None
        if is_new and branches < _MOST_BRANCHES:
            code, branches = _compile_branch(log_density, point, code), branches + 1
        if not _matches_torch(CompiledDensity(code), log_density, point):
            raise Unsupported("the compiled density or its gradient differs from torch's")
    return CompiledDensity(code)


def _by_torch(log_density: LogDensity, point: Tensor) -> list[np.ndarray]:
    point = point.detach().requires_grad_()
    with torch.enable_grad():
        value = log_density(point)
    if not value.requires_grad:
        return [value.numpy(), np.zeros(len(point))]
    (gradient,) = torch.autograd.grad(value, point, materialize_grads=True)
    return [value.detach().numpy(), gradient.numpy()]


def _matches_torch(compiled: CompiledDensity, log_density: LogDensity, point: Tensor) -> bool:
    """Agreement to rounding error, which some programs magnify in torch just as much."""
    found, expected = compiled.value_and_gradient(point.numpy()), _by_torch(log_density, point)
    if found is None or agrees(found, expected):
        return True

    def nearby(factor: float) -> tuple[Any, list[np.ndarray]] | None:
        ours = compiled.value_and_gradient(factor * point.numpy())
        valid = ours is not None and math.isfinite(ours[0])
        return (ours, _by_torch(log_density, factor * point)) if valid else None

    # Ill-conditioned, like the factor of a nearly singular matrix: torch's own answer is shaky.
    nudged = [pair[1] for pair in map(nearby, (1 - _NUDGE, 1 + _NUDGE)) if pair]
    slacks = [
        10 * max((np.abs(other[k] - own).max(initial=0.0) for other in nudged), default=0.0)
        for k, own in enumerate(expected)
    ]
    if agrees(found, expected, slacks=slacks):
        return True
    # Saturated, like log(1 - p) with p near 1: one last digit matters, but not nearer to zero.
    return agrees(found, expected, _SATURATED_TOLERANCE) and any(
        pair and agrees(*pair) for pair in map(nearby, (1e-1, 1e-2, 1e-4))
    )


@collector.paused()
def _compile_branch(
    log_density: LogDensity, point: Tensor, others: MachineCode | None
) -> MachineCode:
    recording = record(lambda position: {"value": log_density(position)}, point)
    outputs = [recording.outputs["value"], recording.violations, recording.failed_guards]
    value, violations, failed_guards = prepare(outputs)
    (gradient,) = pullback(value, g.const(1.0), recording.inputs)
    *results, failed_guards = simplify(
        [g.where(violations, -math.inf, value), gradient, failed_guards], FINAL
    )
    return MachineCode(recording.inputs, results, failed_guards, others)
