"""Runs a torch function once and keeps the operations that depend on its inputs."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.record.call import LOWERINGS, Call
from inference.compiler.record.escapes import EscapeWatch
from inference.compiler.record.frames import custom_gradient, stack_signature, user_line
from inference.compiler.record.memory import Memory
from inference.compiler.record.noise import PlainDispatchMode, is_standard_normal
from inference.compiler.record.signatures import DECISIONS, Signature, signature_of
from inference.nested import tensors_in


@dataclass(frozen=True)
class Recording:
    """A function as a graph. The last two fields count the conditions that an input breaks."""

    inputs: list[Node]
    noise: list[Node]
    outputs: dict[str, Node]
    examples: dict[str, Tensor]
    violations: Node
    failed_guards: Node


def record(function: Callable[..., dict[str, Tensor]], *examples: Tensor) -> Recording:
    """Record `function(*examples)`. Raises `Unsupported` if an output cannot be described."""
    tensors = [example.detach().clone() for example in examples]
    inputs = {tensor: g.placeholder(tuple(tensor.shape)) for tensor in tensors}
    return record_in_place(lambda: function(*tensors), inputs)


def record_in_place(
    function: Callable[[], dict[str, Tensor]], inputs: dict[Tensor, Node], with_noise: bool = False
) -> Recording:
    """Record a function of tensors that it has captured, each of which stands for a node."""
    recorder = _Recorder(sys._getframe(), with_noise)
    for tensor, node in inputs.items():
        recorder.memory.adopt(tensor, node)
    with torch.enable_grad(), EscapeWatch(recorder), recorder:
        results = function()
    if recorder.refusal:
        raise Unsupported(recorder.refusal)
    outputs = {
        name: recorder.memory.read(value) for name, value in results.items() if value.numel()
    }
    violations, failed_guards = (
        g.total(g.concatenate(counts)) if counts else g.const(0.0)
        for counts in (recorder.violations, recorder.failed_guards)
    )
    for node in g.topological([*outputs.values(), violations, failed_guards]):
        if node.op == "unsupported":
            raise Unsupported(node.attr)
    return Recording(
        list(inputs.values()), recorder.noise, outputs, results, violations, failed_guards
    )


def _converted(node: Node, source: torch.dtype | None, target: torch.dtype) -> Node:
    """Apply the rounding that storing values of type `source` as `target` implies."""
    if target.is_floating_point or target.is_complex or source in (None, target, torch.bool):
        return node
    return ~~node if target == torch.bool else g.apply("trunc", node)


def _conjuncts(condition: Node) -> Iterator[Node]:
    """The parts of a validity check that are worth making; a NaN shows in the density anyway."""
    op, args = condition.op, condition.args
    if op in ("and", "expand", "stop") or (
        op == "take" and condition.attr.distinct == args[0].size
    ):
        for arg in args:
            yield from _conjuncts(arg)
    elif op == "eq" and args[0].op == "sum" and args[0].args[0].op == "not" and _is_zero(args[1]):
        yield from _conjuncts(args[0].args[0].args[0])
    elif not (op == "eq" and args[0] is args[1]) and not (
        op == "le" and _is_zero(args[0]) and args[1].op in ("exp", "sigmoid", "square", "abs")
    ):
        yield condition


def _is_zero(node: Node) -> bool:
    return g.scalar_value(node) == 0


class _Recorder(PlainDispatchMode):
    """Lowers each ATen call that touches a tracked tensor; all others yield constants."""

    def __init__(self, root: FrameType, with_noise: bool) -> None:
        super().__init__()
        self._with_noise = with_noise
        self.noise: list[Node] = []
        self.memory = Memory()
        self.violations: list[Node] = []
        self.failed_guards: list[Node] = []
        # Kept rather than raised, since the program could catch an exception.
        self.refusal: str | None = None
        self._root = root
        self._origin: Hashable = None
        self._stamps = 0

    def tracks(self, value: Any) -> bool:
        return any(map(self.memory.tracks, tensors_in([value])))

    def node(self, value: Tensor | float) -> Node:
        if isinstance(value, complex):
            raise Unsupported("complex numbers")
        return self._stamped(
            self.memory.read(value) if isinstance(value, Tensor) else g.const(value)
        )

    def require(self, condition: Node) -> None:
        self.violations += [self._stamped(g.total(~part)) for part in _conjuncts(condition)]

    def guard(self, condition: Node) -> None:
        self.failed_guards.append(self._stamped(g.total(~condition)))

    def freeze(self, tensor: Tensor) -> None:
        if self.tracks(tensor):
            if tensor.is_floating_point():
                raise Unsupported("a result whose size depends on real values")
            self.guard(g.equal(self.node(tensor), tensor.numpy().astype(np.float64)))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason} at {user_line()}"

    def _stamped(self, result: Node) -> Node:
        """Name new nodes by the call stack and their place in this call's lowering."""
        self._stamps += 1
        if result.origin is None:
            fresh = g.topological([result], lambda node: node.origin is not None)
            for place, node in enumerate(fresh):
                node.origin = (self._origin, self._stamps, place)
        return result

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        signature = signature_of(function)
        if signature.is_view and signature.name != "detach":
            if signature.name == "set" and self.tracks(args):
                self.refuse("a tensor's storage is replaced")
            return function(*args, **kwargs)
        arguments = {
            **signature.defaults,
            **dict(zip(signature.defaults, args, strict=False)),
            **kwargs,
        }
        targets = list(tensors_in([arguments[name] for name in signature.written]))
        for target in targets:
            self.memory.before_write(target)
        if not (signature.is_random or self.tracks([*args, *kwargs.values()])):
            return function(*args, **kwargs)
        self._origin, self._stamps = (stack_signature(self._root), signature.name), 0
        # The program's own function modes must not see the tensor work of the lowerings.
        with torch._C.DisableTorchFunction():
            if signature.name == "detach":
                return self.memory.detach(args[0], self._stamped(g.stop(self.node(args[0]))))
            if self._with_noise and is_standard_normal(function, args, kwargs):
                result = function(*args, **kwargs)
                if result.numel():
                    self.noise.append(g.placeholder(tuple(result.shape)))
                    self.memory.adopt(result, self.noise[-1])
                return result
            if signature.decomposition:
                with self, suppress(RuntimeError, AssertionError, TypeError):
                    result = signature.decomposition(*args, **kwargs)
                    if result is not NotImplemented:
                        return result
            for name in set(signature.written) - {"self"}:
                del arguments[name]
            call = Call(self, signature.functional, arguments)
            result = self._trace(call, signature, targets, lambda: function(*args, **kwargs))
            for target in targets:
                self._write_through(target)
            return result

    def _write_through(self, tensor: Tensor) -> None:
        """A write to a detached tensor changes its original's values, but not its gradient."""
        copy, original = self.memory.detached(tensor) or (None, None)
        if copy is not None and original is not None:
            node = g.apply("with_gradient", self.node(copy), self.node(original))
            original.data.copy_(copy)
            self.memory.write(original, self._stamped(node))
            self._write_through(original)

    def _trace(
        self, call: Call, signature: Signature, targets: list[Tensor], run: Callable[[], Any]
    ) -> Any:
        if signature.name in DECISIONS:
            return self._decide(call, signature.name, run())
        try:
            if signature.is_random or signature.name not in LOWERINGS:
                raise Unsupported(f"the operation {signature.name!r}")
            if any(not tensor.numel() for tensor in tensors_in(call.arguments.values())):
                return self._trace_empty(call, signature, run)
            # Lowered first, since a write destroys the values that it reads.
            nodes = LOWERINGS[signature.name](call)
        except Unsupported as error:
            return self._give_up(f"{error} at {user_line()}", targets, run)
        except Exception:
            run()  # Bad arguments deserve torch's own error.
            raise
        previous = [self.node(target) for target in targets if not torch.is_grad_enabled()]
        result = run()
        self._store(call, result, nodes, bool(targets), previous)
        return result

    def _trace_empty(self, call: Call, signature: Signature, run: Callable[[], Any]) -> Any:
        """An operand has no elements: the result is constant, unchanged or joined from others."""
        result = run()
        if signature.name == "cat":
            self._store(call, result, LOWERINGS["cat"](call), False, [])
        elif not signature.written and any(tensor.numel() for tensor in tensors_in([result])):
            if signature.name.startswith(("index_", "scatter", "masked_scatter")):
                self._store(call, result, call.node("self"), False, [])
            elif signature.name not in ("mm", "mv", "bmm"):
                raise Unsupported(f"the operation {signature.name!r} on an empty tensor")
        return result

    def _give_up(self, reason: str, targets: list[Tensor], run: Callable[[], Any]) -> Any:
        """Mark the results as unknown, which matters only if an output needs them."""
        result = run()
        tensors = list(tensors_in([result]))
        if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
            self.refusal = self.refusal or reason
            return result
        for tensor in {*targets, *tensors}:
            unknown = Node("unsupported", (), tuple(tensor.shape), reason)
            is_new = all(tensor is not target for target in targets)
            (self.memory.bind if is_new else self.memory.write)(tensor, unknown)
        return result

    def _store(self, call: Call, result: Any, nodes: Any, in_place: bool, old: list[Node]) -> None:
        nodes = nodes if isinstance(nodes, Sequence) else [nodes]
        for tensor, node in zip(tensors_in([result]), nodes, strict=False):
            if node is None or not tensor.numel():
                continue
            if tensor.is_complex() and node.size == 2 * tensor.numel():
                tensor = torch.view_as_real(tensor)
            shape = tuple(tensor.shape)
            if tensor.is_complex():
                node = Node("unsupported", (), shape, f"complex numbers at {user_line()}")
            node = g.reshape(node, shape) if node.size == tensor.numel() else g.expand(node, shape)
            if call.function.__name__.startswith(("_to_copy", "copy")):
                node = _converted(node, call.arguments.get("src", call.subject).dtype, tensor.dtype)
            elif tensor.dtype == torch.bool and node.op in ("add", "sum"):
                node = ~~node
            if not torch.is_grad_enabled() and tensor.is_floating_point():
                node = self._without_gradient(node, old)
            (self.memory.write if in_place else self.memory.bind)(tensor, self._stamped(node))

    def _without_gradient(self, node: Node, old: list[Node]) -> Node:
        """Autograd is off: inside a custom Function's forward, or under `torch.no_grad()`."""
        name = custom_gradient(self._root)
        if name == "_SafeLog":
            return node
        if name:
            return Node(
                "stop", (node,), node.shape, f"the custom gradient of {name} at {user_line()}"
            )
        return g.apply("with_gradient", node, old[0]) if old else g.stop(node)

    def _decide(self, call: Call, name: str, result: Any) -> Any:
        """A value leaves torch, so Python may branch on it."""
        subject = self.node(call.subject)
        if name == "_is_all_true":
            (self.require if result else self.guard)(subject if result else g.total(~subject))
        elif name == "equal":
            if call.subject.shape == call["other"].shape:
                same = g.equal(g.total(g.apply("ne", subject, call.node("other"))), 0.0)
                self.guard(g.equal(same, float(result)))
        elif not isinstance(result, float):
            self.guard(g.equal(subject, float(result)))
        elif any(node.op in ("input", "unsupported") for node in g.topological([subject])):
            self.refuse("a latent value is turned into a Python number")
        return result
