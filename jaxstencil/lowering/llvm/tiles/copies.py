"""Brings the rows that a tile reads from their arrays, with the boundary rules applied."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from jaxstencil._base.sizes import steps_of
from jaxstencil.lowering.llvm.boundary import both, has_source, source_index
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.tiles.chain import Stage
from jaxstencil.lowering.llvm.tiles.layout import Buffer, Layout
from jaxstencil.lowering.llvm.tiles.tile import Tile


def copy(tile: Tile, buffer: Buffer, top: Int | None) -> None:
    assert buffer.rules is not None
    code, axis = tile.code, tile.layout.axis
    shape = tile.layout.chain.arrays[buffer.array].shape
    places = dict(zip(buffer.reaches, _places(buffer, tile.layout)))
    with code.loop(0, buffer.planes) as plane, tile.rows(buffer.reaches, top) as row:
        source, present = tile.given[buffer.array] + plane, None
        for other, index in row.items():
            k, index = places[other], tile.start(other, buffer.reaches[other]) + index
            present = both(present, has_source(index, shape[k], buffer.rules[k], (-1, shape[k])))
            source += source_index(index, shape[k], buffer.rules[k]) * math.prod(shape[k + 1 :])
        target = tile.memory(buffer, row) + plane * buffer.plane
        if axis not in places:
            target.store(source.load(1, present))
            return
        reach, k = buffer.reaches[axis], places[axis]
        line = _Line(
            source, shape[k], buffer.rules[k], tile.layout.channels, math.prod(shape[k + 1 :])
        )
        line.copy(target, tile.start(axis, reach), reach.count(tile.cells[axis]), present)


def fetch_ahead(
    tile: Tile, stage: Stage, cell: Mapping[int, Int], element: Int, together: int
) -> None:
    """What the next step will copy and write, so that memory is busy while a stage computes."""
    layout, chain = tile.layout, tile.layout.chain
    if layout.down < 0:
        return
    last, ahead = chain.stages[-1], layout.step - layout.regions[stage][layout.down].high
    streams = [
        (tile.given[x.array], chain.arrays[x.array].shape, x.reaches[layout.down].high)
        for x in layout.copies
        if [(a, reach.scale) for a, reach in x.reaches.items()] == [(a, 1) for a in layout.shape]
    ]
    streams += [(x, aval.shape, 0) for x, aval in zip(tile.results, last.kernel.results)]
    for memory, shape, high in streams:
        steps = steps_of(shape)
        if len(shape) == len(last.kernel.shape) and steps[layout.axis] == layout.channels:
            memory += sum(index * steps[a] for a, index in cell.items()) + element
            for k in range(together):
                (memory + (ahead + high + k) * steps[layout.down]).prefetch()


def _places(buffer: Buffer, layout: Layout) -> list[int]:
    """For each axis that a buffer has, which axis of its array that is."""
    tap = next(tap for (_, tap), each in layout.reads.items() if each is buffer)
    return [k for k, span in enumerate(tap.spans) if span.axis in buffer.reaches]


@dataclasses.dataclass(frozen=True)
class _Line:
    """`size` cells of an array, `step` elements apart. Each has `channels` evenly spaced ones."""

    memory: Memory
    size: int
    rules: tuple[str, str]
    channels: int
    step: int

    def copy(self, target: Memory, first: Int, count: Int, present: Int | None) -> None:
        code, cell_bytes = target.code, self.channels * target.dtype.itemsize
        start = (0 - first).max(0).min(count)
        stop = (self.size - first).max(start).min(count)
        if present is not None:
            start, stop = start.where(present, count), stop.where(present, count)
        if self.step == self.channels:
            source = self.memory + (first + start) * self.step
            code.copy_bytes(
                (target + start * self.channels).pointer,
                source.pointer,
                (stop - start) * cell_bytes,
            )
        else:
            with code.loop(start, stop) as k:
                self._copy_cell(target, k, first + k)
        for rule, (begin, end) in zip(self.rules, [(code.int(0), start), (stop, count)]):
            is_copied = None if rule == "zero" else (begin < end if present is None else present)
            if is_copied is not None:
                with code.when(is_copied), code.loop(begin, end) as k:
                    self._copy_cell(target, k, source_index(first + k, self.size, (rule, rule)))
            with code.when(begin < end if is_copied is None else ~is_copied & (begin < end)):
                code.zero_bytes(
                    (target + begin * self.channels).pointer, (end - begin) * cell_bytes
                )

    def _copy_cell(self, target: Memory, k: Int, index: Int) -> None:
        with target.code.loop(0, self.channels) as channel:
            source = self.memory + (index * self.step + channel * (self.step // self.channels))
            (target + (k * self.channels + channel)).store_scalar(source.load_scalar())
