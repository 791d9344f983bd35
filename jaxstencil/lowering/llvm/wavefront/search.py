"""Lists the ways to run a pipeline, and chooses the one that should take the least time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from jaxstencil._base.sizes import ceil_div, round_up
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline.narrow import narrowed
from jaxstencil._compiler.pipeline.one_step import OneStep
from jaxstencil._ir.pipeline import Pipeline, nodes_of
from jaxstencil._ir.program import chain_of, in_order
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.wavefront.estimate import time_per_step
from jaxstencil.lowering.llvm.wavefront.geometry import Geometry
from jaxstencil.lowering.llvm.wavefront.layout import Layout
from jaxstencil.lowering.llvm.wavefront.schedule import Schedule
from jaxstencil.lowering.llvm.wavefront.stage import Stage

_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_MOST_SCRATCH = 64 << 20
_FEWEST_VECTORS, _FEWEST_ROWS = 8, 8
_LONG_CHAIN, _MOST_INTERLEAVED = 60, 1000


@dataclasses.dataclass(frozen=True)
class Family:
    """Schedules that differ only in their tiles and their depths."""

    geometry: Geometry
    stages: list[Stage]
    chains: list[list[int]]
    depths: list[int]
    length: int | None

    def member(self, depth: int, tile: tuple[int, ...]) -> Schedule:
        return Schedule(Layout(self.geometry, depth, tile), self.stages, self.chains, self.length)


def choose(pipeline: Pipeline, length: int | None) -> Schedule:
    if (best := min(candidates(pipeline, length), key=time_per_step, default=None)) is None:
        raise Unsupported("its stencils reach too far for their rows to stay in cache")
    return best


def candidates(pipeline: Pipeline, length: int | None) -> Iterator[Schedule]:
    for family in families(pipeline, length):
        geometry = family.geometry
        # With no stream, rings hold whole tiles. That only pays for those that are small.
        is_plain = geometry.stream is None and len(geometry.inner) > 1
        most = host.cache_bytes(2) if is_plain else _MOST_SCRATCH
        for tile in _tiles(geometry):
            members = map(functools.partial(family.member, tile=tile), family.depths)
            yield from itertools.takewhile(_is_sensible(most), members)


def _is_sensible(most_bytes: int) -> Callable[[Schedule], bool]:
    def test(plan: Schedule) -> bool:
        layout = plan.layout
        is_mostly_margin = any(
            layout.margin(axis, 0) + layout.margin(axis, 1) > 2 * size
            for axis, size in enumerate(layout.tile)
        )
        return layout.scratch_bytes <= most_bytes and not (layout.depth > 1 and is_mostly_margin)

    return test


def families(pipeline: Pipeline, length: int | None) -> list[Family]:
    pipeline, lanes = _with_lanes(pipeline)
    vectors = _vectors_in_flight(pipeline, lanes)
    one = OneStep.of(pipeline)
    forms = [(one.pipeline, one.chains, [1], (2, 0))]
    # Passes are made equally deep, so only these depths differ.
    even = {ceil_div(length, ceil_div(length, depth)) if length else depth for depth in _DEPTHS}
    if pipeline.state and (depths := sorted(even - {1})):
        forms.append((pipeline, [[k] for k in range(len(pipeline.state))], depths, (1, 0)))
    found = []
    for form, chains, depths, ticks in forms:
        stages = [Stage(form, fields) for fields in form.stages]
        every = (Geometry(form, lanes * vectors, vectors, most) for most in ticks)
        geometries = {x.ticked: x for x in every}
        found += [Family(x, stages, chains, depths, length) for x in geometries.values()]
    return found


def _vectors_in_flight(pipeline: Pipeline, lanes: int) -> int:
    """In a long chain, such as a random number's hash, they fill one another's waits."""
    in_chains = total = 0
    for stage in pipeline.stages:
        count, depth = chain_of(x for x in in_order(nodes_of(stage)) if x.args)
        total += count
        in_chains += count * (depth >= _LONG_CHAIN and count < 3 * depth)
    has_room = pipeline.shape[-1] >= 16 * lanes and lanes <= 16
    return 4 if has_room and total < min(2 * in_chains, _MOST_INTERLEAVED) else 1


def _with_lanes(pipeline: Pipeline) -> tuple[Pipeline, int]:
    """If nothing needs 32 bits, a vector holds more cells."""
    if all(field.dtype.itemsize < 4 for field in (*pipeline.carried, *pipeline.loaded)):
        narrow = narrowed(pipeline)
        nodes = in_order(node for stage in narrow.stages for node in nodes_of(stage))
        dtypes = [field.dtype for field in narrow.homes] + [x.dtype for x in nodes if x.args]
        if (widest := max(dtype.itemsize for dtype in dtypes)) < 4:
            return narrow, host.target().vector_bits // (8 * widest)
    return pipeline, host.target().lanes(field.dtype for field in pipeline.homes)


def _tiles(geometry: Geometry) -> Iterator[tuple[int, ...]]:
    shape, cores = geometry.shape, host.cores()

    def lengths(axis: int) -> list[int]:
        if axis in geometry.outer:
            return [1]
        if axis == geometry.stream:
            return sorted({ceil_div(shape[axis], count) for count in (1, math.isqrt(cores), cores)})
        unit = geometry.lanes if axis == geometry.last else 1
        least = min(_FEWEST_VECTORS * unit if axis == geometry.last else _FEWEST_ROWS, shape[axis])
        counts = (k << n for k in (1, cores, 3 * cores) for n in range(shape[axis].bit_length()))
        sizes = {round_up(ceil_div(shape[axis], count), unit) for count in counts}
        return sorted(size for size in sizes if size >= least)

    return itertools.product(*map(lengths, range(len(shape))))
