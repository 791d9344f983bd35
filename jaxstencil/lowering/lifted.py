"""Runs a program, or a loop over one, as the pipelines that the compiler finds in it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unavailable, Unsupported
from jaxstencil._compiler import passes
from jaxstencil._compiler.parts import types
from jaxstencil._compiler.pipeline.planner import Options, Plan
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import Pipeline
from jaxstencil.lowering import registry, stages
from jaxstencil.lowering.storage import on_stored
from jaxstencil.lowering.surround import RunGrid, run_fused, typed
from jaxstencil.lowering.xla import steps as one_by_one


@dataclasses.dataclass(frozen=True)
class Generator:
    """`once(pipeline)` and `in_time(pipeline, loop)` schedule, and give what runs the pipeline."""

    name: str
    once: Callable[[Pipeline], Callable[[Sequence[Any]], list[Any]]]
    in_time: Callable[[Pipeline, Loop], RunGrid]

    def options(self) -> Options:
        return Options.automatic(self.name) if registry.has_fallback() else Options(self.name)


def stage_by_stage(name: str, stencil_rule: Callable[..., Any]) -> Generator:
    """For a back end that was added with a rule for stencils."""

    def once(pipeline: Pipeline) -> Callable[[Sequence[Any]], list[Any]]:
        count = len(pipeline.stages)
        registry.note(f"a pass, of {count} stencil{'s' * (count > 1)}, on {pipeline.shape}")
        return functools.partial(stages.run, pipeline, stencil_rule)

    def in_time(pipeline: Pipeline, loop: Loop) -> RunGrid:
        raise Unsupported("it has no rule for whole loops")

    return Generator(name, once, in_time)


def call(
    generator: Generator, *arrays: Any, jaxpr: core.ClosedJaxpr, options: Options | None = None
) -> list[Any]:
    inputs, outputs = passes.prepared(plain := passes.on_stored(jaxpr))
    phases = _Phases(generator, passes.in_phases(outputs, options or generator.options()))
    run = lambda *arrays: phases.run(outputs, dict(zip(inputs, arrays)))
    return run(*arrays) if plain is jaxpr else on_stored(run, arrays, jaxpr.out_avals)


def steps(
    generator: Generator, count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop
) -> list[Any]:
    """Many steps in each pass over memory if it can, and otherwise some passes for each step."""
    if jaxpr.effects:
        registry.prefer_another(reason := "the step has effects, such as a print or a collective")
        registry.note(f"no, since {reason}")
        return one_by_one.lower(count, *arrays, jaxpr=jaxpr, loop=loop)
    plain, plain_loop = passes.in_parts(jaxpr, loop)
    if plain is jaxpr:
        return _steps(generator, count, arrays, jaxpr, loop)
    parts = _steps(generator, count, types.all_split(arrays), plain, plain_loop)
    return types.all_joined(parts, jaxpr.out_avals)


def _steps(
    generator: Generator, count: Any, arrays: Sequence[Any], jaxpr: core.ClosedJaxpr, loop: Loop
) -> list[Any]:
    (inputs, outputs), options = passes.prepared(jaxpr), generator.options()
    try:
        roles, phase = passes.in_time(inputs, outputs, loop, options)
        with registry.notes_if_it_succeeds():
            run_grid = generator.in_time(phase.pipeline, loop)
            return run_fused(roles, phase.feeds, phase.read, run_grid, count, arrays, loop)
    except Unavailable:
        raise
    except Unsupported as declined:
        reason = str(declined)
    known = dict(zip(*(loop.inputs(each)[0] for each in (inputs, arrays))))
    hoisted = passes.invariants(outputs, known)
    try:
        plan = passes.in_phases(outputs, options, hoisted)
    except Unsupported:
        raise Unsupported(reason) from None
    registry.note(f"no, since {reason}")
    phases = _Phases(generator, plan)
    _evaluate(hoisted, known)

    def step(carry: Sequence[Any], x: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = known | dict(zip(inputs[loop.consts :], [*carry, *x]))
        return loop.outputs(phases.run(outputs, given))

    return one_by_one.with_step(step, count, arrays, jaxpr, loop)


class _Phases:
    def __init__(self, generator: Generator, plan: Plan):
        self._runs = [(phase, generator.once(phase.pipeline)) for phase in plan.phases]
        for step, reason in reversed(plan.left.items()):
            registry.note(compat.located(f"left to XLA: {reason}", step.eqn))

    def run(self, outputs: Sequence[Value], known: dict[Value, Any]) -> list[Any]:
        for phase, run in self._runs:
            operands = [feed.make(*_evaluate(feed.values, known)) for feed in phase.feeds]
            known.update(zip(phase.read, run(list(map(jnp.asarray, operands)))))
        return _evaluate(outputs, known)


def _evaluate(values: Sequence[Value], known: dict[Value, Any]) -> list[Any]:
    arrays = graph.evaluate(values, known.__getitem__, known=known, apply=graph.bind_on_own_mesh)
    return list(map(typed, arrays, values))
