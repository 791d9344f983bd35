"""Builds a kernel from a captured function, writing the boundary rules into its body."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.arguments.arrays import holds_keys, kind_of
from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.stencils import boundary as boundaries
from jaxstencil._api.stencils.boundary import Dirichlet, Neumann
from jaxstencil._api.stencils.capture import Captured, to_front
from jaxstencil._api.stencils.geometry import Geometry, Rim
from jaxstencil._api.stencils.options import DefaultZero, Options
from jaxstencil._api.stencils.reads import PositionRead, WindowRead
from jaxstencil._base import compat
from jaxstencil._ir import graph
from jaxstencil._ir.extension import source_index
from jaxstencil._ir.graph import Value
from jaxstencil._ir.guard import evaluate_guarded
from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Extension,
    Kernel,
    Position,
    Reader,
    Span,
    Tap,
    Within,
    axes_varied,
    make_kernel,
    trace_body,
)
from jaxstencil._transforms.nearer import with_near_taps

# Constants become part of the kernel, where code generators can fold them and find footprints.
# Caches keep a kernel, so of the device's arrays of numbers it takes only small ones.
_LARGEST_EMBEDDED = 1 << 20
_LARGEST_FROM_DEVICE = 4096
_CONVERT = "Convert the array first, with `astype`"


def assemble(
    captured: Captured,
    geometry: Geometry,
    options: Options,
    out: Sequence[Any] | None,
    dtypes: Sequence[Any] | None = None,
) -> tuple[Kernel, dict[int, Any]]:
    """The kernel, and the arrays to apply it to. A window's array is under the window's number.

    `out` has an array for each result, and `dtypes` the type that each is cast to.
    """
    dtypes = dtypes or [options.dtype or value.aval.dtype for value in captured.body]
    assembler = _Assembler(captured, geometry, options, out)
    body = trace_body(assembler.operands, functools.partial(assembler.everywhere, dtypes))
    if geometry.rims:
        body = trace_body(assembler.operands, functools.partial(assembler.with_rims, body))
    kernel, used = make_kernel(geometry.shape, assembler.extensions, body)
    arrays = [assembler.operands[i] for i in used]
    return with_near_taps(_without_idle_rules(kernel, arrays), arrays), dict(zip(used, arrays))


def _without_idle_rules(kernel: Kernel, arrays: Sequence[Any]) -> Kernel:
    """A side that is never crossed gets zero fill, which has the cheapest adjoint."""
    extensions = []
    for operand, (array, extension) in enumerate(zip(arrays, kernel.extensions)):
        extensions.append(
            tuple(
                rules if low < 0 or high >= size else ZERO_FILL
                for rules, size, (low, high) in zip(extension, array.shape, kernel.touched(operand))
            )
        )
    return Kernel(kernel.shape, tuple(extensions), kernel.body, kernel.kept)


class _Assembler:
    def __init__(
        self, captured: Captured, geometry: Geometry, options: Options, out: Sequence[Any] | None
    ):
        self.captured, self.geometry, self.options, self.out = captured, geometry, options, out
        self.rank = len(geometry.shape)
        arrays = [field.array for field in captured.fields]
        self.operands = [jax.random.key_data(x) if holds_keys(x) else x for x in arrays]
        self.extensions: list[Extension] = [
            tuple(self._extension(window, axis) for axis in range(self.rank))
            for window in range(len(captured.fields))
        ]
        self._added: dict[Any, int] = {}
        self._callers_trace = compat.current_trace()

    def everywhere(self, dtypes: Sequence[Any], read: Reader) -> list[Any]:
        """The body, for a cell that is computed."""

        def leaf(value: Value) -> Any:
            if isinstance(value.label, PositionRead):
                return read(Position((self.geometry.span(self.captured.axes[value.label.axis]),)))
            return self._window_value(read, value.label)

        results = graph.evaluate(
            self.captured.body, leaf, constant=lambda value: self._whole(read, value.constant)
        )
        results = [_cast(result, dtype) for result, dtype in zip(results, dtypes)]
        if self.out is not None:
            results = [_cast(result, array.dtype) for result, array in zip(results, self.out)]
        return results

    def with_rims(self, body: Sequence[Value], read: Reader) -> list[Any]:
        rims = self.geometry.rims
        inside = [read(Within((self.geometry.span(rim.axis),), rim.low, rim.high)) for rim in rims]
        live = functools.reduce(operator.and_, inside)
        axes = frozenset(rim.axis for rim in rims)
        results = evaluate_guarded(body, lambda v: read(v.label), live, axes_varied(body), axes)
        for leaf, result in enumerate(results):
            result = jnp.asarray(result, body[leaf].aval.dtype)
            if len({rim.keeps(leaf) for rim in rims}) == 1:
                result = lax.select(live, result, self._rim_value(read, rims[0], leaf, result))
            else:
                for rim, condition in zip(rims, inside):
                    result = lax.select(condition, result, self._rim_value(read, rim, leaf, result))
            results[leaf] = result
        return results

    def _rim_value(self, read: Reader, rim: Rim, leaf: int, like: Any) -> Any:
        if rim.keeps(leaf):
            if leaf >= len(self.captured.windows):
                raise ValueError(
                    f"boundary='keep' takes result {leaf} from window {leaf}, but there are only "
                    f"{len(self.captured.windows)} windows. Return fewer leaves, or use 'skip'."
                )
            kept = read(Tap(tuple(map(self.geometry.span, range(self.rank))), leaf))
            if self.options.dtype is None and self.out is None and _is_cut(kept.dtype, like.dtype):
                warnings.warn(
                    f"The kernel gives {like.dtype}, so the {kept.dtype} cells that "
                    "boundary='keep' holds are cut to that. Name the result's type with `dtype`.",
                    stacklevel=2,
                )
            value = _cast(kept, like.dtype)
        elif self.out is not None and isinstance(self.options.cval, DefaultZero):
            operand = self._add(("out", leaf), self.out[leaf], (ZERO_FILL,) * self.rank)
            value = read(Tap(tuple(map(Span, range(self.rank))), operand))
        else:
            value = self._cval(read, like.dtype, "Give the stencil a wider `dtype`")
        if np.ndim(value) and value.shape != like.shape:
            raise ValueError(
                f"boundary='keep' takes result {leaf} from window {leaf}, but a cell of that has "
                f"shape {value.shape}, and the kernel gives {like.shape}. Use another rule."
            )
        return jnp.broadcast_to(value, like.shape)

    def _window_value(self, read: Reader, wanted: WindowRead) -> Any:
        window = next(i for i, each in enumerate(self.captured.windows) if each is wanted.window)
        offsets = dict(zip(self.captured.axes, wanted.offsets))
        spans = [self.geometry.span(axis, offsets.get(axis, 0)) for axis in range(self.rank)]
        value = read(Tap(tuple(spans), window))
        if holds_keys(array := self.captured.fields[window].array):
            value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(array))
        else:
            value = _cast(value, wanted.window.dtype)
            for axis, side in itertools.product(self.captured.axes, (0, 1)):
                value = self._apply_rule(read, window, spans, axis, side, value)
        box_axes = [span.axis for span in spans if span.size is not None]
        order = [box_axes.index(axis) for axis in self.captured.axes if axis in box_axes]
        return value if order == sorted(order) else lax.transpose(value, order)

    def _apply_rule(
        self, read: Reader, window: int, spans: Sequence[Span], axis: int, side: int, value: Any
    ) -> Any:
        """The arithmetic that a rule adds to its index mapping, where a read leaves the array."""
        rules, span = self.geometry.rules[window], spans[axis]
        rule, size = rules[axis][side], self.operands[window].shape[axis]
        low, high = span.touched(self.geometry.shape)
        if (high < size if side else low >= 0) or (isinstance(rule, str) and rule != "constant"):
            return value

        def spread(x: Any, along: Sequence[int]) -> Any:
            box_axes = [s.axis for s in spans if s.size is not None]
            dims = [box_axes.index(a) for a in along if a in box_axes]
            dims += range(value.ndim - jnp.ndim(x) + len(dims), value.ndim)
            return lax.broadcast_in_dim(x, value.shape, dims)

        if isinstance(rule, Dirichlet):
            outside = 2 * spread(*self._wall(read, window, spans, axis, side, value.dtype)) - value
        elif isinstance(rule, Neumann):
            index = read(Position((span,)))
            distance = abs(index - source_index(index, size, ("symmetric", "symmetric")))
            slope = spread(*self._wall(read, window, spans, axis, side, value.dtype))
            outside = value + slope * spread(distance.astype(value.dtype), [axis])
        else:
            outside = spread(self._cval(read, value.dtype, _CONVERT), [])
            has_walls = any(not isinstance(r, str) for sides in rules.values() for r in sides)
            if isinstance(self.options.cval, int) and self.options.cval == 0 and not has_walls:
                return value
        bounds = (min(low, 0), size) if side else (0, max(high + 1, size))
        return lax.select(spread(read(Within((span,), *bounds)), [axis]), value, outside)

    def _wall(
        self, read: Reader, window: int, spans: Sequence[Span], axis: int, side: int, dtype: Any
    ) -> tuple[Any, list[int]]:
        """A wall's value where the window meets it, and the axes along which it changes."""
        rule = self.geometry.rules[window][axis][side]
        name, (given,) = f"The value in {type(rule).__name__}", vars(rule).values()
        if dtype == np.bool_:
            raise TypeError(f"boundary={rule} does arithmetic, which bool cannot. {_CONVERT}.")
        with compat.in_trace(self._callers_trace):
            array = as_wide_array(given, name)
        _check_fits(given if np.isscalar(given) else array, dtype, name, _CONVERT)
        given = array if isinstance(array, jax.Array) else _cast_in_numpy(array, dtype)
        others = [a for a in range(self.rank) if a != axis]
        sizes, is_first = self.operands[window].shape, self.options.channels == "first"
        grid, cell = tuple(sizes[a] for a in others), sizes[self.rank :]
        wall_shape = cell + grid if is_first else grid + cell
        shape = (1,) * (len(wall_shape) - np.ndim(given)) + np.shape(given)
        if len(shape) > len(wall_shape) or any(n not in (1, m) for n, m in zip(shape, wall_shape)):
            raise ValueError(
                f"{name} has shape {np.shape(given)}, but must broadcast to the wall of axis "
                f"{axis}, which has shape {wall_shape}."
            )
        if np.ndim(given) == 0:
            return _cast(self._whole(read, given), dtype), []
        with compat.in_trace(self._callers_trace):
            wall = to_front(jnp.asarray(given).reshape(shape), len(grid) * is_first)
            along = [a for a, n in zip(others, wall.shape) if n != 1]
            squeezed = wall.squeeze([k for k, a in enumerate(others) if a not in along])
        # Axes are padded in order. A later one copies this wall's cells by its own rule; an earlier
        # one has lengthened this wall, whose ends are then repeated unless it is periodic.
        later = self.captured.axes[self.captured.axes.index(axis) + 1 :]
        extension = tuple(
            (low, high) if a in later else tuple(r if r == "wrap" else "edge" for r in (low, high))
            for a, (low, high) in enumerate(self.extensions[window])
            if a in along
        )
        operand = self._add((window, axis, side), squeezed, extension)  # type: ignore[arg-type]
        return _cast(read(Tap(tuple(spans[a] for a in along), operand)), dtype), along

    def _cval(self, read: Reader, dtype: Any, fix: str) -> Any:
        _check_fits(self.options.cval, dtype, "cval", fix)
        if isinstance(self.options.cval, jax.Array):
            return _cast(self._whole(read, self.options.cval), dtype)
        return _cast_in_numpy(np.asarray(self.options.cval), dtype)

    def _whole(self, read: Reader, value: Any) -> Any:
        is_data = isinstance(value, jax.Array) and value.dtype != np.bool_
        most = _LARGEST_FROM_DEVICE if is_data else _LARGEST_EMBEDDED
        if isinstance(value, jax.core.Tracer) or holds_keys(value) or np.size(value) > most:
            return read(Tap((), self._add(id(value), value, ())))
        return np.array(value) if isinstance(value, jax.Array) else value

    def _add(self, key: Any, array: Any, extension: Extension) -> int:
        if key not in self._added:
            self._added[key] = len(self.operands)
            self.operands.append(array)
            self.extensions.append(extension)
        return self._added[key]

    def _extension(self, window: int, axis: int) -> tuple[str, str]:
        low, high = self.geometry.rules[window].get(axis, ("skip", "skip"))
        return boundaries.extension_rule(low), boundaries.extension_rule(high)


def _cast(x: Any, dtype: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    aval = jax.typeof(x)
    return x if aval.dtype == dtype and not aval.weak_type else lax.convert_element_type(x, dtype)


def _is_cut(source: Any, target: Any) -> bool:
    """Whether a cast can lose more than precision."""
    is_narrower = jnp.issubdtype(source, jnp.integer) and target.itemsize < source.itemsize
    return kind_of(target) < kind_of(source) or (kind_of(target) == kind_of(source) and is_narrower)


def _cast_in_numpy(array: np.ndarray, dtype: Any) -> np.ndarray:
    """`_check_fits` has seen to it that nothing but precision is lost."""
    return (array if jnp.issubdtype(dtype, jnp.complexfloating) else array.real).astype(dtype)


def _check_fits(value: Any, dtype: Any, name: str, fix: str) -> None:
    """A boundary value is cast to the type that it stands beside, which must not change it."""
    if isinstance(value, jax.core.Tracer):
        fits = 0 <= kind_of(value.dtype) <= kind_of(dtype)
    elif jnp.issubdtype(dtype, jnp.inexact):
        fits = jnp.issubdtype(dtype, jnp.complexfloating) or not np.iscomplexobj(value)
    else:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            fits = given.dtype != object and bool(np.all(given.real.astype(dtype) == given))
    if not fits:
        raise ValueError(f"{name} is {value!r}, which {np.dtype(dtype).name} cannot hold. {fix}.")
