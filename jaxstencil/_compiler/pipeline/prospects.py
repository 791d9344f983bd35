"""A quick look at whether a program holds the kind of work that XLA does slowly."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jaxstencil._compiler.lift.arithmetic import REDUCTIONS, products
from jaxstencil._compiler.lift.indexed import UPDATES
from jaxstencil._compiler.lift.lifter import MOST_CHANNELS, lasting_obstacle
from jaxstencil._compiler.pipeline import points
from jaxstencil._compiler.pipeline.costs import JOINS, only_moves
from jaxstencil._ir import movement
from jaxstencil._ir.constants import Constants
from jaxstencil._ir.graph import Step, Value

_WINDOWS = movement.names(
    "conv_general_dilated reduce_window_max reduce_window_min reduce_window_sum"
)
_DRAWS = movement.names("random_bits threefry2x32")
_SLICES = movement.names("dynamic_slice slice")
# With more than this for each cell, XLA's product of matrices is the faster.
_MOST_PRODUCTS = 81


@dataclasses.dataclass
class Prospects:
    """Counts of the large steps that the compiler can take.

    XLA makes one good loop of slices and arithmetic. It is slow at `hurdles`: joins, updates,
    windows, channels, values that it must compute again for each slice of them, and `draws` of
    random numbers.
    """

    stencils: int = 0
    slices: int = 0
    hurdles: int = 0
    draws: int = 0
    computations: int = 0

    @classmethod
    def of(
        cls, steps: Iterable[Step], least_size: int, constants: Constants | None = None
    ) -> Prospects:
        found, constants = cls(), constants or Constants()
        sliced: dict[Value, int] = collections.Counter()
        sums = turns = 0
        for step in steps:
            name = step.name
            avals = [
                *step.avals,
                *(x.aval for x in step.inputs if name in ("stencil", *REDUCTIONS)),
            ]
            if max(map(_size, avals), default=0) < max(least_size, 2) or lasting_obstacle(step):
                continue
            found.stencils += name == "stencil"
            found.computations += not (only_moves(step) or name in UPDATES)
            sums += name in REDUCTIONS
            if any(constants.of(index) is None for index in _indices(step)):
                continue
            if name in _SLICES:
                found.slices += 1
                source = step.inputs[0].step
                sliced[step.inputs[0]] += source is not None and not lasting_obstacle(source)
            elif name == "transpose":
                turns += _turns_channels(step)
            elif name == "dot_general":
                found.hurdles += 1 < products(step) <= _MOST_PRODUCTS
            else:
                found.draws += name in _DRAWS
                found.hurdles += name in (*JOINS, *UPDATES, *_WINDOWS, *_DRAWS, "gather")
        found.hurdles += sum(count > 1 for count in sliced.values()) + min(sums, found.slices)
        found.hurdles += min(turns, found.stencils)
        return found

    @property
    def is_anything(self) -> bool:
        return bool(self.slices or self.hurdles or self.computations)

    @property
    def has_neighbours(self) -> bool:
        """Whether its steps in time, or its adjoint, could gain."""
        return bool(self.computations and (self.slices or self.hurdles or self.stencils))

    @property
    def is_promising(self) -> bool:
        """Whether one call could gain. A stencil alone is better off as a single sweep."""
        return bool(self.hurdles and self.computations) or self.computations > 1 <= self.stencils


def _turns_channels(step: Step) -> bool:
    """Whether it brings a short last axis to the front, or the other way."""
    shape, order = step.inputs[0].aval.shape, step.eqn.params["permutation"]
    return order[-1] != len(shape) - 1 and min(shape[-1], shape[order[-1]]) <= MOST_CHANNELS


def _size(aval: Any) -> int:
    return getattr(aval, "size", 0)


def _indices(step: Step) -> Sequence[Value]:
    if step.name in UPDATES:
        return points.parts_of_write(step)[2]
    return step.inputs[1:] if step.name in points.READS else ()
