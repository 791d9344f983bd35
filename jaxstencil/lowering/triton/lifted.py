"""Pipelines on Triton. A loop over a 1-D or 2-D grid takes several steps in each launch.

A program then loads a block, steps it in registers, and stores the middle, which its margins kept
right. Neighbours come from `tl.gather`. Anything else is a launch for each stage.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import Pipeline, nodes_of
from jaxstencil.lowering import lifted, registry
from jaxstencil.lowering.surround import RunGrid
from jaxstencil.lowering.triton import launch, stages
from jaxstencil.lowering.triton.emit import check_size
from jaxstencil.lowering.triton.step_block import StepBlock
from jaxstencil.lowering.triton.step_tiling import StepTiling
from jaxstencil.lowering.xla import steps as one_by_one


def lower_call(*arrays: Any, interpret: bool, **params: Any) -> list[Any]:
    return lifted.call(_generator(interpret), *arrays, **params)


def lower_steps(*arrays: Any, interpret: bool, **params: Any) -> list[Any]:
    return lifted.steps(_generator(interpret), *arrays, **params)


def _generator(interpret: bool) -> lifted.Generator:
    def once(pipeline: Pipeline) -> Callable[[Sequence[Any]], list[Any]]:
        count = len(list(stages.launches(pipeline)))
        registry.note(f"a pass, of {count} launch{'es' * (count > 1)}, on {pipeline.shape}")
        return functools.partial(stages.run, pipeline, interpret)

    def in_time(pipeline: Pipeline, loop: Loop) -> RunGrid:
        check_size([node for stage in pipeline.stages for node in nodes_of(stage)])
        registry.note(tiling := StepTiling.of(pipeline))
        return functools.partial(_run_passes, tiling, interpret)

    return lifted.Generator("triton_interpreter" if interpret else "triton", once, in_time)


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
            StepBlock(block, tiling, tables).emit(steps, first_row, loop.reverse)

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

    tables = [jnp.zeros((loop.length, *x.array.shape), x.array.dtype) for x in pipeline.readings]
    passes = count // tiling.depth + (count % tiling.depth > 0).astype(jnp.int32)
    state = [jnp.int32(0), *fields, *tables]
    (_, *last), _ = one_by_one.repeat(one_pass, passes, state, [], [], Loop(), together=2)
    return last[:size], last[size:]
