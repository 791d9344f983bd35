"""Which axes of each argument are lanes, and how they broadcast."""

from __future__ import annotations

import contextlib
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
_MOST_STREAM_READINGS, _MOST_LEAVES_TRIED = 3, 4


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


def streams(xs: Any, axis: int, ranks: Sequence[int]) -> list[Operand]:
    """`ranks` are those of what a step sees of each leaf."""
    found = [dataclasses.replace(x, item_rank=rank) for x, rank in zip(leaves("xs", xs), ranks)]
    if not found:
        raise ValueError(f"xs must hold an array, which sets the number of steps; got {xs!r}.")
    times = [time_axis(x.name, x.array, axis, x.item_rank) for x in found]
    lengths = {x.name: x.array.shape[time] for x, time in zip(found, times)}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The arrays in xs must be equally long on axis {axis}, got lengths {lengths}. Pass "
            "a value that is constant in time in params."
        )
    return [dataclasses.replace(x, time=time) for x, time in zip(found, times)]


def time_axis(name: str, array: Any, axis: int, item_rank: int = 0) -> int:
    if not -(rank := array.ndim - item_rank) <= axis < rank:
        fix = f"Choose from {-rank} to {rank - 1}" if rank else "Pass an array"
        if item_rank and not rank:
            fix = "Lower xs_ndim, which leaves no axis for time"
        own = f", without the last {item_rank} axes" * bool(item_rank)
        raise ValueError(
            f"axis {axis} is out of range for {name}, of shape {array.shape}{own}. {fix}."
        )
    return axis % rank


def stream_readings(xs: Any, params: Any, axis: int) -> list[tuple[int, ...]]:
    """The ranks above scalars that a step may see of the leaves of `xs`, with the likeliest first.

    That is with the last axes of the leaves that have most. The steps and the lanes must agree.
    """
    ndims = [x.ndim for x in jax.tree.leaves(xs)]
    options = [tuple(max(n - kept, 0) for n in ndims) for kept in range(max([1, *ndims]), 0, -1)]
    if len(ndims) <= _MOST_LEAVES_TRIED:
        options += sorted(itertools.product(*map(range, ndims)), key=sum)
    fitting = []
    for ranks in dict.fromkeys(options):
        with contextlib.suppress(ValueError):
            broadcast(streams(xs, axis, ranks) + leaves("params", params))
            fitting.append(ranks)
    # With no scalar to go by, arrays that do not fit one another are more likely a mistake.
    has_scalar = any(not any(ranks) for ranks in fitting)
    return [x for x in fitting if any(x) and (has_scalar or not all(x))][:_MOST_STREAM_READINGS]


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


def ranks_of(given: Any, option: str, arrays: Any, name: str) -> tuple[int, ...] | None:
    """The value of `state_ndim` or `xs_ndim`, for each leaf of the argument that it is about."""
    if given is None:
        return None
    tree: Any = jax.tree.structure(arrays)
    try:
        ranks = tree.flatten_up_to(jax.tree.broadcast(given, arrays))
    except ValueError:
        raise ValueError(
            f"{option} must be an int, or a pytree of ints like {name}, which is "
            f"{tree}; got {given!r}."
        ) from None
    for leaf, rank in zip(leaves(name, arrays), ranks):
        if not isinstance(rank, int | np.integer) or not 0 <= rank <= np.ndim(leaf.array):
            raise ValueError(
                f"{option} must be an int from 0 to {np.ndim(leaf.array)} for {leaf.name}, of "
                f"shape {np.shape(leaf.array)}; got {rank!r}."
            )
    return tuple(map(int, ranks))


def _broadcastable(first: Shape, second: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second)))
