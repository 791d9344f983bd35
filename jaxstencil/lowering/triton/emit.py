"""Emits a scalar program as operations on blocks, one program instance to an element."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import tables
from jaxstencil._ir.program import ACTIVE, Counter, Node, count_operations, in_scope
from jaxstencil.lowering.triton.memory import Memory
from jaxstencil.lowering.triton.source import Code, Shape, Value

# Triton's time grows faster than the size of a function. This many take about a minute.
_MOST_OPERATIONS = 8_000


def check_size(outputs: Sequence[Node]) -> int:
    return count_operations(outputs, _MOST_OPERATIONS)


@dataclasses.dataclass(frozen=True)
class Site:
    """What a rule given to `register_op("triton", ...)` gets, beside its operands."""

    _code: Code
    dtype: np.dtype
    operand_dtypes: tuple[np.dtype, ...]

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A number, of the result's dtype by default."""
        return self._code.constant(value, self.dtype if dtype is None else dtype)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call `triton.language.<name>`, whose result has the type of its first operand."""
        return self._call("tl", name, operands, operands[0].dtype)

    def libdevice(self, name: str, *operands: Value, dtype: Any = None) -> Value:
        """Call CUDA's maths library. The result has the type of the first operand by default."""
        return self._call("libdevice", name, operands, dtype or operands[0].dtype)

    def inline(self, fun: Callable[..., Any], *operands: Value) -> Value:
        """Emit a JAX function of scalars."""
        scalarizer = Scalarizer.for_backend("triton")
        inputs = [scalarizer.program.input(i, x.dtype) for i, x in enumerate(operands)]
        result = scalarizer.function(fun, *inputs)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return emit(self._code, shape, [result], lambda node: operands[node.params["label"]])[0]

    def _call(self, module: str, name: str, operands: Sequence[Value], dtype: Any) -> Value:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"name must be the name of a function in {module}, got {name!r}.")
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        template = f"{module}.{name}({', '.join(['{}'] * len(operands))})"
        return self._code.compute(template, *(x.broadcast_to(shape) for x in operands), dtype=dtype)


def emit(
    code: Code,
    shape: Sequence[int],
    outputs: Sequence[Node],
    load: Callable[[Node], Value],
    *,
    active: Value | None = None,
    consume: Callable[[int, Value], None] | None = None,
    write: Callable[[Node, Value], None] | None = None,
    counts: dict[Counter, Value] | None = None,
    address: Callable[[Any], Memory] | None = None,
) -> list[Value]:
    """Values for `outputs`, which broadcast to the block's `shape`.

    `load(node)` gives an input, just before its first use. `active` masks the elements that hold
    real work, by default all. `consume(i, value)` is called as soon as output `i` is ready.
    `write(node, value)` does a "write". `counts` is kept filled with the trip of each open fold.
    `address(label)` says where the array of a "look_up" begins.
    """
    counts = {} if counts is None else counts
    emitter = _Emitter(code, tuple(shape), load, active, write, counts, address)
    values: dict[Node, Any] = {}
    for index, node in enumerate(outputs):
        emitter.run([node], values, frozenset())
        if consume is not None:
            consume(index, values[node])
    return [values[node] for node in outputs]


@dataclasses.dataclass(frozen=True)
class _Emitter:
    code: Code
    shape: Shape
    load: Callable[[Node], Value]
    active: Value | None
    write: Any
    counts: dict[Counter, Value]
    address: Any

    def run(
        self, outputs: Sequence[Node], values: dict[Node, Any], loops: frozenset[object]
    ) -> None:
        for node in in_scope(outputs, values, loops):
            if node.op == "constant":
                values[node] = self.code.constant(node.constant, node.dtype)
            elif node.op == "input":
                values[node] = self._input(node)
            elif node.op == "loop":
                values[node] = self._loop(node, values, loops)
            elif node.op == "fold":
                values[node] = self._fold(node, values, loops)
            elif node.op == "write":
                values[node] = self.write(node, values[node.args[0]])
            elif node.op == "look_up":
                table, index = node.args
                values[node] = (self.address(table.params["label"]) + values[index]).load()
            elif node.op == "result":
                values[node] = values[node.args[0]][node.params["index"]]
            else:
                values[node] = self._operation(node, [values[arg] for arg in node.args])

    def _input(self, node: Node) -> Value:
        if node.params["label"] is not ACTIVE:
            return self.load(node)
        return self.code.constant(True, bool) if self.active is None else self.active

    def _operation(self, node: Node, operands: Sequence[Value]) -> Value:
        site = Site(self.code, node.dtype, tuple(arg.dtype for arg in node.args))
        result = tables.OPS["triton"][node.op](site, *operands, **node.params)
        if not isinstance(result, Value) or result.dtype != node.dtype:
            got = f"a value of type {result.dtype}" if isinstance(result, Value) else repr(result)
            raise TypeError(
                f"The 'triton' rule for {node.op.partition('#')[0]} returned {got}, where a value "
                f"of type {node.dtype} was expected."
            )
        return result

    def _fold(self, node: Node, values: dict[Node, Any], loops: frozenset[object]) -> list[Value]:
        carried, counter, inner = node.params["carried"], node.params["loop"], dict(values)
        state = [self.code.variable(values[x], self.shape) for x in node.args[: len(carried)]]
        following = node.args[len(carried) :]
        with self.code.loop(0, counter.trips) as self.counts[counter]:
            inner.update((x, variable.get()) for x, variable in zip(carried, state))
            self.run(following, inner, loops | {counter})
            for variable, new in zip(state, following):
                variable.set(inner[new])
        return [variable.get() for variable in state]

    def _loop(self, node: Node, values: dict[Node, Any], loops: frozenset[object]) -> list[Value]:
        carried, initial, test, following = node.loop_parts()
        state = [self.code.variable(values[x], self.shape) for x in initial]
        inner, loops = dict(values), loops | {node.params["loop"]}
        with self.code.forever() as leave_unless:
            inner.update((x, variable.get()) for x, variable in zip(carried, state))
            self.run([test], inner, loops)
            leave_unless(inner[test].any())
            self.run(following, inner, loops)
            for variable, old, new in zip(state, carried, following):
                variable.set(inner[new].where(inner[test], inner[old]))
        return [variable.get() for variable in state]
