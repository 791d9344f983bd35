"""A loop over time steps on a grid that is split between devices.

Devices exchange one deep halo, and each then takes as many steps as it allows, in its own loop.
A step that does not allow this is left to the usual loop, whose stencils exchange halos one by one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxstencil._base.sizes import ceil_div
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline.roles import Role
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value, as_graph
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.placement import Placement, is_sharded, placement_of, without_types
from jaxstencil._transforms import blocks
from jaxstencil.lowering import registry
from jaxstencil.lowering.chunks import in_chunks
from jaxstencil.lowering.registry import Occasion
from jaxstencil.lowering.sharded.local_step import ByShape, LocalStep
from jaxstencil.lowering.sharded.seams import Cut, Seams
from jaxstencil.lowering.sharded.stencil import check_cut
from jaxstencil.lowering.surround import run_fused

_MOST_STEPS = 24
# Strips add six times the halo to a shard's work, but this many steps are always worth an exchange.
_SHARD_PER_HALO = 32
_FEWEST_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Binders:
    """How a device's own stencils and loops are bound, which a layer above this one knows."""

    apply_kernel: Callable[..., list[Any]]
    run_steps: Callable[..., Any]


def spread(
    bind: Binders,
    occasion: Occasion,
    count: Any,
    *arrays: Any,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    backend: str,
) -> list[Any]:
    if occasion.has_many_devices:
        try:
            return lower(bind, count, *arrays, jaxpr=jaxpr, loop=loop)
        except Unsupported:
            pass
    return registry.without_varying_axes(occasion, count, *arrays)


def lower(
    bind: Binders, count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop
) -> list[Any]:
    roles = ByShape(jaxpr, loop)
    placement = _placement(roles)
    step = LocalStep(roles, bind.apply_kernel)
    seams, depth = _seams(roles, placement, loop.length)
    run = functools.partial(_run_grid, bind, step, seams, depth)
    feeds = [each.feed for each in step.inputs]
    results = run_fused(roles, feeds, step.read, run, count, arrays, loop)
    registry.note(f"{depth} step{'s' * (depth > 1)} per exchange of halos")
    return results


def is_placed(jaxpr: core.ClosedJaxpr) -> bool:
    return any(map(_placement_of, graph.ancestors(as_graph(jaxpr)[1])))


def _placement_of(value: Value) -> Placement | None:
    if value.step is None or (kernel := kernel_of(value.step)) is None:
        return None
    avals = [x.aval for x in value.step.inputs]
    return placement_of(kernel, avals, value.step.eqn.params["backend"])


def _placement(roles: ByShape) -> Placement:
    found = [x.automatic() for x in map(_placement_of, roles.values) if x is not None]
    splits = [(x.mesh, x.split(len(roles.shape))) for x in found]
    if not found or not splits[0][1] or any(split != splits[0] for split in splits):
        raise Unsupported("its stencils are not all split between devices in one way")
    return found[0]


def _seams(roles: ByShape, placement: Placement, length: int | None) -> tuple[Seams, int]:
    split = placement.split(len(roles.shape))
    spreads = {axis: _Spread.of(roles, axis) for axis in split}
    sizes, depth = {}, _MOST_STEPS
    for axis, names in split.items():
        sizes[axis], rest = divmod(roles.shape[axis], placement.shards(names))
        room = (sizes[axis] // 2 - spreads[axis].once) // max(spreads[axis].per_step, 1)
        if rest or sizes[axis] < 2 * spreads[axis].after(1):
            raise Unsupported(f"its shards along axis {axis} are uneven, or thinner than two halos")
        if spreads[axis].per_step:
            depth = min(depth, max(2 * room // _SHARD_PER_HALO, min(room, _FEWEST_STEPS)))
    if length:
        depth = ceil_div(length, ceil_div(length, depth))
    cuts = {
        axis: Cut(split[axis], sizes[axis], spread.after(depth), spread.wraps, roles.shape[axis])
        for axis, spread in spreads.items()
    }
    return Seams(placement, len(roles.shape), cuts), depth


@dataclasses.dataclass(frozen=True)
class _Spread:
    """How far from a seam cells are spoiled, along one axis."""

    per_step: int
    once: int
    wraps: bool

    @classmethod
    def of(cls, roles: ByShape, axis: int) -> _Spread:
        spoiled: dict[Value, int] = {}
        rules: set[str] = set()
        once = 0
        for value in roles.values:
            if value.step is None or roles[value] < Role.GRID:
                continue
            spoiled[value] = max(spoiled.get(x, 0) for x in value.step.inputs)
            if (kernel := kernel_of(value.step)) is None or kernel.shape != roles.shape:
                continue
            check_cut(kernel, axis)
            spoiled[value] += blocks.reach(kernel, axis)
            once = max(once, blocks.width(kernel, axis) - blocks.reach(kernel, axis))
            rules |= blocks.end_rules(kernel, axis)
            avals = [x.aval for x in value.step.inputs]
            if len(rules) > 1 or not blocks.is_aligned(kernel, avals, axis):
                raise Unsupported(f"its arrays differ in length or in wrapping along axis {axis}")
        return cls(max(spoiled.values(), default=0), once, rules == {"wrap"})

    def after(self, steps: int) -> int:
        return steps * self.per_step + self.once


def _run_grid(
    bind: Binders,
    step: LocalStep,
    seams: Seams,
    depth: int,
    count: Any,
    fields: Sequence[Any],
    operands: Sequence[Any],
    loop: Loop,
) -> tuple[list[Any], list[Any]]:
    size, inputs = len(fields), list(step.inputs)
    grid = [tuple(range(seams.rank))] * size
    ins = [(), *grid, *((None,) * each.timed + tuple(each.axes) for each in inputs)]
    outs = [*grid, *((None, *axes) for axes in step.read_axes)]

    def with_rows(operands: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        remaining = iter(rows)
        return [next(remaining) if each.timed else x for each, x in zip(inputs, operands)]

    tables = lambda operands: [x for each, x in zip(inputs, operands) if each.timed]

    @functools.partial(jax.jit, static_argnums=0)
    def one_exchange(loop: Loop, *arrays: Any) -> list[Any]:
        def on_block(block: blocks.Block, arrays: Sequence[Any]) -> list[Any]:
            count, fields, operands = arrays[0], list(arrays[1:][:size]), arrays[1 + size :]
            one_step = lambda fields, rows: step(block, fields, with_rows(operands, rows))
            return jax.tree.leaves(bind.run_steps(one_step, count, fields, tables(operands), loop))

        return seams.run(on_block, arrays, ins, outs)

    def on_shard(count: Any, *arrays: Any) -> list[Any]:
        def chunk(count: Any, fields: Sequence[Any], rows: Sequence[Any], loop: Loop) -> Any:
            results = one_exchange(loop, count, *fields, *with_rows(arrays[size:], rows))
            return results[:size], results[size:]

        return in_chunks(
            chunk, count, arrays[:size], tables(arrays[size:]), loop, depth, together=2
        )

    run = lambda *arrays: list(seams.on_shards(on_shard, arrays, ins, outs))
    if mesh := next((x.sharding.mesh for x in map(jax.typeof, fields) if is_sharded(x)), None):
        spec = lambda axes: seams.placement.spec(axes, seams.rank)
        shardings = [jax.NamedSharding(mesh, spec(axes)) for axes in outs]
        results = without_types(run, mesh, shardings, count, *fields, *operands)
    else:
        results = run(count, *fields, *operands)
    return results[:size], results[size:]
