"""What a grid wants of each array: which elements, at which cells, and for which stages."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from jaxstencil._compiler.pipeline.fields import Grid
from jaxstencil._ir.index import Box, Index, Indices, clipped, hull, moved, volume
from jaxstencil._ir.pipeline import Below
from jaxstencil._ir.program import BOOL, Node, Program, in_order

# How far from a cell its neighbours may be, and how thick a wall.
NEAR = 32


@dataclasses.dataclass(eq=False)
class Want:
    """`array[indices]` at the cells of `box`, which the planner will set `node` to.

    `levels` are the stages that use it, counted back from the last. One that `is_kept` becomes a
    field in any case, because it leaves the pipeline.
    """

    grid: Grid
    indices: Indices
    box: Box
    levels: frozenset[int] = frozenset({0})
    is_kept: bool = False
    node: Node = dataclasses.field(init=False)

    @property
    def key(self) -> tuple[object, ...]:
        """Wants of one row for opposite walls stay apart, or their box would be the whole grid."""
        followed = {index.axis for index in self.indices}
        walls = [
            (axis, start, stop)
            for axis, (start, stop) in enumerate(self.box)
            if axis not in followed and stop - start <= NEAR
        ]
        return self.grid, self.indices, *walls

    def merge(self, other: Want) -> None:
        self.box, self.levels = hull([self.box, other.box]), self.levels | other.levels
        self.is_kept |= other.is_kept


def narrowed(program: Program, node: Node, box: Box) -> tuple[Node, dict[Node, Box]]:
    """`node` without the choices that `box` settles, and the cells at which each input counts."""
    boxes, settled = {node: box}, {}
    order = in_order([node])
    for each in reversed(order):
        if (own := boxes.get(each)) is None:
            continue
        parts = dict.fromkeys(each.args, own)
        if isinstance(test := each.params.get("label"), Below):
            if not all(map(volume, sides := _sides(own, test))):
                settled[each] = program.constant(volume(sides[1]) > 0, BOOL)
        elif each.op == "select_n" and isinstance(test := each.args[0].params.get("label"), Below):
            cases = {x: side for x, side in zip(each.args[1:], _sides(own, test)) if volume(side)}
            if len(cases) == 1:
                (settled[each],), parts = cases, cases
            else:
                parts = cases | {each.args[0]: own}
        for part, cells in parts.items():
            boxes[part] = hull([boxes[part], cells]) if part in boxes else cells
    inputs = {x: boxes[x] for x in order if x.op == "input" and x in boxes}
    if not settled:
        return node, inputs
    new: dict[Node, Node] = {}
    for each in filter(boxes.__contains__, order):
        if each in settled or not each.args:
            new[each] = new.get(chosen := settled.get(each, each), chosen)
        else:
            args = [new[x] for x in each.args]
            new[each] = program.apply(each.op, *args, dtype=each.dtype, **each.params)
    return new[node], inputs


def _sides(box: Box, test: Below) -> tuple[Box, Box]:
    """Where it is false, and where it is true."""
    high = clipped(box, test.axis, test.bound, math.inf)
    return high, clipped(box, test.axis, -math.inf, test.bound)


@dataclasses.dataclass(eq=False)
class Cluster:
    """Wants that one field, `array[indices]` on `box`, can serve as neighbours at some offsets."""

    grid: Grid
    indices: Indices
    box: Box
    members: list[tuple[Want, tuple[int, ...]]]

    @property
    def level(self) -> int:
        """The last stage that could make the field."""
        return max(max(x.levels) + any(self.grid.shortest(offsets)) for x, offsets in self.members)


def clusters(wants: Iterable[Want], shape: Sequence[int]) -> list[Cluster]:
    """A want that is kept comes first in its cluster, and is at no offset from it."""
    alike = collections.defaultdict(list)
    for want in sorted(wants, key=lambda want: (not want.is_kept, -volume(want.box))):
        shift = [0] * len(want.box)
        for index in want.indices:
            if index.axis is not None:
                shift[index.axis] = index.offset // index.stride
        base = _shifted(want.indices, [-by for by in shift])
        alike[want.grid, base].append((want, shift))
    found = []
    for (grid, base), pending in alike.items():
        while pending:
            (seed, shift), *others = pending
            reach, members, pending = moved(seed.box, shift), pending[:1], []
            origin = shift if seed.is_kept else _centred(base, shape, grid, shift)
            for want, own in others:
                wider = hull([reach, moved(want.box, own)])
                fitted = _fitted(origin, wider, grid)
                if fitted and _is_near(grid, own, fitted) and _is_near(grid, shift, fitted):
                    reach = wider
                    members.append((want, own))
                else:
                    pending.append((want, own))
            origin = _fitted(origin, reach, grid) or shift
            offsets = [(want, tuple(k - o for k, o in zip(own, origin))) for want, own in members]
            box = moved(reach, [-by for by in origin])
            found.append(Cluster(grid, _shifted(base, origin), box, offsets))
    return found


def _shifted(indices: Indices, shift: Sequence[int]) -> Indices:
    return tuple(
        i if i.axis is None else i._replace(offset=i.offset + i.stride * shift[i.axis])
        for i in indices
    )


def _centred(base: Indices, shape: Sequence[int], grid: Grid, shift: list[int]) -> list[int]:
    """Arrays in the middle of the grid line up with one another, and so need short reaches."""
    origin = list(shift)
    for index, size in zip(base, shape):
        if index.axis is not None and index == Index(index.axis):
            origin[index.axis] = -((grid.shape[index.axis] - size) // 2)
    return origin if _is_near(grid, shift, origin) else shift


def _fitted(origin: Sequence[int], reach: Box, grid: Grid) -> list[int] | None:
    """The nearest origin from which the grid covers `reach`, if any does."""
    if any(stop - start > size for (start, stop), size in zip(reach, grid.shape)):
        return None
    return [min(max(o, stop - n), start) for o, (start, stop), n in zip(origin, reach, grid.shape)]


def _is_near(grid: Grid, first: Sequence[int], second: Sequence[int]) -> bool:
    return all(abs(k) <= NEAR for k in grid.shortest([a - b for a, b in zip(first, second)]))
