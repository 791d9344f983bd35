"""Sums and extremes along axes of the grid. Each tile has its own, which XLA then combines."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxstencil._compiler.lift.arithmetic import reduced
from jaxstencil._compiler.scalar.array_ops import combine
from jaxstencil._ir.index import Indices
from jaxstencil._ir.pipeline import Reading
from jaxstencil._ir.program import Program
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.emit import emit
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.layout import Layout
from jaxstencil.lowering.llvm.wavefront.tile import Cell, Tile

_SINGLE, _DOUBLE = np.dtype("f4"), np.dtype("f8")


def table_shape(layout: Layout, reading: Reading) -> tuple[int, ...]:
    """The array's, with a tile for each cell on the reduced axes, and then the parts of a sum."""
    indices, shape = next(iter(reading.array.fields)), list(reading.array.shape)
    for dim in reading.axes:
        if (axis := indices[dim].axis) is not None:
            shape[dim] = layout.counts[axis]
    return *shape, 1 + _is_widened(layout, reading)


def start(layout: Layout, reading: Reading, rows: int) -> Any:
    return jnp.full((rows, *table_shape(layout, reading)), _identity(reading), reading.array.dtype)


def finish(reading: Reading, table: Any) -> Any:
    assert reading.op is not None
    return reduced(reading.op, table, [*(1 + dim for dim in reading.axes), table.ndim - 1])


def accumulate(
    tile: Tile, reading: Reading, indices: Indices, memory: Memory, where: Cell, table: Memory
) -> None:
    """Take in the tile's own cells of a slice of one plane."""
    code, layout, geometry = tile.code, tile.layout, tile.layout.geometry
    box, shape = tile.own(reading.array.box), table_shape(layout, reading)
    along = reading.array.dimension(geometry.last)
    with tile.rows(box, where) as cell:
        row, target = tile.at(memory, cell), table
        for dim, index in enumerate(indices):
            place: Int | int = index.offset
            if index.axis is not None:
                place = (
                    tile.numbers[index.axis]
                    if dim in reading.axes
                    else cell.get(index.axis, 0) + place
                )
            target += place * math.prod(shape[dim + 1 :])
        if along in reading.axes:
            return _reduce_row(tile, reading, row, *box[geometry.last], target)
        lanes, step = geometry.lanes, math.prod(shape[along + 1 :])
        with code.loop(*box[geometry.last], lanes) as x:
            mask, totals = (
                code.lanes_between(None, box[geometry.last][1] - x, lanes),
                target + x * step,
            )
            pair = totals.load(lanes, mask, step), (row + x).load(lanes, mask)
            totals.store(_merger(code, reading, row.dtype)(*pair), mask, step)


def _reduce_row(
    tile: Tile, reading: Reading, row: Memory, start: Int, stop: Int, target: Memory
) -> None:
    code, lanes, is_wide = tile.code, tile.layout.geometry.lanes, _is_widened(tile.layout, reading)
    merge = _merger(code, reading, _DOUBLE if is_wide else row.dtype)
    widened = lambda x: (
        code.fpext(x, ir.VectorType(ir.DoubleType(), x.type.count)) if is_wide else x
    )
    identity = code.constant(_identity(reading), row.dtype, lanes)
    totals = code.variable(widened(identity))
    last = stop - ((stop - start).max(0) & (lanes - 1))
    with code.loop(start, last, lanes) as x:
        totals.set(merge(totals.get(), widened((row + x).load(lanes))))
    rest = (row + last).load(
        lanes, code.lanes_between(None, stop - last, lanes), otherwise=identity
    )
    total = code.fold_lanes(merge, merge(totals.get(), widened(rest)))
    for part in range(1 + is_wide):
        total = merge(total, widened((target + part).load(1)))
    if not is_wide:
        return target.store(total)
    high = code.fptrunc(total, ir.VectorType(ir.FloatType(), 1))
    low = code.fptrunc(code.fsub(total, widened(high)), high.type)
    infinity = code.constant(np.inf, _SINGLE, 1)
    is_finite = code.fcmp_ordered("<", code.intrinsic("fabs", low), infinity)
    target.store(high)
    (target + 1).store(code.select(is_finite, low, high.type(None)))


def _is_widened(layout: Layout, reading: Reading) -> bool:
    """A long run of f32 additions drifts, so a row is summed in f64, and kept as two parts."""
    is_along_rows = reading.array.dimension(layout.geometry.last) in reading.axes
    return reading.op == "add" and reading.array.dtype == _SINGLE and is_along_rows


def _identity(reading: Reading) -> Any:
    assert reading.op is not None
    return combine(Program(), reading.op, [], reading.array.dtype).constant


def _merger(code: Code, reading: Reading, dtype: np.dtype) -> Callable[..., Any]:
    assert reading.op is not None
    program = Program()
    node = combine(program, reading.op, [program.input(k, dtype) for k in (0, 1)], dtype)
    return lambda *pair: emit(code, pair[0].type.count, [node], lambda x: pair[x.params["label"]])[
        0
    ]
