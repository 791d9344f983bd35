"""The time that a schedule should take: a count of what it does, at a price for each kind."""

from __future__ import annotations

import math

from jaxstencil._base.sizes import ceil_div
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.wavefront.layout import LINE, Layout
from jaxstencil.lowering.llvm.wavefront.schedule import Schedule

# In nanoseconds, though only their ratios matter. They are fitted to the timings of many schedules
# for each of the benchmarks' workloads. A line is priced for each level of cache that it misses.
PRICES = {
    "operation": 0.33,
    "access": 0.32,
    "row": 1.9,
    "slice": 0.6,
    "ring line, 1": 0.3,
    "ring line, 2": 1.1,
    "ring line, 3": 1.4,
    "array line, 1": 2.3,
    "array line, 2": 0.5,
    "array line, 3": 2.7,
    "array row": 0.7,
    "broken run": 48,
    "tile": 190,
    "barrier": 2100,
    "waking": 44_000,
    "fresh line": 21,
}
_WITH_NEAR_LAST_CACHE = PRICES | {"ring line, 2": 0.1}
# So many cores together take all that memory can give.
_CORES_TO_SATURATE = 4
_STEPS_IF_UNKNOWN = 1000


def time_per_step(plan: Schedule) -> float:
    prices = _WITH_NEAR_LAST_CACHE if host.target().has_near_last_cache else PRICES
    return sum(prices[kind] * count for kind, count in counts(plan).items())


def counts(plan: Schedule) -> dict[str, float]:
    """What the busiest worker does in an average step."""
    layout, steps = plan.layout, plan.length or _STEPS_IF_UNKNOWN
    depth, workers = steps / ceil_div(steps, layout.depth), min(layout.tiles, host.cores())
    tiles = ceil_div(layout.tiles, workers)
    computing, ring_lines = _computing(plan)
    moving, array_lines = _moving(plan, depth)
    found = {kind: tiles * count for kind, count in computing.items()}
    found |= {kind: tiles * count / depth for kind, count in moving.items()}
    # What is copied to a ring, or from one, is a line of that ring too.
    ring_lines += array_lines / depth * (layout.geometry.band is None)
    # Between two uses of a ring's line, the slices of arrays that are in flight fill the cache too.
    stream = layout.geometry.stream
    in_flight = 0 if stream is None else 2 * array_lines * LINE / layout.tile[stream]
    for name, lines, footprint in (
        ("ring", ring_lines, layout.scratch_bytes + in_flight),
        ("array", array_lines / depth, plan.array_bytes / workers),
    ):
        for level, share in enumerate(_misses(footprint, workers), 1):
            found[f"{name} line, {level}"] = tiles * lines * share
    carried, _, _, written = layout.geometry.bytes_per_cell
    spare = len(plan.spared) / max(1, len(plan.chains)) * (carried or written)
    fresh = spare * math.prod(layout.geometry.shape) / workers + layout.scratch_bytes
    return found | {
        "barrier": (workers > 1) / depth,
        "waking": (workers > 1) / steps,
        "fresh line": fresh / LINE / steps,
    }


def _misses(footprint: float, workers: int) -> list[float]:
    """The share of accesses that miss each level. Caches are shared, so this starts early."""
    sizes = host.cache_bytes(1), host.cache_bytes(2), host.cache_bytes(3) / workers
    first, second, third = (min(max(footprint / size - 0.5, 0), 1) for size in sizes)
    return [first, second, third * max(1, workers / _CORES_TO_SATURATE)]


def _computing(plan: Schedule) -> tuple[dict[str, float], float]:
    """One step of one tile, and its lines of rings. On average it has half of the margins."""
    layout, geometry = plan.layout, plan.layout.geometry
    sizes = _sizes(layout, share_of_margins=0.5)
    rows, cells = math.prod(sizes[:-1]), math.prod(sizes)
    vectors = cells / geometry.lanes * geometry.vectors
    made = [field for stage in geometry.pipeline.stages for field in stage]
    slices = made + [field for stage in plan.stages for field, _ in stage.slices(geometry.stream)]
    wraps = geometry.last in geometry.wraps and layout.is_whole(geometry.last)
    found = {
        "operation": vectors * sum(stage.operations for stage in plan.stages),
        "access": vectors * (len(made) + sum(map(len, geometry.cells))),
        "row": rows * (len(plan.stages) + 2 * wraps * len(made)),
        "slice": math.prod(sizes[axis] for axis in geometry.ticked) * len(slices),
    }
    far = sum(field.dtype.itemsize for field in slices if field not in geometry.single_rows)
    return found, cells * far / LINE


def _moving(plan: Schedule, depth: float) -> tuple[dict[str, float], float]:
    """One pass of one tile, and its lines of arrays."""
    layout, pipeline = plan.layout, plan.layout.geometry.pipeline
    carried, fixed, read, written = layout.geometry.bytes_per_cell
    owned, average, widest = (_sizes(layout, share) for share in (0, 0.5, 1))
    # A store first reads its line, unless that has just been loaded.
    in_place = len(plan.overwriting) / max(1, len(plan.chains))
    stored = (carried + written * depth) * (2 - in_place) * math.prod(owned)
    loaded = (carried + fixed) * math.prod(widest) + read * depth * math.prod(average)
    readings = sum(len(reading.array.fields) for reading in pipeline.readings)
    timed = sum(not field.is_fixed for field in pipeline.loaded)
    fields = 2 * len(pipeline.carried) + len(pipeline.loaded) - timed + (timed + readings) * depth
    rows = fields * math.prod(average[:-1])
    found = {"tile": 1, "array row": rows, "broken run": rows * (layout.counts[-1] > 1)}
    return found, (loaded + stored) / LINE


def _sizes(layout: Layout, share_of_margins: float) -> list[float]:
    geometry, sizes = layout.geometry, []
    for axis, tile in enumerate(layout.tile):
        margins = share_of_margins * (layout.margin(axis, 0) + layout.margin(axis, 1))
        if axis == geometry.last and margins:
            margins += geometry.lanes
        sizes.append(
            tile + margins * (1 if layout.is_periodic(axis) else 1 - 1 / layout.counts[axis])
        )
    return sizes
