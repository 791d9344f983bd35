"""Which cells a stencil produces, and which of those it computes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from jaxstencil._api.stencils import boundary as boundaries
from jaxstencil._api.stencils.boundary import Sides
from jaxstencil._api.stencils.capture import Captured
from jaxstencil._api.stencils.options import Options
from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.kernel import Span


@dataclasses.dataclass(frozen=True)
class Rim:
    """The cells on one side that are not computed: those whose index is not in `low..high`."""

    axis: int
    low: int
    high: int
    kept_by: frozenset[int]
    skipped_by: frozenset[int]

    def keeps(self, leaf: int) -> bool:
        """A leaf follows its own window's rule, if that window asked for the rim."""
        return leaf in self.kept_by or not self.skipped_by


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """Cell `i` of the result lies at index `origins + strides * i` of the windows."""

    shape: tuple[int, ...]
    origins: tuple[int, ...]
    strides: tuple[int, ...]
    rims: list[Rim]
    rules: list[dict[int, Sides]]

    def span(self, axis: int, offsets: int | range = 0) -> Span:
        origin, stride = self.origins[axis], self.strides[axis]
        if isinstance(offsets, int):
            return Span(axis, origin + offsets, stride=stride)
        return Span(axis, origin + offsets.start, len(offsets), offsets.step, stride)

    def unskipped(self, leaf: int) -> Iterator[tuple[slice, ...]]:
        """Boxes of the cells that are computed or kept. Where rims meet, the later one decides."""
        rest = [slice(0, size) for size in self.shape]
        for rim in reversed(self.rims):
            axis, along = rim.axis, rest[rim.axis]
            ends = (
                ceil_div(i - self.origins[axis], self.strides[axis]) for i in (rim.low, rim.high)
            )
            start, stop = (min(max(end, along.start), along.stop) for end in ends)
            if rim.keeps(leaf):
                for slab in slice(along.start, start), slice(stop, along.stop):
                    yield (*rest[:axis], slab, *rest[axis + 1 :])
            rest[axis] = slice(start, max(start, stop))
        yield tuple(rest)

    def uncropped(self, shape: Sequence[int]) -> tuple[Geometry, tuple[slice, ...]]:
        """With the cells that "valid" drops kept instead, and the index that drops them."""
        box = tuple(slice(start, start + size) for start, size in zip(self.origins, self.shape))
        everyone = frozenset(range(len(self.rules)))
        rims = [
            Rim(axis, kept.start, kept.stop, everyone, frozenset())
            for axis, kept in enumerate(box)
            if self.shape[axis] != shape[axis]
        ]
        origins = (0,) * len(shape)
        return Geometry(tuple(shape), origins, self.strides, self.rims + rims, self.rules), box


def lay_out(captured: Captured, options: Options, unnamed: str = "skip") -> Geometry:
    """`unnamed` is the rule of a window that a dict of rules leaves out."""
    axes, sizes = captured.axes, captured.shape
    named = boundaries.per_window(options.boundary, captured.fields, len(axes))
    rules = [dict(zip(axes, sides or boundaries.per_axis(unnamed, len(axes)))) for sides in named]
    reaches = [
        captured.halo if options.neighborhood and sides else reach
        for reach, sides in zip(captured.reaches, named)
    ]
    shape, origins, strides = list(sizes), [0] * len(sizes), [1] * len(sizes)
    rims = []
    for k, (axis, stride) in enumerate(zip(axes, options.strides(len(axes)))):
        dropped = []
        for side in (0, 1):
            asking = {
                name: frozenset(w for w, sides in enumerate(rules) if sides[axis][side] == name)
                for name in boundaries.CELL_RULES
            }
            widths = {
                name: max((abs(reaches[w][k][side]) for w in windows), default=0)
                for name, windows in asking.items()
            }
            dropped.append(widths["valid"])
            if (width := max(widths["skip"], widths["keep"])) > widths["valid"]:
                low, high = (0, sizes[axis] - width) if side else (width, sizes[axis])
                skipping = frozenset(w for w in asking["skip"] if named[w] or reaches[w][k][side])
                rims.append(Rim(axis, low, high, asking["keep"], skipping))
        shape[axis] = len(range(dropped[0], sizes[axis] - dropped[1], stride))
        # Any stride beyond the array gives the same one cell, but would lengthen the adjoint.
        origins[axis], strides[axis] = dropped[0], min(stride, max(sizes[axis], 1))
    return Geometry(tuple(shape), tuple(origins), tuple(strides), rims, rules)
