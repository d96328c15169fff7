"""Turns a graph into machine code for this processor."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from inference.compiler.cost import estimated_cycles
from inference.compiler.emit.buffers import aligned_zeros
from inference.compiler.emit.program import ENTRY, emit_program
from inference.compiler.ir.graph import Node

_LLVM_LOCK = threading.Lock()


@cache
def _features() -> dict[str, bool]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return dict(llvm.get_host_cpu_features())


def simd_lanes() -> int:
    """How many doubles fit in this processor's widest register."""
    return 8 if _features().get("avx512f") else 4 if _features().get("avx") else 2


def _engine(text: str, context: llvm.ContextRef) -> llvm.ExecutionEngine:
    features = ",".join(("+" if present else "-") + name for name, present in _features().items())
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and fused, so a few clean-up passes are all that pays.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class Library:
    """Compiled LLVM IR, which lives as long as this object."""

    def __init__(self, text: str) -> None:
        with _LLVM_LOCK:
            # A context of its own lets LLVM free the constants along with the code.
            self._context = llvm.create_context()
            self._engine = _engine(text, self._context)

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The engine owns a module of the context, so it must go first. At exit, llvmlite and this
        # module's globals may be gone already.
        if hasattr(self, "_engine") and not is_finalizing():
            self._engine.close()


class MachineCode:
    """`int32 f(double* inputs..., double* outputs..., double* workspace)` at `address`.

    It returns 0, or 1 if a guard failed in it and in each code that it `falls_back_on`. It keeps
    no state, so threads may share it, each with its own workspace.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        failed_guards: Node,
        falls_back_on: "MachineCode | None" = None,
    ) -> None:
        otherwise = falls_back_on.address if falls_back_on else None
        module, buffers = emit_program(inputs, outputs, failed_guards, simd_lanes(), otherwise)
        self._library = Library(str(module))
        self.address: int = self._library.address(ENTRY)
        self._needs = list(buffers.data.values()), falls_back_on
        self.workspace_size: int = max(
            buffers.workspace_size, falls_back_on.workspace_size if falls_back_on else 0
        )
        self.calls_blas: bool = module.calls_blas or bool(
            falls_back_on and falls_back_on.calls_blas
        )
        self.cost = estimated_cycles(outputs)
        pointers = [ctypes.c_void_p] * (len(inputs) + len(outputs) + 1)
        self.call = ctypes.CFUNCTYPE(ctypes.c_int32, *pointers)(self.address)

    def new_workspace(self) -> np.ndarray:
        return aligned_zeros(self.workspace_size)
