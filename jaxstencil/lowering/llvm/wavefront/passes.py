"""Runs every pass of a loop in one native call.

Workers draw tickets, each for one tile of one pass, and wait until the passes before it are done.
Those tickets were all drawn earlier, by threads that are running, so any number of threads will do.
The results and some spare arrays take turns to hold the state, so that it ends in the results.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import Reading
from jaxstencil.lowering.llvm import host, native
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.wavefront import reductions, sparse
from jaxstencil.lowering.llvm.wavefront.layout import Layout
from jaxstencil.lowering.llvm.wavefront.schedule import Schedule
from jaxstencil.lowering.llvm.wavefront.sweep import Arrays, Sweep
from jaxstencil.lowering.llvm.wavefront.tile import Tile

# Two 64-bit counters, a cache line apart: the tickets that are drawn, and those that are done.
_COUNTER_WORDS, _DONE = 32, 8
# So many updates of a cell take some milliseconds, beside which a change of thread costs nothing.
_BRIEF_UPDATES = 1 << 25


def run(
    plan: Schedule,
    count: Any,
    fields: Sequence[Any],
    operands: Sequence[Any],
    loop: Loop,
) -> tuple[list[Any], list[Any]]:
    """The last fields, and a row of each reading for every step. A `count` of None runs all."""
    layout, geometry, rows = plan.layout, plan.layout.geometry, loop.length or 0
    pipeline, spared = geometry.pipeline, plan.spared
    points = [source.points for field in pipeline.homes for source in field.sources]
    points += [each for reading in plan.tabled for each in reading.points]
    indexes = {p: sparse.index_by_row(geometry, operands[p.cells.index]) for p in points}
    tables = [_table(layout, reading, rows) for reading in plan.tabled]
    filled = [k for k, reading in enumerate(plan.tabled) if not reading.is_whole]
    initial = [*(tables[k] for k in filled), jnp.zeros(_COUNTER_WORDS, jnp.int32)]
    spares = [fields[newest] for newest, *_ in spared]
    counts = [] if count is None else [count]
    inputs = [*counts, *fields, *operands, *(x for xs in indexes.values() for x in xs), *initial]
    results = [*tables, initial[-1], *fields, *spares]
    row_sizes = [math.prod(table.shape[1:]) for table in tables]

    def emit_worker(task: native.Task) -> None:
        code, given, made = task.code, iter(task.operands), iter(task.results)
        take = lambda source, like: [next(source) for _ in like]
        steps = code.int(rows) if count is None else next(given).load_index().max(0)
        steps = steps if loop.length is None else steps.min(rows)
        first, tabled = take(given, fields), take(given, operands)
        indexed = {p: sparse.PointIndex(*take(given, index)) for p, index in indexes.items()}
        readings, counters = take(made, tables), next(made).viewed_as("i8")
        last, passes = take(made, fields), (steps + (layout.depth - 1)) // layout.depth
        relays = [
            _Relay(
                [first[k] for k in chain],
                [last[k] for k in chain] + take(made, range(chain in spared)),
                passes,
            )
            for chain in plan.chains
        ]
        with code.when(task.index.equals(0)):
            for reading, size, memory in zip(plan.tabled, row_sizes, readings):
                if reading.is_whole:
                    unused = (rows - steps) * size * memory.dtype.itemsize
                    code.zero_bytes((memory + steps * size).pointer, unused)
            for relay, (newest, *_) in zip(relays, plan.chains):
                relay.copy_unchanged(fields[newest].size)

        with code.forever() as leave_unless:
            ticket = code.fetch_add(counters.pointer)
            leave_unless(ticket < passes * layout.tiles)
            number = ticket // layout.tiles
            code.wait_for((counters + _DONE).pointer, number * layout.tiles)
            start, stop = (steps * k // passes for k in (number, number + 1))
            held = {
                k: relay.after(number - age)
                for relay, chain in zip(relays, plan.chains)
                for age, k in enumerate(chain)
            }
            before, after = [held[k] for k in sorted(held)], [x.after(number + 1) for x in relays]
            arrays = Arrays(
                before,
                after,
                [*tabled, *before],
                indexed,
                [*readings, *after],
                [*row_sizes, *(0 for _ in after)],
                steps - 1 - start if loop.reverse else start,
                -1 if loop.reverse else 1,
            )
            depth = stop - start if layout.depth > 1 else code.int(1)
            tile = Tile.numbered(layout, task.scratch, ticket % layout.tiles, depth)
            slots = task.scratch + layout.scratch_bytes
            Sweep(plan, tile, arrays, slots).emit()
            code.fetch_add((counters + _DONE).pointer)

    outputs = native.call(
        emit_worker,
        inputs,
        results,
        tasks=min(layout.tiles, host.cores()),
        scratch_bytes=layout.scratch_bytes
        + layout.depth * sum(x.invariants.scratch_bytes for x in plan.stages),
        aliases=dict(enumerate([*filled, len(tables)], len(inputs) - len(initial))),
        may_be_long=loop.length is None or rows * math.prod(geometry.shape) > _BRIEF_UPDATES,
    )
    readings = [_finished(*pair, count) for pair in zip(plan.tabled, outputs)]
    return outputs[len(tables) + 1 :][: len(fields)], readings


@dataclasses.dataclass(frozen=True)
class _Relay:
    """The arrays that hold the time levels of one chain: those given, and those that take turns."""

    given: Sequence[Memory]
    turns: Sequence[Memory]
    passes: Int

    def after(self, number: Int) -> Memory:
        """The newest level after so many passes. The older ones given count as earlier passes'."""
        turn = (self.passes - number) % len(self.turns) + len(self.given)
        which, (chosen, *others) = turn.where(number > 0, 0 - number), (*self.given, *self.turns)
        for k, other in enumerate(others, 1):
            pointer = which.code.select(which.equals(k).value, other.pointer, chosen.pointer)
            chosen = dataclasses.replace(chosen, pointer=pointer)
        return chosen

    def copy_unchanged(self, size: int) -> None:
        """Fill the results that too few passes run to write."""
        code = self.passes.code
        for age, result in enumerate(self.turns[: len(self.given)]):
            with code.when(self.passes <= age):
                source = self.after(self.passes - age)
                code.copy_bytes(result.pointer, source.pointer, size * result.dtype.itemsize)


def _table(layout: Layout, reading: Reading, rows: int) -> Any:
    """What the code starts with, or only its type if the code writes all of it."""
    if reading.op:
        return reductions.start(layout, reading, rows)
    if reading.points:
        return jnp.zeros((rows, reading.points[0].count), reading.array.dtype)
    return jax.ShapeDtypeStruct((rows, *reading.array.shape), reading.array.dtype)


def _finished(reading: Reading, table: Any, count: Any) -> Any:
    if not reading.op:
        return table
    rows = reductions.finish(reading, table)
    if count is None or reading.op == "add":
        return rows
    is_run = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count
    return jax.lax.select(is_run, rows, jnp.zeros_like(rows))
