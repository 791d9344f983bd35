"""A jaxpr as a list of steps, some of which can be run another way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxstencil._base import compat, meshes
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil.primitives.batch_axes import sharded_like


@dataclasses.dataclass(frozen=True)
class Replacement:
    """`run(*arrays)` gives a step's results, from values that may lie further back than its own."""

    inputs: Sequence[Value]
    run: Callable[..., Sequence[Any]]


# Gives the results of an equation on some values. They may come from several steps.
Expand = Callable[[core.JaxprEqn, Sequence[Value]], Sequence[Value]]


class Program:
    """Unlike a graph, it keeps the order of effects, and calls that bear on derivatives."""

    def __init__(self, jaxpr: core.ClosedJaxpr, expand: Expand):
        self._expand = expand
        self._ordered: dict[Step, None] = {}
        self.inputs = [Value(aval, label=i) for i, aval in enumerate(jaxpr.in_avals)]
        self.outputs = self._add(jaxpr, self.inputs)
        self.steps = list(self._ordered)

    def run(self, arrays: Sequence[Any], plan: Callable[[Step], Replacement | None]) -> list[Any]:
        """`plan` sees each step that is still needed, from last to first."""
        needed, plans = {value.step for value in self.outputs}, {}
        for step in reversed(self.steps):
            if step in needed or step.eqn.effects:
                plans[step] = plan(step) or _unchanged(step)
                needed.update(value.step for value in plans[step].inputs)
        results: dict[Step, Sequence[Any]] = {}

        def arrays_of(values: Iterable[Value]) -> list[Any]:
            leaf = lambda value: value.constant if value.label is None else arrays[value.label]
            return [results[v.step][v.index] if v.step else leaf(v) for v in values]

        for step, replacement in reversed(plans.items()):
            results[step] = replacement.run(*arrays_of(replacement.inputs))
        return arrays_of(self.outputs)

    def _add(
        self, jaxpr: core.ClosedJaxpr, inputs: Sequence[Value], call: core.JaxprEqn | None = None
    ) -> list[Value]:
        inner = jaxpr.jaxpr
        env = {var: Value(var.aval, constant=c) for var, c in zip(inner.constvars, jaxpr.consts)}
        env.update(zip(inner.invars, inputs, strict=True))
        value_of = lambda x: (
            Value(x.aval, constant=x.val) if isinstance(x, core.Literal) else env[x]
        )
        for eqn in compat.with_callers_line(call, jaxpr):
            arguments = list(map(value_of, eqn.invars))
            if _is_plain_call(eqn):
                results: Sequence[Value] = self._add(
                    compat.closed(eqn.params["jaxpr"]), arguments, eqn
                )
            elif not eqn.outvars:
                results = []
                self._ordered[Step(eqn, tuple(arguments))] = None
            else:
                results = self._expand(eqn, arguments)
                made = graph.ancestors(results, stop=set(arguments))
                self._ordered.update((value.step, None) for value in made if value.step)
            env.update(zip(eqn.outvars, results))
        return list(map(value_of, inner.outvars))


def typed_like(x: Any, aval: Any) -> Any:
    """A replacement's result, spread over devices as the original was."""
    return sharded_like(meshes.varying_like(x, aval), aval)


def _is_plain_call(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _unchanged(step: Step) -> Replacement:
    def run(*arrays: Any) -> Sequence[Any]:
        with step.eqn.ctx.manager:
            return graph.bind_step(step, arrays)

    return Replacement(step.inputs, run)
