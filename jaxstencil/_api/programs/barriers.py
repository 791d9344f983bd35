"""Which equations go into a compiled part of a program, and which stand between such parts.

A part is computed again for its derivative, which pays only for work that the compiler can fuse.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jaxstencil._base.sizes import any_symbolic
from jaxstencil._compiler.lift.lifter import lasting_obstacle
from jaxstencil._compiler.pipeline.opened import steps_within
from jaxstencil._ir.graph import Step
from jaxstencil._ir.placement import Placed, is_sharded

# An operation on fewer values than this costs nothing to repeat.
_SMALL = 256


def barrier(step: Step) -> str | None:
    """Why it must be left as it is, if it must."""
    if step.eqn.effects:
        return "it has effects"
    avals = [*step.avals, *(value.aval for value in step.inputs)]
    if not all(hasattr(aval, "sharding") and not any_symbolic(aval.shape) for aval in avals):
        return "it works on something other than arrays of known shapes"
    if any(map(is_sharded, avals)) or isinstance(step.eqn.params.get("backend"), Placed):
        return "it is split between devices"
    if step.name == "jit":
        return "it says how its arrays are split between devices"
    return next(filter(None, map(_inner_barrier, steps_within(step))), None)


def _inner_barrier(step: Step) -> str | None:
    if step.name == "pvary" and step.avals[0].dtype.kind == "f" and not step.inputs[0].is_concrete:
        return "its adjoint is a sum over devices"
    return lasting_obstacle(step)


def is_small(step: Step) -> bool:
    return step.largest_size < _SMALL


def within(steps: Iterable[Step]) -> Iterator[Step]:
    return (inner for step in steps for inner in steps_within(step))
