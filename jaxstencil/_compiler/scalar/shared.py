"""Arrays that are the same in every lane. A large one stays in memory, and is read by address."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, from_list
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.program import Node, Program

# A shared array has a node for each element only up to this size.
MOST_UNROLLED = 256


@dataclasses.dataclass(frozen=True)
class Table:
    """Consecutive elements of the shared array `whole`: all of it, or those from `start` on."""

    whole: Value
    shape: tuple[int, ...]
    start: Node | None = None

    @classmethod
    def for_each(cls, array: Any, rank: int) -> tuple[Table, Any]:
        """A table for each index along the first axes, and an array of where they start."""
        table = cls(Value(jax.typeof(array), constant=array), array.shape[rank:])
        starts = jnp.arange(0, array.size, table.size, table.index_type)
        return table, starts.reshape(array.shape[:rank])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def index_type(self) -> str:
        if self.whole.aval.size >= 2**31 and not jax.config.jax_enable_x64:
            raise Unsupported("a table of 2**31 values needs jax_enable_x64")
        return "int32" if self.whole.aval.size < 2**31 else "int64"


def whole_of(value: Value) -> Value:
    """The array of which this is a block, or else itself."""
    while value.step and value.step.name in ("dynamic_slice", "reshape", "squeeze"):
        value = value.step.inputs[0]
    return value


class Operands(list[Any]):
    """The arrays that generated code reads, to which shared values are added as it needs them."""

    def __init__(self, arrays: Sequence[Any] = ()):
        super().__init__(arrays)
        self._numbers: dict[Value, int] = {}

    def added(self, array: Any) -> int:
        self.append(array)
        return len(self) - 1

    def number(self, value: Value) -> int:
        """An input's label is its number. XLA computes any other value."""
        if value.label is None and value not in self._numbers:
            (array,) = graph.evaluate([value], lambda leaf: self[leaf.label])
            self._numbers[value] = self.added(jnp.asarray(array, value.aval.dtype))
        return self._numbers.get(value, value.label)


class Shared:
    """Knows each shared array as a value of a graph, which XLA can compute before the code runs.

    `address(value, k)` gives the input that is element `k` of such a value.
    """

    def __init__(self, program: Program, address: Callable[[Value, int], Node]):
        self.program, self.address = program, address
        self._values: dict[int, tuple[Nodes, Value]] = {}
        self._results: dict[Any, list[Value]] = {}

    def array(self, value: Value) -> Any:
        """A table, or nodes if there are few."""
        table = Table(value, value.aval.shape)
        return table if table.size > MOST_UNROLLED else self.known_as(self.unrolled(table), value)

    def known_as(self, array: Any, value: Value) -> Any:
        self._values[id(array)] = array, value
        return array

    def as_table(self, array: Any) -> Table | None:
        if isinstance(array, Table) or id(array) not in self._values:
            return array if isinstance(array, Table) else None
        return Table(self._values[id(array)][1], array.shape)

    def results(self, step: Step, arrays: Sequence[Any]) -> list[Value] | None:
        """If the operands are all shared. A loop or a branch is not computed ahead of its turn."""
        tables = list(map(self.as_table, arrays))
        values = [
            x.whole for x in tables if x and x.start is None and x.shape == x.whole.aval.shape
        ]
        if len(values) < len(arrays) or graph.holds_code(step):
            return None
        if (key := (id(step.eqn), *values)) not in self._results:
            self._results[key] = graph.copy_step(step, values)
        return self._results[key]

    def unrolled(self, table: Table) -> Nodes:
        return from_list([self.entry(table, k) for k in range(table.size)], table.shape)

    def entry(self, table: Table, index: Node | int) -> Node:
        """The index is flat, and must be within the table in every lane, active or not."""
        p, dtype = self.program, table.index_type
        if table.start is None and (isinstance(index, int) or index.op == "constant"):
            return self.address(
                table.whole, index if isinstance(index, int) else int(index.constant)
            )
        index = p.constant(index, dtype) if isinstance(index, int) else index
        index = index if table.start is None else p.apply("add", table.start, index)
        return p.apply("look_up", self.address(table.whole, 0), index, dtype=table.whole.aval.dtype)
