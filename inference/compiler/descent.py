"""Stochastic gradient descent as native code: loss, gradient and update, step after step."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from inference import collector
from inference.compiler.agreement import agrees
from inference.compiler.emit.buffers import aligned_zeros
from inference.compiler.emit.machine import MachineCode
from inference.compiler.emit.repeat import repeat_function
from inference.compiler.errors import Mismatch, Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index
from inference.compiler.optimize.differentiate import pullback
from inference.compiler.optimize.prepare import prepare
from inference.compiler.optimize.rules import FINAL
from inference.compiler.optimize.simplify import simplify
from inference.compiler.record import ReplayNoise, record_in_place

# Noise is drawn this many numbers at a time, so that it is still in cache when it is read.
_NOISE_AT_ONCE = 1 << 15
# Python handles Ctrl-C only between calls of native code.
_SECONDS_AT_ONCE = 0.1
# Torch works in the parameters' dtype, where a sum over rows may lose half of the digits.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-2}


def _parts(whole: Node, shapes: Sequence[Sequence[int]]) -> list[Node]:
    offsets = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [
        g.take(whole, Index.dense(tuple(s), at)) for s, at in zip(shapes, offsets, strict=False)
    ]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors])


def _load(tensors: Sequence[Tensor], values: Tensor) -> None:
    parts = values.split([tensor.numel() for tensor in tensors])
    with torch.no_grad():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


class Descent:
    """Compiles `value = loss(); update(gradients)`, two functions of tensors that they capture.

    `parameters` are differentiated, `state` is whatever else `update` changes, and `inputs` get new
    values at each step. Standard normal draws are new at each step too. The arithmetic is float64.
    Raises `Unsupported`, with all tensors as they were, if that cannot be compiled.
    """

    @collector.paused()
    def __init__(
        self,
        loss: Callable[[], Tensor],
        update: Callable[[list[Tensor]], None],
        parameters: Sequence[Tensor],
        state: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> None:
        self._loss, self._update = loss, update
        self._parameters, self._tensors, self._inputs = parameters, [*parameters, *state], inputs
        if any(t.device.type != "cpu" or t.dtype not in _TOLERANCES for t in self._tensors):
            raise Unsupported("a parameter is not float32 or float64 on the CPU")
        if len({p.untyped_storage().data_ptr() for p in parameters}) < len(parameters):
            raise Unsupported("two parameters share their memory")
        before = _flat(self._tensors)
        self._buffers = [torch.from_numpy(aligned_zeros(len(before))) for _ in range(2)]
        try:
            self._code = self._compile()
        finally:
            _load(self._tensors, before)
        self._workspace = self._code.new_workspace()
        self._steps_at_once = 1

    def _compile(self) -> MachineCode:
        def flat_placeholder(tensors: Sequence[Tensor]) -> tuple[Node, list[Node]]:
            whole = g.placeholder((sum(tensor.numel() for tensor in tensors),))
            return whole, _parts(whole, [tensor.shape for tensor in tensors])

        (old, old_parts), (inputs, input_parts) = map(
            flat_placeholder, (self._tensors, self._inputs)
        )
        given = dict(zip([*self._tensors, *self._inputs], old_parts + input_parts, strict=True))
        # Each parameter is a placeholder of its own until it has its gradient.
        free = {tensor: g.placeholder(tuple(tensor.shape)) for tensor in self._parameters}
        names = {f"parameter {k}": tensor for k, tensor in enumerate(self._parameters)}
        recording = record_in_place(
            lambda: {"loss": self._loss(), **names}, given | free, with_noise=True
        )
        if any(recording.outputs.get(k, free[t]) is not free[t] for k, t in names.items()):
            raise Unsupported("the loss writes to a parameter")
        self._noise_size = sum(draw.size for draw in recording.noise)
        noise = g.placeholder((max(self._noise_size, 1),))
        value, violations, failed_guards = prepare(
            [recording.outputs["loss"], recording.violations, recording.failed_guards]
        )
        slopes = pullback(value, g.const(1.0), list(free.values()))

        gradients = [torch.zeros_like(parameter) for parameter in self._parameters]

        def step() -> dict[str, Tensor]:
            with torch.no_grad():
                self._update(gradients)
            return {str(k): tensor for k, tensor in enumerate(self._tensors)}

        updated = record_in_place(step, given | dict(zip(gradients, slopes, strict=True)))
        size = g.add_all([g.absolute(value), *(g.total(g.absolute(slope)) for slope in slopes)])
        stops = violations + failed_guards + updated.failed_guards + ~(size < math.inf)
        sources = {node: given[tensor] for tensor, node in free.items()}
        draws = _parts(noise, [draw.shape for draw in recording.noise])
        sources |= dict(zip(recording.noise, draws, strict=True))
        results = [g.concatenate(list(updated.outputs.values())), value, stops]
        *results, stops = simplify(g.substitute(results, sources), FINAL)
        return MachineCode([old, inputs, noise], results, stops)

    def check(self, inputs: Tensor) -> None:
        """Compare a step for each row of `inputs` with torch's, near the present parameters."""
        before = _flat(self._tensors)
        tolerance = max(_TOLERANCES[parameter.dtype] for parameter in self._parameters)
        try:
            for row in inputs:
                with torch.no_grad():
                    for parameter in self._parameters:
                        parameter.add_(torch.randn_like(parameter), alpha=1e-2)
                start, noise = _flat(self._tensors), self._draw_noise(1)
                self._buffers[0].copy_(start)
                values = torch.empty(1, dtype=torch.float64)
                if not self._repeat(row[None], noise, values):
                    raise Mismatch("a step left the compiled branch, or was not finite")
                found = self._buffers[0]
                _load(self._inputs, row)
                with ReplayNoise(noise[0]):
                    value = self._loss()
                gradients = torch.autograd.grad(value, self._parameters, materialize_grads=True)
                with torch.no_grad():
                    self._update(list(gradients))
                # The optimiser's averages hold the gradient, so this compares that too.
                sizes = [tensor.numel() for tensor in self._tensors]
                ours, theirs = (
                    [p.numpy() for p in x.split(sizes)] for x in (found, _flat(self._tensors))
                )
                if not agrees(
                    [values.numpy(), *ours], [_flat([value]).numpy(), *theirs], tolerance
                ):
                    raise Mismatch("the compiled step differs from torch's")
        finally:
            _load(self._tensors, before)

    def run(self, inputs: Tensor) -> tuple[np.ndarray, Tensor | None]:
        """Take a step for each row of `inputs`, which holds all the inputs' elements in order.

        Returns the losses. It stops before a step that is not finite or takes another Python
        branch, and then also returns that step's noise.
        """
        values = torch.empty(len(inputs), dtype=torch.float64)
        at_once = max(1, _NOISE_AT_ONCE // max(self._noise_size, 1))
        self._buffers[0].copy_(_flat(self._tensors))
        try:
            for start in range(0, len(inputs), at_once):
                rows = inputs[start : start + at_once]
                noise = self._draw_noise(len(rows))
                done = self._repeat_briefly(rows, noise, values[start:])
                if done < len(rows):
                    return values[: start + done].numpy(), noise[done]
        finally:
            _load(self._tensors, self._buffers[0])
        return values.numpy(), None

    def _draw_noise(self, steps: int) -> Tensor:
        # Only torch's float32 generator is vectorised, and gradient noise needs no more digits.
        return torch.randn(steps, self._noise_size, dtype=torch.float32).double()

    def _repeat_briefly(self, inputs: Tensor, noise: Tensor, values: Tensor) -> int:
        done = 0
        while done < len(inputs):
            end, start = min(done + self._steps_at_once, len(inputs)), time.perf_counter()
            count = self._repeat(inputs[done:end], noise[done:end], values[done:end])
            self._steps_at_once = math.ceil(
                max(count, 1) * _SECONDS_AT_ONCE / (time.perf_counter() - start + 1e-6)
            )
            done += count
            if done < end:
                break
        return done

    def _repeat(self, inputs: Tensor, noise: Tensor, values: Tensor) -> int:
        inputs = inputs.double().contiguous()
        done = repeat_function()(
            self._code.address,
            *(buffer.data_ptr() for buffer in self._buffers),
            inputs.data_ptr(),
            inputs.shape[1],
            noise.data_ptr(),
            noise.shape[1],
            values.data_ptr(),
            self._workspace.ctypes.data,
            len(inputs),
        )
        if done % 2:
            self._buffers.reverse()
        return done
