"""Reverse mode may treat a block of several steps as one step.

It then keeps only the state at the start of each block. The states within it are values of the
block's adjoint like any others, so a fused loop computes them in cache, just before they are used.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base.sizes import any_symbolic
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import jaxprs
from jaxstencil._ir.loop import Loop
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives.steps.primitive import steps_p
from jaxstencil.primitives.steps.pullback import Arrays, Pullback, Rows
from jaxstencil.primitives.steps.sweeps import Sweeps, grouped

# A shorter block moves as much through memory as it saves.
_FEWEST_STEPS = 8
# A smaller grid's states stay in cache anyway. Fewer updates of a cell would not repay the seconds
# that a block takes to compile.
_LEAST_CELLS, _LEAST_UPDATES = 1 << 17, 1 << 26


def size(sweeps: Sweeps, state: Arrays, rows: Rows, carried: Arrays) -> int:
    """The steps in a block, which is 1 unless native code would fuse them and their adjoints."""
    loop, pullback = sweeps.loop, sweeps.pullback
    length, sizes = loop.length, [x.size for x in jax.tree.leaves(rows)]
    cells = [x.size for x in state.values()]
    if not (length and pullback.kept) or loop.may_stop_early or any_symbolic([*cells, *sizes]):
        return 1
    # Rows as large as the grid would go through memory anyway.
    least = max([_LEAST_UPDATES, length * _LEAST_CELLS, *(16 * size for size in sizes)])
    if (
        length * max(cells) < least
        or loop.progress
        or pullback.jaxpr.effects
        or jax.device_count() > 1
    ):
        return 1
    whole = dataclasses.replace(sweeps, states=length)
    eqns = jaxprs.equations([jax.make_jaxpr(lambda: whole.reverse(length, state, rows, carried))()])
    loops = [eqn.params for eqn in eqns if eqn.primitive is steps_p]
    if len(loops) != 2 or not all(_is_native(x["backend"]) for x in loops):
        return 1
    try:
        longest = built_in.from_llvm("blocks", "longest")(*loops)
    except Unsupported:
        return 1
    # Steps that fill no block are reversed one by one, with up to half of the states allowed.
    most = min(longest, length, int(sweeps.states / 2 / pullback.share))
    return min(range(most, _FEWEST_STEPS - 1, -1), key=lambda k: length % k > 0, default=1)


def reverse(
    sweeps: Sweeps, size: int, state: Arrays, rows: Rows, carried: Arrays
) -> tuple[Arrays, Arrays, Arrays]:
    """As `Sweeps.reverse`. Steps that are left over come first, where they are cheap to repeat."""
    loop, single = sweeps.loop, sweeps.pullback
    count, rest = divmod(loop.length or 0, size)
    first = dataclasses.replace(sweeps, loop=loop.but(length=rest))
    first_rows = jax.tree.map(lambda x: x[:rest], rows)
    rows = jax.tree.map(lambda x: grouped(x[rest:], size), rows)
    joined = _joined(single.jaxpr, loop, size)
    pullback = Pullback(joined, single.consts, single.wanted, state, carried, rows)
    states = sweeps.states - (rest and 1 + math.ceil(rest * single.share))
    later = Sweeps(pullback, loop.but(length=count), max(states, 1), size)
    start = first.forward(rest, rest, state, first_rows[0]) if rest else state
    carried, totals, by_row = later.reverse(count, start, rows, carried)
    by_row = {i: lax.collapse(x, 0, 2) for i, x in by_row.items()}
    if not rest:
        return carried, totals, by_row
    carried, more, earlier = first.reverse(rest, state, first_rows, carried)
    by_row = {i: jnp.concatenate([earlier[i], x]) for i, x in by_row.items()}
    return carried, jax.tree.map(jnp.add, totals, more), by_row


def _is_native(backend: Any) -> bool:
    return (registry.first_choice() if backend == "auto" else backend) == "llvm"


def _joined(jaxpr: core.ClosedJaxpr, loop: Loop, steps: int) -> core.ClosedJaxpr:
    """The jaxpr of a block, whose `x` and `y` have a row for each of its steps."""
    consts, carry, x = loop.inputs(jaxpr.in_avals)

    def block(arrays: list[Any]) -> list[Any]:
        (consts, carry, xs), ys = loop.inputs(arrays), []
        for k in range(steps):
            carry, y = loop.outputs(jaxprs.call(jaxpr, *consts, *carry, *(x[k] for x in xs)))
            ys.append(y)
        return [*carry, *map(jnp.stack, zip(*ys))]

    return jaxprs.trace(block, [*consts, *carry, *(core.unmapped_aval(steps, 0, a) for a in x)])
