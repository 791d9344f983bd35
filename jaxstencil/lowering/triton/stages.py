"""A pipeline as a launch for each of its stages, whose fields go through the card's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.index import Index
from jaxstencil._ir.pipeline import Cell, Field, Parameter, Pipeline, cells_read, nodes_of
from jaxstencil._ir.program import Node
from jaxstencil.lowering.stages import read_from
from jaxstencil.lowering.triton import cells as at
from jaxstencil.lowering.triton import launch
from jaxstencil.lowering.triton.emit import check_size, emit
from jaxstencil.lowering.triton.source import Value, power_of_two

_BLOCK = 512
# Triton's time to compile grows much faster than the loads of a function do.
_MOST_LOADS = 128


def launches(pipeline: Pipeline) -> Iterator[list[Field]]:
    """The fields of each stage, in groups that are quick to compile."""
    for stage in pipeline.stages:
        group: list[Field] = []
        for field in stage:
            if group and len(cells_read(nodes_of([*group, field]))) > _MOST_LOADS:
                yield group
                group = []
            group.append(field)
        yield group


def run(pipeline: Pipeline, interpret: bool, operands: Sequence[Any]) -> list[Any]:
    made: dict[Field, Any] = {}
    for fields in launches(pipeline):
        made.update(zip(fields, _launch(pipeline, fields, operands, made, interpret)))
    return [read_from(made, reading) for reading in pipeline.readings]


def _launch(
    pipeline: Pipeline,
    fields: list[Field],
    operands: Sequence[Any],
    made: dict[Field, Any],
    interpret: bool,
) -> list[Any]:
    """Each field as an array of the shape of its box."""
    nodes, box = nodes_of(fields), fields[0].box
    check_size(nodes)
    earlier = list(dict.fromkeys(cell.field for cell in cells_read(nodes) if cell.field in made))
    shape = [stop - start for start, stop in box]
    size = min(_BLOCK, power_of_two(count := math.prod(shape)))

    def emit_block(block: launch.Block) -> None:
        code, stored = block.code, dict(zip(earlier, block.operands[len(operands) :]))
        flat = block.index * size + code.arange(size)
        cells = [x + start for x, (start, _) in zip(code.unravel(flat, shape), box)]

        def read(node: Node) -> Value:
            label = node.params["label"]
            if isinstance(label, Parameter):
                return (block.operands[label.operand.index] + label.element).load()
            if not isinstance(label, Cell):
                return at.position(label, cells)
            field, near = label.field, [x + k for x, k in zip(cells, label.offsets)]
            for axis in pipeline.wraps:
                if k := label.offsets[axis]:
                    x, n = near[axis], pipeline.shape[axis]
                    near[axis] = x.where(x < n, x - n) if k > 0 else x.where(x >= 0, x + n)
            if field.operand is None:
                indices = tuple(Index(axis, -start) for axis, (start, _) in enumerate(field.box))
                memory = at.address(stored[field], made[field].shape, indices, near)
            else:
                array = block.operands[field.operand.index]
                memory = at.address(array, field.operand.shape, field.indices, near)
            return memory.load(at.is_in(field.box, near))

        store = lambda k, value: (block.results[k] + flat).store(value, flat < count)
        emit(
            code,
            [size],
            nodes,
            read,
            consume=store,
            address=lambda x: block.operands[x.operand.index],
        )

    return launch.call(
        emit_block,
        [*operands, *(made[field] for field in earlier)],
        [jax.ShapeDtypeStruct(tuple(shape), field.dtype) for field in fields],
        name="stage",
        programs=ceil_div(count, size),
        interpret=interpret,
    )
