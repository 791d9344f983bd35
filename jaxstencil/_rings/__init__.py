"""Ring buffers: an immutable pytree for JAX code, and a mutable one for Python loops."""

from jaxstencil._rings.buffer import RingBuffer
from jaxstencil._rings.insert import ring_extend, ring_insert
from jaxstencil._rings.ring import Ring
from jaxstencil._rings.sampling import Sample

__all__ = ["Ring", "RingBuffer", "Sample", "ring_extend", "ring_insert"]
