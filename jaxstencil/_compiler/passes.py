"""From a jaxpr of whole arrays to pipelines. `docs/design.md` follows a program through them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from jax.extend import core

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.lifter import lasting_obstacle
from jaxstencil._compiler.parts import code, types
from jaxstencil._compiler.pipeline import opened
from jaxstencil._compiler.pipeline.costs import is_cheap_to_repeat
from jaxstencil._compiler.pipeline.fields import Phase
from jaxstencil._compiler.pipeline.in_time import StepPlanner
from jaxstencil._compiler.pipeline.planner import Options, Plan, Planner
from jaxstencil._compiler.pipeline.prospects import Prospects
from jaxstencil._compiler.pipeline.roles import Roles
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.loop import Loop

# Below this, XLA's own loop keeps an elementwise step in the nearest cache.
_LEAST_ELEMENTWISE_CELLS = 1 << 16
_NOTHING_TO_GAIN = "it has no work on the neighbours of a large grid, so XLA is as fast"


def in_parts(jaxpr: core.ClosedJaxpr, loop: Loop) -> tuple[core.ClosedJaxpr, Loop]:
    """A step on the parts of any complex numbers, 16-bit floats and keys."""
    inputs, outputs = opened.opened(jaxpr)
    if not code.is_needed([*inputs, *outputs]):
        return jaxpr, loop
    consts, carry, _ = (len(types.avals_of_parts(x)) for x in loop.inputs(jaxpr.in_avals))
    return code.of_program(inputs, outputs, _is_local), loop.but(consts=consts, carries=carry)


def on_stored(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A program on the stored forms of those."""
    inputs, outputs = opened.opened(jaxpr)
    return code.of_stored_program(inputs, outputs, _is_local) if code.is_needed(outputs) else jaxpr


def _is_local(step: Step) -> bool:
    return not lasting_obstacle(step)


def prepared(jaxpr: core.ClosedJaxpr) -> tuple[list[Value], list[Value]]:
    """The inputs and the outputs, with nothing between them but plain operations."""
    inputs, outputs = opened.opened(jaxpr)
    return inputs, opened.with_sums_apart(outputs)


def in_phases(outputs: Sequence[Value], options: Options, known: Collection[Value] = ()) -> Plan:
    """A pipeline for each stretch between two things that need the whole of a grid."""
    prospects = Prospects.of(graph.steps_behind(outputs, stop=known), options.least_cells)
    if options.may_decline and not prospects.is_promising:
        raise Unsupported(_NOTHING_TO_GAIN)
    plan = Planner(outputs, options, known).plan()
    if options.may_decline and not (plan.phases and (plan.has_neighbours or prospects.draws)):
        raise Unsupported(next(iter(plan.left.values()), _NOTHING_TO_GAIN))
    return plan


def in_time(
    inputs: Sequence[Value], outputs: Sequence[Value], loop: Loop, options: Options
) -> tuple[Roles, Phase]:
    """One pipeline for a whole time step."""
    steps = graph.steps_behind(outputs)
    is_large = Prospects.of(steps, _LEAST_ELEMENTWISE_CELLS).computations > 0
    has_stencils = Prospects.of(steps, 1).stencils > 0
    is_grid = has_stencils or Prospects.of(steps, options.least_cells // 16).has_neighbours
    if options.may_decline and not (is_grid or is_large):
        raise Unsupported(_NOTHING_TO_GAIN)
    planner = StepPlanner(inputs, outputs, loop, options)
    return planner.roles, planner.phase()


def invariants(outputs: Sequence[Value], consts: Iterable[Value]) -> list[Value]:
    """What a step computes from a loop's constants, and is better computed before the loop."""
    fixed, values = set(consts), graph.ancestors(outputs)
    for value in values:
        if value.label is None and (value.step is None or fixed.issuperset(value.step.inputs)):
            fixed.add(value)
    used = [x for value in values if value.step and value not in fixed for x in value.step.inputs]
    pending, found = [x for x in used if x in fixed], dict[Value, bool]()
    while pending:
        if (value := pending.pop()) not in found and value.step is not None:
            found[value] = not is_cheap_to_repeat(value.step)
            pending += [] if found[value] else value.step.inputs
    return [value for value, is_hoisted in found.items() if is_hoisted]
