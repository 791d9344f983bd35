"""How a sweep is divided into bands, tiles and jobs. No choice here changes a result."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jaxstencil._base.sizes import ceil_div, floor_power_of_two, round_up, steps_of
from jaxstencil._compiler.scalar.sweep import ScalarSweep
from jaxstencil._ir.kernel import Tap
from jaxstencil._ir.program import in_order
from jaxstencil._ir.sweep import Offset, Sweep, is_earlier
from jaxstencil.lowering.llvm import host, native

# The buffers of one tile, which share the first-level cache with the rows that they mirror.
_TILE_BYTES = 16384
_LEAST_STEPS, _MOST_STEPS = 64, 256
# More rows than this at once are more than the cache's ways can hold.
_MOST_ROWS = 32
# Past this many in a step, further vectors only add spills and time to compile.
_MOST_OPERATIONS = 600
# In cycles: an operation that the next waits for, and one that overlaps others; moving lanes across
# a vector, and a value through memory; transposing a vector, and a value by XLA; starting on a
# vector's buffer, and on a row that meets an end of the array.
_LATENCY, _OVERLAPPED = 3, 0.5
_SHUFFLED, _RELOADED = 10, 8
_MOVED, _TRANSPOSED = 5, 4
_STARTED, _ENDED = 40, 25


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A *band* has `vectors * lanes` rows, and lane `k` of vector `v` has row `k * vectors + v`.
    So the row above is in the same lane of another vector, for all but the first.

    At time `t`, row `r` is at column `t - skew * r`. A band takes `tiles` times `steps` of those.
    `counts` has the number of bands along each axis but that of the columns. Bands that have the
    same index along the first `job_axes` of them make a *job*, which one thread runs in order.
    """

    row_axis: int
    column_axis: int
    lanes: int
    vectors: int
    skew: int
    steps: int
    tiles: int
    counts: dict[int, int]
    job_axes: int = 0
    tasks: int = 1

    @property
    def rows(self) -> int:
        return self.lanes * self.vectors

    @property
    def job_shape(self) -> list[int]:
        return list(self.counts.values())[: self.job_axes]

    @property
    def band_shape(self) -> list[int]:
        """Of the bands in one job."""
        return list(self.counts.values())[self.job_axes :]

    def delay(self, offset: Offset) -> int:
        """How many steps earlier than its own cell's a read within a band is computed."""
        return -offset[self.column_axis] - self.skew * offset[self.row_axis]

    def is_near(self, offset: Offset) -> bool:
        """Whether a result at this offset may not have reached memory when it is read."""
        is_in_band = _is_in_band(offset, self.row_axis, self.column_axis, self.rows)
        return is_in_band and self.delay(offset) < self.steps

    def waits(self, sweep: Sweep) -> dict[Offset, int]:
        """The bands of other jobs that a band reads, and how many tiles ahead each must be."""
        found: dict[Offset, int] = {}
        for offset in sweep.dependences:
            up = offset[self.row_axis]
            for bands in {up // self.rows, ceil_div(up, self.rows)}:
                other = tuple(bands if a == self.row_axis else offset[a] for a in self.counts)
                ahead = ceil_div(-self.delay(offset) - self.skew * bands * self.rows, self.steps)
                if any(other[: self.job_axes]):
                    found[other] = max(found.get(other, ahead), ahead)
        return dict(sorted(found.items()))

    def __str__(self) -> str:
        return (
            f"bands of {self.vectors} x {self.lanes} rows along axis {self.row_axis}, each row "
            f"{self.skew} behind the last, in tiles of {self.steps} steps along axis "
            f"{self.column_axis}; {math.prod(self.job_shape)} jobs for {self.tasks} threads"
        )


def schedule(sweep: Sweep, scalar: ScalarSweep) -> Schedule:
    """The one with the least estimated time."""
    kernel, rank, nodes = sweep.kernel, len(sweep.reverse), in_order(scalar.interior_values)
    operations, chains = sum(bool(node.args) for node in nodes), _chains(sweep, scalar)
    widest = host.target().lanes(node.dtype for node in in_order(scalar.values))
    moved = [x for x in [*scalar.operands[: sweep.count], *kernel.results] if x.ndim >= rank]
    values = sum(math.prod(x.shape[rank:]) for x in moved)
    cell_bytes = sum(math.prod(x.shape[rank:]) * x.dtype.itemsize for x in moved)
    taps = [(tap, element) for tap, element in scalar.taps if len(tap.spans) == rank]

    def cycles(plan: Schedule) -> float:
        axes = plan.row_axis, plan.column_axis
        planes = {
            (tap.operand, element, *(span for span in tap.spans if span.axis not in axes))
            for tap, element in taps
            if not (tap.operand in sweep.feeds and plan.is_near(sweep.offset(tap)))
        }
        buffers = plan.vectors * (len(planes) + len(scalar.values))
        waiting = max(
            (
                (
                    _LATENCY * chain
                    + _SHUFFLED * bool(offset[plan.row_axis] and plan.lanes > 1) / plan.vectors
                    + _RELOADED * (plan.delay(offset) > 1)
                )
                / plan.delay(offset)
                for offset, chain in chains.items()
                if plan.is_near(offset)
            ),
            default=0,
        )
        step = max(waiting, plan.vectors * operations * _OVERLAPPED)
        step += buffers * (_MOVED if plan.lanes > 1 else 1)
        at_ends = min(plan.tiles, 2 + 2 * plan.skew * (plan.rows - 1) / plan.steps)
        band = plan.tiles * (plan.steps * step + _STARTED * buffers)
        return math.prod(plan.counts.values()) * (band + at_ends * buffers * plan.lanes * _ENDED)

    def elapsed(plan: Schedule) -> float:
        copied = (plan.column_axis < rank - 1) * values * math.prod(sweep.kernel.shape)
        return cycles(plan) / _speed_up(plan, sweep) + _TRANSPOSED * copied

    plans = [
        dataclasses.replace(plan, job_axes=axes, tasks=native.task_count(8 * cycles(plan), most))
        for plan in ways(sweep, widest, operations, cell_bytes)
        for axes in range(rank)
        for most in [min(host.cores(), math.prod(list(plan.counts.values())[:axes]))]
    ]
    best = min(plans, key=elapsed)
    return dataclasses.replace(best, tasks=min(best.tasks, math.ceil(_speed_up(best, sweep))))


def ways(sweep: Sweep, widest: int, operations: int, cell_bytes: int) -> Iterator[Schedule]:
    shape = sweep.kernel.shape
    for row, column in _axes(sweep):
        full = min(widest, floor_power_of_two(2 * shape[row] - 1))
        shapes = [(1, 1), *itertools.product({full, max(1, full // 2)}, (1, 2, 4))]
        for lanes, vectors in sorted(set(shapes), reverse=True):
            rows = lanes * vectors
            if vectors > 1 and (rows > _MOST_ROWS or vectors * operations > _MOST_OPERATIONS):
                continue
            above = [d for d in sweep.dependences if d[row] and _is_in_band(d, row, column, rows)]
            least = max([0, *(ceil_div(d[column] + 1, -d[row]) for d in above)])
            longest = min(max(_TILE_BYTES // (rows * cell_bytes), _LEAST_STEPS), _MOST_STEPS)
            counts = {a: ceil_div(n, rows) if a == row else n for a, n in enumerate(shape)}
            del counts[column]
            # With more delay than it needs, a row waits less for the one above.
            for skew in {least, *[max(least, 2), round_up(least, 4)] * bool(above)}:
                duration = shape[column] + skew * (rows - 1)
                tiles = ceil_div(duration, floor_power_of_two(longest))
                steps = round_up(ceil_div(duration, tiles), host.target().lanes([]))
                yield Schedule(row, column, lanes, vectors, skew, steps, tiles, counts)


def _chains(sweep: Sweep, scalar: ScalarSweep) -> dict[Offset, int]:
    """For each dependence, the most operations from that read to a value that is read again."""
    fed = [
        x for x, (result, _) in zip(scalar.interior_values, scalar.places) if result in sweep.fed
    ]
    depths, chains = dict.fromkeys(fed, 0), dict[Offset, int]()
    for node in reversed(in_order(fed)):
        for arg in node.args:
            depths[arg] = max(depths.get(arg, 0), depths[node] + 1)
        tap = getattr(node.params.get("label"), "read", None)
        if isinstance(tap, Tap) and tap.operand in sweep.feeds:
            chains[sweep.offset(tap)] = max(chains.get(sweep.offset(tap), 0), depths[node])
    return chains


def _axes(sweep: Sweep) -> Iterator[tuple[int, int]]:
    """The axes of rows and of columns with which every cell still comes after those it reads."""
    axes = range(len(sweep.reverse))
    for column in reversed(axes):
        others = [axis for axis in axes if axis != column]
        if all(is_earlier([d[a] for a in (*others, column)]) for d in sweep.dependences):
            rows = [row for row in others if row == others[-1] or row in sweep.free_axes]
            yield from ((row, column) for row in reversed(rows))


def _is_in_band(offset: Offset, row: int, column: int, rows: int) -> bool:
    is_in_plane = not any(d for axis, d in enumerate(offset) if axis not in (row, column))
    return is_in_plane and -offset[row] < rows


def _speed_up(plan: Schedule, sweep: Sweep) -> float:
    """A job starts once those that it reads are some tiles ahead, so only a few run at once."""
    jobs, tiles = math.prod(plan.job_shape), math.prod(plan.band_shape) * plan.tiles
    lead = 0.0
    for other, ahead in plan.waits(sweep).items():
        distance = lambda shape, offset: sum(map(int.__mul__, steps_of(shape), offset))
        bands = distance(plan.band_shape, other[plan.job_axes :])
        # One tile more, for the time that it takes a core to hear of another's progress.
        needed = bands * plan.tiles + min(ahead + 1, plan.tiles) + 1
        lead = max(lead, needed / max(1, -distance(plan.job_shape, other[: plan.job_axes])))
    busy = ceil_div(jobs, plan.tasks) * tiles + (plan.tasks - 1) * lead
    return max(1.0, jobs * tiles / max(busy, (jobs - 1) * lead + tiles))
