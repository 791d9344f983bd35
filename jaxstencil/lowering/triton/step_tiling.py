"""How many steps a launch takes, and the overlapping blocks that it takes them on."""

from __future__ import annotations

import dataclasses
import math

from jaxstencil._base.sizes import ceil_div, floor_power_of_two, round_up
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.pipeline.skew import Skew
from jaxstencil._ir.pipeline import Pipeline
from jaxstencil.lowering.triton.tiling import WARP

_MOST_STEPS = 8
_WARPS = 16
# Each field and each neighbour that is gathered takes a register for each of a thread's cells.
_WORDS_PER_THREAD = 64
_MOST_CELLS_PER_THREAD = 8
# Margins along a row are multiples of this many cells, so that stores can be vectors.
_VECTOR = 4
_LEAST_SHARE_OWNED = 0.5


@dataclasses.dataclass(frozen=True)
class StepTiling:
    """A block has the shape `extents`, and owns all but its `margins`."""

    pipeline: Pipeline
    depth: int
    extents: tuple[int, ...]
    margins: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, pipeline: Pipeline) -> StepTiling:
        if any(field.sources for field in pipeline.homes) or any(
            not reading.is_whole for reading in pipeline.readings
        ):
            raise Unsupported("Triton fuses no step that sums a field or touches points of one")
        cells = [cell for read in pipeline.cells for cell in read]
        if any(any(cell.offsets[:-2]) for cell in cells):
            raise Unsupported("Triton fuses steps only if they move along the last two axes")
        words = sum(ceil_div(cell.field.dtype.itemsize, 4) for cell in cells) + len(pipeline.homes)
        per_thread = min(floor_power_of_two(_WORDS_PER_THREAD // words), _MOST_CELLS_PER_THREAD)
        for depth in range(_MOST_STEPS, 1, -1):
            tiling = cls._with_depth(pipeline, depth, per_thread * WARP * _WARPS)
            if tiling._share_owned() >= _LEAST_SHARE_OWNED:
                return tiling
        raise Unsupported("its stencils reach too far for two steps to fit in a block of registers")

    @classmethod
    def _with_depth(cls, pipeline: Pipeline, depth: int, cells: int) -> StepTiling:
        shape, margins = pipeline.shape, []
        for axis in range(len(shape)):
            unit = _VECTOR if axis == len(shape) - 1 else 1
            low, high = (Skew.of(pipeline, axis, side).widest_margin(depth) for side in (0, 1))
            margins.append((round_up(low, unit), round_up(high, unit)))
        extents = [1] * len(shape)
        last_two = range(len(shape))[::-1][:2]
        while math.prod(extents) < cells and (
            short := [a for a in last_two if extents[a] < shape[a] + sum(margins[a])]
        ):
            extents[min(short, key=extents.__getitem__)] *= 2
        return cls(pipeline, depth, tuple(extents), tuple(margins))

    @property
    def owned(self) -> list[int]:
        return [extent - sum(margins) for extent, margins in zip(self.extents, self.margins)]

    @property
    def counts(self) -> list[int]:
        return [ceil_div(size, owned) for size, owned in zip(self.pipeline.shape, self.owned)]

    @property
    def warps(self) -> int:
        return max(1, min(math.prod(self.extents) // WARP, _WARPS))

    def _share_owned(self) -> float:
        return math.prod(
            1 if owned >= size else max(owned, 0) / extent
            for owned, size, extent in zip(self.owned, self.pipeline.shape, self.extents)
        )

    def __str__(self) -> str:
        return (
            f"{self.depth} steps per pass, on {math.prod(self.counts)} blocks of {self.extents} "
            f"that own {tuple(self.owned)}, warps: {self.warps}"
        )
