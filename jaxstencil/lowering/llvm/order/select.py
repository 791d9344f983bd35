"""Order statistics of large windows, each from that of the window before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.order.histograms import Histograms
from jaxstencil.lowering.llvm.order.places import Places
from jaxstencil.lowering.llvm.order.tile import Geometry, Tile


def select(keys: Any, footprint: Footprint, ranks: Sequence[Any], as_indices: bool) -> list[Any]:
    if keys.size >= 2**31:
        raise Unsupported("it takes order statistics of large windows of 2**31 values or more")
    geometry = Geometry(keys.shape, keys.dtype, footprint)
    method = (
        Histograms(geometry)
        if not as_indices and Histograms.suit(geometry)
        else Places(geometry, as_indices)
    )
    counts = [ceil_div(size, side) for size, side in zip(geometry.cells, method.tile)]
    tasks = native.task_count(256 * math.prod(geometry.cells) + 64 * keys.size, math.prod(counts))
    registry.note(f"order statistics of {footprint}, by {method} in tiles of {tuple(method.tile)}")

    def emit_task(task: native.Task) -> None:
        code, given = task.code, iter(task.operands[len(method.tables) + 1 :])
        wanted = [rank if isinstance(rank, int) else next(given) for rank in ranks]
        with code.loop(*task.share(math.prod(counts), tasks)) as number:
            first = [i * side for i, side in zip(code.unravel(number, counts), method.tile)]
            cells = [(n - i).min(side) for n, i, side in zip(geometry.cells, first, method.tile)]
            tile = Tile(geometry, task.operands[0], wanted, task.results, first, cells)
            method.emit(tile, task.scratch, task.operands[1:])

    result = jax.ShapeDtypeStruct(tuple(geometry.cells), np.int32 if as_indices else keys.dtype)
    operands = [keys, *method.tables, *(rank for rank in ranks if not isinstance(rank, int))]
    return native.call(
        emit_task, operands, [result] * len(ranks), tasks=tasks, scratch_bytes=method.scratch_bytes
    )
