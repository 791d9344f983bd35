"""One pass of a stencil over its domain, a tile to a program.

The body is emitted twice. Interior tiles have plain loads and no boundary arithmetic. The border
version is right for any tile. Each tap is a load of its own, and the L1 cache serves the overlap.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.stencil import points_of, scalarize_kernel
from jaxstencil._ir.kernel import Kernel, Point, Tap, Within
from jaxstencil._ir.kernel_view import on_kernel
from jaxstencil._ir.program import Node, Program, labels
from jaxstencil.lowering import registry
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size, emit
from jaxstencil.lowering.triton.memory import Memory, all_of
from jaxstencil.lowering.triton.reroll import (
    Column,
    Fixed,
    Loop,
    Reduction,
    Terms,
    every_node,
    rerolled,
)
from jaxstencil.lowering.triton.source import Value
from jaxstencil.lowering.triton.tile import Tile, numbers_of, partial_sums
from jaxstencil.lowering.triton.tiling import Tiling, schedule

# Loads and stores in one version of the body. Triton takes a second for 80, and a minute for 400.
_MOST_UNROLLED = 64
_MOST_EMITTED_TWICE = 128
_MOST_ACCESSES = 640


@on_kernel
def lower(*arrays: Any, kernel: Kernel, interpret: bool) -> list[Any]:
    scalar = scalarize_kernel(kernel, arrays, "triton")
    border = _Body.of(scalar.scalarizer.program, scalar.results)
    check_size(border.nodes)
    if border.accesses > _MOST_ACCESSES:
        raise Unsupported(
            f"it unrolls to {border.accesses} loads and stores, and the limit is {_MOST_ACCESSES}"
        )
    interior = _Body.of(scalar.scalarizer.program, scalar.interior_results)
    tiling = schedule(kernel, arrays, border.nodes, border.taps)
    registry.note(tiling)
    inner = [
        range(ceil_div(low, n), high // n) for (low, high), n in zip(scalar.interior, tiling.tile)
    ]
    has_interior = all(inner) and border.accesses <= _MOST_EMITTED_TWICE
    largest = _largest_index(kernel)
    tables = border.tables() | (interior.tables() if has_interior else {})
    if largest >= 2**31 and tables and not jax.config.jax_enable_x64:
        raise Unsupported("a large window on an axis of 2**31 cells needs jax_enable_x64")

    def emit_block(block: launch.Block) -> None:
        code, memories = block.code, dict(zip(tables, block.operands[len(arrays) :]))
        place = code.unravel(block.index, tiling.counts)

        def emit_tile(is_interior: bool) -> None:
            tile = Tile(block, kernel, arrays, tiling, place, is_interior)
            _Emitter(tile, memories).results(interior if is_interior else border)

        if not has_interior or (is_inner := _is_among(place, inner, tiling)) is None:
            emit_tile(has_interior)
            return
        with code.when(is_inner):
            emit_tile(True)
        with code.otherwise():
            emit_tile(False)

    results = launch.call(
        emit_block,
        [*arrays, *map(jnp.asarray, tables.values())],
        [partial_sums(kernel, tiling, i) for i in range(len(kernel.body))],
        name="stencil",
        programs=math.prod(tiling.counts),
        interpret=interpret,
        warps=tiling.warps,
        largest_index=largest,
    )
    return [
        x.sum(axes, dtype=x.dtype) if axes else x for x, axes in zip(results, kernel.summed_axes)
    ]


def _largest_index(kernel: Kernel) -> int:
    ends = [end for read in kernel.reads for s in read.spans for end in s.touched(kernel.shape)]
    ends += [end for r in kernel.reads if isinstance(r, Within) for end in (r.low, r.high)]
    return max(map(abs, [0, *ends, *kernel.shape]))


def _is_among(place: Sequence[Value], ranges: Sequence[range], tiling: Tiling) -> Value | None:
    return all_of(
        *(i >= each.start for i, each in zip(place, ranges) if each.start > 0),
        *(i < each.stop for i, each, n in zip(place, ranges, tiling.counts) if each.stop < n),
    )


@dataclasses.dataclass(frozen=True)
class _Body:
    """The elements of each result."""

    results: list[Terms]

    @classmethod
    def of(cls, program: Program, results: Sequence[Sequence[Node]]) -> _Body:
        points = points_of(node for result in results for node in result)
        if sum(isinstance(p.read, Tap) for p in points) + sum(map(len, results)) > _MOST_UNROLLED:
            return cls(rerolled(program, results))
        return cls([Terms(dict(enumerate(result)), []) for result in results])

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return every_node([node for result in self.results for node in result.nodes])

    @property
    def taps(self) -> list[Tap]:
        """One for each load."""
        leaves = [
            label.entries[0].params.get("label") if isinstance(label, Column) else label
            for label in labels(self.nodes)
        ]
        return [x.read for x in leaves if isinstance(x, Point) and isinstance(x.read, Tap)]

    @property
    def accesses(self) -> int:
        return len(self.taps) + sum(len(result.nodes) for result in self.results)

    def tables(self) -> dict[Column | Loop, np.ndarray]:
        """What loops look up, with a row for each trip."""
        loops = [loop for result in self.results for loop in result.loops]
        columns = [label for label in labels(self.nodes) if isinstance(label, Column)]
        return {
            **{loop: np.array(loop.members, np.int32) for loop in loops},
            **{column: _table(column) for column in columns},
        }


def _table(column: Column) -> np.ndarray:
    if column.entries[0].op == "constant":
        return np.array([node.constant for node in column.entries])
    return np.array([numbers_of(node.params["label"]) for node in column.entries])


@dataclasses.dataclass(frozen=True)
class _Emitter:
    tile: Tile
    tables: dict[Column | Loop, Memory]
    _inputs: dict[Node, Value] = dataclasses.field(default_factory=dict)

    def results(self, body: _Body) -> None:
        single = [(i, k) for i, result in enumerate(body.results) for k in result.single]
        nodes = [body.results[i].single[k] for i, k in single]
        self._emit(nodes, self._input, lambda n, value: self.tile.write(*single[n], value))
        for i, result in enumerate(body.results):
            for loop in result.loops:
                term = self._terms(loop)
                with self.tile.block.code.loop(0, len(loop.members)) as trip:
                    element = self.tile.block.code.index((self.tables[loop] + trip).load())
                    self.tile.write(i, element, term(trip))

    def _emit(self, nodes: Sequence[Node], load: Any, consume: Any = None) -> list[Value]:
        tile = self.tile
        shape, active = [math.prod(tile.tiling.tile)], tile.exists(range(len(tile.place)))
        return emit(tile.block.code, shape, nodes, load, active=active, consume=consume)

    def _input(self, node: Node) -> Value:
        if node not in self._inputs:
            label = node.params["label"]
            is_loop = isinstance(label, Reduction)
            value = self._reduce(label) if is_loop else self.tile.read([label], numbers_of(label))
            self._inputs[node] = value
        return self._inputs[node]

    def _reduce(self, reduction: Reduction) -> Value:
        code, term = self.tile.block.code, self._terms(reduction.loop)
        total = code.variable(term(0), [math.prod(self.tile.tiling.tile)])
        with code.loop(1, len(reduction.loop.members)) as trip:
            pair = total.get(), term(trip)
            total.set(self._emit([reduction.combined], lambda x: pair[x.params["label"]])[0])
        return total.get()

    def _terms(self, loop: Loop) -> Callable[[Any], Value]:
        """Emit what comes before a loop, and return the function that emits a trip."""
        fixed = [label for label in labels([loop.template]) if isinstance(label, Fixed)]
        known = dict(zip(fixed, self._emit([label.node for label in fixed], self._input)))

        def term(trip: Any) -> Value:
            def load(node: Node) -> Value:
                label = node.params["label"]
                return known[label] if isinstance(label, Fixed) else self._entry(label, trip)

            return self._emit([loop.template], load)[0]

        return term

    def _entry(self, column: Column, trip: Any) -> Value:
        memory, table = self.tables[column], _table(column)
        if table.ndim == 1:
            return (memory + trip).load()
        row = memory + trip * table.shape[1]
        numbers = [
            self.tile.block.code.index((row + k).load()) if np.ptp(each) else int(each[0])
            for k, each in enumerate(table.T)
        ]
        return self.tile.read([node.params["label"] for node in column.entries], numbers)
