"""Recursive filters on any axis, with their state, and with gradients in their coefficients."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.checks import static_bool, static_int
from jaxstencil._api.arguments.convert import as_array, as_wide_array, is_ready, unfit_value
from jaxstencil._api.recurrences import lanes, parts
from jaxstencil._api.recurrences.scan import scan_along_axis
from jaxstencil._api.recurrences.weighted_mean import weighted_mean
from jaxstencil._api.stencils.convolution import convolved
from jaxstencil.lowering import registry
from jaxstencil.primitives.scan_along_axis import scan_along_axis_p

__all__ = ["ema", "ewm", "lfilter", "sosfilt"]

# A step is unrolled over its sections, so the time to compile it grows with their number.
_MOST_SECTIONS = 128
# Native code is unrolled over the delays too. Past this many it compiles slowly, and gains little.
_MOST_NATIVE_DELAYS = 128
# From this many delays on, a filter without feedback is quicker as a stencil.
_LEAST_CONVOLVED = 32
# Below this, float32 cannot hold the product with a sample that is as small as its epsilon.
_LEAST_SAFE_GAIN = 1e-31
_compiled = functools.partial(jax.jit, static_argnames=("axis", "backend"))


def ema(
    x: Any, alpha: Any, state: Any = 0, *, axis: int = -1, backend: str = "auto"
) -> tuple[Any, Any]:
    """The exponential moving average `y = state + alpha * (x - state)`, as `(y, final state)`.

    `alpha` and `state` broadcast against the other axes of `x`.
    """
    return _ema(*_arrays(x=x, alpha=alpha, state=state), **_options(axis, backend))


def ewm(
    x: Any,
    alpha: Any,
    state: Any = None,
    *,
    axis: int = -1,
    adjust: bool = True,
    ignore_na: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """The values of pandas's `ewm(alpha=alpha).mean()`, as `(y, final state)`.

    A NaN is a gap, and so is an infinity, as in pandas. `alpha` broadcasts against the other axes
    of `x`. `state` is None at the start, and then the pair `(mean, weight)` that came back.
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(
            f"state must be None, or the pair (mean, weight) that ewm returned; got {state!r:.80}."
        )
    mean, weight = (math.nan, 0.0) if state is None else state
    x, alpha, mean, weight = _arrays(x=x, alpha=alpha, mean=mean, weight=weight)
    if any(map(jnp.iscomplexobj, (x, alpha, mean, weight))):
        raise TypeError("ewm takes real values. Pass the real and the imaginary part separately.")
    if not isinstance(alpha, jax.core.Tracer):
        known = np.asarray(alpha)
        if not np.all((known > 0) & (known <= 1)):
            raise ValueError(f"alpha must be above 0 and at most 1, got {alpha}.")
    flags = {
        "adjust": static_bool(adjust, "adjust"),
        "ignore_na": static_bool(ignore_na, "ignore_na"),
    }
    return _ewm(x, alpha, mean, weight, **flags, **_options(axis, backend))


def lfilter(
    b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None, *, backend: str = "auto"
) -> Any:
    """Filter `x` by the transfer function `b / a`, as `scipy.signal.lfilter` does.

    Returns `y`, or `(y, zf)` if `zi` is given. `zi` has the shape of `x`, with
    `max(len(a), len(b)) - 1` delays on `axis`. Its other axes may have size 1 or be left out
    together, and a scalar fills it.
    """
    b, a, x, zi = _arrays(b=b, a=a, x=x, zi=zi)
    for name, coefficients in ("b", b), ("a", a):
        if np.ndim(coefficients) > 1 or not np.size(coefficients):
            raise ValueError(
                f"{name} must be a 1-D array that is not empty, got shape "
                f"{np.shape(coefficients)}. Use jax.vmap for a bank of filters."
            )
    if not isinstance(a, jax.core.Tracer) and np.ravel(np.asarray(a))[0] == 0:
        raise ValueError("a[0] must not be 0, since it divides the other coefficients.")
    if not isinstance(b, jax.core.Tracer):
        fix = "Use sosfilt, with the gain shared between its sections"
        _warn_of_underflow("b", float(np.abs(np.asarray(b)).max()), fix)
    y, zf = _lfilter(b, a, x, zi, **_options(axis, backend))
    return y if zi is None else (y, zf)


def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None, *, backend: str = "auto") -> Any:
    """Filter `x` by a cascade of second-order sections, as `scipy.signal.sosfilt` does.

    Returns `y`, or `(y, zf)` if `zi` is given. `zi[section]` has the shape of `x`, with 2 delays
    on `axis`. Its other axes may have size 1 or be left out together, and a scalar fills it.
    """
    # On a short chunk each call of a check costs as much as the filter, so the usual call has few.
    if not (is_ready(sos) and is_ready(x) and (zi is None or is_ready(zi))):
        sos, x, zi = _arrays(sos=sos, x=x, zi=zi)
    if type(axis) is not int or not (type(backend) is str and backend == "auto"):
        axis = _options(axis, backend)["axis"]
    if isinstance(sos, jax.core.Tracer):
        _check_shape_of_sections(sos.shape)
    else:
        known = np.asarray(sos)
        if (gain := _checked_gain(known.tobytes(), known.dtype, known.shape)) < _LEAST_SAFE_GAIN:
            _warn_of_underflow("sos[:, :3]", gain, "Share the gain between the sections")
    y, zf = _sosfilt(sos, x, zi, axis=axis, backend=backend)
    return y if zi is None else (y, zf)


@_compiled
def _ema(x: Any, alpha: Any, state: Any, *, axis: int, backend: str) -> tuple[Any, Any]:
    x, state, alpha = _promoted([x, state], [alpha])
    time = lanes.time_axis("x", x, axis)
    named = (
        lanes.Operand("x", x, time),
        lanes.Operand("alpha", alpha),
        lanes.Operand("state", state),
    )
    lanes.broadcast(named)
    state, y = _run(_ema_step, state, x, alpha, axis=axis, backend=backend)
    return y, state


def _ema_step(state: Any, x: Any, alpha: Any) -> tuple[Any, Any]:
    y = state + (x - state) * alpha
    return y, y


@functools.partial(jax.jit, static_argnames=("adjust", "ignore_na", "axis", "backend"))
def _ewm(
    x: Any, alpha: Any, *state: Any, adjust: bool, ignore_na: bool, axis: int, backend: str
) -> tuple[Any, Any]:
    x, _ = _promoted([x], [alpha])
    return weighted_mean(
        x, alpha, *state, adjust=adjust, ignore_na=ignore_na, axis=axis, backend=backend
    )


@_compiled
def _lfilter(b: Any, a: Any, x: Any, zi: Any, *, axis: int, backend: str) -> tuple[Any, Any]:
    order = max(np.size(a), np.size(b)) - 1
    x, state, b, a = _promoted([x, 0 if zi is None else zi], [b, a])
    axis = lanes.time_axis("x", x, axis)
    state = _delays(state, zi is not None, (), x.shape, axis, order)
    b, a = jnp.atleast_1d(b, a)
    with jax.numpy_dtype_promotion("standard"):
        b, a = b / a[0], a / a[0]
    if not order:
        y = x * b[0].astype(x.dtype)
        return y, jnp.zeros_like(y, shape=_with(y.shape, axis, 0))
    is_native = backend in ("auto", "llvm") and x.dtype in (np.float32, np.float64)
    if len(a) == 1 and order >= _LEAST_CONVOLVED and is_native and x.size:
        return convolved(b.astype(x.dtype), x, state, axis, backend)
    if backend == "auto" and order > _MOST_NATIVE_DELAYS:
        backend = "xla"
    first, b, a = parts.split((b[0], *(each[1:] if len(each) > 1 else None for each in (b, a))))

    def step(delays: Any, x: Any) -> tuple[Any, Any]:
        """Transposed direct form II. Zeros pad the products, so that a NaN spreads no further."""
        pad = functools.partial(jax.tree.map, lambda z: jnp.pad(z, (0, order - len(z))))
        y = jax.tree.map(lambda z: z[0], delays) + x * first
        delays = pad(jax.tree.map(lambda z: z[1:], delays))
        delays = delays if b is None else delays + pad(x * b)
        return delays if a is None else delays - pad(y * a), y

    state, y = _run(step, jnp.moveaxis(state, axis, -1), x, axis=axis, backend=backend, rank=1)
    return y, jnp.moveaxis(state, -1, axis)


@_compiled
def _sosfilt(sos: Any, x: Any, zi: Any, *, axis: int, backend: str) -> tuple[Any, Any]:
    x, state, sos = _promoted([x, 0 if zi is None else zi], [sos])
    sos, axis = jnp.atleast_2d(sos), lanes.time_axis("x", x, axis)
    state = _delays(state, zi is not None, (len(sos),), x.shape, axis, 2)
    delays = tuple(jnp.unstack(each, axis=axis) for each in state)
    # A traced sos[:, 3] cannot be checked, so it is honoured.
    sos = sos / sos[:, 3:4]
    # Taken apart in the step, where generated code reads each value by its address.
    step = lambda state, x: _cascade_step(
        state, x, parts.split([*map(jnp.unstack, jnp.unstack(sos))])
    )
    delays, y = _run(step, delays, x, axis=axis, backend=backend)
    return y, jnp.stack([jnp.stack(each, axis) for each in delays])


def _cascade_step(state: Sequence[Any], x: Any, sections: Sequence[Any]) -> tuple[Any, Any]:
    updated = []
    for (first, second), (b0, b1, b2, _, a1, a2) in zip(state, sections):
        y = first + x * b0
        # What depends on y comes last, since the next step waits for it.
        updated.append((second + x * b1 - y * a1, x * b2 - y * a2))
        x = y
    return tuple(updated), x


def _run(step: Callable[..., Any], *arguments: Any, rank: int = 0, **options: Any) -> Any:
    return parts.joined(scan_along_axis(step, *parts.split(arguments), state_ndim=rank, **options))


def _promoted(signals: Sequence[Any], coefficients: Sequence[Any]) -> list[Any]:
    """All in one floating-point precision. Real coefficients stay real, which is faster."""
    arrays = [jnp.asarray(x) for x in [*signals, *coefficients]]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    return [
        x.astype(dtype if i < len(signals) or jnp.iscomplexobj(x) else jnp.finfo(dtype).dtype)
        for i, x in enumerate(arrays)
    ]


def _delays(
    zi: Any,
    is_given: bool,
    sections: tuple[int, ...],
    shape: tuple[int, ...],
    axis: int,
    count: int,
) -> Any:
    """`zi` once its shape is checked, or zeros."""
    full, least = (sections + _with(each, axis, count) for each in (shape, (1,) * len(shape)))
    if not is_given:
        return jnp.zeros(least, zi.dtype)
    if zi.shape in ((), (*sections, count)):
        return jnp.broadcast_to(zi, (*sections, count)).reshape(least)
    if zi.ndim != len(full) or any(n not in allowed for n, *allowed in zip(zi.shape, full, least)):
        raise ValueError(
            f"zi must have shape {full} for x of shape {shape} and axis {axis}, or size 1 on the "
            f"axes of x that share it. Shape {(*sections, count)}, or a scalar, is shared by all. "
            f"Got {zi.shape}."
        )
    return zi


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _arrays(**named: Any) -> list[Any]:
    return [x if is_ready(x) else _array(x, name) for name, x in named.items()]


def _array(value: Any, name: str) -> Any:
    """Integers end as floats, so those too wide for JAX are made floats here."""
    if type(value) is int and abs(value) >= 2**31:
        return float(value)
    if type(value) in (int, float, complex) or (name == "zi" and value is None):
        return value
    array = as_wide_array(value, name)
    is_wide = isinstance(array, np.ndarray) and unfit_value(array) is not None
    return as_array(array.astype(np.float64) if is_wide else array, name)


def _check_shape_of_sections(shape: tuple[int, ...]) -> None:
    if len(shape) > 2 or shape[-1:] != (6,) or 0 in shape:
        raise ValueError(
            f"sos must have shape (sections, 6), with at least one section; got {shape}. "
            "Use jax.vmap for a bank of filters."
        )
    if len(shape) == 2 and shape[0] > _MOST_SECTIONS:
        raise ValueError(
            f"sos has {shape[0]} sections, and the limit is {_MOST_SECTIONS}. Apply them in parts."
        )


@functools.lru_cache(maxsize=64)
def _checked_gain(sos: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> float:
    """The least of any section."""
    _check_shape_of_sections(shape)
    sections = np.frombuffer(sos, dtype).reshape(-1, 6)
    if np.any(sections[:, 3] != 1):
        raise ValueError("sos[:, 3] must be all ones. Divide each section by its sos[i, 3].")
    return min(filter(None, np.abs(sections[:, :3]).max(-1).tolist()), default=1)


def _warn_of_underflow(name: str, gain: float, fix: str) -> None:
    """SciPy puts all of a design's gain in one numerator, and a narrow band's gain is minute."""
    if 0 < gain < _LEAST_SAFE_GAIN and not jax.config.jax_enable_x64:
        warnings.warn(
            f"{name} has a gain of {gain:.0e}, so products underflow in single precision and the "
            f"output may be all zeros. {fix}, or turn on jax_enable_x64.",
            stacklevel=3,
        )


def _options(axis: Any, backend: str) -> dict[str, Any]:
    registry.check_backend_name(scan_along_axis_p, backend)
    return {"axis": static_int(axis, "axis"), "backend": backend}
