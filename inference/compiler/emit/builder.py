"""Writes LLVM IR as text, which is several times quicker than building objects."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

REAL, INTEGER, TRUTH = "double", "i64", "i1"
_MANGLED = {REAL: "f64", INTEGER: "i64", TRUTH: "i1"}


def type_of(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


@dataclass(frozen=True, slots=True)
class Value:
    """An SSA value or literal of `width` lanes. Operators emit instructions."""

    code: Function
    name: str
    kind: str
    width: int
    literal: float | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_of(self.kind, self.width)

    @property
    def mangled(self) -> str:
        return (f"v{self.width}" if self.width > 1 else "") + _MANGLED[self.kind]

    def like(self, other: Value | float) -> Value:
        return (
            other if isinstance(other, Value) else self.code.constant(other, self.width, self.kind)
        )

    def binary(self, instruction: str, other: Value | float, kind: str | None = None) -> Value:
        text = f"{instruction} {self}, {self.like(other).name}"
        return self.code.value(text, kind or self.kind, self.width)

    def cast(self, instruction: str, kind: str) -> Value:
        text = f"{instruction} {self} to {type_of(kind, self.width)}"
        return self.code.value(text, kind, self.width)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        args = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{self.mangled}", args, self.kind, self.width)

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        a, b = (
            x if isinstance(x, Value) else self.code.constant(x, self.width)
            for x in (if_true, if_false)
        )
        if self.literal is not None:
            return a if self.literal else b
        return self.code.value(f"select {self}, {a}, {b}", a.kind, self.width)

    def real(self) -> Value:
        if self.kind != TRUTH:
            return self
        return self.select(1.0, 0.0)

    def truth(self) -> Value:
        if self.kind == TRUTH:
            return self
        if self.literal is not None:
            return self.code.constant(self.literal != 0, self.width, TRUTH)
        return self.compare("une", 0.0)

    def compare(self, predicate: str, other: Value | float) -> Value:
        return self.binary(f"fcmp {predicate}", other, TRUTH)

    def lane(self, k: int) -> Value:
        if self.width == 1:
            return self
        return self.code.value(f"extractelement {self}, i32 {k}", self.kind, 1)

    def shuffled(self, lanes: Sequence[int], fill: float = 0.0) -> Value:
        """The given lanes; lane number `self.width` is `fill`."""
        source, other = str(self), str(self.like(fill))
        if self.width == 1:
            pair = self.code.constant(fill, 2, self.kind)
            source = str(self.code.value(f"insertelement {pair}, {self}, i32 0", self.kind, 2))
            other = str(pair)
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        text = f"shufflevector {source}, {other}, <{len(lanes)} x i32> <{mask}>"
        return self.code.value(text, self.kind, len(lanes))

    def splat(self, width: int) -> Value:
        return self if width == self.width else self.shuffled([0] * width)

    def any(self) -> Value:
        if self.width == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.mangled}", [self], TRUTH, 1)

    def sum(self) -> Value:
        if self.width == 1:
            return self
        name = f"llvm.vector.reduce.fadd.{self.mangled}"
        return self.code.call(name, [self.code.constant(-0.0), self], REAL, 1, "reassoc")

    def __add__(self, other: Value | float) -> Value:
        return self.binary("fadd contract nsz" if self.kind == REAL else "add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.binary("fsub contract nsz" if self.kind == REAL else "sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.binary("fmul contract" if self.kind == REAL else "mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.binary("fdiv", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.code.value(f"fneg {self}", REAL, self.width)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("olt", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare("ogt", other)

    def __and__(self, other: Value | float) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | float) -> Value:
        return self.binary("or", other)

    def __invert__(self) -> Value:
        return self.binary("xor", 1)


class Module:
    """Function definitions, and the declarations that they need."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.calls_blas = False

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())])

    def function(
        self, name: str, parameters: Sequence[str], returns: str, public: bool = False
    ) -> Function:
        linkage = "" if public else "internal "
        header = f"define {linkage}{returns} @{name}({', '.join(parameters)}) nounwind noinline"
        self.functions[name] = Function(self, header)
        return self.functions[name]


class Function:
    """One function's instructions, appended in order."""

    def __init__(self, module: Module, header: str) -> None:
        self.module = module
        self.lines: list[str] = []
        self._header = header
        self._variables: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([f"{self._header} {{", *self._variables, *self.lines, "}"])

    def emit(self, text: str) -> None:
        self.lines.append(text)

    def name(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def value(self, text: str, kind: str, width: int = 1) -> Value:
        return Value(self, self.name(text), kind, width)

    def constant(self, number: float, width: int = 1, kind: str = REAL) -> Value:
        name = f"0x{struct.pack('>d', number).hex()}" if kind == REAL else str(int(number))
        return Value(self, name if width == 1 else f"splat ({kind} {name})", kind, width, number)

    def call(
        self, name: str, args: Sequence[Value], kind: str, width: int, flags: str = ""
    ) -> Value:
        """Call a function without side effects, by its name or by a pointer."""
        returns = type_of(kind, width)
        if not name.startswith("inttoptr"):
            signature = ", ".join(arg.type for arg in args)
            self.module.declarations[name] = (
                f"declare {returns} @{name}({signature}) nounwind memory(none) willreturn"
            )
            name = f"@{name}"
        return self.value(
            f"call {flags} {returns} {name}({', '.join(map(str, args))})", kind, width
        )

    def pointer(self, base: str, offset: Value | int, kind: str = REAL) -> str:
        if isinstance(offset, int):
            return self.name(f"getelementptr {kind}, ptr {base}, i64 {offset}") if offset else base
        return self.name(f"getelementptr {kind}, ptr {base}, {offset}")

    def load(self, pointer: str, width: int = 1, kind: str = REAL, flags: str = "") -> Value:
        alignment = 8 if kind in _MANGLED else 4
        return self.value(
            f"load {flags} {type_of(kind, width)}, ptr {pointer}, align {alignment}", kind, width
        )

    def store(self, value: Value, pointer: str) -> None:
        self.emit(f"store {value}, ptr {pointer}, align {8 if value.kind in _MANGLED else 4}")

    def prefetch(self, pointer: str) -> None:
        name = "llvm.prefetch.p0"
        self.module.declarations[name] = f"declare void @{name}(ptr, i32, i32, i32)"
        self.emit(f"call void @{name}(ptr {pointer}, i32 0, i32 3, i32 1)")

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        result = Value(self, "poison", lanes[0].kind, len(lanes))
        for k, lane in enumerate(lanes):
            result = self.value(f"insertelement {result}, {lane}, i32 {k}", lane.kind, len(lanes))
        return result

    def array(self, kind: str, count: int = 1) -> str:
        """Stack memory, which LLVM keeps in registers where it can."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {kind}, i64 {count}")
        return name

    def variable(self, first: Value) -> str:
        pointer = self.array(first.type)
        self.store(first, pointer)
        return pointer

    @contextmanager
    def loop(self, end: int, step: int = 1) -> Iterator[Value]:
        """Run the body for 0, step, ... below `end`, which must be positive."""
        if end <= step:
            yield self.constant(0, 1, INTEGER)
            return
        counter, label = self.variable(self.constant(0, 1, INTEGER)), f"loop{next(self._numbers)}"
        self.emit(f"br label %{label}\n{label}:")
        index = self.load(counter, 1, INTEGER)
        yield index
        following = index + step
        self.store(following, counter)
        more = following.binary("icmp ult", end, TRUTH)
        self.emit(f"br {more}, label %{label}, label %{label}.end\n{label}.end:")

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """Run the body if `condition` holds, off the main path."""
        label = f"if{next(self._numbers)}"
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        self.emit(f"br {condition}, label %{label}, label %{label}.end, {weights}\n{label}:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    def either(
        self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        label = f"if{next(self._numbers)}"
        self.emit(f"br {condition}, label %{label}, label %{label}.else\n{label}:")
        if_true()
        self.emit(f"br label %{label}.end\n{label}.else:")
        if_false()
        self.emit(f"br label %{label}.end\n{label}.end:")

    def outlined(self, name: str, body: Callable[..., Value], *args: Value) -> Value:
        """`body(*args)` as a call, so that its code is compiled once."""
        width = args[0].width
        name = f"{name}.{width}"
        if name not in self.module.functions:
            parameters = [f"{arg.type} %p{k}" for k, arg in enumerate(args)]
            inner = self.module.function(name, parameters, type_of(REAL, width))
            result = body(*(Value(inner, f"%p{k}", REAL, width) for k in range(len(args))))
            inner.emit(f"ret {result}")
        return self.call(name, args, REAL, width)


def absolute_address(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"
