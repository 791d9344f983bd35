"""Wraps the stretches of a jaxpr that the compiler can take, and turns its loops into time steps.

Everything else is bound again as it was, so JAX keeps its effects, shardings and derivatives.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.static import traced_on_leaves, unwrap_static, wrap_static
from jaxstencil._api.programs import loops
from jaxstencil._api.programs.barriers import barrier, within
from jaxstencil._api.programs.pooling import with_pools_as_stencils
from jaxstencil._api.views.program import Program
from jaxstencil._base import compat
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline.costs import only_moves
from jaxstencil._compiler.pipeline.prospects import Prospects
from jaxstencil._ir import graph, jaxprs, movement
from jaxstencil._ir.constants import LARGEST_TABLE, Constants
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil.lowering import registry
from jaxstencil.primitives.fused import bind_fused
from jaxstencil.primitives.steps.primitive import backend_for

_ENTERED = movement.names(
    "cond custom_jvp_call custom_linear_solve custom_vjp_call jit remat2 scan while"
)
_COMPILED = ("fused", "stencil", "steps")

# The inputs of a body that are given constant integers, by their variables.
Tables = Mapping[Any, np.ndarray]


def function(jaxpr: Jaxpr, backend: str) -> Jaxpr:
    new = _rewritten(_with_pools(jaxpr, backend), backend, {})
    _check_something_is_compiled(new, jaxpr, backend)
    return new


def step(jaxpr: Jaxpr, backend: str) -> Jaxpr:
    """A loop compiles its step as a whole, unless that has effects. What is nested is rewritten."""
    if jaxpr.effects:
        return function(jaxpr, backend)
    jaxpr = _with_pools(jaxpr, backend)
    is_nested = lambda eqn: eqn.primitive.name in ("cond", "scan", "while")
    if any(graph.contains(eqn, is_nested) for eqn in jaxpr.jaxpr.eqns):
        jaxpr = _rewritten(jaxpr, backend, {}, wraps=False)
    if backend not in ("auto", "xla") and not _prospects(jaxpr).is_anything:
        _check_something_is_compiled(jaxpr, jaxpr, backend)
    return jaxpr


def _with_pools(jaxpr: Jaxpr, backend: str) -> Jaxpr:
    return jaxpr if _is_left_to_xla(backend) else with_pools_as_stencils(jaxpr, backend)


def _is_left_to_xla(backend: str) -> bool:
    return (registry.first_choice() if backend == "auto" else backend) == "xla"


def _prospects(jaxpr: Jaxpr) -> Prospects:
    return Prospects.of(within(graph.steps_behind(graph.as_graph(jaxpr)[1])), 2)


def _check_something_is_compiled(new: Jaxpr, old: Jaxpr, backend: str) -> None:
    if backend in ("auto", "xla") or any(
        e.primitive.name in _COMPILED for e in jaxprs.equations([new])
    ):
        return
    steps = graph.steps_behind(graph.as_graph(old)[1])
    reasons = [compat.located(reason, x.eqn) for x in steps if (reason := barrier(x))]
    raise Unsupported(
        f"backend={backend!r} can compile nothing of this function: "
        f"{next(iter(reasons), 'it computes no array')}. Use backend='auto' or backend='xla'."
    )


def _rewritten(jaxpr: Jaxpr, backend: str, tables: Tables, *, wraps: bool = True) -> Jaxpr:
    """The same jaxpr if there is nothing to do, so that XLA gets just what it would have got."""
    if _is_left_to_xla(backend):
        return jaxpr
    rewriter = _Rewriter(jaxpr, backend, tables, wraps)
    new = compat.make_jaxpr(rewriter.run, *jaxpr.in_avals)
    return new if rewriter.has_changed else jaxpr


class _Rewriter:
    """Steps are put off until a barrier, or the end, needs them. They then run as one part."""

    def __init__(self, jaxpr: Jaxpr, backend: str, tables: Tables, wraps: bool):
        self.backend, self.wraps, self.has_changed = backend, wraps, False
        self.program = Program(jaxpr, lambda eqn, inputs: Step(eqn, tuple(inputs)).new_results())
        pairs = zip(self.program.inputs, jaxpr.jaxpr.invars)
        self.tables = {value: tables[var] for value, var in pairs if var in tables}
        self.constants = Constants(self.tables)
        self.arrays: dict[Value, Any] = {}
        # None stands for the program's own results.
        self.users: dict[Value, set[Step | None]] = collections.defaultdict(set)
        self.results: dict[Step | None, list[Value]] = collections.defaultdict(list)
        self._use(self.program.outputs, None)
        for each in reversed(self.program.steps):
            if each in self.results or each.eqn.effects:
                self._use(each.inputs, each)

    def _use(self, values: Sequence[Value], user: Step | None) -> None:
        for value in values:
            self.results[value.step] += [value] * (not self.users[value])
            self.users[value].add(user)

    def run(self, *arrays: Any) -> list[Any]:
        self.arrays.update(zip(self.program.inputs, arrays))
        for each in self.program.steps:
            if (each in self.results or each.eqn.effects) and barrier(each):
                results = self._bind_barrier(each, self._computed(each.inputs, each))
                self.arrays.update((value, results[value.index]) for value in self.results[each])
        results = self._computed(self.program.outputs, None)
        self.arrays.clear()  # They are tracers, which must not outlive their trace.
        return results

    def _computed(self, values: Sequence[Value], user: Step | None) -> list[Any]:
        """The part behind `values` also gives what later ones would otherwise compute again."""
        behind = graph.ancestors(values, stop=self.arrays)
        made = [x for x in behind if x.step and x not in self.arrays]
        steps = list(dict.fromkeys(x.step for x in made if x.step))
        done: set[Step | None] = {user, *steps}
        shared = []
        for value in reversed(made):
            if not self.users[value] <= done:
                assert value.step is not None
                if only_moves(value.step) or self._table(value) is not None:
                    done.discard(value.step)
                else:
                    shared.append(value)
        for value in made:
            self.users[value] -= done
        wanted = list(
            dict.fromkeys([*(x for x in values if x.step and x not in self.arrays), *shared])
        )
        found = dict(zip(wanted, self._part(wanted, steps, behind)))
        self.arrays.update((value, found[value]) for value in shared)
        return [found[x] if x in found else self._leaf(x) for x in values]

    def _part(self, wanted: list[Value], steps: list[Step], behind: list[Value]) -> list[Any]:
        backend = backend_for(inner := list(within(steps)), self.backend)
        prospects = Prospects.of(inner, 2, self.constants)
        may_gain = prospects.has_neighbours if self.backend == "auto" else prospects.is_anything
        given = [x for x in behind if x in self.arrays or not (x.step or x.is_concrete)]
        if not (self.wraps and may_gain):
            known = {x: self._leaf(x) for x in given}
            return graph.evaluate(wanted, known.get, known=known, constant=self._leaf, apply=_bind)
        self.has_changed, given = True, [x for x in given if x not in self.tables]

        def part(arrays: list[Any]) -> list[Any]:
            known = self.tables | dict(zip(given, arrays))
            return graph.evaluate(wanted, known.get, known=known, apply=_bind)

        operands = list(map(self._leaf, given))
        return bind_fused(jaxprs.trace(part, list(map(jax.typeof, operands))), operands, backend)

    def _leaf(self, value: Value) -> Any:
        return self.arrays.get(value, value.constant)

    def _table(self, value: Value) -> np.ndarray | None:
        is_small = getattr(value.aval, "size", LARGEST_TABLE + 1) <= LARGEST_TABLE
        is_integer = is_small and not jnp.issubdtype(value.aval.dtype, jnp.inexact)
        return self.constants.of(value) if is_integer else None

    def _bind_barrier(self, each: Step, arrays: list[Any]) -> Sequence[Any]:
        eqn = each.eqn
        if each.name not in _ENTERED or any(map(compat.is_stateful, eqn.effects)):
            return _bind(each, arrays)
        found = {i: self._table(each.inputs[i]) for i in loops.fixed_operands(eqn)}
        tables = {i: table for i, table in found.items() if table is not None}
        results = loops.as_time_steps(
            eqn, [tables.get(i, x) for i, x in enumerate(arrays)], self.backend
        )
        if results is not None:
            self.has_changed = True
            return results
        by_var = {var: tables[i] for i, var in loops.fixed_operands(eqn).items() if i in tables}
        changes = jaxprs.map_params(eqn, functools.partial(_body, self.backend, by_var))
        # A JVP rule makes values and tangents together, and a loop of ours could not part them.
        changes.pop("jvp_jaxpr_fun", None)
        changes |= compat.wrap_backward_rule(eqn, functools.partial(_backward_rule, self.backend))
        self.has_changed |= bool(changes)
        return _bind(Step(eqn.replace(params=eqn.params | changes), each.inputs), arrays)


def _bind(each: Step, arrays: Sequence[Any]) -> Sequence[Any]:
    with each.eqn.ctx.manager:
        return graph.bind_step(each, arrays)


def _body(backend: str, tables: Tables, jaxpr: Jaxpr) -> Jaxpr:
    """The equation that holds a body has no operands to pass new constants in."""
    new = _rewritten(jaxpr, backend, tables)
    if not new.consts or jaxpr.consts:
        return new
    if any(isinstance(x, jax.core.Tracer) for x in new.consts):
        return jaxpr
    held = jaxprs.trace(lambda _: new.consts, [])
    run = lambda xs: jax.core.eval_jaxpr(new.jaxpr, bind_fused(held, [], "xla"), *xs)
    return jaxprs.trace(run, new.in_avals)


def _backward_rule(backend: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    def fused(*args: Any) -> Any:
        jaxpr, leaves, structure = traced_on_leaves(rule, wrap_static((args, {})))
        results = jaxprs.call(_rewritten(jaxpr, backend, {}), *leaves)
        return unwrap_static(jax.tree.unflatten(structure, results))

    return fused
