"""Reverse mode for a loop over time steps, written as more such loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxstencil._ir.loop import Loop
from jaxstencil.primitives.steps import blocks, checkpoints
from jaxstencil.primitives.steps.pullback import Arrays, Pullback
from jaxstencil.primitives.steps.sweeps import Sweeps


def pull_back(
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    count: Any,
    primals: Sequence[Any],
    cotangents: Arrays,
    wanted: Sequence[int],
) -> Arrays:
    """The cotangents of the `wanted` inputs. `cotangents` has every carry that ever gets one."""
    consts, carry, xs = map(dict, loop.inputs(list(enumerate(primals))))
    carried = {i: x for i, x in cotangents.items() if i < loop.carries}
    rows = xs, {i: x for i, x in cotangents.items() if i >= loop.carries}
    if loop.reverse:
        rows = _mirrored(rows, count)
    pullback = Pullback(jaxpr, consts, wanted, carry, carried, rows)
    sweeps = Sweeps(pullback, loop, checkpoints.allowance(loop.length, loop.checkpoints))
    if (size := blocks.size(sweeps, carry, rows, carried)) > 1:
        carried, totals, by_row = blocks.reverse(sweeps, size, carry, rows, carried)
    else:
        carried, totals, by_row = sweeps.reverse(count, carry, rows, carried)
    return {
        **totals,
        **{loop.consts + i: x for i, x in carried.items()},
        **(_mirrored(by_row, count) if loop.reverse else by_row),
    }


def _mirrored(rows: Any, count: Any) -> Any:
    """The first `count` rows of each array in the opposite order, and the rest where they are."""

    def mirror(array: Any) -> Any:
        index = jnp.arange(len(array), dtype=jnp.int32)
        return array[jnp.where(index < count, count - 1 - index, index)]

    return jax.tree.map(mirror, rows)
