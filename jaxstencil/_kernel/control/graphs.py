"""The code in stencils and recurrences, which keep it as graphs in the fields of a parameter."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from jaxstencil import _graph
from jaxstencil._graph import Step, Value
from jaxstencil._kernel.jaxprs import split

Rewrite = Callable[[core.JaxprEqn], Sequence[core.JaxprEqn]]


def equations(params: dict[str, Any]) -> list[core.JaxprEqn]:
    outputs = [x for param in params.values() for graph in _graphs(param).values() for x in graph]
    return [step.eqn for step in _steps(outputs)]


def map_params(params: dict[str, Any], rewrite: Rewrite) -> dict[str, Any]:
    """The parameters that change when each equation gives way to some with the same results."""
    changes = {}
    for name, param in params.items():
        graphs = _graphs(param)
        if outputs := _mapped([x for graph in graphs.values() for x in graph], rewrite):
            parts = map(tuple, split(outputs, *map(len, graphs.values())))
            changes[name] = dataclasses.replace(param, **dict(zip(graphs, parts)))
    return changes


def _graphs(param: Any) -> dict[str, tuple[Value, ...]]:
    if not dataclasses.is_dataclass(param) or isinstance(param, type):
        return {}
    fields = {field.name: getattr(param, field.name) for field in dataclasses.fields(param)}
    is_graph = lambda x: isinstance(x, tuple) and any(isinstance(item, Value) for item in x)
    return {name: x for name, x in fields.items() if is_graph(x)}


def _steps(outputs: Sequence[Value]) -> list[Step]:
    return list(dict.fromkeys(x.step for x in _graph.ancestors(outputs) if x.step is not None))


def _mapped(outputs: Sequence[Value], rewrite: Rewrite) -> list[Value] | None:
    new = {step: rewrite(step.eqn) for step in _steps(outputs)}
    if all(eqns[-1] is step.eqn for step, eqns in new.items()):
        return None

    def apply(step: Step, arguments: Sequence[Value]) -> list[Value]:
        # Literals cannot be hashed, and a new equation may bring new ones.
        values = dict(zip(map(id, step.eqn.invars), arguments))
        read = lambda atom: values.get(id(atom)) or Value(atom.aval, constant=atom.val)
        for eqn in new[step]:
            step = Step(eqn, tuple(map(read, eqn.invars)))
            results = step.new_results()
            values.update(zip(map(id, eqn.outvars), results))
        return results

    return _graph.evaluate(outputs, lambda leaf: leaf, constant=lambda leaf: leaf, apply=apply)
