"""Makes code harmless in the lanes that do not reach it.

Both sides of an `if` are traced into one straight line, as with `jnp.where`. The side that a lane
does not take may compute anything, but must not put NaN into a gradient, loop or have effects.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs, movement
from jaxstencil._ir.control.flow import count_loops

# A zero cotangent goes back through these as zero, whatever their operands are.
_HARMLESS = movement.UNCHANGED | movement.names(
    """add add_any and ceil convert_element_type dynamic_slice dynamic_update_slice eq floor gather
    ge gt iota le lt max min ne neg not or reduce_sum scatter scatter-add select_n sub
    window_position window_tap"""
)


class LiveTrace(compat.InterposedTrace):
    """`live` is True, or the traced test that tells whether a lane is running this code."""

    def __init__(self) -> None:
        super().__init__()
        self.live: Any = True
        # What to use for a value under a test, by the ids of both, which the entry keeps alive.
        self._guarded: dict[tuple[int, int], tuple[Any, ...]] = {}

    def close(self) -> None:
        self.live, self._guarded = True, {}

    def apply(self, operation: compat.Operation, operands: Sequence[Any]) -> Any:
        if self.live is True:
            return operation(self.parent, operands)
        run = lambda *xs: operation(compat.current_trace(), xs)
        with compat.in_trace(self.parent):
            jaxpr, shapes = compat.make_jaxpr(run, *operands, return_shape=True)
            if jaxpr.effects or count_loops([jaxpr]):
                zeros = lambda: jax.tree.map(lambda x: lax.full(x.shape, 0, x.dtype), shapes)
                return lax.cond(self.live, lambda: run(*operands), zeros)
        return self._guarding(operation, operands)

    def stage_value(self, value: Any) -> Any:
        return self.parent.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        name = primitive.name
        operation = lambda trace, xs: trace.process_primitive(primitive, xs, params)
        if self.live is True or _is_harmless(name):
            return operation(self.parent, operands)
        if name == "jit":
            jaxpr = compat.closed(params["jaxpr"])
            if _is_all_harmless(jaxpr):
                return operation(self.parent, operands)
            # Opened, so that a table which it only indexes is still the same in every lane.
            with compat.in_trace(self):
                return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands)
        return (self._guarding if name in movement.ELEMENTWISE else self.apply)(operation, operands)

    def _guarding(self, operation: compat.Operation, operands: Sequence[Any]) -> Any:
        results = operation(self.parent, list(map(self._guard, operands)))
        for x in jax.tree.leaves(results):
            self._guarded[id(x), id(self.live)] = x, self.live
        return results

    def _guard(self, x: Any) -> Any:
        """`x`, with no derivative where it is not live. Going forward, this compiles to nothing."""
        if not (isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)):
            return x
        if (key := (id(x), id(self.live))) not in self._guarded:
            with compat.in_trace(self.parent):
                self._guarded[key] = lax.select(self.live, x, lax.stop_gradient(x)), self.live, x
        return self._guarded[key][0]


def _is_harmless(name: str) -> bool:
    return name in _HARMLESS or movement.is_move(name)


@jaxprs.per_jaxpr
def _is_all_harmless(jaxpr: jaxprs.Jaxpr) -> bool:
    names = (eqn.primitive.name for eqn in jaxprs.equations([jaxpr]))
    return all(name == "jit" or _is_harmless(name) for name in names)
