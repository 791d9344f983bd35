"""Calls generated Triton from JAX: the one entry point that each primitive's emitter uses."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil.lowering.registry import INSTALL_TRITON
from jaxstencil.lowering.triton.function import Launch
from jaxstencil.lowering.triton.memory import Memory
from jaxstencil.lowering.triton.source import Code, Value, type_name

# Below this size, sums of a few positions and extents fit in 32 bits.
_LEAST_WIDE = 2**29
_MOST_PROGRAMS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Block:
    """One program of the grid. `index` is its number."""

    code: Code
    index: Value
    operands: list[Memory]
    results: list[Memory]


def call(
    emit_block: Callable[[Block], None],
    operands: Sequence[Any],
    results: Sequence[Any],
    *,
    name: str,
    programs: int,
    interpret: bool,
    warps: int = 4,
    aliases: Mapping[int, int] | None = None,
    largest_index: int = 0,
    fuses_products: bool = True,
) -> list[Any]:
    """Run the code that `emit_block` emits, once for each program, in any order and in parallel.

    Arrays are dense and row-major. `results` gives shapes and dtypes, and `aliases` maps an operand
    to the result that takes over its memory. Indices have 64 bits if an array's size needs them, or
    if `largest_index` does. With `fuses_products`, the compiler may skip rounding one before a sum.
    """
    runner = _runner(interpret)
    if programs > _MOST_PROGRAMS:
        raise Unsupported(f"it needs {programs} programs, and CUDA's limit is {_MOST_PROGRAMS}")
    for array in *operands, *results:
        type_name(array.dtype)
    largest = max(largest_index, programs, *(math.prod(x.shape) for x in (*operands, *results)))
    code = Code(np.int32 if largest < _LEAST_WIDE else np.int64)
    inputs = [Memory.parameter(code, f"operand{i}", x.dtype) for i, x in enumerate(operands)]
    outputs = [Memory.parameter(code, f"result{i}", x.dtype) for i, x in enumerate(results)]
    pairs = tuple((aliases or {}).items())
    for operand, result in pairs:
        outputs[result] = inputs[operand]
    index = code.index(code.compute("tl.program_id(0)", dtype=np.int32))
    emit_block(Block(code, index, inputs, outputs))
    body = "\n".join(code.lines)
    launch = Launch(
        f"jaxstencil_{name}",
        body,
        _types(operands),
        _types(results),
        pairs,
        programs,
        warps,
        fuses_products,
    )
    _dump(launch)
    return list(runner(launch, operands))


def _types(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _runner(interpret: bool) -> Callable[[Launch, Sequence[Any]], Sequence[Any]]:
    try:
        if interpret:
            from jaxstencil.lowering.triton.interpreter import call
        else:
            from jaxstencil.lowering.triton.cuda import call
    except ImportError as error:
        raise Unsupported(f"{error}. {INSTALL_TRITON}") from error
    return call


def _dump(launch: Launch) -> None:
    if folder := os.environ.get("JAXSTENCIL_DUMP_TO"):
        digest = hashlib.sha256(launch.body.encode()).hexdigest()[:16]
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        (pathlib.Path(folder) / f"{launch.name}_{digest}.py").write_text(launch.source())
