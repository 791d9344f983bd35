"""Pipelines as wavefronts: one pass over memory for a program, or for several of its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxstencil._ir.loop import Loop
from jaxstencil._ir.pipeline import Pipeline, nodes_of
from jaxstencil.lowering import lifted, registry
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.emit import check_size
from jaxstencil.lowering.llvm.wavefront import passes, schedule
from jaxstencil.lowering.llvm.wavefront.layout import Geometry
from jaxstencil.lowering.llvm.wavefront.stage import Stage
from jaxstencil.lowering.surround import RunGrid


def _in_time(pipeline: Pipeline, loop: Loop) -> RunGrid:
    check_size([node for stage in pipeline.stages for node in nodes_of(stage)])
    geometry = Geometry(pipeline, host.target().lanes(field.dtype for field in pipeline.homes))
    stages = [Stage(geometry, fields) for fields in pipeline.stages]
    layout = schedule.choose(geometry, sum(stage.operations for stage in stages), loop.length)
    registry.note(layout)
    return functools.partial(passes.run, layout, stages)


def _once(pipeline: Pipeline) -> Callable[[Sequence[Any]], list[Any]]:
    run = _in_time(pipeline, loop := Loop(length=1))
    return lambda operands: [rows[0] for rows in run(None, [], operands, loop)[1]]


_GENERATOR = lifted.Generator("llvm", _once, _in_time)
lower_call = functools.partial(lifted.call, _GENERATOR)
lower_steps = functools.partial(lifted.steps, _GENERATOR)
