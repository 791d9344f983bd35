"""A ring insert in Triton. The result is the storage's own memory, where only new rows change."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._compiler.parts.types import as_bits
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.source import power_of_two

_MOST_PER_PROGRAM = 1024


def lower(storage: Any, rows: Any, slots: Any, *, masked: bool, interpret: bool) -> Any:
    dtype = storage.dtype
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and jnp.finfo(dtype).bits >= 8:
        bits = lambda x: as_bits(x, f"uint{8 * dtype.itemsize}")
        written = lower(bits(storage), bits(rows), slots, masked=masked, interpret=interpret)
        return lax.bitcast_convert_type(written, dtype)
    per_ring, capacity = slots.shape[-1], storage.shape[slots.ndim - 1]
    width = math.prod(storage.shape[slots.ndim :])
    tile = min(power_of_two(rows.size), _MOST_PER_PROGRAM)

    def emit_block(block: launch.Block) -> None:
        code = block.code
        element = block.index * tile + code.arange(tile)
        exists, row = element < rows.size, element // width
        slot = code.index((block.operands[2] + row).load(exists))
        is_written = exists & (slot >= 0) & (slot < capacity)
        place = (row // per_ring * capacity + slot) * width + element % width
        (block.results[0] + place).store((block.operands[1] + element).load(is_written), is_written)

    (result,) = launch.call(
        emit_block,
        [storage, rows, slots],
        [storage],
        name="ring_insert",
        programs=ceil_div(rows.size, tile),
        interpret=interpret,
        aliases={0: 0},
    )
    return result
