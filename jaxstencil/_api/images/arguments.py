"""Reads the arguments that SciPy's filters share."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import in_native_order, kind_of
from jaxstencil._api.arguments.checks import static_int
from jaxstencil._api.arguments.convert import as_array, as_wide_array
from jaxstencil._api.stencils.stencil import stencil
from jaxstencil._ir.kernel import check_window_size

_BOUNDARIES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


@dataclasses.dataclass(frozen=True)
class Frame:
    """Where a filter's window lies along each of its axes. It is hashable, for `jit`.

    `holes` has the bytes of a mask of the cells that count, unless they all do.
    """

    axes: tuple[int, ...]
    shape: tuple[int, ...]
    origins: tuple[int, ...]
    boundaries: tuple[str, ...]
    holes: bytes | None = None

    @classmethod
    def of(cls, axes: Sequence[int], shape: Sequence[int], origin: Any, mode: Any) -> Frame:
        origins = [static_int(x, "origin") for x in for_each_axis(origin, axes, "origin")]
        for size, shift in zip(shape, origins):
            if not -(size // 2) <= shift <= (size - 1) // 2:
                raise ValueError(
                    f"origin must be from {-(size // 2)} to {(size - 1) // 2} for a window of "
                    f"size {size}, got {shift}."
                )
        modes = for_each_axis(mode, axes, "mode")
        for each in [mode] if isinstance(mode, str) else modes:
            if not isinstance(each, str) or each not in _BOUNDARIES:
                raise ValueError(f"mode must be one of {list(_BOUNDARIES)}, got {each!r}.")
        return cls(tuple(axes), tuple(shape), tuple(origins), tuple(map(_BOUNDARIES.get, modes)))  # type: ignore[arg-type]

    @classmethod
    def of_array(cls, x: Any, axes: Sequence[int], shape: Any, origin: Any, mode: Any) -> Frame:
        """For a window that SciPy makes an array of, whose axes it takes in increasing order.

        It does so with origins too, if there is one for every axis of `x`.
        """
        order = np.argsort(axes)
        ordered = lambda value, name: [for_each_axis(value, axes, name)[k] for k in order]
        origin = origin if len(axes) == x.ndim else ordered(origin, "origin")
        return cls.of(sorted(axes), shape, origin, ordered(mode, "mode") if len(axes) else mode)

    @property
    def mask(self) -> np.ndarray | None:
        return None if self.holes is None else np.frombuffer(self.holes, bool).reshape(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape) if self.mask is None else int(self.mask.sum())

    def only(self, mask: np.ndarray) -> Frame:
        return dataclasses.replace(self, holes=None if mask.all() else mask.tobytes())

    def along(self, *places: int) -> Frame:
        """On some of its axes, by their places among them."""
        parts = self.axes, self.shape, self.origins, self.boundaries
        return Frame(*(tuple(part[k] for k in places) for part in parts))  # type: ignore[arg-type]

    def flipped(self) -> Frame:
        origins = tuple(-shift - (size % 2 == 0) for size, shift in zip(self.shape, self.origins))
        holes = self.holes and self.holes[::-1]
        return dataclasses.replace(self, origins=origins, holes=holes)

    def apply(self, fun: Callable[[Any], Any], x: Any, cval: Any) -> Any:
        """`fun(window)` at each cell."""
        if not self.axes:
            return self.of([0], [1], 0, "wrap").apply(lambda w: fun(w[0]), x[None], 0)[0]
        firsts = [-(size // 2) - shift for size, shift in zip(self.shape, self.origins)]
        box = tuple(slice(first, first + size) for first, size in zip(firsts, self.shape))
        cval = cval if "constant" in self.boundaries else 0
        options = {"axes": self.axes, "boundary": self.boundaries, "cval": cval}
        return stencil(lambda a: fun(a[box]), **options)(x)

    def cells(self, window: Any) -> Any:
        """Those that count, in a line."""
        return window.ravel() if self.mask is None else window.ravel()[np.flatnonzero(self.mask)]


def image(value: Any) -> Any:
    return as_array(value, "input")


def checked_axes(axes: Any, x: Any) -> tuple[int, ...]:
    given = range(x.ndim) if axes is None else axes if np.iterable(axes) else [axes]
    found = [static_int(axis, "axis") for axis in given]
    if not all(-x.ndim <= axis < x.ndim for axis in found):
        raise ValueError(f"input has {x.ndim} axes, so it cannot be filtered along {axes}.")
    if len({axis % x.ndim for axis in found}) < len(found):
        raise ValueError(f"axes must all be different, got {axes}.")
    return tuple(axis % x.ndim for axis in found)


def for_each_axis(value: Any, axes: Sequence[int], name: str) -> list[Any]:
    if isinstance(value, str) or not (isinstance(value, list | tuple | range) or np.ndim(value)):
        return [value] * len(axes)
    if len(value) != len(axes):
        raise ValueError(
            f"{name} must be one value, or one for each of the {len(axes)} axes that are filtered; "
            f"got {value!r}. To leave an axis alone, such as that of colours, use `axes=`."
        )
    return list(value)


def sizes(size: Any, axes: Sequence[int]) -> list[int]:
    return [static_int(n, "size", 1) for n in for_each_axis(size, axes, "size")]


def window_array(value: Any, name: str, axes: Sequence[int]) -> Any:
    """A NumPy array unless it is traced."""
    array = as_wide_array(value, name)
    if array.ndim != len(axes) or not array.size:
        raise ValueError(
            f"{name} must have an axis for each of the {len(axes)} that are filtered, and not be "
            f"empty; got shape {array.shape}."
        )
    check_window_size(array.size)
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def footprint_frame(
    x: Any, size: Any, footprint: Any, mode: Any, origin: Any, axes: Any, is_extreme: bool = False
) -> Frame:
    """SciPy takes the extreme of a whole box along each axis in turn, as they are listed."""
    axes = checked_axes(axes, x)
    of_box = Frame.of if is_extreme else functools.partial(Frame.of_array, x)
    if footprint is None:
        if size is None:
            raise ValueError("Give the filter a size or a footprint.")
        return of_box(axes, sizes(size, axes), origin, mode)
    mask = window_array(footprint, "footprint", axes)
    if isinstance(mask, jax.core.Tracer):
        raise TypeError("footprint must be known when tracing. Close over it, as a NumPy array.")
    if not mask.any():
        raise ValueError("footprint must have at least one cell that is true.")
    if mask.all():
        return of_box(axes, mask.shape, origin, mode)
    return Frame.of_array(x, axes, mask.shape, origin, mode).only(mask.astype(bool))


def output_dtype(output: Any, x: Any, *others: Any) -> np.dtype:
    """That of the input by default, made complex if any of the `others` is."""
    if isinstance(output, np.ndarray | jax.Array):
        raise TypeError("output must be a dtype. JAX's arrays cannot be filled, so use the result.")
    dtype = in_native_order(jnp.dtype(x.dtype if output is None else output))
    if kind_of(dtype) < 0:
        raise TypeError(f"output must be a type of number, got {output!r}.")
    if dtype.kind != "c" and any(map(jnp.iscomplexobj, (x, *others))):
        if output is not None:
            raise TypeError(f"output must be complex for complex arguments, got {dtype}.")
        dtype = np.promote_types(dtype, np.complex64)
    return jax.dtypes.canonicalize_dtype(dtype)


def checked_cval(cval: Any) -> Any:
    """A Python number unless it is traced."""
    array = as_wide_array(cval, "cval")
    if array.ndim:
        raise TypeError(f"cval must be a scalar, got {cval!r}.")
    if isinstance(array, jax.core.Tracer):
        return array
    number = array.item()
    return (
        int(number)
        if isinstance(number, float) and number.is_integer() and abs(number) < 2**31
        else number
    )
