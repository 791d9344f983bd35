"""Masked loops, one lane to a thread. A block runs until its own lanes finish."""

from __future__ import annotations

import functools
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._compiler.scalar.masked_while import FlatFlow, lower_with
from jaxstencil._ir.control.flow import Flow
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.program import Node
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size, emit

# One warp, whose threads can agree on whether to go round again without a barrier.
_BLOCK = 32


def lower(*arrays: Any, interpret: bool, flow: Flow, lanes: Lanes) -> list[Any]:
    return lower_with(functools.partial(_call, interpret), "triton", arrays, flow, lanes)


def _call(interpret: bool, flat: FlatFlow) -> list[Any]:
    check_size(flat.outputs)
    return launch.call(
        functools.partial(_emit_block, flat),
        flat.operands,
        flat.results,
        name="masked_while",
        programs=ceil_div(flat.count, _BLOCK),
        warps=1,
        interpret=interpret,
    )


def _emit_block(flat: FlatFlow, block: Any) -> None:
    lane = block.index * _BLOCK + block.code.arange(_BLOCK)
    exists = lane < flat.count

    def load(node: Node) -> Any:
        x = node.params["label"]
        memory = block.operands[x.array] + x.offset
        return (memory + lane * x.step).load(exists) if x.step else memory.load()

    values = emit(
        block.code,
        [_BLOCK],
        flat.outputs,
        load,
        active=exists,
        address=lambda x: block.operands[x.array],
    )
    for x, value in zip(flat.places, values):
        (block.results[x.array] + x.offset + lane * x.step).store(value, exists)
