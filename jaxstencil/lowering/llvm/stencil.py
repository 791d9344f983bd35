"""A stencil as native code: a small one in one pass over the arrays, and any other in tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxstencil._compiler.scalar.stencil import points_of, scalarize_kernel
from jaxstencil._compiler.windows.passes import Pass, Passes, one_by_one
from jaxstencil._compiler.windows.split import in_passes
from jaxstencil._ir.kernel import Kernel, Tap
from jaxstencil._ir.program import in_order
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm.one_pass import emit as one_pass
from jaxstencil.lowering.llvm.order.select import select
from jaxstencil.lowering.llvm.tiles import chain, emit, layout
from jaxstencil.lowering.storage import on_plain_kernel

# A read that may leave its array takes masked loads and selects. Many of those are slower, to
# compile and to run, than a copy of the tile with the boundary rules applied.
_MOST_TAPS_IN_PLACE = 27
_MOST_SUMS = 400


@on_plain_kernel
def lower(*arrays: Any, kernel: Kernel) -> list[Any]:
    return in_passes(kernel, arrays, _run, select, registry.note, has_loops=True)


def _run(passes: Sequence[Pass], arrays: Sequence[Any]) -> list[Any]:
    stages = chain.Chain(passes, arrays)
    last = stages.stages[-1]
    if (count := _sums(last)) > _MOST_SUMS:
        registry.prefer_another(f"XLA compiles these {count} sums over the cells far sooner")
    if len(passes) == 1 and _suits_one_pass(last):
        return one_pass.run(last.kernel, [arrays[i] for i in passes[0].operands], last.scalar)
    try:
        return emit.run(stages, layout.Layout(stages))
    except layout.TooSparse:
        if len(passes) > 1:
            return one_by_one(_alone)(passes, arrays)
    operands = [arrays[i] for i in passes[0].operands]
    return one_pass.run(last.kernel, operands, scalarize_kernel(last.kernel, operands, "llvm"))


def _alone(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    return Passes(arrays, kernel.extensions, _run).only(kernel)


def _suits_one_pass(stage: chain.Stage) -> bool:
    writes = stage.scalar.writes
    taps = [x for x in points_of(writes) if isinstance(x.read, Tap) and x.read.spans]
    has_loops = any(node.op == "fold" for node in in_order(writes))
    return not has_loops and len(taps) <= _MOST_TAPS_IN_PLACE and stage.widest_bytes >= 4


def _sums(stage: chain.Stage) -> int:
    """Those that are unrolled."""
    writes = (node for node in stage.scalar.writes if node.op == "write")
    return sum(bool(stage.kernel.summed_axes[node.params["result"]]) for node in writes)
