"""The scalar program of a primitive, for a code generator from outside the package."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.extending.nests import nest_of
from jaxstencil._base import compat
from jaxstencil._base.sizes import steps_of
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.parts import code, types
from jaxstencil._compiler.scalar.arrays import from_list
from jaxstencil._compiler.scalar.scalarize import Scalarizer, check_aval
from jaxstencil._compiler.scalar.shared import Operands, Table
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.emitter import Emitter, Walk
from jaxstencil._ir.graph import Value
from jaxstencil._ir.program import ACTIVE, Node
from jaxstencil.lowering import registry

_MOST_ELEMENTS = 2**31 - 1


class _Element(NamedTuple):
    """The label of an input. Others are `ACTIVE`, and the number of an axis of the cell."""

    array: int
    offset: int


class Program:
    """What one cell of a box loads, computes and stores, as operations on single numbers.

    It has only bools, integers, f32 and f64, and only the operations that `register_op` has given
    `backend`. It raises `Unsupported` if it would need another, or an array of 2**31 elements.

    Args:
        work: what `describe` gave, for any primitive but `steps_p`.
        arrays: the rule's arrays.
        backend: the name whose operations it is written in.
    """

    def __init__(self, work: Any, arrays: Sequence[Any], backend: str):
        if not isinstance(backend, str) or backend not in registry.added_backends():
            raise ValueError(
                f"backend must be a name that register_lowering has added, got {backend!r}."
            )
        self._backend, self._nest = backend, nest_of(work, arrays)
        written = types.all_split(self._nest.written)
        self._written, self._operands = len(written), Operands(written + types.all_split(arrays))
        # The array, the flat index and the value of each store.
        self._stores: list[tuple[int, Node, Node]] = []
        if 0 not in self.shape:
            self._scalarize(self._traced(arrays))
        self._check_sizes()

    @property
    def shape(self) -> tuple[int, ...]:
        """The box of cells. It may have no axes, and then has one cell, or be empty."""
        return self._nest.shape

    @property
    def order(self) -> tuple[int, ...]:
        """For each axis, 1 or -1 if it must be visited forwards or backwards, and otherwise 0.

        Cells that differ along an axis with 0 never meet. Others go in row-major order.
        """
        return self._nest.order

    @property
    def arrays(self) -> list[Any]:
        """The JAX arrays that loads and stores refer to by number."""
        return list(self._operands)

    @property
    def written(self) -> int:
        """How many of the first `arrays` it stores to. It may load from those too."""
        return self._written

    def emit(self, emitter: Emitter, cell: Sequence[Any]) -> None:
        """Has `emitter` write the code of a cell, given as its int32 value for each axis."""
        if len(cell) != len(self.shape):
            raise ValueError(f"cell must have a value for each axis of {self.shape}, got {cell!r}.")

        def given(node: Node) -> Any:
            if (label := node.params["label"]) is ACTIVE:
                return emitter.constant(np.True_)
            if not isinstance(label, _Element):
                return cell[label]
            return emitter.load(label.array, emitter.constant(np.int32(label.offset)))

        walk = Walk(self._backend, _ByNumber(emitter), given)
        found = [(array, *walk.values(nodes)) for array, *nodes in self._stores]
        for store in found:
            emitter.store(*store)

    def finish(self, written: Sequence[Any]) -> list[Any]:
        """The rule's results, given the written arrays as they are after the last cell."""
        if len(written) != self._written:
            raise ValueError(f"written must have {self._written} arrays, got {len(written)}.")
        return self._nest.finish(types.all_joined(written, self._nest.written))

    def _traced(self, arrays: Sequence[Any]) -> jaxprs.Jaxpr:
        """From the cell and the arrays' parts: where each block begins, and then their parts."""
        nest = self._nest

        def at(cell: list[Any], written: list[Any], arrays: list[Any]) -> list[Any]:
            indices, blocks = zip(*nest.at(cell, written, arrays))
            starts = [
                sum((i * step for i, step in zip(index, steps_of(x.shape))), jnp.int32(0))
                for index, x in zip(indices, written)
            ]
            return [*types.repeated(starts, written), *blocks]

        self._check_sizes()
        cell = [jax.ShapeDtypeStruct((), np.int32)] * len(self.shape)
        with compat.ignoring_varying_axes():
            jaxpr = jaxprs.trace(
                at, cell, *(list(map(jax.typeof, x)) for x in (nest.written, arrays))
            )
        if jaxpr.effects:
            raise Unsupported("it has effects or collectives")
        inputs, outputs = graph.as_graph(jaxpr)
        return code.of_jaxpr(jaxpr) if code.is_needed([*inputs, *outputs]) else jaxpr

    def _scalarize(self, jaxpr: jaxprs.Jaxpr) -> None:
        plain = Scalarizer.for_backend(self._backend)
        p, rank = plain.program, len(self.shape)
        address = lambda value, k: p.input(
            _Element(self._operands.number(value), k), value.aval.dtype
        )

        def leaf(value: Value) -> Any:
            if value.label < rank:
                return from_list([p.input(value.label, np.int32)], ())
            check_aval(value.aval, math.inf)
            whole = Value(value.aval, label=value.label - rank)
            # With a start, it is not taken for an array that XLA could work on beforehand.
            start = p.constant(0, np.int32) if whole.label < self._written else None
            return Table(whole, value.aval.shape, start)

        found = plain.sharing(address).graph(graph.as_graph(jaxpr)[1], leaf)
        for array, (start, block) in enumerate(zip(*jaxprs.split(found, self._written))):
            for k, node in enumerate(block.flat):
                index = p.apply("add", start.item(), p.constant(k, np.int32))
                self._stores.append((array, index, node))

    def _check_sizes(self) -> None:
        if (size := max((x.size for x in self._operands), default=0)) > _MOST_ELEMENTS:
            raise Unsupported(f"an array has {size} elements, and the limit is {_MOST_ELEMENTS}")


class _ByNumber:
    """An emitter that is told the number of a look-up's array, in place of its label."""

    def __init__(self, emitter: Emitter):
        self.constant, self.apply, self.loop = emitter.constant, emitter.apply, emitter.loop
        self.load = lambda first, index: emitter.load(first.array, index)
