"""A time step as a pipeline with no state, for when a pass over memory takes only one step."""

from __future__ import annotations

import dataclasses

from jaxstencil._ir.pipeline import Cell, Field, Operand, Pipeline, Planes, Reading, nodes_of


@dataclasses.dataclass(frozen=True)
class OneStep:
    """The arrays of the state are the last operands of `pipeline`.

    Each of the `chains` numbers the arrays that are time levels of one another, newest first. Only
    the newest is made at a step, and these are the last readings.
    """

    pipeline: Pipeline
    chains: list[list[int]]

    @classmethod
    def of(cls, pipeline: Pipeline) -> OneStep:
        program, state = pipeline.program, pipeline.state
        if not state:
            return cls(pipeline, [])
        new = {field: field for field in pipeline.loaded}
        for k, array in enumerate(state):
            operand = Operand(k - len(state), array.shape, timed=False)
            for indices, field in array.fields.items():
                new[field] = Field(field.dtype, field.box, operand=operand, indices=indices)
        read = lambda field, offsets: program.input(Cell(field, offsets), field.dtype)
        for stage, cells in zip(pipeline.stages, pipeline.cells):
            moved = {read(*cell): read(new[cell.field], cell.offsets) for cell in cells}
            for field, node in zip(stage, program.substitute(nodes_of(stage), moved)):
                new[field] = dataclasses.replace(field, node=node)

        chains = _chains(state)
        readings = [*pipeline.readings, *(Reading(_following(state[k])) for k, *_ in chains)]
        used = {cell.field for cells in pipeline.cells for cell in cells}
        used.update(field for reading in readings for field in reading.array.fields.values())
        return cls(
            Pipeline(
                pipeline.shape,
                program,
                [],
                [new[field] for field in (*pipeline.loaded, *pipeline.carried) if field in used],
                [[new[field] for field in stage] for stage in pipeline.stages],
                [x.with_fields(new) for x in readings],
                pipeline.wraps,
            ),
            chains,
        )


def _following(array: Planes) -> Planes:
    return array.with_fields({field: field.earlier or field for field in array.fields.values()})


def _chains(state: list[Planes]) -> list[list[int]]:
    following = list(map(_following, state))
    older = {state.index(array): k for k, array in enumerate(following) if array in state}
    chains = [[k] for k in range(len(state)) if k not in older.values()]
    for chain in chains:
        while chain[-1] in older:
            chain.append(older[chain[-1]])
    return chains
