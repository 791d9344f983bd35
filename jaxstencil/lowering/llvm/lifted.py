"""Pipelines as wavefronts: one pass over memory for a program, or for several of its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxstencil._base import compat
from jaxstencil._compiler.pipeline.planner import Options
from jaxstencil._ir import jaxprs
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.mapped import Mapped, over_batch
from jaxstencil._ir.pipeline import Pipeline, nodes_of
from jaxstencil.lowering import lifted, registry
from jaxstencil.lowering.llvm.emit import check_size
from jaxstencil.lowering.llvm.wavefront import passes, search
from jaxstencil.lowering.surround import RunGrid


def _in_time(pipeline: Pipeline, loop: Loop) -> RunGrid:
    check_size([node for stage in pipeline.stages for node in nodes_of(stage)])
    registry.note(plan := search.choose(pipeline, loop.length))
    return functools.partial(passes.run, plan)


def _once(pipeline: Pipeline) -> Callable[[Sequence[Any]], list[Any]]:
    run = _in_time(pipeline, loop := Loop(length=1))
    return lambda operands: [rows[0] for rows in run(None, [], operands, loop)[1]]


_GENERATOR = lifted.Generator("llvm", _once, _in_time)
lower_call = functools.partial(lifted.call, _GENERATOR)
lower_steps = functools.partial(lifted.steps, _GENERATOR)


def lower_small_call(*arrays: Any, jaxpr: jaxprs.Jaxpr, mapped: Mapped) -> list[Any]:
    """Compiled whatever its size, with any batch as more axes of its grid."""
    batch = functools.partial(over_batch, functools.partial(jaxprs.call, jaxpr), mapped=mapped)
    return lower_call(*arrays, jaxpr=compat.make_jaxpr(batch, *arrays), options=Options("llvm"))
