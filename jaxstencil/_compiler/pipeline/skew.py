"""How far each stage of each step falls behind the data that a pass starts from.

A stage that reads `r` cells ahead along an axis is valid on `r` fewer cells there than what it
reads. The same number says how many rows it must trail by, if they are made in order along it.
"""

from __future__ import annotations

import collections
import dataclasses

from jaxstencil._ir.pipeline import Cell, Field, Pipeline


def reach(cell: Cell, axis: int, side: int) -> int:
    """Toward the low (0) or high (1) end."""
    return max(cell.offsets[axis] * (1 if side else -1), 0)


@dataclasses.dataclass(frozen=True)
class Skew:
    """At step `j` of a pass, a computed field is behind by `j * per_step + behind[field]`.

    For a field that is loaded or carried in, `behind` is the most that its readers allow, which is
    negative if it must be ahead. One that no stage reads is left out.
    """

    per_step: int
    behind: dict[Field, int]
    first: int
    last: int

    @classmethod
    def of(cls, pipeline: Pipeline, axis: int, side: int) -> Skew:
        behind: dict[Field, int] = {}
        reads: list[tuple[Field, int]] = []
        for stage, read in zip(pipeline.stages, pipeline.cells):
            cells = [(cell.field, reach(cell, axis, side)) for cell in read]
            own = max((behind[field] + r for field, r in cells if field in behind), default=0)
            reads += [(field, own - r) for field, r in cells]
            behind.update(dict.fromkeys(stage, own))
        last = max(behind.values())
        gaps = [-((allowed - behind[f.home]) // f.delay) for f, allowed in reads if f.delay]
        per_step = max([0, *gaps])
        by_home = collections.defaultdict(list)
        for field, allowed in reads:
            by_home[field.home].append((field.delay, allowed))
        for field in (*pipeline.loaded, *pipeline.carried):
            allowances = [
                (delay - field.delay) * per_step + allowed
                for delay, allowed in by_home[field.home]
                if delay >= field.delay
            ]
            if allowances:
                behind[field] = min(allowances)
        return cls(per_step, behind, min(behind.values()), last)

    def widest_margin(self, depth: int) -> int:
        """How far past a tile the first stages must reach, for `depth` steps to be right in it."""
        return (depth - 1) * self.per_step + self.last - self.first
