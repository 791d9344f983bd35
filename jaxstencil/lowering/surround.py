"""Runs the parts of a step that are not on the grid, before and after a back end runs the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._base import meshes
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import points
from jaxstencil._compiler.pipeline.fields import Feed
from jaxstencil._compiler.pipeline.roles import Role, Roles
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.loop import Loop
from jaxstencil.lowering.chunks import in_chunks
from jaxstencil.lowering.xla.steps import repeat

# `run_grid(count, fields, operands, loop)` gives the last fields, and each reading at every step.
RunGrid = Callable[[Any, Sequence[Any], Sequence[Any], Loop], tuple[list[Any], list[Any]]]

# Tables of values by step are made for this many elements at a time, or for a field's worth.
_TABLE_ELEMENTS = 1 << 20
_MOST_ROWS = 4096
_FEWEST_ROWS = 4


def run_fused(
    roles: Roles,
    feeds: Sequence[Feed],
    read: Sequence[Value],
    run_grid: RunGrid,
    count: Any,
    arrays: Sequence[Any],
    loop: Loop,
) -> list[Any]:
    """`run_grid` takes an operand for each of `feeds`, and gives a reading for each of `read`."""
    consts, carry, xs = loop.inputs(arrays)
    parts = _Parts(roles, feeds, read, consts)
    run = functools.partial(parts.run, run_grid)
    return in_chunks(run, count, carry, xs, loop, parts.most_steps())


class _Parts:
    def __init__(
        self, roles: Roles, feeds: Sequence[Feed], read: Sequence[Value], consts: Sequence[Any]
    ):
        self.roles, self.feeds, self.read = roles, feeds, read
        self.carries = {
            role: [i for i, value in enumerate(roles.carry) if roles[value] == role]
            for role in Role
        }
        self.late_ys = [y for y in roles.ys if y not in read]
        self.late = [*(roles.following[i] for i in self.carries[Role.AFTER]), *self.late_ys]
        behind_late = graph.ancestors(self.late, stop=set(read))
        steps = [x.step for x in behind_late if x.step and roles[x] >= Role.GRID and x not in read]
        needed = [x for feed in feeds for x in feed.values] + self.late
        needed += [x for step in steps for x in step.inputs]
        self.tabled = [
            x for x in dict.fromkeys(needed) if roles[x] == Role.BEFORE and x not in roles.xs
        ]
        early = [*self.tabled, *(roles.following[i] for i in self.carries[Role.BEFORE])]
        needed += [x for value in graph.ancestors(early) if value.step for x in value.step.inputs]
        self.fixed = dict(zip(roles.consts, consts))
        fixed = [x for x in [*needed, *early] if roles[x] == Role.FIXED]
        graph.evaluate(
            fixed, self.fixed.__getitem__, known=self.fixed, apply=graph.bind_on_own_mesh
        )

    def most_steps(self) -> int | None:
        """How many steps may run at a time, if there are tables to bound."""
        kept = [x for x in self.read if x not in self.roles.ys]
        row = sum(value.aval.size for value in (*self.tabled, *kept))
        rows = max(_TABLE_ELEMENTS, math.prod(self.roles.shape)) // max(row, 1)
        if rows < _FEWEST_ROWS:
            raise Unsupported("the step makes large arrays that are not on the grid")
        return min(rows, _MOST_ROWS) if row else None

    def run(
        self, run_grid: RunGrid, count: Any, carry: Sequence[Any], xs: Sequence[Any], loop: Loop
    ) -> tuple[list[Any], list[Any]]:
        roles, carry = self.roles, list(carry)
        tables = dict(zip(roles.xs, xs))

        def advance(role: Role, wanted: Sequence[Value]) -> None:
            """Loop over the carries of one role, and add `wanted` to the tables."""
            own = self.carries[role]
            outputs = [*(roles.following[i] for i in own), *wanted]
            used = [x for x in graph.ancestors(outputs, stop=tables) if x in tables]

            def step(state: Sequence[Any], row: Sequence[Any]) -> tuple[list[Any], list[Any]]:
                known = {
                    **self.fixed,
                    **dict(zip([*(roles.carry[i] for i in own), *used], [*state, *row])),
                }
                results = graph.evaluate(
                    outputs, known.__getitem__, known=known, apply=graph.bind_on_own_mesh
                )
                results = [
                    typed(meshes.on_current_mesh(x), value) for x, value in zip(results, outputs)
                ]
                return results[: len(own)], results[len(own) :]

            if outputs:
                state, rows = [carry[i] for i in own], [tables[x] for x in used]
                state, made = repeat(step, count, state, rows, [x.aval for x in wanted], loop)
                tables.update(zip(wanted, made))
                for i, value in zip(own, state):
                    carry[i] = value

        advance(Role.BEFORE, self.tabled)
        known = {**self.fixed, **tables}
        operands = [feed.make(*(typed(known[x], x) for x in feed.values)) for feed in self.feeds]
        fields, readings = run_grid(
            count, [carry[i] for i in self.carries[Role.GRID]], operands, loop
        )
        for i, field in zip(self.carries[Role.GRID], fields):
            carry[i] = field
        for value, rows in zip(self.read, readings):
            rows = meshes.on_current_mesh(rows)
            tables[value] = self._filled(value, rows.reshape(len(rows), *value.aval.shape), count)
        advance(Role.AFTER, list(dict.fromkeys(self.late_ys)))
        return carry, [tables[y] for y in roles.ys]

    def _is_compiled(self, value: Value) -> bool:
        """Whether a gather was compiled, in which case all of its points are inside."""
        assert value.step is not None
        return not any(feed.values == value.step.inputs[1:] for feed in self.feeds)

    def _filled(self, value: Value, rows: Any, count: Any) -> Any:
        """Points that are outside the grid have been read as zero."""
        if (step := value.step) is None or step.name != "gather" or self._is_compiled(value):
            return rows
        cells = points.flat(step, *(self.fixed[x] for x in step.inputs[1:]))
        cells = meshes.on_current_mesh(cells)
        is_run = np.arange(len(rows), dtype=np.int32) < count
        is_missing = is_run.reshape(-1, *[1] * value.aval.ndim) & (cells < 0).reshape(
            1, *value.aval.shape
        )
        fill = step.eqn.params["fill_value"]
        return jnp.where(is_missing, jnp.asarray(0 if fill is None else fill, rows.dtype), rows)


def typed(array: Any, value: Value) -> Any:
    return array if isinstance(array, jax.Array) else jnp.asarray(array, value.aval.dtype)
