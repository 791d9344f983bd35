"""One pass of a stencil over its domain, a tile to a program.

The body is emitted twice. Interior tiles have plain loads and no boundary arithmetic. The border
version is right for any tile. Each tap is a load of its own, and the L1 cache serves the overlap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.stencil import points_of, scalarize_kernel
from jaxstencil._compiler.windows.passes import one_by_one
from jaxstencil._compiler.windows.split import in_passes
from jaxstencil._ir.kernel import Kernel, Tap
from jaxstencil._ir.program import Counter, Node, Place
from jaxstencil.lowering import registry
from jaxstencil.lowering.storage import on_plain_kernel
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size, emit
from jaxstencil.lowering.triton.memory import all_of
from jaxstencil.lowering.triton.source import Value
from jaxstencil.lowering.triton.tile import Tile, partial_sums
from jaxstencil.lowering.triton.tiling import Tiling, schedule
from jaxstencil.lowering.xla import order, rounding

# Loads and stores in one version of the body. Triton takes a second for 80, and a minute for 400.
_MOST_UNROLLED = 32
_MOST_EMITTED_TWICE = 128
_MOST_ACCESSES = 640


@on_plain_kernel
def lower(*arrays: Any, kernel: Kernel, interpret: bool) -> list[Any]:
    run = one_by_one(functools.partial(_one_pass, interpret=interpret))
    with registry.notes_without_repeats():
        return in_passes(kernel, arrays, run, order.select, registry.note, has_loops=True)


def _one_pass(kernel: Kernel, arrays: Sequence[Any], *, interpret: bool) -> list[Any]:
    scalar = scalarize_kernel(kernel, arrays, "triton", _MOST_UNROLLED)
    check_size(scalar.writes)
    arrays = [*arrays, *scalar.shared]
    taps = [point.read for point in points_of(scalar.writes) if isinstance(point.read, Tap)]
    accesses = len(taps) + len(scalar.writes)
    if accesses > _MOST_ACCESSES:
        raise Unsupported(
            f"it unrolls to {accesses} loads and stores, and the limit is {_MOST_ACCESSES}"
        )
    tiling = schedule(kernel, arrays, scalar.writes, taps)
    registry.note(tiling)
    inner = [
        range(ceil_div(low, n), high // n) for (low, high), n in zip(scalar.interior, tiling.tile)
    ]
    has_interior = all(inner) and accesses <= _MOST_EMITTED_TWICE

    def emit_block(block: launch.Block) -> None:
        code = block.code
        place = code.unravel(block.index, tiling.counts)

        def emit_tile(is_interior: bool) -> None:
            tile = Tile(block, kernel, arrays, tiling, place, is_interior)
            _emit_writes(tile, scalar.interior_writes if is_interior else scalar.writes)

        if not has_interior or (is_inner := _is_among(place, inner, tiling)) is None:
            emit_tile(has_interior)
            return
        with code.when(is_inner):
            emit_tile(True)
        with code.otherwise():
            emit_tile(False)

    results = launch.call(
        emit_block,
        arrays,
        [partial_sums(kernel, tiling, i) for i in range(len(kernel.body))],
        name="stencil",
        programs=math.prod(tiling.counts),
        interpret=interpret,
        warps=tiling.warps,
        largest_index=kernel.largest_index,
        fuses_products=not rounding.compared(kernel.body, rounding.TESTS),
    )
    return [
        x.sum(axes, dtype=x.dtype) if axes else x for x, axes in zip(results, kernel.summed_axes)
    ]


def _is_among(place: Sequence[Value], ranges: Sequence[range], tiling: Tiling) -> Value | None:
    return all_of(
        *(i >= each.start for i, each in zip(place, ranges) if each.start > 0),
        *(i < each.stop for i, each, n in zip(place, ranges, tiling.counts) if each.stop < n),
    )


def _emit_writes(tile: Tile, writes: Sequence[Node]) -> None:
    code, counts = tile.block.code, dict[Counter, Value]()

    def number(place: Place) -> Any:
        table = lambda: tile.block.operands[len(tile.kernel.extensions)]
        return place.at(counts, lambda entry: code.index((table() + entry).load()))

    def load(node: Node) -> Value:
        if isinstance(label := node.params["label"], Place):
            return code.cast(number(label), np.int32)
        return tile.read(label.read, list(map(number, label.places)))

    def write(node: Node, value: Value) -> None:
        tile.write(node.params["result"], number(node.params["label"]), value)

    shape, active = [math.prod(tile.tiling.tile)], tile.exists(range(len(tile.place)))
    address = lambda point: tile.block.operands[point.read.operand]
    emit(code, shape, writes, load, active=active, write=write, counts=counts, address=address)
