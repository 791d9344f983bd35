"""Describes how a stencil call will run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxstencil._api.stencils.capture import Captured
from jaxstencil._api.stencils.reads import WindowRead
from jaxstencil._ir import graph
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.kernel_view import KernelView
from jaxstencil.lowering import registry
from jaxstencil.primitives.stencil import stencil_p

_MOST_TAPS_SHOWN = 32


def explanation(captured: Captured, kernel: Kernel, operands: Sequence[Any], backend: str) -> str:
    """Must be called while tracing, since it tries the lowering rules on `operands`."""
    reads = [v.label for v in graph.inputs_of(captured.body) if isinstance(v.label, WindowRead)]
    taps = [_as_written(read) for read in reads[:_MOST_TAPS_SHOWN]]
    if len(reads) > len(taps):
        taps.append(f"and {len(reads) - len(taps)} more")
    lines = [
        f"taps: {', '.join(taps) or 'none'}",
        f"halo: {captured.halo}",
        f"cells: {kernel.shape}",
    ]
    if 0 in kernel.shape:
        return "\n".join([*lines, "backend: none, since there are no cells"])
    platform = registry.default_platform()
    with registry.collect_notes() as notes:
        choice = registry.run(
            stencil_p, backend, platform, operands, {"kernel": KernelView(kernel)}
        )
    lines.append(f"backend: {choice.backend}, on {platform}")
    lines += [f"schedule: {note}" for note in notes]
    lines += [f"passed over {name}: {reason}" for name, reason in choice.passed_over.items()]
    return "\n".join(lines)


def _as_written(read: WindowRead) -> str:
    def entry(offsets: int | range) -> str:
        if isinstance(offsets, int):
            return str(offsets)
        return f"{offsets.start}:{offsets.stop}" + (f":{offsets.step}" if offsets.step != 1 else "")

    return f"{read.window.name}[{', '.join(map(entry, read.offsets))}]"
