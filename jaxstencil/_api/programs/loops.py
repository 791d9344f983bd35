"""Finds the `lax.scan`s and `lax.fori_loop`s that step a grid in time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxstencil._api.programs.barriers import barrier, is_small, within
from jaxstencil._base import compat
from jaxstencil._compiler.lift.indexed import UPDATES
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS
from jaxstencil._compiler.pipeline.costs import only_moves
from jaxstencil._compiler.pipeline.prospects import Prospects
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.constants import Constants, is_table
from jaxstencil._ir.graph import Value, as_graph
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil._ir.loop import Loop
from jaxstencil.primitives.steps.primitive import run_steps

_LEAST_CELLS = 256
# Reverse mode keeps every state, as it would without us, if together they are no larger than this.
_BYTES_OF_STATES = 32 << 20


def fixed_operands(eqn: core.JaxprEqn) -> dict[int, Any]:
    """The operands that a body gets as they are, each with a variable of it that stands for one."""
    params, count = eqn.params, len(eqn.invars)
    if eqn.primitive.name == "while":
        first, body = params["cond_nconsts"], params["body_jaxpr"].jaxpr
        return dict(enumerate(body.invars[: params["body_nconsts"]], first))
    bodies = list(jaxprs.inner_jaxprs(params))
    if len(bodies) != 1:
        return {}
    fixed = compat.scan_counts(eqn)[0] if eqn.primitive.name == "scan" else count
    return dict(enumerate(bodies[0].jaxpr.invars[:fixed]))


def as_time_steps(eqn: core.JaxprEqn, arrays: Sequence[Any], backend: str) -> list[Any] | None:
    """The results of a loop, or None if it is not one of these, or is better left as it is."""
    params = eqn.params
    if eqn.primitive.name == "scan":
        consts, carry, xs = jaxprs.split(arrays, *compat.scan_counts(eqn))
        body, count = params["jaxpr"], params["length"]
        if not (isinstance(count, int) and 0 < count < 2**31):
            return None
        size = count * sum(np.size(x) * jax.typeof(x).dtype.itemsize for x in carry)
        kept = count if size <= _BYTES_OF_STATES else None
        loop = Loop(length=count, reverse=params["reverse"], checkpoints=kept, backend=backend)
    elif eqn.primitive.name == "while":
        _, consts, carry = jaxprs.split(arrays, params["cond_nconsts"], params["body_nconsts"])
        body, xs, loop = params["body_jaxpr"], [], Loop(backend=backend)
        if not _counts_up(params["cond_jaxpr"], body, len(consts)):
            return None
        count = jnp.where(carry[1] > carry[0], carry[1] - carry[0], 0).astype(jnp.int32)
    else:
        return None
    if not _steps_a_grid(body, consts, len(carry), backend):
        return None
    loop = loop.but(carries=len(carry))
    step = lambda carry, x: loop.outputs(jaxprs.call(body, *consts, *carry, *x))
    carry, ys = run_steps(step, count, list(map(jnp.asarray, carry)), xs, loop)
    return [*carry, *ys]


def _steps_a_grid(body: Jaxpr, consts: Sequence[Any], carries: int, backend: str) -> bool:
    """Reverse mode runs steps again, which does not pay if XLA does much of each."""
    inputs, outputs = as_graph(body)
    steps = graph.steps_behind(outputs)
    if body.effects or any(barrier(step) and not is_small(step) for step in steps):
        return False
    inner = list(within(steps))
    computed = (x for x in inner if not (only_moves(x) or x.name in UPDATES))
    most = MOST_CHANNELS * max((step.largest_size for step in computed), default=math.inf)
    if any(x.step and x.step.name in UPDATES and x.aval.size > most for x in outputs[:carries]):
        return False  # It would copy a long history, kept in the state, into each checkpoint.
    constants = Constants({x: np.asarray(c) for x, c in zip(inputs, consts) if is_table(c)})
    prospects = Prospects.of(inner, _LEAST_CELLS if backend == "auto" else 2, constants)
    return prospects.has_neighbours if backend == "auto" else prospects.is_anything


def _counts_up(test: Jaxpr, body: Jaxpr, consts: int) -> bool:
    """Whether it is what `fori_loop` makes of traced bounds: `i, n, ...` while `i < n`."""
    (tested, (going,)), (inputs, following) = as_graph(test), as_graph(body)
    if test.effects or len(following) < 2 or len(tested) != len(following):
        return False
    index, stop = inputs[consts : consts + 2]
    is_one = lambda x: x.is_concrete and not x.aval.shape and x.constant == 1
    return (
        index.aval.shape == ()
        and index.aval.dtype in (np.int32, np.int64)
        and _operands(going, "lt") == tuple(tested[:2])
        and following[1] is stop
        and (added := _operands(following[0], "add"))[:1] == (index,)
        and is_one(added[1])
    )


def _operands(value: Value, name: str) -> tuple[Value, ...]:
    return value.step.inputs if value.step and value.step.name == name else ()
