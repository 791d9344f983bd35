"""Tells axes of the grid from axes of channels, and lays arrays on a grid.

Any choice here gives the right values. Axes are known by their lengths, which is crude, but lets
what one operation shows about an axis hold for every array that has it.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

from jaxstencil._compiler.lift.arithmetic import axes_worked_along
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS
from jaxstencil._ir import movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import Box, Index, Indices
from jaxstencil._ir.kernel_view import kernel_of

Shape = tuple[int, ...]

# A last axis shorter than this would leave most of a vector's lanes empty.
_SHORTEST_ROW = 8
_REDUCED_OR_PICKED, _SHIFTED, _LISTED, _STENCIL = range(1, 5)


class Axes:
    def __init__(self, values: Sequence[Value]):
        self._evidence: dict[int, int] = collections.defaultdict(int)
        for step in dict.fromkeys(value.step for value in values if value.step):
            for size, strength in _evidence(step):
                self._evidence[size] = max(self._evidence[size], strength)
        self._dims: dict[Shape, tuple[int, ...]] = {}
        computed = (x for x in values if not (x.step and movement.is_move(x.step.name)))
        self._extents = {self.extent(getattr(x.aval, "shape", ())) for x in computed}

    def grid_dims(self, shape: Shape) -> tuple[int, ...]:
        if shape not in self._dims:
            dims: list[int] = []
            planes = 1
            for dim, size in reversed(list(enumerate(shape))):
                is_used_so = self._evidence[size] in (_REDUCED_OR_PICKED, _LISTED)
                is_narrow = not dims and size < _SHORTEST_ROW
                is_short = 2 * size <= max(shape) and planes * size <= MOST_CHANNELS
                if size == 1 or (is_short and (is_used_so or is_narrow)):
                    planes *= size
                else:
                    dims.insert(0, dim)
            self._dims[shape] = tuple(dims)
        return self._dims[shape]

    def extent(self, shape: Shape) -> Shape:
        return tuple(shape[dim] for dim in self.grid_dims(shape))

    def grid_for(self, shape: Shape) -> Shape:
        """One that holds an array of this shape, and the arrays that are a few cells larger."""
        own = self.extent(shape)
        return tuple(map(max, zip(own, *(x for x in self._extents if _are_alike(x, own)))))

    def fits(self, shape: Shape, grid: Shape) -> bool:
        own = self.extent(shape)
        return bool(own) and _are_alike(own, grid) and all(a <= b for a, b in zip(own, grid))

    def planes(self, shape: Shape, grid: Shape) -> tuple[Box, list[Indices]]:
        """Where an array lies, in the middle of a grid, and the indices of each of its planes."""
        dims = self.grid_dims(shape)
        starts = [(size - shape[dim]) // 2 for dim, size in zip(dims, grid)]
        options = [
            [Index(axis := dims.index(dim), -starts[axis])]
            if dim in dims
            else list(map(Index.fixed, range(size)))
            for dim, size in enumerate(shape)
        ]
        box = tuple((start, start + shape[dim]) for dim, start in zip(dims, starts))
        return box, list(itertools.product(*options))


def _are_alike(first: Shape, second: Shape) -> bool:
    slack = lambda size: min(max(size // 4, 8), 64, size)
    return len(first) == len(second) and all(
        abs(a - b) <= slack(min(a, b)) for a, b in zip(first, second)
    )


def _evidence(step: Step) -> Iterable[tuple[int, int]]:
    """Lengths of axes, each with what the step shows of it. The strongest evidence decides."""
    name, params = step.name, step.eqn.params
    if not (step.inputs and step.avals and hasattr(step.avals[0], "shape")):
        return
    old, new = getattr(step.inputs[0].aval, "shape", ()), step.avals[0].shape
    if math.prod(old) <= MOST_CHANNELS and math.prod(new) <= MOST_CHANNELS:
        return
    if (kernel := kernel_of(step)) is not None:
        moved = {s.axis for read in kernel.reads for s in read.spans if s.reach != (0, 0)}
        yield from ((kernel.shape[axis], _STENCIL) for axis in moved)
        yield from ((size, _LISTED) for result in kernel.body for size in result.aval.shape)
        for operand, axes in zip(step.inputs, kernel.operand_axes):
            yield from ((size, _LISTED) for size in operand.aval.shape[len(axes) :] if axes)
    elif name == "slice":
        for size, start, length in zip(old, params["start_indices"], new):
            if size - 4 <= length < size and 2 * length > size >= _SHORTEST_ROW:
                yield size, _SHIFTED
            elif length < size:
                yield size, _LISTED if 2 <= start <= size - 3 else _REDUCED_OR_PICKED
    elif name == "dot_general":
        summed = params["dimension_numbers"][0][0]
        smaller = min((x.aval for x in step.inputs), key=lambda aval: aval.size)
        yield from ((size, _LISTED) for size in (*(old[a] for a in summed), *smaller.shape))
    elif name in ("stack", "unstack", "split"):
        yield (new if name == "stack" else old)[params["axis"]], _LISTED
    elif name == "concatenate":
        yield new[params["dimension"]], _REDUCED_OR_PICKED
    elif name == "conv_general_dilated":
        x_spec, _, out_spec = params["dimension_numbers"]
        if params["feature_group_count"] < max(old[x_spec[1]], new[out_spec[1]]):
            yield from ((old[x_spec[1]], _LISTED), (new[out_spec[1]], _LISTED))
    elif name == "gather" or name.startswith("scatter"):
        _, _, indexed, batched, _ = params["dimension_numbers"]
        yield from ((old[axis], _REDUCED_OR_PICKED) for axis in (*indexed, *batched))
    elif name.startswith(("reduce_", "arg", "cum", "sort")):
        axes = axes_worked_along(step)
        yield from ((old[axis], _REDUCED_OR_PICKED) for axis in axes if axis is not None)
