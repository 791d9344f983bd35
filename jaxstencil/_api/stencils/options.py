"""A stencil's options, checked once."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import in_native_order, kind_of
from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.stencils import boundary as boundaries
from jaxstencil._api.stencils import window
from jaxstencil._api.stencils.hoist import Halo


class DefaultZero(int):
    """The default `cval`, which gives way to `out` where an explicit 0 does not."""


@dataclasses.dataclass(frozen=True)
class Options:
    boundary: Any
    cval: Any
    neighborhood: Halo | None
    standard_indexing: tuple[str, ...]
    axes: tuple[int, ...] | None
    stride: int | tuple[int, ...]
    dtype: np.dtype | None
    backend: str
    channels: str | None = None
    reverse: bool | tuple[bool, ...] = False

    @classmethod
    def checked(
        cls,
        boundary: Any,
        cval: Any,
        neighborhood: Any,
        standard_indexing: Any,
        axes: Any,
        stride: Any,
        dtype: Any,
        backend: Any,
        channels: Any,
    ) -> Options:
        boundary = boundaries.checked(boundary)
        if not isinstance(cval, int | float | complex) and getattr(cval, "shape", None) != ():
            raise TypeError(f"cval must be a scalar, got {cval!r}.")
        if isinstance(cval, np.ndarray):
            cval = as_wide_array(cval, "cval")
        if not isinstance(backend, str):
            raise TypeError(f"backend must be a name such as 'auto' or 'xla', got {backend!r}.")
        if not (channels is None or (isinstance(channels, str) and channels in ("first", "last"))):
            raise ValueError(f"channels must be 'first', 'last' or None, got {channels!r}.")
        if channels is not None and axes is not None:
            raise ValueError(
                "channels and axes both say which axes indices refer to, so give only one. For "
                "batch axes beside channels, use `jax.vmap`."
            )
        strides = _ints("stride", stride)
        if min(strides, default=0) < 1:
            raise ValueError(f"stride must be at least 1, got {stride!r}.")
        return cls(
            boundary,
            boundaries.copied(cval),
            None if neighborhood is None else _neighborhood(neighborhood),
            _names(standard_indexing),
            None if axes is None else _ints("axes", axes),
            strides if np.ndim(stride) else strides[0],
            None if dtype is None else _dtype(dtype),
            backend,
            channels,
        )

    def stencil_axes(self, ndim: int) -> tuple[int, ...]:
        if self.axes is None:
            return tuple(range(ndim))
        axes = tuple(axis % ndim for axis in self.axes if -ndim <= axis < ndim)
        if not axes or len(set(axes)) != len(self.axes):
            raise ValueError(
                f"axes must name different axes of the first window, which has {ndim}; "
                f"got {self.axes}."
            )
        return axes

    def strides(self, rank: int) -> tuple[int, ...]:
        if isinstance(self.stride, int):
            return (self.stride,) * rank
        if len(self.stride) != rank:
            raise ValueError(
                f"stride must be an int, or one for each of {rank} axes; got {self.stride}."
            )
        return self.stride


def _ints(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if np.ndim(value) else [value]))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a Python int or a sequence of them, got {value!r}."
        ) from None


def _dtype(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        if kind_of(found := jnp.dtype(dtype)) >= 0:
            return in_native_order(found)
    raise TypeError(f"dtype must be a type of number, such as `jnp.float32`; got {dtype!r}.")


def _names(names: Any) -> tuple[str, ...]:
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(
            f"standard_indexing must hold argument names, such as `('weights',)`; got {names!r}."
        )
    return found


def _neighborhood(neighborhood: Any) -> Halo:
    try:
        pairs = tuple((operator.index(low), operator.index(high)) for low, high in neighborhood)
    except (TypeError, ValueError):
        raise TypeError(
            "neighborhood must hold a (low, high) pair of ints for each axis, such as "
            f"`((-1, 1),)`; got {neighborhood!r}."
        ) from None
    for low, high in pairs:
        if low > high:
            raise ValueError(f"neighborhood needs low <= high on each axis, got {neighborhood!r}.")
        window.check_offset(max(-low, high))
    return pairs
