"""Sources and readings that touch a few cells of a slice."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront.geometry import Geometry
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile


def index_by_row(geometry: Geometry, cells: Any) -> list[Any]:
    """The arrays of a `PointIndex`. Points at the same cell keep their order."""
    *others, length = geometry.shape
    order = jnp.argsort(cells, stable=True)
    firsts = jnp.arange(math.prod(others) + 1, dtype=cells.dtype) * length
    return [jnp.searchsorted(cells[order], firsts), cells[order] % length, order]


@dataclasses.dataclass(frozen=True)
class PointIndex:
    """Row `r` holds the points numbered `numbers[starts[r] : starts[r + 1]]`, at `columns`."""

    starts: Memory
    columns: Memory
    numbers: Memory

    @contextlib.contextmanager
    def each(
        self, tile: Tile, memory: Memory, where: Cell, box: Box
    ) -> Iterator[tuple[Int, Memory]]:
        """Loop over the points of a slice that are in `box`: their numbers and their places."""
        code, geometry = tile.code, tile.layout.geometry
        (start, stop), size = box[geometry.last], geometry.shape[-1]
        with tile.rows(box, where) as index:
            row = code.int(0)
            for axis in sorted(index):
                row = row * geometry.shape[axis] + tile.in_grid(axis, index[axis])
            with code.loop(*((self.starts + row + k).load_index() for k in (0, 1))) as k:
                # A tile that overlaps itself round a periodic axis holds a point more than once.
                first = start + ((self.columns + k).load_index() - start).modulo(size)
                with code.loop(first, stop, size) as x:
                    yield (self.numbers + k).load_index(), tile.at(memory, index) + x


def write(op: str, target: Memory, source: Memory) -> None:
    value = source.load_scalar()
    target.store_scalar(value if op == "set" else target.combined(op, target.load_scalar(), value))
