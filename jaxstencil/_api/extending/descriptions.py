"""Read-only descriptions of each primitive's work, which hide the parameters of its equation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil import primitives
from jaxstencil._base.sizes import steps_of
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import jaxprs, recurrence, sweep
from jaxstencil._ir.control.flow import Flow
from jaxstencil._ir.control.lanes import Lanes, outermost_first
from jaxstencil._ir.kernel_view import KernelView
from jaxstencil._ir.layout import Layout
from jaxstencil._ir.loop import Loop
from jaxstencil._transforms.control import rewind
from jaxstencil.lowering import lifted, offsets, registry
from jaxstencil.lowering.xla.masked_while import one_lane
from jaxstencil.primitives.batch_axes import batch_shape
from jaxstencil.primitives.steps.primitive import result_avals


def describe(primitive: core.Primitive, /, *arrays: Any, **params: Any) -> Any:
    """What a rule is being asked to compute, given the arguments that it was called with.

    The result is a `Kernel`, `Sweep`, `View`, `Insert`, `MaskedLoop`, `Recurrence` or `Steps`.
    """
    if primitive not in _DESCRIBERS:
        raise TypeError(f"primitive must be one of those in jaxstencil.extend, got {primitive!r}.")
    try:
        return _DESCRIBERS[primitive](*arrays, **params)
    except TypeError as error:
        raise TypeError(
            f"describe takes the arrays and parameters that a rule for {primitive.name} is given, "
            f"as in describe(primitive, *arrays, **params); got the parameters {sorted(params)}."
        ) from error


def item_at(array: Any, index: Sequence[Any]) -> Any:
    """`array[index]`, for an index into the leading axes that is in bounds."""
    if not len(index):
        return array
    item = array.shape[len(index) :]
    starts = [jnp.asarray(i, np.int32) for i in (*index, *[0] * len(item))]
    sizes = (1,) * len(index) + item
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False).reshape(item)


def _types(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """A kernel that also reads its own results, at cells that come earlier in row-major order."""

    _sweep: sweep.Sweep

    @property
    def shape(self) -> tuple[int, ...]:
        """The box of cells, which is never empty."""
        return self._sweep.kernel.shape

    @property
    def reverse(self) -> tuple[bool, ...]:
        """Whether each axis is visited backwards."""
        return self._sweep.reverse

    @property
    def dependences(self) -> frozenset[tuple[int, ...]]:
        """The offsets of the cells that a cell waits for, counted in the direction of travel."""
        return self._sweep.dependences

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types that the rule returns."""
        return self._sweep.results

    @property
    def fields(self) -> list[jax.ShapeDtypeStruct]:
        """The results, and then any further arrays that only pass values on to later cells."""
        return self._sweep.kernel.results

    def at(self, cell: Any, fields: Sequence[Any], *arrays: Any) -> list[Any]:
        """Each field's value at one cell. `fields` must be filled in at the cells it waits for."""
        fed = (fields[i] for i in self._sweep.fed)
        return KernelView(self._sweep.kernel).at(cell, *arrays, *fed)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class View:
    """A strided view of the first array."""

    _layout: Layout
    _source: tuple[int, ...]
    _batch: tuple[int, ...]
    _dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the view, which is never empty."""
        return self._batch + self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """For each axis, its step in elements through the flattened array."""
        entries = zip(self._source[: len(self._batch)], steps_of(self._source))
        return (*(step * (size > 1) for size, step in entries), *self._layout.strides)

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types that the rule returns."""
        return [jax.ShapeDtypeStruct(self.shape, self._dtype)]

    def offsets(self, *arrays: Any) -> Any:
        """Where the view begins, for each index along its first `offsets.ndim` axes. It fits."""
        found = offsets.clamped(arrays[1:], self._layout, self._source[len(self._batch) :])
        dtype = offsets.index_dtype(math.prod(self._source))
        return jnp.broadcast_to(found[0], self._batch) if found else dtype.type(self._layout.offset)

    def at(self, cell: Any, *arrays: Any) -> list[Any]:
        """The element at one cell, in a list."""
        first = self.offsets(*arrays)
        first = item_at(first, [cell[axis] for axis in range(first.ndim)])
        dtype = offsets.index_dtype(math.prod(self._source))
        steps = (jnp.asarray(cell[axis], dtype) * step for axis, step in enumerate(self.strides))
        flat, index = jnp.ravel(arrays[0]), sum(steps, first.astype(dtype))
        return [lax.dynamic_index_in_dim(flat, index, keepdims=False, allow_negative_indices=False)]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Insert:
    """`storage[*batch, slots[*batch, i]] = rows[*batch, i]`, for the arrays in that order.

    Within one ring no slot repeats, apart from -1, which skips its row.
    """

    _storage: jax.ShapeDtypeStruct
    _slots: tuple[int, ...]
    _masked: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the slots, which is the batch of rings, and then the number of rows."""
        return self._slots

    @property
    def may_skip(self) -> bool:
        """If not, no slot is -1."""
        return self._masked

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The type that the rule returns, which is that of the storage."""
        return [self._storage]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MaskedLoop:
    """A while loop in each lane of a batch, or the reverse pass of one."""

    _flow: Flow
    _lanes: Lanes

    @property
    def shape(self) -> tuple[int, ...]:
        """The box of lanes. It has an axis for each `vmap`, so it may have none, or be empty."""
        return self._lanes.shape()

    @property
    def summed_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each result, the axes of the box over which its lanes' values are summed."""
        axes = list(enumerate(outermost_first(self._lanes.all)))
        return tuple(tuple(k for k, i in axes if i not in kept) for kept in self._lanes.results)

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types that the rule returns. Each has the axes not summed, and then its own."""
        return _types(list(map(self._lanes.aval, self._flow.results, self._lanes.results)))

    def at(self, cell: Any, *arrays: Any) -> list[Any]:
        """Each result's value in one lane. It ends at once in a lane that is masked off."""
        last = len(self.shape) - 1
        own = (
            item_at(array, [cell[last - i] for i in outermost_first(axes)])
            for array, axes in zip(arrays, self._lanes.operands)
        )
        return list(one_lane(self._flow, *own, way=rewind.rewind_in_blocks))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Recurrence:
    """A state that is carried along one axis of a box. The other axes number separate lanes."""

    _recurrence: recurrence.Recurrence

    @property
    def shape(self) -> tuple[int, ...]:
        """The box of cells, which is never empty."""
        return self._recurrence.domain.shape

    @property
    def axis(self) -> int:
        """The axis of time."""
        return self._recurrence.domain.axis

    @property
    def reverse(self) -> bool:
        """Whether time runs backwards."""
        return self._recurrence.domain.reverse

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types of each lane's last states, and then of each cell's outputs."""
        return self._recurrence.results

    def initial(self, *arrays: Any) -> list[Any]:
        """The first states, as arrays that begin with the axes of the lanes."""
        domain, count = self._recurrence.domain, len(self._recurrence.updates)
        pairs = zip(arrays[:count], self._recurrence.layouts)
        return [recurrence.spread(x, layout, domain, domain.lane_axes) for x, layout in pairs]

    def at(self, cell: Any, states: Sequence[Any], *arrays: Any) -> list[Any]:
        """From one lane's states before a cell: its states after it, and then the outputs there."""
        pairs = list(zip(arrays, self._recurrence.layouts))[len(states) :]
        items = [item_at(x, [cell[axis] for axis in layout]) for x, layout in pairs]
        results = zip(self._recurrence.step([*states, *items]), self._recurrence.body)
        return [jnp.asarray(x, value.aval.dtype) for x, value in results]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Steps:
    """A loop over time steps. The first array is their number, an int32."""

    _jaxpr: core.ClosedJaxpr
    _loop: Loop

    @property
    def reverse(self) -> bool:
        """Whether the rows are taken from row `count - 1` down to 0."""
        return self._loop.reverse

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types of the last state, and then of tables with a row for each step.

        The rows past the number of steps are zero.
        """
        return _types(result_avals(self._jaxpr, self._loop))

    def initial(self, *arrays: Any) -> list[Any]:
        """The first state."""
        return self._loop.inputs(arrays[1:])[1]

    def at(self, row: Any, state: Sequence[Any], *arrays: Any, backend: str) -> list[Any]:
        """From the state before a step: the state after it, and then its row of each table.

        Its work on grids is bound as stencils on `backend`, one for each stage.
        """
        registry.check_backend_name(primitives.stencil_p, backend)
        consts, _, xs = self._loop.inputs(arrays[1:])
        operands = [*consts, *state, *(item_at(x, [row]) for x in xs)]
        if self._jaxpr.effects:
            return jaxprs.call(self._jaxpr, *operands)
        bind = functools.partial(primitives.stencil_p.bind, backend=backend)
        try:
            return lifted.call(lifted.stage_by_stage(backend, bind), *operands, jaxpr=self._jaxpr)
        except Unsupported:
            return jaxprs.call(self._jaxpr, *operands)


def _view(x: Any, *offset: Any, layout: Layout, batch_rank: int) -> View:
    return View(layout, x.shape, batch_shape([x, *offset], batch_rank), x.dtype)


_DESCRIBERS: dict[core.Primitive, Any] = {
    primitives.as_strided_p: _view,
    primitives.masked_while_p: lambda *_, flow, lanes: MaskedLoop(flow, lanes),
    primitives.ring_insert_p: lambda storage, _, slots, *, masked: Insert(
        _types([storage])[0], slots.shape, masked
    ),
    primitives.scan_along_axis_p: lambda *_, recurrence: Recurrence(recurrence),
    primitives.stencil_p: lambda *_, kernel: kernel,
    primitives.steps_p: lambda *_, jaxpr, loop: Steps(jaxpr, loop),
    primitives.sweep_p: lambda *_, sweep: Sweep(sweep),
}
