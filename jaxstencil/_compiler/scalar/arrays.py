"""NumPy arrays of scalar nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxstencil._ir.program import Node

Nodes = np.ndarray


def from_list(nodes: Iterable[Node], shape: Sequence[int]) -> Nodes:
    return np.fromiter(nodes, object).reshape(shape)


def elementwise(fun: Callable[..., Node], *arrays: Nodes) -> Nodes:
    broadcast = np.broadcast_arrays(*arrays)
    return from_list(map(fun, *(array.flat for array in broadcast)), broadcast[0].shape)


def flatten(arrays: Iterable[Nodes]) -> list[Node]:
    return [node for array in arrays for node in array.flat]


def unflatten(nodes: Iterable[Node], like: Iterable[Any]) -> list[Nodes]:
    remaining = iter(nodes)
    return [from_list([next(remaining) for _ in range(x.size)], x.shape) for x in like]


def lines(array: Nodes, axes: Sequence[int]) -> tuple[list[list[Node]], tuple[int, ...]]:
    """The elements along `axes` for each index of the other axes, and the shape of those others."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    shape = tuple(array.shape[axis] for axis in others)
    moved = array.transpose([*others, *axes])
    return [list(moved[(*index, ...)].flat) for index in np.ndindex(shape)], shape


def from_lines(rows: Sequence[Sequence[Node]], shape: Sequence[int], axis: int, size: int) -> Nodes:
    return np.moveaxis(from_list([node for row in rows for node in row], (*shape, size)), -1, axis)
