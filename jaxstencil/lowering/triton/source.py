"""Builds the body of a Triton function, one assignment to a line.

Values know their dtype and shape, since Triton wants both to match exactly around loops.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxstencil._base.unsupported import Unsupported

BOOL = np.dtype(bool)
Shape = tuple[int, ...]


def type_name(dtype: Any) -> str:
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu" and dtype not in (np.float32, np.float64):
        raise Unsupported(f"it has no code for values of type {dtype}")
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def power_of_two(least: int) -> int:
    """The shortest axis that a Triton block can have and still hold `least` elements."""
    return 1 << max(least - 1, 0).bit_length()


def _operator(symbol: str, *, swap: bool = False, dtype: Any = None) -> Callable[..., Value]:
    def method(self: Value, other: Any) -> Value:
        x, y = self.code.promoted(self, other)
        template = f"{{1}} {symbol} {{0}}" if swap else f"{{0}} {symbol} {{1}}"
        return self.code.compute(template, x, y, dtype=dtype)

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a block. Operators broadcast.

    `//` and `%` are for values that are not negative. They round towards zero, and Triton infers
    which lanes are equal or consecutive as if they rounded down.
    """

    code: Code
    name: str
    dtype: np.dtype
    shape: Shape = ()

    __array_ufunc__ = None
    __sub__, __rsub__ = _operator("-"), _operator("-", swap=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swap=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lt__, __le__ = _operator("<", dtype=BOOL), _operator("<=", dtype=BOOL)
    __gt__, __ge__ = _operator(">", dtype=BOOL), _operator(">=", dtype=BOOL)
    equals, differs = _operator("==", dtype=BOOL), _operator("!=", dtype=BOOL)

    def __add__(self, other: Any) -> Value:
        return self if self._is_integer(other, 0) else _operator("+")(self, other)

    def __mul__(self, other: Any) -> Value:
        return self if self._is_integer(other, 1) else _operator("*")(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        # Triton's own minus is `0 - x`, which loses the sign of a zero.
        return self * -1 if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.code.compute("tl.abs({})", self)

    def __invert__(self) -> Value:
        return self ^ ~self.dtype.type(0)

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known until the kernel runs. Use `where`.")

    def __str__(self) -> str:
        return self.name

    def min(self, other: Any) -> Value:
        return self._extreme("minimum", other)

    def max(self, other: Any) -> Value:
        return self._extreme("maximum", other)

    def modulo(self, divisor: Any) -> Value:
        """The remainder in `range(divisor)`, as Python has it."""
        rest = abs(self) % divisor
        return (divisor - rest).where((self < 0) & (rest > 0), rest)

    def where(self, condition: Value, otherwise: Any) -> Value:
        x, y = self.code.promoted(self, otherwise)
        return self.code.compute("tl.where({}, {}, {})", condition, x, y)

    def astype(self, dtype: Any) -> Value:
        """Triton's cast, which is undefined for a float that the integer type cannot hold."""
        if self.dtype == dtype:
            return self
        return self.code.compute(f"{{}}.to({type_name(dtype)})", self, dtype=dtype)

    def view(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        return self.code.compute(f"{{}}.to({type_name(dtype)}, bitcast=True)", self, dtype=dtype)

    def broadcast_to(self, shape: Sequence[int]) -> Value:
        if self.shape == tuple(shape):
            return self
        return self.code.compute(f"tl.broadcast_to({{}}, {list(shape)})", self, shape=shape)

    def reshape(self, shape: Sequence[int]) -> Value:
        if self.shape == tuple(shape):
            return self
        return self.code.compute(f"tl.reshape({{}}, {list(shape)})", self, shape=shape)

    def sum(self, axes: Sequence[int]) -> Value:
        """The summed axes stay, with length one."""
        total = self
        for axis in axes:
            shape = (*total.shape[:axis], 1, *total.shape[axis + 1 :])
            template = f"tl.sum({{}}, {axis}, keep_dims=True).to({type_name(self.dtype)})"
            total = self.code.compute(template, total, shape=shape)
        return total

    def any(self) -> Value:
        """A scalar. With several warps this makes them wait for one another."""
        if not self.shape:
            return self
        return self.code.compute("tl.max({})", self.astype(np.int32), shape=()) > 0

    def gather(self, indices: Value, axis: int) -> Value:
        """`np.take_along_axis` within the block, with indices that must be in range."""
        indices = indices.astype(np.int32).broadcast_to(self.shape)
        return self.code.compute(f"tl.gather({{}}, {{}}, {axis})", self, indices, dtype=self.dtype)

    def _extreme(self, name: str, other: Any) -> Value:
        nan = ", propagate_nan=tl.PropagateNan.ALL" * (self.dtype.kind == "f")
        return self.code.compute(f"tl.{name}({{}}, {{}}{nan})", *self.code.promoted(self, other))

    def _is_integer(self, other: Any, number: int) -> bool:
        return self.dtype.kind in "iu" and isinstance(other, int) and other == number


@dataclasses.dataclass(frozen=True)
class Variable:
    """A value that loops and branches can change. It keeps its dtype and shape."""

    _value: Value

    def get(self) -> Value:
        value = self._value
        return value.code.assign(value.name, value.dtype, value.shape)

    def set(self, new: Any) -> None:
        value = self._value
        value.code.line(f"{value} = {value.code.cast(new, value.dtype).broadcast_to(value.shape)}")


class Code:
    """The lines of a function. Positions in arrays have the type `index_dtype`."""

    def __init__(self, index_dtype: Any) -> None:
        self.index_dtype = np.dtype(index_dtype)
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._scopes: list[dict[str, Value]] = [{}]

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._scopes) + text)

    def assign(self, expression: str, dtype: Any, shape: Sequence[int]) -> Value:
        """Evaluate an expression here, even if it has been evaluated before."""
        value = Value(self, f"v{next(self._numbers)}", np.dtype(dtype), tuple(shape))
        self.line(f"{value} = {expression}")
        return value

    def compute(self, template: str, *values: Value, dtype: Any = None, shape: Any = None) -> Value:
        """A pure expression, by default of the last value's dtype and of their common shape."""
        expression = template.format(*values)
        for scope in self._scopes:
            if expression in scope:
                return scope[expression]
        dtype = values[-1].dtype if dtype is None else dtype
        shape = np.broadcast_shapes(*(x.shape for x in values)) if shape is None else shape
        self._scopes[-1][expression] = value = self.assign(expression, dtype, shape)
        return value

    def constant(self, number: Any, dtype: Any) -> Value:
        """Always typed, since Triton rounds a bare literal to f32."""
        number = np.dtype(dtype).type(number)
        is_float = number.dtype.kind == "f"
        if is_float and (not np.isfinite(number) or (number == 0 and np.signbit(number))):
            bits = number.view(f"i{number.itemsize}")
            return self.constant(bits, bits.dtype).view(dtype)
        literal = float(number) if is_float else int(number)
        return self.compute(f"tl.full([], {literal!r}, {type_name(dtype)})", dtype=dtype)

    def cast(self, x: Any, dtype: Any) -> Value:
        return x.astype(dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def index(self, x: Any) -> Value:
        return self.cast(x, self.index_dtype)

    def promoted(self, x: Value, y: Any) -> tuple[Value, Value]:
        """A plain number takes the type of `x`."""
        dtype = np.promote_types(x.dtype, y.dtype) if isinstance(y, Value) else x.dtype
        return x.astype(dtype), self.cast(y, dtype)

    def arange(self, length: int, axis: int = 0, rank: int = 1) -> Value:
        """Indices along one axis of a block. `length` is a power of two."""
        where = ", ".join(":" if i == axis else "None" for i in range(rank))
        shape = [length if i == axis else 1 for i in range(rank)]
        expression = f"tl.arange(0, {length})" + f"[{where}]" * (rank > 1)
        return self.index(self.compute(expression, dtype=np.int32, shape=shape))

    def unravel(self, flat: Value, counts: Sequence[int]) -> list[Value]:
        """Row-major indices. The first is not wrapped, so it shows when `flat` is past the end."""
        indices = []
        for count in reversed(counts[1:]):
            indices.append(flat % count if count > 1 else self.constant(0, flat.dtype))
            flat = flat // count if count > 1 else flat
        return [flat, *reversed(indices)][: len(counts)]

    def variable(self, initial: Value, shape: Sequence[int] | None = None) -> Variable:
        initial = initial.broadcast_to(initial.shape if shape is None else shape)
        return Variable(self.assign(initial.name, initial.dtype, initial.shape))

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        """`condition` is a scalar."""
        return self._block(f"if {condition}:")

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """Must come straight after a `when`."""
        return self._block("else:")

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        """Like `range`, with bounds that are ints or scalars."""
        if not isinstance(start, Value) and not isinstance(stop, Value):
            trips, counter = len(range(start, stop, step)), f"k{next(self._numbers)}"
            zero = self.index(0)
            with self._block(f"for {counter} in range({trips}):"):
                yield self.assign(f"{zero} + {counter}", self.index_dtype, ()) * step + start
            return
        # The interpreter of Triton 3.6 has no `range` with bounds that are computed.
        position, stop = self.variable(self.index(start)), self.index(stop)
        with self._block(f"while {position._value} {'<' if step > 0 else '>'} {stop}:"):
            index = position.get()
            yield index
            position.set(index + step)

    @contextlib.contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """A loop that gives `leave_unless(scalar)`, to be called at the top level of its body."""
        going = self.variable(self.constant(True, BOOL))
        with self._block(f"while {going._value}:"), contextlib.ExitStack() as rest:

            def leave_unless(condition: Value) -> None:
                going.set(condition)
                rest.enter_context(self.when(condition))

            yield leave_unless

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._scopes.append({})
        count = len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("pass")
        self._scopes.pop()
