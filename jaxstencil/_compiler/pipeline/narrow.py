"""Keeps a pipeline's integers in the narrowest types that hold all their values."""

from __future__ import annotations

import dataclasses

from jaxstencil._compiler.scalar.narrow import Narrower, Range
from jaxstencil._ir.pipeline import Cell, Field, Pipeline, nodes_of
from jaxstencil._ir.program import Node


def narrowed(pipeline: Pipeline) -> Pipeline:
    """Fields that only later stages see are narrowed too."""
    narrower, ranges = Narrower(pipeline.program), dict[Field, Range | None]()
    arrays = [*pipeline.state, *(reading.array for reading in pipeline.readings)]
    is_seen = {field.home for array in arrays for field in array.fields.values()}
    new = {x: dataclasses.replace(x) for x in (*pipeline.homes, *pipeline.carried)}
    for field in pipeline.carried:
        new[field].earlier = new[field.earlier or field]

    def given(node: Node) -> tuple[Node, Range | None]:
        if not isinstance(cell := node.params["label"], Cell):
            return node, None
        field = new[cell.field]
        return pipeline.program.input(cell._replace(field=field), field.dtype), ranges.get(
            cell.field
        )

    for stage in pipeline.stages:
        narrower.take(nodes_of(stage), given)
        for field, node in zip(stage, nodes_of(stage)):
            if field in is_seen or field.sources:
                new[field].node = narrower.as_type(node, field.dtype)
            else:
                new[field].node = narrow = narrower.nodes[node]
                new[field].dtype, ranges[field] = narrow.dtype, narrower.ranges[node]
    return dataclasses.replace(
        pipeline,
        state=[array.with_fields(new) for array in pipeline.state],
        loaded=[new[field] for field in pipeline.loaded],
        stages=[[new[field] for field in stage] for stage in pipeline.stages],
        readings=[reading.with_fields(new) for reading in pipeline.readings],
    )
