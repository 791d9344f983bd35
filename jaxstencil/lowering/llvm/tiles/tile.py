"""One tile in generated code: where its buffers lie, and the loops over their rows."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.tiles.layout import Buffer, Layout, Reach


@dataclasses.dataclass(frozen=True)
class Tile:
    """It has `cells` cells along each axis, from `first` on."""

    layout: Layout
    scratch: Memory
    given: Mapping[int, Memory]
    results: Sequence[Memory]
    first: Mapping[int, Int]
    cells: Mapping[int, Int]

    @property
    def code(self) -> Code:
        return self.scratch.code

    def start(self, axis: int, reach: Reach) -> Int:
        return self.first[axis] * reach.scale + reach.low

    def memory(self, buffer: Buffer, row: Mapping[int, Any]) -> Memory:
        memory = (self.scratch + buffer.start).viewed_as(buffer.dtype)
        for axis, step in buffer.steps.items():
            index = self.code.int(row[axis])
            memory += (index.modulo(buffer.ring) if axis == self.layout.down else index) * step
        return memory

    @contextlib.contextmanager
    def rows(
        self, reaches: Mapping[int, Reach], top: Int | None, together: int = 1
    ) -> Iterator[dict[int, Int]]:
        """Loops over every axis but that of the vectors, counting from 0. Down the tile, it takes
        the rows that are new to the step from `top`. Some taken `together` may be spare."""
        layout, index = self.layout, {}
        with contextlib.ExitStack() as loops:
            for axis, reach in reaches.items():
                start, stop, step = 0, reach.count(self.cells[axis]), 1
                if axis == layout.down:
                    start, step = reach.count(top), together
                    stop = stop.min(start + layout.step * reach.scale)
                    start = start.max(start % step)
                if axis != layout.axis:
                    index[axis] = loops.enter_context(self.code.loop(start, stop, step))
            yield index
