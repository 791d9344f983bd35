"""The stand-in for an array that a kernel indexes.

Ordinary indexing cannot be rewritten after the fact: in a jaxpr, `a[-1]` has become `a[n - 1]` and
`a[-1:2]` is empty. So a window records each index as it was written, in a `tap_p` equation.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching

from jaxstencil._api.python import WrongGuess
from jaxstencil._api.stencils import counting
from jaxstencil._ir.kernel import check_window_size

FURTHEST_OFFSET = 1 << 24

# `pattern` has an entry per stencil axis: an int, a range, or None to take the next operand. The
# operands are integer arrays of one shape, which leads the result's shape; the ranges follow it.
tap_p = core.Primitive("window_tap")
position_p = core.Primitive("window_position")


class OtherRank(WrongGuess):
    """With channels, the rank of the grid is found from the kernel's first index."""

    def __init__(self, window: Window, indices: int):
        self.window, self.indices = window, indices


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """An array, indexed relative to the cell that is being computed."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    _rank: int
    _channels: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _cell_shape(self) -> tuple[int, ...]:
        if self._channels == "first":
            return self.shape[: self.ndim - self._rank]
        return self.shape[self._rank :] if self._channels else ()

    @property
    def position(self) -> tuple[jax.Array, ...]:
        """The cell's index along each stencil axis."""
        return tuple(position_p.bind(window=self, axis=axis) for axis in range(self._rank))

    def __getitem__(self, index: Any) -> jax.Array:
        entries = index if isinstance(index, tuple) else (index,)
        if len(entries) != self._rank and self._channels:
            raise OtherRank(self, len(entries))
        if len(entries) != self._rank:
            raise TypeError(
                f"Window `{self.name}` has {self._rank} stencil axes but got {len(entries)} "
                f"indices. Write one offset for each, as in `{self._example()}`, or pass "
                "`axes=`, or a stencil's `channels=`, to say which axes indices refer to."
            )
        parsed = [self._parse(entry) for entry in entries]
        pattern = tuple(entry if isinstance(entry, int | range) else None for entry in parsed)
        arrays = [entry for entry, static in zip(parsed, pattern) if static is None]
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        cells = np.prod([*shape, *(len(p) for p in pattern if isinstance(p, range))], dtype=float)
        check_window_size(int(cells))
        if cells == 0:
            raise ValueError(
                f"This index into window `{self.name}` selects no cells. Slices are relative and "
                "half-open: `-1:2` is three cells."
            )
        if not arrays:
            return counting.moved_out(
                lambda: self._placed(tap_p.bind(window=self, pattern=pattern))
            )
        value = tap_p.bind(
            *(jnp.broadcast_to(array, shape) for array in arrays), window=self, pattern=pattern
        )
        return self._placed(_in_numpy_order(value, pattern, len(shape)))

    def _placed(self, value: jax.Array) -> jax.Array:
        """A tap gives the channels last."""
        count = len(self._cell_shape)
        is_moved = self._channels == "first" and 0 < count < value.ndim
        return jnp.moveaxis(value, range(-count, 0), range(count)) if is_moved else value

    def _parse(self, entry: Any) -> Any:
        if isinstance(entry, slice):
            return self._parse_slice(entry)
        if isinstance(entry, list | tuple | range):
            traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entry))
            entry = jnp.asarray(entry) if traced else np.asarray(entry)
        if getattr(entry, "dtype", None) == np.bool_ and np.ndim(entry):
            raise TypeError(
                f"Window `{self.name}` takes offsets, not a boolean mask. Index a slice with the "
                f"mask, as in `{self.name}[{', '.join(['-1:2'] * self._rank)}][mask]`."
            )
        if isinstance(entry, bool) or not (
            isinstance(entry, int) or jnp.issubdtype(getattr(entry, "dtype", float), jnp.integer)
        ):
            raise TypeError(
                f"Window `{self.name}` takes integers, slices and integer arrays as offsets, got "
                f"{entry!r}. Index it first, as in `{self._example()}`, then work on the result."
            )
        if isinstance(entry, jax.core.Tracer):
            return entry
        entry = np.asarray(entry)
        check_offset(max(int(entry.max(initial=0)), -int(entry.min(initial=0))))
        return entry.astype(np.int32) if entry.ndim else int(entry)

    def _parse_slice(self, entry: slice) -> range:
        if entry.start is None or entry.stop is None:
            raise ValueError(
                f"A slice of window `{self.name}` needs both ends, since it is relative to the "
                "cell: `-1:2` is three cells. To leave an axis alone, leave it out of `axes=`."
            )
        step = 1 if entry.step is None else entry.step
        if any(isinstance(end, jax.core.Tracer) for end in (entry.start, entry.stop, step)):
            raise TypeError(
                f"The ends of a slice of window `{self.name}` must be Python ints. For a moving "
                f"slice, index with an array: `{self.name}[k + jnp.arange(3)]`."
            )
        try:
            offsets = range(*map(operator.index, (entry.start, entry.stop, step)))
        except (TypeError, ValueError):
            raise TypeError(
                f"A slice of window `{self.name}` takes integers, and a step other than 0; got "
                f"{entry}. For half of a width, write `n // 2`."
            ) from None
        check_offset(max(abs(offsets.start), abs(offsets.stop)))
        return offsets

    def _example(self) -> str:
        return f"{self.name}[{', '.join('0' * self._rank)}]"

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self.unindexed_message())

    def unindexed_message(self) -> str:
        return (
            f"`{self.name}` is a window, and has no value until it is indexed. Write "
            f"`{self._example()}` for the cell itself, or a slice such as `-1:2` for its "
            f"neighbours. To get the whole array, pass it by keyword or name it in "
            "`standard_indexing`."
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in _ARRAY_METHODS.split():
            self.refuse()
        raise AttributeError(f"A window has `position`, `shape` and `dtype`, but no `{name}`.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(f"Window `{self.name}` is read-only. Return the cell's new value instead.")

    def __repr__(self) -> str:
        return f"Window({self.name})"

    # Without __iter__, Python would iterate by indexing 0, 1, 2... for ever.
    __iter__ = __len__ = __bool__ = __float__ = __int__ = __index__ = __array__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __matmul__ = __rmatmul__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __pos__ = __abs__ = __invert__ = refuse

    def __eq__(self, other: object) -> bool:
        # `a == 0` must not quietly be False, but JAX compares windows as parts of pytrees.
        if isinstance(other, int | float | complex | np.generic | np.ndarray | jax.Array):
            self.refuse()
        return self is other

    def __hash__(self) -> int:
        return id(self)


_ARRAY_METHODS = "all any astype at dot flatten max mean min prod ravel reshape std sum T var"


def check_offset(distance: int) -> None:
    if distance > FURTHEST_OFFSET:
        raise ValueError(f"An offset may be at most {FURTHEST_OFFSET} cells, got {distance}.")


def _in_numpy_order(value: jax.Array, pattern: tuple[Any, ...], index_rank: int) -> jax.Array:
    """NumPy leaves the axes of adjacent array indices where they stood, and puts others first."""
    places = [i for i, entry in enumerate(pattern) if not isinstance(entry, range)]
    if index_rank == 0 or places[-1] - places[0] >= len(places):
        return value
    return jnp.moveaxis(value, range(index_rank), range(places[0], places[0] + index_rank))


def _tap_aval(*indices: Any, window: Window, pattern: tuple[Any, ...]) -> Any:
    sizes = tuple(len(entry) for entry in pattern if isinstance(entry, range))
    shape = (indices[0].shape if indices else ()) + sizes + window._cell_shape
    return jax.core.ShapedArray(shape, window.dtype)


def _batch_tap(indices: Any, dims: Any, **params: Any) -> tuple[Any, int]:
    size = next(index.shape[dim] for index, dim in zip(indices, dims) if dim is not None)
    leading = [batching.bdim_at_front(index, dim, size) for index, dim in zip(indices, dims)]
    return tap_p.bind(*leading, **params), 0


def _escaped(*_: Any, window: Window, **__: Any) -> NoReturn:
    raise TypeError(f"Window `{window.name}` was used outside its kernel. Return values instead.")


tap_p.def_abstract_eval(_tap_aval)
tap_p.def_impl(_escaped)
batching.primitive_batchers[tap_p] = _batch_tap
position_p.def_abstract_eval(lambda **_: jax.core.ShapedArray((), np.int32))
position_p.def_impl(_escaped)
