"""How far each stage of each step falls behind the data that a pass starts from.

A stage that reads `r` cells ahead along an axis is valid on `r` fewer cells there than what it
reads. The same number says how many rows it must trail by, if they are made in order along it.
"""

from __future__ import annotations

import dataclasses

from jaxstencil._ir.pipeline import Cell, Field, Pipeline, cells_read, nodes_of

_MIRRORS = ("reflect", "symmetric")


def reach(cell: Cell, axis: int, side: int) -> int:
    """Toward the low (0) or high (1) end. Near a mirror, a read to one side lands on the other."""
    ahead = cell.offsets[axis] * (1 if side else -1)
    is_mirrored = cell.field.home.rules.get((axis, 1 - side)) in _MIRRORS
    return abs(ahead) if is_mirrored else max(ahead, 0)


@dataclasses.dataclass(frozen=True)
class Skew:
    """At step `j` of a pass, a computed field is behind by `j * per_step + behind[field]`.

    For a field that is loaded or carried in, `behind` is the most that its readers allow, which is
    negative if it must be ahead. One that no stage reads is left out.
    """

    per_step: int
    behind: dict[Field, int]
    last: int

    @classmethod
    def of(cls, pipeline: Pipeline, axis: int, side: int) -> Skew:
        behind: dict[Field, int] = {}
        reads: list[tuple[Field, int]] = []
        for stage in pipeline.stages:
            cells = [(cell.field, reach(cell, axis, side)) for cell in cells_read(nodes_of(stage))]
            own = max((behind[field] + r for field, r in cells if field in behind), default=0)
            reads += [(field, own - r) for field, r in cells]
            behind.update(dict.fromkeys(stage, own))
        last = max(behind.values())
        gaps = [-((allowed - behind[f.home]) // f.delay) for f, allowed in reads if f.delay]
        per_step = max([0, *gaps])
        for field in (*pipeline.loaded, *pipeline.carried):
            allowances = [
                (read.delay - field.delay) * per_step + allowed
                for read, allowed in reads
                if read.home is field.home and read.delay >= field.delay
            ]
            if allowances:
                behind[field] = min(allowances)
        return cls(per_step, behind, last)

    def widest_margin(self, depth: int) -> int:
        """How far past a tile the first stages must reach, for `depth` steps to be right in it."""
        return (depth - 1) * self.per_step + self.last - min(self.behind.values())
