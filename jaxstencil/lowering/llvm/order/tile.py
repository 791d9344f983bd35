"""What the methods for order statistics share: the windows, and the tile that they are in."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxstencil._base.sizes import steps_of
from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil.lowering.llvm.builder import Code, Int
from jaxstencil.lowering.llvm.memory import Memory


class Geometry:
    """Windows slide along `axis`. `reach` is the shape of one, holes included."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype, footprint: Footprint):
        self.dtype, self.footprint, self.strides = dtype, footprint, footprint.strides
        self.cells, self.axis = footprint.cells(shape), footprint.axes[-1]
        self.reach = footprint.field_shape([1] * len(shape))
        self.steps, self.cell_steps = steps_of(shape), steps_of(self.cells)


@dataclasses.dataclass(frozen=True)
class Tile:
    """It has `cells` windows along each axis, from `first` on."""

    geometry: Geometry
    keys: Memory
    ranks: Sequence[int | Memory]
    results: Sequence[Memory]
    first: Sequence[Int]
    cells: Sequence[Int]

    @property
    def corner(self) -> Int:
        """The flat index of its first key."""
        steps = np.multiply(self.geometry.steps, self.geometry.strides).tolist()
        return flat(dict(enumerate(self.first)), steps)

    def cell(self, index: Mapping[int, Int]) -> Int:
        """The flat index of one of its windows."""
        whole = {axis: first + index.get(axis, 0) for axis, first in enumerate(self.first)}
        return flat(whole, self.geometry.cell_steps)

    def rank(self, which: int, cell: Int) -> Int:
        rank = self.ranks[which]
        return cell.code.int(rank) if isinstance(rank, int) else (rank + cell).load_index()


def flat(index: Mapping[int, Any], steps: Sequence[int]) -> Any:
    return sum(i * steps[axis] for axis, i in index.items())


@contextlib.contextmanager
def loops(code: Code, counts: Mapping[int, Any]) -> Iterator[dict[int, Int]]:
    with contextlib.ExitStack() as stack:
        yield {axis: stack.enter_context(code.loop(0, count)) for axis, count in counts.items()}
