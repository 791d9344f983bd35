"""Ring buffers: immutable pytrees for JAX code, and a mutable one for Python loops."""

from jaxstencil._api.rings import flax_state
from jaxstencil._api.rings.buffer import RingBuffer
from jaxstencil._api.rings.insert import ring_extend, ring_insert
from jaxstencil._api.rings.priority_ring import PriorityRing
from jaxstencil._api.rings.ranking import PrioritySample
from jaxstencil._api.rings.ring import Ring
from jaxstencil._api.rings.sampling import Sample
from jaxstencil._api.rings.update import ring_prioritize, ring_update
from jaxstencil._base.imports import when_imported

__all__ = [
    "PriorityRing",
    "PrioritySample",
    "Ring",
    "RingBuffer",
    "Sample",
    "ring_extend",
    "ring_insert",
    "ring_prioritize",
    "ring_update",
]

when_imported("flax.serialization", flax_state.register)
