"""Runs part of a graph of whole arrays at one cell."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.views import cells
from jaxstencil._api.views.cells import Labels
from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import of_some

Labelled = tuple[Value, Labels]


class Region:
    """The steps behind `outputs` that are maps along the labelled dimensions, and that `enters`."""

    def __init__(self, outputs: Sequence[Labelled], enters: Callable[[Value, Labels], bool]):
        self._outputs = outputs
        self._inner: list[tuple[Step, Labels, list[Labels]]] = []
        self.leaves: list[Labelled] = []
        wanted: dict[Value, dict[Labels, None]] = collections.defaultdict(dict)
        for value, labels in outputs:
            wanted[value][labels] = None
        for value in reversed(graph.ancestors(wanted)):
            for labels in wanted.get(value, ()):
                step, operands = value.step, None
                if step is not None and not step.eqn.effects and enters(value, labels):
                    operands = _operand_labels(step, labels)
                if step is None or operands is None:
                    self.leaves.append((value, labels))
                    continue
                self._inner.append((step, labels, operands))
                for operand, each in zip(step.inputs, operands):
                    wanted[operand][each] = None

    def at_cell(self, leaves: Sequence[Any]) -> list[Any]:
        known = dict(zip(self.leaves, leaves))
        results: dict[tuple[Step, Labels], Sequence[Any]] = {}

        def array(value: Value, labels: Labels) -> Any:
            if (value, labels) in known:
                return known[value, labels]
            return results[value.step, labels][value.index]  # type: ignore[index]

        for step, labels, operands in reversed(self._inner):
            if (step, labels) not in results:
                arrays = list(map(array, step.inputs, operands))
                results[step, labels] = _at_cell(step, labels, arrays)
        return [array(*output) for output in self._outputs]


def has_labels(labels: Labels) -> bool:
    return any(label is not None for label in labels)


def _at_cell(step: Step, labels: Labels, arrays: Sequence[Any]) -> Sequence[Any]:
    if not has_labels(labels):
        return graph.bind_step(step, arrays)
    apply = _custom_at_cell if step.name == "custom_jvp_call" else cells.at_cell
    return apply(step, labels, arrays)


def _operand_labels(step: Step, labels: Labels) -> list[Labels] | None:
    if not has_labels(labels):
        return [(None,) * value.aval.ndim for value in step.inputs]
    if step.name != "custom_jvp_call":
        return cells.operand_labels(step, labels)
    if len({aval.shape for aval in step.avals}) > 1:
        return None
    region = _whole_region(compat.closed(step.eqn.params["call_jaxpr"]), labels)
    found = [(value.label, each) for value, each in region.leaves if value.label is not None]
    found.sort(key=lambda pair: pair[0])
    others = [each for value, each in region.leaves if value.label is None]
    if [i for i, _ in found] != list(range(len(step.inputs))) or any(map(has_labels, others)):
        return None
    return [each for _, each in found]


def _whole_region(jaxpr: Any, labels: Labels) -> Region:
    outputs = [(value, labels) for value in graph.as_graph(jaxpr)[1]]
    return Region(outputs, lambda value, labels: True)


def _custom_at_cell(step: Step, labels: Labels, arrays: Sequence[Any]) -> list[Any]:
    """A function with a custom derivative, such as `relu`. Its rule is taken to one cell too."""
    avals, operands = [x.aval for x in step.inputs], _operand_labels(step, labels) or []
    moving = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def run(jaxpr: Any, given: Sequence[Labels], arrays: Sequence[Any]) -> list[Any]:
        def leaf(value: Value, each: Labels) -> Any:
            if value.label is not None and given[value.label] == each:
                return arrays[value.label]
            if value.constant is not None and not has_labels(each):
                return value.constant
            raise TypeError(
                "fuse cannot apply a custom_jvp rule in this function to one window at a time. "
                "Write this part with moving_window."
            )

        region = _whole_region(jaxpr, labels)
        return region.at_cell([leaf(*each) for each in region.leaves])

    def whole_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        call = of_some(lambda arrays: list(graph.bind_step(step, arrays)), primals, moving)
        return jax.jvp(call, [primals[i] for i in moving], tangents)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        pick = lambda items: [items[i] for i in moving]
        jaxpr = compat.make_jaxpr(whole_rule, avals, pick(avals))
        both = run(jaxpr, [*operands, *pick(operands)], [*primals, *pick(tangents)])
        return both[: len(step.avals)], both[len(step.avals) :]

    body = compat.closed(step.eqn.params["call_jaxpr"])
    custom = jax.custom_jvp(lambda *arrays: run(body, operands, arrays))
    custom.defjvp(rule)
    return custom(*arrays)
