"""Each task's code: for each of its tiles, the steps that take every stage down it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._ir.kernel import Point
from jaxstencil._ir.program import Node
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.invariants import Invariants
from jaxstencil.lowering.llvm.native import Task
from jaxstencil.lowering.llvm.one_pass.results import Results
from jaxstencil.lowering.llvm.tiles import copies, vectors
from jaxstencil.lowering.llvm.tiles.chain import Chain, Stage
from jaxstencil.lowering.llvm.tiles.layout import Buffer, Layout
from jaxstencil.lowering.llvm.tiles.tile import Tile


def run(chain: Chain, layout: Layout) -> list[Any]:
    registry.note(layout)
    is_whole = lambda label: isinstance(label, Point) and not label.read.spans
    invariants = {
        stage: Invariants.of(stage.scalar.writes + stage.scalar.interior_writes, is_whole)
        for stage in layout.regions
    }
    scratch_bytes = round_up(sum(x.scratch_bytes for x in invariants.values()), 64)
    kernel, plan = chain.stages[-1].kernel, layout.plan

    def emit_task(task: Task) -> None:
        code, given = task.code, dict(zip(chain.given, task.operands))
        # Otherwise LLVM spills vectors to slots that straddle cache lines.
        code.function.attributes.alignstack = 64
        known, scratch = {}, task.scratch + layout.scratch_bytes
        for stage, each in invariants.items():
            operands = [given.get(i) for i in stage.operands]
            each.store(scratch, lambda x, at=operands: at[x.read.operand] + x.element)  # type: ignore[misc]
            known[stage] = each.loads(scratch, layout.lanes[stage])
            scratch += each.scratch_bytes
        results = Results(task, kernel, plan, scratch)
        with code.loop(*task.share(math.prod(layout.counts.values()), plan.tasks)) as number:
            place = zip(layout.shape, code.unravel(number, list(layout.counts.values())))
            first = {axis: index * layout.tile[axis] for axis, index in place}
            cells = {a: (layout.shape[a] - i).min(layout.tile[a]) for a, i in first.items()}
            _go_down(Tile(layout, task.scratch, given, task.results, first, cells), known, results)

    arrays = [chain.arrays[i] for i in chain.given]
    return Results.call(emit_task, kernel, plan, arrays, layout.scratch_bytes + scratch_bytes)


def _go_down(tile: Tile, known: Mapping[Stage, Mapping[Node, Any]], results: Results) -> None:
    layout, copied = tile.layout, set[Buffer]()

    def copy(buffers: Iterable[Buffer], top: Int | None) -> None:
        for buffer in buffers:
            if buffer.rules is not None and buffer not in copied:
                copied.add(buffer)
                copies.copy(tile, buffer, top)

    def step(top: Int | None) -> None:
        for stage in layout.regions:
            copy(layout.buffers_read(stage), top)
            is_last = stage is layout.chain.stages[-1]
            vectors.compute(tile, stage, top, known[stage], results if is_last else None)

    if layout.down < 0:
        return step(None)
    copy([x for x in layout.copies if layout.down not in x.reaches], None)
    regions = [*layout.regions.values(), *(x.reaches for x in layout.copies)]
    reaches = [region[layout.down] for region in regions if layout.down in region]
    lead = round_up(max(ceil_div(x.high - x.low, x.scale) for x in reaches), layout.step)
    with tile.code.loop(-lead, tile.cells[layout.down], layout.step) as top:
        step(top)
