"""What a stage's expressions come to away from the walls, where their choices are all made."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jaxstencil._ir.index import Box
from jaxstencil._ir.pipeline import Below
from jaxstencil._ir.program import BOOL, Node, Program, labels

_MOST_RANGES = 4
_SHORTEST_RANGE = 8


@dataclasses.dataclass(frozen=True)
class Version:
    """`nodes` are right at the cells that are in one of `ranges[axis]`, on each of those axes."""

    nodes: list[Node]
    ranges: dict[int, list[tuple[int, int]]]

    def settled(self, program: Program, box: Box, axes: Iterable[int]) -> Version:
        """Without tests on these axes. It holds on each one's longest range, and any like it."""
        version = self
        for axis in axes:
            tests = [x for x in labels(version.nodes) if isinstance(x, Below) and x.axis == axis]
            if tests:
                nodes, ranges = _settled(program, version.nodes, tests, *box[axis])
                version = Version(nodes, {**version.ranges, axis: ranges})
        return version


def _settled(
    program: Program, nodes: Sequence[Node], tests: Sequence[Below], start: int, stop: int
) -> tuple[list[Node], list[tuple[int, int]]]:
    def at(cell: int) -> list[Node]:
        answers = {program.input(x, BOOL): program.constant(cell < x.bound, BOOL) for x in tests}
        return program.substitute(nodes, answers)

    cuts = sorted({start, stop, *(x.bound for x in tests if start < x.bound < stop)})
    longest, *others = sorted(itertools.pairwise(cuts), key=lambda ends: ends[0] - ends[1])
    usual = at(longest[0])
    others = [(a, b) for a, b in others[: _MOST_RANGES - 1] if b - a >= _SHORTEST_RANGE]
    return usual, [longest, *(ends for ends in others if at(ends[0]) == usual)]
