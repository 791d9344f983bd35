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
from jaxstencil.lowering.llvm.wavefront.layout import Geometry
from jaxstencil.lowering.llvm.wavefront.tile import Box, Cell, Tile


def index_by_slice(geometry: Geometry, cells: Any) -> list[Any]:
    """The arrays of a `PointIndex`. Points at the same cell keep their order."""
    per_slice = math.prod(geometry.shape[axis] for axis in geometry.inner)
    order = jnp.argsort(cells, stable=True)
    firsts = jnp.arange(math.prod(geometry.shape) // per_slice + 1, dtype=cells.dtype) * per_slice
    return [jnp.searchsorted(cells[order], firsts), cells[order], order]


@dataclasses.dataclass(frozen=True)
class PointIndex:
    """Slice `s` holds the points numbered `numbers[starts[s] : starts[s + 1]]`, at `cells`."""

    starts: Memory
    cells: Memory
    numbers: Memory

    @contextlib.contextmanager
    def each(
        self, tile: Tile, memory: Memory, where: Cell, box: Box
    ) -> Iterator[tuple[Int, Memory]]:
        """Loop over the points of a slice that are in `box`: their numbers and their places."""
        code, geometry = tile.code, tile.layout.geometry
        number = code.int(0)
        for axis in sorted(where):
            number = number * geometry.shape[axis] + tile.in_grid(axis, where[axis])
        sizes = [geometry.shape[axis] for axis in geometry.inner]
        with contextlib.ExitStack() as loops:
            ends = (self.starts + number).load_index(), (self.starts + number + 1).load_index()
            k = loops.enter_context(code.loop(*ends))
            place = code.unravel((self.cells + k).load_index() % math.prod(sizes), sizes)
            for axis, index, size in zip(geometry.inner, place, sizes):
                # A tile that overlaps itself round a periodic axis holds a point more than once.
                start, stop = box[axis]
                copy = loops.enter_context(
                    code.loop(start + (index - start).modulo(size), stop, size)
                )
                memory = tile.at(memory, {axis: copy})
            yield (self.numbers + k).load_index(), memory


def write(op: str, target: Memory, source: Memory) -> None:
    value = source.load_scalar()
    target.store_scalar(value if op == "set" else target.combined(op, target.load_scalar(), value))
