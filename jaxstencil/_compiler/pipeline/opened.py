"""Opens the calls in a program whose derivatives have all been taken."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._compiler.lift.lifter import lasting_obstacle
from jaxstencil._compiler.parts.types import has_parts
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.graph import Step, Value, as_graph
from jaxstencil._ir.kernel_view import KernelView, kernel_of
from jaxstencil._ir.program import Program

_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "fused": "jaxpr"}
# Running every branch costs less than another pass over memory, if they are no longer than this.
_MOST_STEPS_IN_BRANCHES = 32


def opened(jaxpr: core.ClosedJaxpr) -> tuple[list[Value], list[Value]]:
    """Its inputs and outputs. Short branches become choices between their results."""
    inputs, outputs = as_graph(jaxpr)
    return inputs, _rebuilt(outputs, lambda value: value, _inlined)


def with_sums_apart(outputs: Sequence[Value]) -> list[Value]:
    """Where a stencil sums over its cells, it gives the terms, and a reduction follows."""

    def split(step: Step, inputs: Sequence[Value]) -> list[Value]:
        kernel = kernel_of(step)
        if kernel is None or not any(kernel.summed_axes) or lasting_obstacle(step):
            return graph.copy_step(step, inputs)
        every = (tuple(range(len(kernel.shape))),) * len(kernel.kept)
        params = {**step.eqn.params, "kernel": KernelView(dataclasses.replace(kernel, kept=every))}

        def terms_and_sums(*arrays: Any) -> list[Any]:
            pairs = zip(step.eqn.primitive.bind(*arrays, **params), kernel.summed_axes)
            return [lax.reduce_sum(terms, axes) if axes else terms for terms, axes in pairs]

        return _traced(terms_and_sums, inputs)

    return _rebuilt(outputs, lambda value: value, split)


def steps_within(step: Step) -> list[Step]:
    """What the compiler sees of a step: itself, unless it is a call or a short branch."""
    called = compat.called_jaxpr(step.eqn)
    results = _inlined(step, step.inputs) if called is None else _called(called, step.inputs)
    return graph.steps_behind(results, stop=set(step.inputs))


def _inlined(step: Step, inputs: Sequence[Value]) -> list[Value]:
    params = step.eqn.params
    if step.name in _CALLS:
        return _called(compat.closed(params[_CALLS[step.name]]), inputs)
    if step.name == "cond" and params.get("branches_platforms") is None and not step.eqn.effects:
        equations = zip(range(_MOST_STEPS_IN_BRANCHES + 1), jaxprs.equations(params["branches"]))
        if len(list(equations)) <= _MOST_STEPS_IN_BRANCHES:
            results = [_called(branch, inputs[1:]) for branch in params["branches"]]
            made = graph.steps_behind([x for each in results for x in each], stop=set(inputs))
            is_typed = all(
                getattr(aval, "dtype", None) in Program.dtypes or has_parts(aval)
                for aval in step.avals
            )
            if is_typed and not any(map(lasting_obstacle, made)):
                choose = lambda *options: [lax.select_n(*options)]
                return [_traced(choose, [inputs[0], *each])[0] for each in zip(*results)]
    return graph.copy_step(step, inputs)


def _called(jaxpr: core.ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    return _rebuilt(as_graph(jaxpr)[1], lambda leaf: inputs[leaf.label], _inlined)


def _rebuilt(values: Sequence[Value], leaf: Callable[[Value], Value], apply: Any) -> list[Value]:
    return graph.evaluate(values, leaf, constant=lambda value: value, apply=apply)


def _traced(fun: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
    avals = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs]
    return graph.from_jaxpr(compat.make_jaxpr(fun, *avals), inputs)
