"""The axes that `vmap` has added to a branch or a loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base import meshes
from jaxstencil._ir.jaxprs import pick

# Lane axes are numbered from the innermost `vmap`, so that a new one renumbers none.
Axes = frozenset[int]


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int
    spmd_name: Any = None
    mesh_axis: Any = None
    mesh: Any = None


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Each array starts with some of the lane axes, outermost first.

    An operand is shared along the axes that it lacks, and a result is summed along them. Nothing
    reads the results whose numbers are `unread`, so a back end may give anything for them. Those
    that are `pooled` get no axis from a further `vmap`, and so are summed along it.
    """

    axes: tuple[Axis, ...]
    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    unread: frozenset[int] = frozenset()
    pooled: frozenset[int] = frozenset()

    @classmethod
    def single(cls, operands: int, results: int) -> Lanes:
        return cls((), (frozenset(),) * operands, (frozenset(),) * results)

    @property
    def all(self) -> Axes:
        return frozenset(range(len(self.axes)))

    def shape(self, axes: Axes | None = None) -> tuple[int, ...]:
        return tuple(self.axes[i].size for i in outermost_first(self.all if axes is None else axes))

    def within(self, axis: Axis, batched: Sequence[bool]) -> Lanes:
        """These lanes, under one more `vmap`."""
        new = frozenset([len(self.axes)])
        return Lanes(
            (*self.axes, axis),
            tuple(axes | new if has else axes for axes, has in zip(self.operands, batched)),
            tuple(axes if i in self.pooled else axes | new for i, axes in enumerate(self.results)),
            self.unread,
            self.pooled,
        )

    def only(self, operands: Sequence[bool], results: Sequence[bool]) -> Lanes:
        return Lanes(self.axes, (*pick(self.operands, operands),), (*pick(self.results, results),))

    def aval(self, one_lane: Any, axes: Axes) -> Any:
        for axis in (self.axes[i] for i in sorted(axes)):
            if axis.mesh_axis is not None:
                one_lane = meshes.on_mesh(one_lane, axis.mesh)
            one_lane = core.unmapped_aval(axis.size, 0, one_lane, axis.mesh_axis)
        return one_lane

    def map(
        self, fun: Callable[..., Any], operands: Sequence[Axes], axes: Axes | None = None
    ) -> Callable[..., Any]:
        """`fun` for each lane, on arrays with those axes. Every result has all of `axes`."""
        for i in sorted(self.all if axes is None else axes):
            fun = self._vmap(fun, i, tuple(0 if i in has else None for has in operands))
        return fun

    def spread(self, array: Any, has: Axes, wanted: Axes | None = None) -> Any:
        """`array` with all the `wanted` axes."""
        return self.map(lambda x: x, [has], wanted)(array)

    def summed(self, array: Any, has: Axes, kept: Axes) -> Any:
        dims = [dim for dim, i in enumerate(outermost_first(has)) if i not in kept]
        return jnp.sum(array, dims, dtype=array.dtype) if dims else array

    def _vmap(self, fun: Callable[..., Any], i: int, in_axes: Sequence[Any]) -> Callable[..., Any]:
        axis = self.axes[i]
        # An operand along the axis gives `vmap` its size and its sharding, even if no other has it.
        marker = self.aval(jax.core.ShapedArray((), bool), frozenset([i]))

        def lane(flag: Any, *xs: Any) -> Any:
            if axis.mesh_axis is None:
                return fun(*xs)
            # `vmap` would broadcast a constant without sharding it.
            return jax.tree.map(lambda y: lax.select(flag, y, y), fun(*xs))

        mapped = jax.vmap(lane, (0, *in_axes), spmd_axis_name=axis.spmd_name)
        sharding = None if axis.mesh_axis is None else marker.sharding
        return lambda *xs: mapped(jnp.zeros(axis.size, bool, out_sharding=sharding), *xs)


def outermost_first(axes: Iterable[int]) -> list[int]:
    return sorted(axes, reverse=True)
