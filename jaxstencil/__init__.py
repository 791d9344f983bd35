"""Fast, differentiable stencils, sweeps, views, ring buffers, masked loops and recurrences."""

from jaxstencil import extend, lowering, ndimage, primitives, rolling, signal
from jaxstencil._api.masks import cond, masked, masked_while, piecewise, switch, vmap
from jaxstencil._api.programs import explain, fuse
from jaxstencil._api.recurrences import scan_along_axis
from jaxstencil._api.rings import (
    PriorityRing,
    PrioritySample,
    Ring,
    RingBuffer,
    Sample,
    ring_extend,
    ring_insert,
    ring_prioritize,
    ring_update,
)
from jaxstencil._api.stencils.boundary import Dirichlet, Neumann
from jaxstencil._api.stencils.sharding import shard
from jaxstencil._api.stencils.stencil import stencil
from jaxstencil._api.stencils.sweep import sweep
from jaxstencil._api.stepping import explain_steps, iterate, scan
from jaxstencil._api.views import (
    as_strided,
    from_buffer,
    moving_window,
    sliding_window_view,
    strided_add,
    strided_set,
)

__all__ = [
    "Dirichlet",
    "Neumann",
    "PriorityRing",
    "PrioritySample",
    "Ring",
    "RingBuffer",
    "Sample",
    "as_strided",
    "cond",
    "explain",
    "explain_steps",
    "extend",
    "from_buffer",
    "fuse",
    "iterate",
    "lowering",
    "masked",
    "masked_while",
    "moving_window",
    "ndimage",
    "piecewise",
    "primitives",
    "ring_extend",
    "ring_insert",
    "ring_prioritize",
    "ring_update",
    "rolling",
    "scan",
    "scan_along_axis",
    "shard",
    "signal",
    "sliding_window_view",
    "stencil",
    "strided_add",
    "strided_set",
    "sweep",
    "switch",
    "vmap",
]
