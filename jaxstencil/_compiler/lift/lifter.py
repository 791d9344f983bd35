"""The table of rules, and what they build their expressions with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.parts import code, types
from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import movement, tables
from jaxstencil._ir.constants import Constants, is_foldable
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Index, Indices
from jaxstencil._ir.pipeline import Below, Coordinate
from jaxstencil._ir.program import BOOL, Node, Program

# An axis up to this long can hold channels, each of which gets an expression of its own.
MOST_CHANNELS = 32
_MOST_RUNS = 16
_LARGEST_TABLE = 1024
_MOST_NODES = 600_000

# `rule(lifter, value, indices, *operands, **params)` gives `value[indices]`.
RULES: dict[str, Callable[..., Node]] = {}
# `limit(step, **params)` says why a step is beyond its rule whatever is asked of it, if it is.
LIMITS: dict[str, Callable[..., str | None]] = {}


class Element(NamedTuple):
    """The label of an input: an element of another array of the program."""

    value: Value
    indices: Indices


class InMemory(NamedTuple):
    """The label of an input: an element of `make(*values)`, which XLA is to compute beforehand."""

    values: tuple[Value, ...]
    make: Callable[..., Any]
    shape: tuple[int, ...]
    element: int = 0


def as_it_is(array: Any) -> Any:
    return array


class Run(NamedTuple):
    """Entries of a table from `start` on, which go up from `first` by `step`."""

    start: int
    first: int
    step: int

    def at(self, index: Index) -> Index:
        return index.plus(-self.start).times(self.step).plus(self.first)


def runs(table: np.ndarray, start: int = 0) -> list[Run]:
    """A table, whose first entry has the number `start`, as a few arithmetic progressions."""
    steps, found, k = np.diff(table.astype(np.int64)), list[Run](), 0
    turns = np.flatnonzero(np.diff(steps)) + 1
    while k < len(table):
        if len(found) == _MOST_RUNS:
            raise Unsupported("its indices follow no simple pattern")
        end = next(iter(turns[np.searchsorted(turns, k, "right") :]), len(steps))
        # Any two entries are a progression, but one with a long step is rather two single ones.
        if k == len(steps) or (end == k + 1 and abs(steps[k]) > 1):
            end = k
        found.append(Run(start + k, int(table[k]), int(steps[k]) if end > k else 1))
        k = int(end) + 1
    return found


def obstacle(step: Step) -> str | None:
    """Why no rule can take this step, if that is plain from the step alone."""
    return _obstacle(step, lambda aval: False)


def lasting_obstacle(step: Step) -> str | None:
    """One that would remain if its values were taken apart."""
    return _obstacle(step, lambda aval: types.has_parts(aval) and code.has_rule(step))


def _obstacle(step: Step, comes_apart: Callable[[Any], bool]) -> str | None:
    name, avals = step.name, (*step.avals, *(value.aval for value in step.inputs))
    is_random = name.startswith(("random_", "raw_bits")) and any(map(comes_apart, avals))
    # An operation that a user has taught a generator is elementwise. A decomposition need not be.
    if not (name in RULES or is_random or any(name in ops for ops in tables.OPS.values())):
        return f"`{compat.display_name(step.eqn)}` is not local work on a grid"
    for aval in avals:
        if getattr(aval, "dtype", None) not in Program.dtypes and not comes_apart(aval):
            if types.has_parts(aval) and code.has_rule(step):
                return f"it works on {aval.dtype} beside an operation that stays with XLA"
            return f"generated code has no `{name}` of type {getattr(aval, 'dtype', aval)}"
    return LIMITS[name](step, **step.eqn.params) if name in LIMITS else None


class Lifter:
    def __init__(self, backend: str):
        self.scalarizer = Scalarizer.for_backend(backend, _MOST_NODES)
        self.program = self.scalarizer.program
        self.constants = Constants()
        self.templates: dict[Any, Any] = {}

    def element(self, value: Value, indices: Indices) -> Node:
        """`value[indices]`, from elements of the operands of its step."""
        step = value.step
        assert step is not None
        rule = RULES.get(step.name, RULES["add"])
        return rule(self, value, indices, *step.inputs, **step.eqn.params)

    def read(self, value: Value, indices: Sequence[Index]) -> Node:
        dtype = value.aval.dtype
        if not value.aval.size:
            return self.zero(value)
        indices = tuple(
            Index.fixed(0) if size == 1 else index for index, size in zip(indices, value.aval.shape)
        )
        if all(index.axis is None for index in indices):
            where = tuple(index.offset for index in indices)
            if any(not 0 <= i < size for i, size in zip(where, value.aval.shape)):
                return self.zero(value)
            constant = value.constant if value.is_concrete else None
            if constant is None and is_foldable(value.aval) and value.aval.size <= _LARGEST_TABLE:
                constant = self.constants.of(value)
            if constant is not None:
                return self.program.constant(np.asarray(constant)[where], dtype)
        return self.program.input(Element(value, indices), dtype)

    def zero(self, like: Value) -> Node:
        return self.program.constant(0, like.aval.dtype)

    def known(self, value: Value) -> np.ndarray:
        if (array := self.constants.of(value)) is None:
            raise Unsupported("its indices are not known until it runs")
        return array

    def position(self, index: Index) -> Node:
        """As int32."""
        p, number = self.program, functools.partial(self.program.constant, dtype=np.int32)
        if index.axis is None:
            return number(index.offset)
        node = p.apply("mul", p.input(Coordinate(index.axis), np.int32), number(index.stride))
        node, divisor = p.apply("add", node, number(index.offset)), index.divisor
        if divisor & (divisor - 1):
            # Division truncates, so a negative number is first moved down.
            lower = p.apply("sub", node, number(divisor - 1))
            node = p.select(p.apply("lt", node, number(0)), lower, node)
            return p.apply("div", node, number(divisor))
        bits = divisor.bit_length() - 1
        return p.apply("shift_right_arithmetic", node, number(bits)) if bits else node

    def is_below(self, index: Index, bound: int) -> Node:
        if index.axis is None:
            return self.program.constant(index.offset < bound, BOOL)
        test = self.program.input(Below(index.axis, index.turning_point(int(bound))), BOOL)
        return test if index.stride > 0 else self.program.apply("not", test)

    def if_below(self, index: Index, bound: int, low: Node, high: Node) -> Node:
        test = self.is_below(index, bound)
        if test.op == "not":
            return self.program.select(test.args[0], high, low)
        return self.program.select(test, low, high)

    def piecewise(self, index: Index, starts: Sequence[int], piece: Callable[[int], Node]) -> Node:
        """`piece(k)` where `index` is from `starts[k]` up to the next start."""
        if index.axis is None:
            return piece(max(int(np.searchsorted(starts, index.offset, "right")) - 1, 0))
        node = piece(len(starts) - 1)
        for k in reversed(range(len(starts) - 1)):
            node = self.if_below(index, starts[k + 1], piece(k), node)
        return node

    def if_multiple(self, index: Index, step: int, then: Callable[[], Node], other: Node) -> Node:
        """`then()` where `index` is a multiple of `step`."""
        if step == 1 or (index.divisor == 1 and index.stride % step == 0):
            return then() if index.offset % step == 0 else other
        p, number = self.program, functools.partial(self.program.constant, dtype=np.int32)
        if step & (step - 1):
            rest = p.apply("rem", self.position(index), number(step))
        else:
            rest = p.apply("and", self.position(index), number(step - 1))
        return p.select(p.apply("eq", rest, number(0)), then(), other)

    def on_lattice(
        self,
        indices: Sequence[Index],
        lattice: Sequence[tuple[int, int, int]],
        hit: Callable[[list[Index]], Node],
        miss: Node,
    ) -> Node:
        """`hit(numbers)` where each index is `first + step * number`, for a number below `count`.

        `lattice` has `(first, step, count)` for each index.
        """
        pairs, numbers = [], []
        for index, (first, step, count) in zip(indices, lattice):
            index = index.plus(-first).times(1 if step > 0 else -1)
            stop = abs(step) * (count - 1) + 1
            if count <= 0 or (index.axis is None and not 0 <= index.offset < stop):
                return miss
            pairs.append((index, abs(step) if count > 1 else 1, stop))
            numbers.append(index.over(abs(step), exact=True) if count > 1 else Index.fixed(0))
        inner: Callable[[], Node] = lambda: hit(numbers)
        for index, step, _ in pairs:
            inner = functools.partial(self.if_multiple, index, step, inner, miss)
        node = inner()
        for index, _, stop in reversed(pairs):
            node = self.if_below(index, 0, miss, self.if_below(index, stop, node, miss))
        return node


def register(names: str, limit: Callable[..., str | None] | None = None) -> Callable[[Any], Any]:
    def add(rule: Any) -> Any:
        RULES.update(dict.fromkeys(movement.names(names), rule))
        LIMITS.update(dict.fromkeys(movement.names(names), limit) if limit else {})
        return rule

    return add


def replaced(indices: Sequence[Index], axis: int, index: Index) -> Indices:
    return (*indices[:axis], index, *indices[axis + 1 :])


def number_of(index: Index, what: str) -> int:
    """The place on an axis that must hold channels."""
    if index.axis is not None:
        raise Unsupported(f"{what} runs along an axis of the grid")
    return index.offset
