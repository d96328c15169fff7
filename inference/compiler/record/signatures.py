"""What an ATen operation's schema says about how to record it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table

from inference.compiler.record.call import LOWERINGS

# Operations through which a value reaches Python.
DECISIONS = ("_local_scalar_dense", "equal", "_is_all_true")
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


@dataclass(frozen=True)
class Signature:
    """`name` and `functional` are those of the out-of-place form; `written` names arguments.

    `decomposition` is torch's own account in simpler operations, where that should be recorded.
    """

    name: str
    functional: Any
    defaults: dict[str, Any]
    written: tuple[str, ...]
    is_view: bool
    is_random: bool
    decomposition: Callable[..., Any] | None


def _out_of_place(function: Any, name: str) -> Any:
    names = [a.name for a in function._schema.arguments if not a.is_out]
    packet = getattr(torch.ops.aten, name, None)
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    twins = [twin for twin in twins if [a.name for a in twin._schema.arguments] == names]
    same = [twin for twin in twins if twin._overloadname == function._overloadname]
    return [*same, *twins, function][0]


@cache
def signature_of(function: Any) -> Signature:
    arguments, name = function._schema.arguments, function.overloadpacket.__name__
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    name = name.removesuffix("_") if written else name
    name = name if function.namespace == "aten" else f"{function.namespace}.{name}"
    is_view = function.is_view or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in function.tags
    is_random = torch.Tag.nondeterministic_seeded in function.tags and name not in LOWERINGS
    decomposition = None
    if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        # Some of these, such as `reshape`, are marked as views but may copy.
        decomposition, is_view = function.decompose, False
    elif not (name in LOWERINGS or name in DECISIONS or is_random):
        decomposition = decomposition_table.get(function) or getattr(function, "impl_aten", None)
    functional = _out_of_place(function, name) if written else function
    defaults = {a.name: a.default_value for a in arguments}
    return Signature(name, functional, defaults, written, is_view, is_random, decomposition)
