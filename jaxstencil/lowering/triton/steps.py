"""A loop over time steps of a 1-D or 2-D grid, with several steps in each launch.

A program loads a block, steps it in registers, and stores the middle, which its margins kept right.
Neighbours come from `tl.gather`. Any other loop launches each stencil at each step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import build
from jaxstencil._compiler.pipeline.roles import Roles
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import nodes_of
from jaxstencil.lowering import registry
from jaxstencil.lowering.surround import run_fused
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size
from jaxstencil.lowering.triton.step_block import StepBlock
from jaxstencil.lowering.triton.step_tiling import StepTiling
from jaxstencil.lowering.xla import steps as one_by_one


def lower(
    count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop, interpret: bool
) -> list[Any]:
    try:
        roles = Roles(jaxpr, loop, backends=["triton_interpreter" if interpret else "triton"])
        plan = build.plan(roles, "triton")
        check_size([node for stage in plan.pipeline.stages for node in nodes_of(stage)])
        tiling = StepTiling.of(plan.pipeline)
        run = functools.partial(_run_passes, tiling, interpret)
        results = run_fused(roles, plan.feeds, plan.read, run, count, arrays, loop)
    except Unsupported as declined:
        registry.note(f"no, since {declined}")
        return one_by_one.lower(count, *arrays, jaxpr=jaxpr, loop=loop)
    registry.note(tiling)
    return results


def _run_passes(
    tiling: StepTiling,
    interpret: bool,
    count: Any,
    fields: Sequence[Any],
    operands: Sequence[Any],
    loop: Loop,
) -> tuple[list[Any], list[Any]]:
    pipeline, size = tiling.pipeline, len(fields)

    def one_pass(state: Sequence[Any], _: Any) -> tuple[list[Any], list[Any]]:
        done, *arrays = state
        steps = jnp.minimum(count - done, tiling.depth)
        when = jnp.stack([steps, count - 1 - done if loop.reverse else done])

        def emit_block(block: launch.Block) -> None:
            steps, first_row = (block.code.index((block.operands[-1] + i).load()) for i in (0, 1))
            tables = block.operands[len(arrays) : -1]
            row_sizes = [math.prod(x.shape[1:]) for x in operands]
            StepBlock(block, tiling, tables, row_sizes).emit(steps, first_row, loop.reverse)

        following = launch.call(
            emit_block,
            [*arrays, *operands, when],
            arrays,
            name="steps",
            programs=math.prod(tiling.counts),
            interpret=interpret,
            warps=tiling.warps,
            aliases={i: i for i in range(size, len(arrays))},
        )
        return [done + steps, *following], []

    tables = [jnp.zeros((loop.length, *pipeline.shape), x.field.dtype) for x in pipeline.readings]
    passes = count // tiling.depth + (count % tiling.depth > 0).astype(jnp.int32)
    state = [jnp.int32(0), *fields, *tables]
    (_, *last), _ = one_by_one.repeat(one_pass, passes, state, [], [], Loop(), together=2)
    return last[:size], last[size:]
