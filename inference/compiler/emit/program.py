"""Emits a whole graph as `i32 run(inputs..., outputs..., workspace)`."""

from collections.abc import Sequence

from inference.compiler.emit.buffers import Buffers
from inference.compiler.emit.builder import REAL, Function, Module, absolute_address
from inference.compiler.emit.kernels import Kernels
from inference.compiler.emit.routines import copy, emit_routine
from inference.compiler.ir.graph import Node
from inference.compiler.schedule import Schedule, Task, schedule

ENTRY = "run"

# LLVM's time is superlinear in the length of a function, so long programs are cut into parts.
_LONGEST_FUNCTION = 2500
_LARGEST_IN_REGISTERS = 16


def emit_program(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    failed_guards: Node,
    lanes: int,
    otherwise: int | None = None,
) -> tuple[Module, Buffers]:
    """The function returns 0, or on a failed guard what the one at `otherwise` returns, or 1."""
    module, buffers = Module(), Buffers()
    plan = schedule([*outputs, failed_guards])
    names = [f"%arg{k}" for k in range(len(inputs) + len(outputs))]
    for node, name in zip([*inputs, *plan.outputs], names, strict=False):
        buffers.bind(node, name)
    parameters = [f"ptr noalias {name}" for name in (*names, "%workspace")]
    arguments = ", ".join(parameters)
    entry = code = module.function(ENTRY, parameters, "i32", public=True)
    kernels = Kernels(plan, buffers, lanes)
    parts: list[Function] = []
    for tasks in plan.kernels:
        if len(code.lines) > _LONGEST_FUNCTION:
            name = f"part{len(parts)}"
            entry.emit(f"call void @{name}({arguments})")
            code = module.function(name, parameters, "void")
            parts.append(code)
        _emit_kernel(code, buffers, plan, kernels, tasks, lanes)
    for part in parts:
        part.emit("ret void")
    failed = entry.load(buffers.pointer(entry, plan.outputs[-1])).truth()
    entry.emit(f"br {failed}, label %failed, label %done\ndone:\nret i32 0\nfailed:")
    status = entry.name(f"call i32 {absolute_address(otherwise)}({arguments})") if otherwise else 1
    entry.emit(f"ret i32 {status}")
    return module, buffers


def _emit_kernel(
    code: Function,
    buffers: Buffers,
    plan: Schedule,
    kernels: Kernels,
    tasks: list[Task],
    lanes: int,
) -> None:
    node = tasks[0].node
    if tasks[0].nest is not None:
        kernels.emit(code, tasks)
    elif node.op == "scan":
        _emit_scan(code, buffers, node, [plan.dense[arg] for arg in node.args], lanes)
    else:
        emit_routine(code, buffers, node, [plan.dense[arg] for arg in node.args])


def _emit_scan(
    code: Function, buffers: Buffers, node: Node, operands: list[Node], lanes: int
) -> None:
    loop = node.attr
    size, plan = loop.state.size, schedule([loop.update])
    first, *inputs = (buffers.pointer(code, operand) for operand in operands)
    states = buffers.pointer(code, node)
    # Small values get stack slots, which become registers: each step waits for the one before.
    for small in (loop.state, *sorted(plan.stored, key=lambda stored: stored.serial)):
        if small.size <= _LARGEST_IN_REGISTERS:
            buffers.bind(small, code.array(REAL, small.size))
    state = buffers.pointer(code, loop.state)
    copy(code, first, code.pointer(states, size * loop.steps * loop.reverse), size)
    copy(code, first, state, size)
    with code.loop(loop.steps) as count:
        step = (loop.steps - 1) - count if loop.reverse else count
        for inner, pointer, varies in zip(loop.inputs, inputs, loop.varies, strict=True):
            buffers.bind(inner, code.pointer(pointer, step * inner.size) if varies else pointer)
        kernels = Kernels(plan, buffers, lanes)
        for tasks in plan.kernels:
            _emit_kernel(code, buffers, plan, kernels, tasks, lanes)
        update = buffers.pointer(code, plan.outputs[0])
        copy(code, update, code.pointer(states, (step + int(not loop.reverse)) * size), size)
        copy(code, update, state, size)
