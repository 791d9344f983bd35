"""Helpers over llvmlite's IR builder, so that an emitter reads like the loops that it makes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()


def scalar_type(dtype: Any) -> ir.Type:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def stored_type(dtype: Any) -> ir.Type:
    return I8 if np.dtype(dtype).kind == "b" else scalar_type(dtype)


def type_suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


@dataclasses.dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer or a condition in generated code, scalar or vector, with Python's operators.

    `//` and `%` truncate, as in C.
    """

    code: Code
    value: Any

    def _pair(self, other: Int | int) -> tuple[Any, Any]:
        if not isinstance(other, Int):
            return self.value, self.code.filled(self.value.type, int(other))
        left, right = self.value, other.value
        if isinstance(left.type, ir.VectorType) and not isinstance(right.type, ir.VectorType):
            right = self.code.splat(right, left.type.count)
        if isinstance(right.type, ir.VectorType) and not isinstance(left.type, ir.VectorType):
            left = self.code.splat(left, right.type.count)
        return left, right

    def _apply(self, instruction: str, other: Int | int) -> Int:
        return Int(self.code, getattr(self.code, instruction)(*self._pair(other)))

    def _compare(self, relation: str, other: Int | int) -> Int:
        return Int(self.code, self.code.icmp_signed(relation, *self._pair(other)))

    def __add__(self, other: Int | int) -> Int:
        return self if isinstance(other, int) and other == 0 else self._apply("add", other)

    def __sub__(self, other: Int | int) -> Int:
        return self._apply("sub", other)

    def __rsub__(self, other: int) -> Int:
        return Int(self.code, self.code.sub(*self._pair(other)[::-1]))

    def __mul__(self, other: Int | int) -> Int:
        return self if isinstance(other, int) and other == 1 else self._apply("mul", other)

    def __floordiv__(self, other: Int | int) -> Int:
        return self if isinstance(other, int) and other == 1 else self._apply("sdiv", other)

    def __mod__(self, other: Int | int) -> Int:
        return self._apply("srem", other)

    def __and__(self, other: Int | int) -> Int:
        return self._apply("and_", other)

    def __or__(self, other: Int | int) -> Int:
        return self._apply("or_", other)

    def __invert__(self) -> Int:
        return self._apply("xor", -1)

    def __lt__(self, other: Int | int) -> Int:
        return self._compare("<", other)

    def __le__(self, other: Int | int) -> Int:
        return self._compare("<=", other)

    def __gt__(self, other: Int | int) -> Int:
        return self._compare(">", other)

    def __ge__(self, other: Int | int) -> Int:
        return self._compare(">=", other)

    def equals(self, other: Int | int) -> Int:
        return self._compare("==", other)

    def where(self, condition: Int, otherwise: Int | int) -> Int:
        return Int(self.code, self.code.select(condition.value, *self._pair(otherwise)))

    def min(self, other: Int | int) -> Int:
        return self.where(self < other, other)

    def max(self, other: Int | int) -> Int:
        return self.where(self > other, other)

    def modulo(self, size: int) -> Int:
        """The remainder that is never negative, as in Python."""
        rest = self % size
        return rest.where(rest >= 0, rest + size)

    def __bool__(self) -> bool:
        raise TypeError("a value in generated code is not known while generating it")

    __radd__, __rmul__ = __add__, __mul__


class _Splat(ir.FormattedConstant):
    """A vector of one constant, written once where llvmlite would write it for every lane."""

    def __init__(self, kind: ir.VectorType, element: ir.Constant):
        self.type, self.constant = kind, f"splat ({element})"


class Variable:
    """A mutable value. LLVM turns it into a register."""

    def __init__(self, code: Code, initial: Any):
        self._code, self._is_int = code, isinstance(initial, Int)
        self._type = (initial.value if self._is_int else initial).type
        self._slot = code.stack(self._type)
        self.set(initial)

    def get(self) -> Any:
        value = self._code.load(self._slot, typ=self._type)
        return Int(self._code, value) if self._is_int else value

    def set(self, value: Any) -> None:
        self._code.store(value.value if self._is_int else value, self._slot)


class Code(ir.IRBuilder):
    """Builds the body of one function."""

    @classmethod
    def define(
        cls, module: ir.Module, name: str, result: ir.Type, arguments: Sequence[ir.Type]
    ) -> Code:
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        entry, start = function.append_basic_block(), function.append_basic_block()
        # The entry block holds only stack slots.
        ir.IRBuilder(entry).branch(start)
        return cls(start)

    def int(self, value: Any) -> Int:
        """A Python int or an i64 value, as an `Int`."""
        if isinstance(value, Int):
            return value
        return Int(self, value if isinstance(value, ir.Value) else I64(int(value)))

    def filled(self, kind: ir.Type, value: Any) -> Any:
        """A constant of a scalar or vector type."""
        if isinstance(kind, ir.VectorType):
            return _Splat(kind, self.filled(kind.element, value))
        return kind(value & 1 if kind == I1 else value)

    def constant(self, value: Any, dtype: Any, lanes: Any) -> Any:
        return self.filled(
            ir.VectorType(scalar_type(dtype), lanes), np.asarray(value, dtype).item()
        )

    def splat(self, value: Any, lanes: Any) -> Any:
        single = self.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def shuffle(self, first: Any, second: Any, picks: Sequence[Any]) -> Any:
        return self.shuffle_vector(
            first, second, ir.VectorType(I32, len(picks))(list(map(int, picks)))
        )

    def fold_lanes(self, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
        """A vector of one lane, from combining the two halves again and again."""
        while (half := vector.type.count // 2) > 0:
            vector = combine(*(self.shuffle(vector, vector, range(k, k + half)) for k in (0, half)))
        return vector

    def lane_numbers(self, lanes: Any) -> Int:
        return Int(self, ir.VectorType(I64, lanes)(list(range(lanes))))

    def lanes_between(self, start: Any, stop: Any, lanes: Any) -> Int:
        """The mask of the lanes numbered from `start` up to `stop`, either of which may be None."""
        numbers = Int(self, ir.VectorType(I32, lanes)(list(range(lanes))))
        narrow = lambda end: Int(self, self.trunc(self.int(end).max(0).min(lanes).value, I32))
        if start is None:
            return numbers < narrow(stop)
        above = numbers >= narrow(start)
        return above if stop is None else above & (numbers < narrow(stop))

    def any(self, mask: Any) -> Int:
        mask = mask.value if isinstance(mask, Int) else mask
        return Int(self, self.external(f"llvm.vector.reduce.or.{type_suffix(mask.type)}", I1, mask))

    def external(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        """Call an intrinsic or a C function, declaring it on first use."""
        values = [x.value if isinstance(x, Int) else x for x in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in values]), name)
        return self.call(self.module.globals[name], values)

    def intrinsic(self, name: str, *arguments: Any) -> Any:
        """`llvm.<name>`, for an intrinsic whose result has the type of its first argument."""
        kind = arguments[0].type
        return self.external(f"llvm.{name}.{type_suffix(kind)}", kind, *arguments)

    def opaque(self, x: Int) -> Int:
        """The same value, of which LLVM knows nothing."""
        copy = self.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [x.value], side_effect=False)
        copy.attributes.add("readnone")
        copy.attributes.add("nounwind")
        return Int(self, copy)

    def stack(self, kind: ir.Type, count: Any = None) -> Any:
        entry = ir.IRBuilder(self.function.entry_basic_block)
        entry.position_at_start(entry.block)
        slot = entry.alloca(kind, count)
        slot.type = POINTER
        return slot

    def variable(self, initial: Any) -> Variable:
        return Variable(self, initial)

    @contextlib.contextmanager
    def when(self, condition: Int, likely: bool | None = None) -> Iterator[None]:
        with self.if_then(condition.value, likely):
            yield

    @contextlib.contextmanager
    def forever(self) -> Iterator[Any]:
        """A loop. Yields `leave_unless(condition)`."""
        top, after = self.append_basic_block(), self.append_basic_block()

        def leave_unless(condition: Int) -> None:
            rest = self.append_basic_block()
            self.cbranch(condition.value, rest, after)
            self.position_at_end(rest)

        self.branch(top)
        self.position_at_end(top)
        yield leave_unless
        self.branch(top)
        self.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
        """`for i in range(start, stop, step)`, with a positive step."""
        counter = self.variable(self.int(start))
        with self.forever() as leave_unless:
            index = counter.get()
            leave_unless(index < stop)
            yield index
            counter.set(index + step)

    def fetch_add(self, counter: Any, amount: Any = 1) -> Int:
        """Add to a 64-bit counter that threads share. Gives its value from before."""
        return self.int(self.atomic_rmw("add", counter, I64(amount), "acq_rel"))

    def wait_for(self, counter: Any, least: Int) -> None:
        """Spin until such a counter has reached `least`."""
        with self.forever() as leave_unless:
            leave_unless(self.int(self.load_atomic(counter, "acquire", 8, typ=I64)) < least)
            self.external("sched_yield", I32)

    def unravel(self, flat: Int, shape: Sequence[Any]) -> list[Int]:
        """Row-major coordinates."""
        coordinates = []
        for size in reversed(shape[1:]):
            coordinates.append(flat % size)
            flat = flat // size
        return [flat, *reversed(coordinates)][: len(shape)]

    def zero_bytes(self, pointer: Any, count: Any) -> None:
        self.external("llvm.memset.p0.i64", VOID, pointer, I8(0), self.int(count), I1(0))

    def copy_bytes(self, target: Any, source: Any, count: Any) -> None:
        self.external("llvm.memcpy.p0.p0.i64", VOID, target, source, self.int(count), I1(0))
