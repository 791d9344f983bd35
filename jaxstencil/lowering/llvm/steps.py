"""A loop over time steps, with several steps in each pass over memory."""

from __future__ import annotations

import functools
from typing import Any

from jax.extend import core

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline import build
from jaxstencil._compiler.pipeline.roles import Roles
from jaxstencil._ir.loop import Loop
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.emit import check_size
from jaxstencil.lowering.llvm.wavefront import passes, schedule
from jaxstencil.lowering.llvm.wavefront.layout import Geometry
from jaxstencil.lowering.llvm.wavefront.stage import Stage
from jaxstencil.lowering.surround import run_fused


def lower(count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop) -> list[Any]:
    roles = Roles(jaxpr, loop, backends=("auto", "llvm"))
    plan = build.plan(roles, "llvm")
    pipeline = plan.pipeline
    geometry = Geometry(pipeline, host.target().lanes(field.dtype for field in pipeline.homes))
    if any(reading.kept > len(geometry.outer) for reading in pipeline.readings):
        raise Unsupported("the step sums a field and keeps an axis that its stencils move along")
    stages = [Stage(geometry, fields) for fields in pipeline.stages]
    check_size([node for stage in stages for node in stage.nodes])
    operations = check_size([node for stage in stages for node in stage.inside])
    layout = schedule.choose(geometry, operations, loop.length)
    registry.note(layout)
    run = functools.partial(passes.run, layout, stages)
    return run_fused(roles, plan.feeds, plan.read, run, count, arrays, loop)
