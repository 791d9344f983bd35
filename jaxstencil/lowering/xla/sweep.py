"""A sweep as one loop, which gathers the reads of a wavefront and scatters its results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import graph
from jaxstencil._ir.placement import Placement, without_types
from jaxstencil._ir.sweep import Sweep
from jaxstencil.lowering import registry
from jaxstencil.lowering.fronts import Fronts
from jaxstencil.lowering.xla.rounding import unfused
from jaxstencil.lowering.xla.stencil import gathered


def lower(*arrays: Any, sweep: Sweep) -> list[Any]:
    fronts, kernel = Fronts.of(sweep), sweep.kernel
    registry.note(fronts)
    if (
        max(fronts.count, *filter(lambda n: isinstance(n, int), fronts.sizes)) >= 2**30
        and not jax.config.jax_enable_x64
    ):
        raise Unsupported("2**30 wavefronts, or cells along an axis, need jax_enable_x64")
    if (placement := Placement.of_types(kernel, list(map(jax.typeof, arrays)))) is None:
        return _loop(sweep, fronts, arrays)
    rank = len(kernel.shape)
    split = jax.NamedSharding(placement.mesh, placement.spec(range(rank), rank))
    run = lambda *arrays: _loop(sweep, fronts, arrays)
    return without_types(run, placement.mesh, [split] * sweep.shown, *arrays)


def _loop(sweep: Sweep, fronts: Fronts, arrays: Sequence[Any]) -> list[Any]:
    kernel, rank = sweep.kernel, len(sweep.reverse)
    apply = unfused(kernel.body, lax.optimization_barrier(np.int32(0)))

    def cells(time: Any) -> list[Any]:
        places = [lax.broadcasted_iota(time.dtype, fronts.widths, k).ravel() for k in range(rank)]
        return fronts.cell(time, places, jnp.minimum, jnp.maximum)

    def at_cell(operands: Sequence[Any], cell: Sequence[Any]) -> list[Any]:
        line = [index[None] for index in cell]
        leaf = lambda x: gathered(kernel, x.label, operands, line).reshape(x.aval.shape)
        results = graph.evaluate(kernel.body, leaf, apply=apply)
        return [jnp.asarray(x, value.aval.dtype) for x, value in zip(results, kernel.body)]

    def stored(time: Any, results: list[Any], front: list[Any]) -> list[Any]:
        where = tuple(cells(time))
        return [x.at[where].set(y, mode="promise_in_bounds") for x, y in zip(results, front)]

    def advance(time: Any, carried: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        """A front is stored on the next trip. XLA copies an array that it reads and then writes."""
        results = stored(jnp.maximum(time - 1, 0), *carried)
        operands = [*arrays, *(results[i] for i in sweep.fed)]
        return results, jax.vmap(functools.partial(at_cell, operands))(cells(time))

    blank = [jnp.zeros(x.shape, x.dtype) for x in kernel.results]
    front = [jnp.zeros((math.prod(fronts.widths), *x.shape[rank:]), x.dtype) for x in blank]
    last = jnp.array(fronts.count - 1, int)
    with jax.disable_jit(False):
        carried = lax.fori_loop(jnp.zeros_like(last), last + 1, advance, (blank, front))
    return stored(last, *carried)[: sweep.shown]
