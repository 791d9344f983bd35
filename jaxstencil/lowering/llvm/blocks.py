"""How many steps a gradient can run again in cache, just ahead of their adjoints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from jaxstencil._compiler import passes
from jaxstencil._compiler.pipeline.planner import Options
from jaxstencil._compiler.pipeline.skew import Skew
from jaxstencil._ir.pipeline import nodes_of
from jaxstencil._ir.program import in_order
from jaxstencil.lowering.llvm import host

# These bound the time to compile a block.
_MOST_STEPS, _MOST_NODES = 12, 2400
# Narrower tiles would spend what a block saves on their margins.
_FEWEST_COLUMNS = 600


def longest(*loops: Mapping[str, Any]) -> int:
    """`loops` are the parameters of the loop that keeps a step's values, and of its adjoint."""
    plain = (passes.in_parts(x["jaxpr"], x["loop"]) for x in loops)
    both = [
        passes.in_time(*passes.prepared(jaxpr), loop, Options("llvm"))[1].pipeline
        for jaxpr, loop in plain
    ]
    forward, adjoint = both
    if len(forward.shape) != len(adjoint.shape):
        return 1
    axes = range(len(forward.shape))
    lag = lambda x, axis: max(Skew.of(x, axis, side).per_step for side in (0, 1))
    lags = [lag(forward, axis) + lag(adjoint, axis) for axis in axes]
    if sum(map(bool, lags)) > 2:
        return 1
    # A step's values wait for the later steps and for their adjoints, so `k` steps keep about
    # `k * k / 2` of these lags in rows. The fields that pass between steps need as much again.
    kept = sum(field.dtype.itemsize for field in adjoint.loaded if not field.is_fixed)
    fitting = math.isqrt(host.cache_bytes(2) // (_FEWEST_COLUMNS * max(1, kept * max(lags))))
    nodes = sum(len(in_order(nodes_of(stage))) for x in both for stage in x.stages)
    return min(_MOST_STEPS, fitting, _MOST_NODES // nodes)
