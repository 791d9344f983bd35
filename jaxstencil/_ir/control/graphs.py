"""The code in stencils, sweeps and recurrences, which keep it as graphs in a parameter's fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value

Rewrite = Callable[[core.JaxprEqn], Sequence[core.JaxprEqn]]


def equations(params: dict[str, Any]) -> list[core.JaxprEqn]:
    outputs = [x for param in params.values() for x in _outputs(param)]
    return [step.eqn for step in _steps(outputs)]


def map_params(params: dict[str, Any], rewrite: Rewrite) -> dict[str, Any]:
    """The parameters that change when each equation gives way to some with the same results."""
    return {
        name: _with_outputs(param, iter(outputs))
        for name, param in params.items()
        if (outputs := _mapped(_outputs(param), rewrite))
    }


def _outputs(param: Any) -> list[Value]:
    if isinstance(param, tuple):
        return [item for item in param if isinstance(item, Value)]
    if not dataclasses.is_dataclass(param) or isinstance(param, type):
        return []
    return [x for field in dataclasses.fields(param) for x in _outputs(getattr(param, field.name))]


def _with_outputs(param: Any, outputs: Iterator[Value]) -> Any:
    if isinstance(param, tuple):
        return tuple(next(outputs) for _ in param)
    parts = {field.name: getattr(param, field.name) for field in dataclasses.fields(param)}
    changes = {name: _with_outputs(part, outputs) for name, part in parts.items() if _outputs(part)}
    return dataclasses.replace(param, **changes)


def _steps(outputs: Sequence[Value]) -> list[Step]:
    return list(dict.fromkeys(x.step for x in graph.ancestors(outputs) if x.step is not None))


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

    return graph.evaluate(outputs, lambda leaf: leaf, constant=lambda leaf: leaf, apply=apply)
