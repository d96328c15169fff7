"""A torch function of several arrays, compiled and mapped over draws."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from inference.compiler.agreement import agrees
from inference.compiler.emit.machine import MachineCode
from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.optimize.roll import roll
from inference.compiler.optimize.rules import FINAL
from inference.compiler.optimize.simplify import simplify
from inference.compiler.record import record

Function = Callable[..., dict[str, Tensor]]

# Loose enough for an ill-conditioned factorisation, and for inputs in float32.
_TOLERANCE = 1e-4


class CompiledFunction:
    """See `compile_function`."""

    def __init__(self, function: Function, examples: tuple[Tensor, ...]) -> None:
        if any(example.device.type != "cpu" for example in examples):
            raise Unsupported("the model is not on the CPU")
        recording = record(function, *examples)
        self._function, self._examples = function, examples
        self._templates = {name: x.numpy(force=True) for name, x in recording.examples.items()}
        self._names = list(recording.outputs)
        # One packed output keeps the call short, however many sites there are.
        packed = g.concatenate(list(recording.outputs.values()))
        declined = recording.violations + recording.failed_guards
        packed, declined = simplify(roll([packed, declined]), FINAL)
        self._width = packed.size
        self._code = MachineCode(recording.inputs, [packed], declined)

    def map(self, *arrays: np.ndarray | Tensor) -> dict[str, np.ndarray]:
        """Apply the function to each draw: inputs and outputs have a leading axis of draws.

        Torch evaluates the draws that take another Python branch, and checks the last one.
        """
        inputs = [np.ascontiguousarray(array, np.float64) for array in arrays]
        count, workspace = len(inputs[0]), self._code.new_workspace()
        if any(x.shape != (count, *e.shape) for x, e in zip(inputs, self._examples, strict=True)):
            raise ValueError("The draws must have the shapes of the examples, after one axis.")
        packed = np.empty((count, self._width))
        rows = [
            x.ctypes.data + np.arange(count) * (8 * x.size // max(count, 1))
            for x in (*inputs, packed)
        ]
        scratch = workspace.ctypes.data
        for draw, pointers in enumerate(zip(*(row.tolist() for row in rows), strict=True)):
            if self._code.call(*pointers, scratch):
                packed[draw] = np.concatenate([[], *self._by_torch(*self._tensors(inputs, draw))])
        sizes = [self._templates[name].size for name in self._names]
        parts = np.split(packed, np.cumsum(sizes)[:-1], axis=1) if sizes else []
        if count:
            expected = self._by_torch(*self._tensors(inputs, count - 1))
            if not agrees([part[-1] for part in parts], expected, _TOLERANCE):
                raise Unsupported("the compiled function differs from torch's")
        values = dict(zip(self._names, parts, strict=True))
        return {
            name: values.get(name, packed[:, :0])
            .reshape(count, *like.shape)
            .astype(like.dtype, copy=False)
            for name, like in self._templates.items()
        }

    def _tensors(self, inputs: list[np.ndarray], draw: int) -> list[Tensor]:
        pairs = zip(inputs, self._examples, strict=True)
        return [torch.tensor(array[draw], dtype=example.dtype) for array, example in pairs]

    def _by_torch(self, *inputs: Tensor) -> list[np.ndarray]:
        results = self._function(*inputs)
        return [results[name].detach().double().numpy().ravel() for name in self._names]


def compile_function(function: Function, *examples: Tensor) -> CompiledFunction:
    """Compile a deterministic function from tensors shaped like `examples` to a dict of tensors.

    Raises `Unsupported` if it cannot be compiled.
    """
    return CompiledFunction(function, examples)
