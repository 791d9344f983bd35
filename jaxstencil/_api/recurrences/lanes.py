"""Which axes of each argument are lanes, and how they broadcast."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._ir.recurrence import Domain, Layout

Shape = tuple[int, ...]

# Each reading of the state that is tried costs one trace of the step.
_MOST_READINGS = 32


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array whose axes are lanes, apart from `time` and the last `item_rank`."""

    name: str
    array: Any
    time: int | None = None
    item_rank: int = 0

    @property
    def lane_dims(self) -> list[int]:
        return [dim for dim in range(self.array.ndim - self.item_rank) if dim != self.time]

    @property
    def lanes(self) -> Shape:
        return tuple(self.array.shape[dim] for dim in self.lane_dims)

    def place(self, domain: Domain) -> tuple[Any, Layout]:
        """The array without the axes that are broadcast, and its layout."""
        axes = dict(zip(reversed(self.lane_dims), reversed(domain.lane_axes)))
        if self.time is not None:
            axes[self.time] = domain.axis
        stretched = [dim for dim in axes if self.array.shape[dim] != domain.shape[axes[dim]]]
        layout = tuple(axes[dim] for dim in sorted(axes) if dim not in stretched)
        return jnp.squeeze(self.array, stretched) if stretched else self.array, layout


def leaves(name: str, tree: Any) -> list[Operand]:
    paths = jax.tree.leaves_with_path(tree)
    return [Operand(name + jax.tree_util.keystr(path), leaf) for path, leaf in paths]


def streams(xs: Any, axis: int) -> list[Operand]:
    found = leaves("xs", xs)
    if not found:
        raise ValueError(f"xs must hold an array, which sets the number of steps; got {xs!r}.")
    times = [time_axis(x.name, x.array, axis) for x in found]
    lengths = {x.name: x.array.shape[time] for x, time in zip(found, times)}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The arrays in xs must be equally long on axis {axis}, got lengths {lengths}. Pass "
            "a value that is constant in time in params."
        )
    return [dataclasses.replace(x, time=time) for x, time in zip(found, times)]


def time_axis(name: str, array: Any, axis: int) -> int:
    if not -array.ndim <= axis < array.ndim:
        fix = f"Choose from {-array.ndim} to {array.ndim - 1}" if array.ndim else "Pass an array"
        raise ValueError(f"axis {axis} is out of range for {name}, of shape {array.shape}. {fix}.")
    return axis % array.ndim


def broadcast(operands: Sequence[Operand]) -> Shape:
    """The shape of the lanes."""
    shape: Shape = ()
    for operand in operands:
        if not _broadcastable(shape, operand.lanes):
            fix = "Their last axes are lined up, so add axes of size 1 where needed."
            if operand.name.startswith("init"):
                fix += " If one lane's state is an array, give its rank in state_ndim."
            raise ValueError(
                f"{operand.name}, of shape {operand.array.shape}, has lanes {operand.lanes}, which "
                f"do not broadcast against the lanes {shape} of the other arguments. {fix}"
            )
        shape = jnp.broadcast_shapes(shape, operand.lanes)
    return shape


def readings(states: Sequence[Operand], lanes: Shape) -> Iterator[tuple[int, ...]]:
    """The ranks that one lane's states may have, with the likeliest first.

    After scalars, each leaf either has the lanes in front, as a returned state does, or is one
    lane's state that all share.
    """
    scalars = (0,) * len(states)
    yield scalars
    options = []
    for state in states:
        shape = state.array.shape
        has_lanes = all(
            own in (1, size) for own, size in zip(shape[: len(lanes)][::-1], lanes[::-1])
        )
        ranks = [max(len(shape) - len(lanes), 0)] * has_lanes + [len(shape)]
        options.append(list(dict.fromkeys(ranks)))
    others = (ranks for ranks in itertools.product(*options) if ranks != scalars)
    yield from itertools.islice(others, _MOST_READINGS)


def ranks_of(state_ndim: Any, init: Any) -> tuple[int, ...]:
    """`state_ndim` for each leaf of `init`."""
    tree: Any = jax.tree.structure(init)
    try:
        ranks = tree.flatten_up_to(jax.tree.broadcast(state_ndim, init))
    except ValueError:
        raise ValueError(
            f"state_ndim must be an int, or a pytree of ints like init, which is "
            f"{tree}; got {state_ndim!r}."
        ) from None
    for state, rank in zip(leaves("init", init), ranks):
        if not isinstance(rank, int | np.integer) or not 0 <= rank <= np.ndim(state.array):
            raise ValueError(
                f"state_ndim must be an int from 0 to {np.ndim(state.array)} for {state.name}, of "
                f"shape {np.shape(state.array)}; got {rank!r}."
            )
    return tuple(map(int, ranks))


def _broadcastable(first: Shape, second: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second)))
