"""Emits a scalar program as operations on blocks, one program instance to an element."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir.emitter import Loop, Operation, Walk
from jaxstencil._ir.program import ACTIVE, Counter, Node, count_operations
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

    def given(node: Node) -> Value:
        if node.params["label"] is not ACTIVE:
            return load(node)
        return code.constant(True, bool) if active is None else active

    emitter = _Emitter(code, tuple(shape), write, {} if counts is None else counts, address)
    walk = Walk("triton", emitter, given)
    for index, node in enumerate(outputs):
        (value,) = walk.values([node])
        if consume is not None:
            consume(index, value)
    return walk.values(outputs)


@dataclasses.dataclass(frozen=True)
class _Emitter:
    code: Code
    shape: Shape
    write: Any
    counts: dict[Counter, Value]
    address: Any

    def constant(self, value: np.generic) -> Value:
        return self.code.constant(value, value.dtype)

    def apply(self, operation: Operation, operands: Sequence[Value]) -> Value:
        name, dtype = operation.name, operation.dtype
        result = operation.rule(Site(self.code, dtype, operation.operand_dtypes), *operands)
        if not isinstance(result, Value) or result.dtype != dtype:
            got = f"a value of type {result.dtype}" if isinstance(result, Value) else repr(result)
            raise TypeError(
                f"The 'triton' rule for {name} returned {got}, where a value of type {dtype} "
                "was expected."
            )
        return result

    def load(self, array: Any, index: Value) -> Value:
        return (self.address(array) + index).load()

    def loop(self, loop: Loop) -> list[Value]:
        state = [self.code.variable(x, self.shape) for x in loop.initial]
        with self.code.forever() as leave_unless:
            running = loop.test(current := [variable.get() for variable in state])
            leave_unless(running.any())
            for variable, old, new in zip(state, current, loop.step()):
                variable.set(new.where(running, old))
        return [variable.get() for variable in state]

    def fold(self, counter: Counter, initial: Sequence[Value], step: Any) -> list[Value]:
        state = [self.code.variable(x, self.shape) for x in initial]
        with self.code.loop(0, counter.trips) as self.counts[counter]:
            for variable, new in zip(state, step([variable.get() for variable in state])):
                variable.set(new)
        return [variable.get() for variable in state]
