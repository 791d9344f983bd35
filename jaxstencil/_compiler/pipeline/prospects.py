"""A quick look at whether a program holds the kind of work that XLA does slowly."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from jaxstencil._compiler.lift.constants import Constants
from jaxstencil._compiler.lift.indexed import UPDATES
from jaxstencil._compiler.lift.lifter import obstacle
from jaxstencil._compiler.pipeline.costs import JOINS, only_moves
from jaxstencil._ir import movement
from jaxstencil._ir.graph import Step, Value

_WINDOWS = movement.names(
    "conv_general_dilated dot_general reduce_window_max reduce_window_min reduce_window_sum"
)
_SHIFTS = JOINS | movement.names("dynamic_slice gather slice") | UPDATES.keys()


@dataclasses.dataclass
class Prospects:
    """Counts of the steps that the compiler can take."""

    stencils: int = 0
    shifts: int = 0
    computations: int = 0

    @classmethod
    def of(
        cls, steps: Iterable[Step], least_size: int, constants: Constants | None = None
    ) -> Prospects:
        found, constants = cls(), constants or Constants()
        for step in steps:
            sizes = [getattr(aval, "size", 0) for aval in step.avals]
            if step.name.startswith("reduce_") and step.inputs:
                sizes.append(getattr(step.inputs[0].aval, "size", 0))
            if step.name == "stencil":
                sizes += [x.aval.size for x in step.inputs]
            if max(sizes, default=0) < max(least_size, 2) or obstacle(step):
                continue
            if step.name in _SHIFTS and all(constants.of(x) is not None for x in _indices(step)):
                found.shifts += 1
            found.shifts += step.name in _WINDOWS
            found.stencils += step.name == "stencil"
            found.computations += not (only_moves(step) or step.name in UPDATES)
        return found

    @property
    def is_anything(self) -> bool:
        return bool(self.shifts or self.computations)

    @property
    def is_promising(self) -> bool:
        """A stencil alone is better off as a single sweep."""
        return bool(self.shifts and self.computations) or self.computations > 1 <= self.stencils


def _indices(step: Step) -> tuple[Value, ...]:
    if step.name.startswith("dynamic_"):
        return step.inputs[1 + (step.name in UPDATES) :]
    return step.inputs[1:2] if step.name == "gather" or step.name in UPDATES else ()
