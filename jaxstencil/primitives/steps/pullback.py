"""One step's pullback, in two parts: one that goes with the step, and one that comes back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxstencil._base import compat, meshes
from jaxstencil._base.sizes import comparable
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.graph import Value, as_graph
from jaxstencil._transforms import custom_rules
from jaxstencil.primitives.steps.primitive import row_of
from jaxstencil.primitives.steps.residuals import residuals, size_in_bytes
from jaxstencil.primitives.steps.totals import Total, with_plain_sums

# Arrays by their position among the step's inputs, or among its outputs.
Arrays = dict[int, Any]
# The `xs`, and the cotangents of the `ys`.
Rows = tuple[Arrays, Arrays]
# The cotangents of the carry, and the terms of those of the constants, summed so far.
Adjoints = tuple[Arrays, dict[int, list[Any]]]

# What is kept for a step counts for at least this much of a state.
_LEAST_SHARE = 1 / 16


class Pullback:
    """For the `wanted` inputs of a step. `carried` has the cotangents of its carry.

    The part that comes back is given the values in `kept`, which are this `share` of a state.
    """

    def __init__(
        self,
        jaxpr: core.ClosedJaxpr,
        consts: Arrays,
        wanted: Sequence[int],
        state: Arrays,
        carried: Arrays,
        rows: Rows,
    ):
        self.jaxpr, self.consts, self.wanted = jaxpr, consts, wanted
        given = state, carried, jax.tree.map(row_of, rows)
        with compat.plain_control_flow():
            traced, shapes = jax.make_jaxpr(self._whole, return_shape=True)(*given)
            outputs = as_graph(traced)[1]
            replay = lambda *leaves: _evaluate(outputs, leaves, with_plain_sums)
            inputs, outputs = as_graph(jax.make_jaxpr(replay)(*traced.in_avals))
        self._state, self._carried, self._row = jax.tree.unflatten(
            jax.tree.structure(given), inputs
        )
        found, self._following = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        largest = max((comparable(x.size) for x in state.values()), default=0)
        self.totals = {i: Total.of(x, largest) for i, x in found.items() if i in consts}
        self._results = (
            {i: found[len(consts) + i] for i in carried},
            {i: total.terms for i, total in self.totals.items()},
            {i: found[i] for i in rows[0] if i in wanted},
        )
        cotangents = jax.tree.leaves((self._carried, self._row[1]))
        self.kept = residuals(jax.tree.leaves(self._results), self._state.values(), cotangents)
        kept, whole = (comparable(size_in_bytes(x)) for x in (self.kept, self._state.values()))
        self.share = max(kept / whole, _LEAST_SHARE) if 0 < whole < math.inf else 1

    def advance(self, state: Arrays, x: Arrays) -> tuple[Arrays, None]:
        """The step, without its outputs or its prints."""
        if custom_rules.count(self.jaxpr.jaxpr.eqns):
            following = _computed(self._following, (self._state, self._row[0]), (state, x))
            return dict(zip(sorted(state), following)), None
        outputs = as_graph(self.jaxpr)[1][: len(state)]
        return dict(zip(sorted(state), _evaluate(outputs, {**self.consts, **state, **x}))), None

    def remember(self, state: Arrays, x: Arrays) -> tuple[Arrays, list[Any]]:
        """The same, giving what is kept."""
        following, kept = _computed(
            (self._following, self.kept), (self._state, self._row[0]), (state, x)
        )
        return dict(zip(sorted(state), following)), kept

    def step_back(self, adjoints: Adjoints, x: tuple[list[Any], Rows]) -> tuple[Adjoints, Arrays]:
        carried, sums = adjoints
        inputs = self._carried, (self.kept, self._row)
        carried, terms, by_row = _computed(self._results, inputs, (carried, x))
        return (carried, jax.tree.map(lax.add, sums, terms)), by_row

    def _whole(self, state: Arrays, carried: Arrays, row: Rows) -> tuple[Arrays, list[Any]]:
        inputs, cotangents = {**self.consts, **state, **row[0]}, {**carried, **row[1]}

        def step(varied: Arrays) -> tuple[Arrays, list[Any]]:
            results = jaxprs.call(self.jaxpr, *(varied.get(i, inputs[i]) for i in sorted(inputs)))
            return {i: results[i] for i in cotangents}, results[: len(state)]

        varied = {*self.wanted, *(len(self.consts) + i for i in carried)}
        results, pullback, following = jax.vjp(step, {i: inputs[i] for i in varied}, has_aux=True)
        axes = {i: meshes.varying_axes(jax.typeof(x)) for i, x in results.items()}
        return pullback({i: meshes.vary(x, axes[i]) for i, x in cotangents.items()})[0], following


def _evaluate(
    outputs: Sequence[Value], inputs: Any, apply: Any = graph.bind_on_own_mesh
) -> list[Any]:
    return graph.evaluate(outputs, lambda value: inputs[value.label], apply=apply)


def _computed(outputs: Any, given: Any, arrays: Any) -> Any:
    """A pytree of values, from the `arrays` of others."""
    values, tree = jax.tree.flatten(outputs)
    known = dict(zip(jax.tree.leaves(given), jax.tree.leaves(arrays), strict=True))
    found = graph.evaluate(values, known.__getitem__, known=known, apply=graph.bind_on_own_mesh)
    return jax.tree.unflatten(tree, found)
