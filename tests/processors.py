"""Targets of each vector width that this processor can run."""

import dataclasses

from jaxstencil.lowering.llvm import host


def with_vector_bits(bits):
    """On x86, the narrowest has the oldest instruction set, with no masked loads or fused multiply.

    So has one that is wider than the processor's, since LLVM miscompiles a masked load that it has
    to split for AVX2 if half of the mask is false. The package itself never makes a load that wide.
    """
    own = host.target()
    if "+sse2" in own.features and (bits == 128 or bits > own.vector_bits):
        return host.Target("x86-64", "", bits)
    return dataclasses.replace(own, vector_bits=bits)
