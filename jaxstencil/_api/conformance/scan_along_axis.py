"""Cases for `scan_along_axis_p`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.conformance.case import Case
from jaxstencil._api.recurrences import scan_along_axis
from jaxstencil.primitives.scan_along_axis import scan_along_axis_p


def _noise(*shape: int, dtype: Any = np.float32) -> Any:
    return np.random.default_rng(len(shape)).uniform(-1, 1, shape).astype(dtype)


def _average(state: Any, x: Any, alpha: Any) -> tuple[Any, Any]:
    y = state + alpha * (x - state)
    return y, y


def _last_axis(backend: str, state: Any, x: Any, alpha: Any) -> Any:
    return scan_along_axis(_average, state, x, alpha, backend=backend)


def _backwards_with_a_matrix(backend: str, x: Any) -> Any:
    def step(state: Any, x: Any) -> tuple[Any, Any]:
        matrix, count = state
        matrix = jnp.array([[0.5, 0.25], [-0.25, 0.5]], x.dtype) @ matrix.T + x
        return (matrix, count + (x > 0)), (matrix[0], x > 0)

    init = jnp.eye(2, dtype=x.dtype), 0
    return scan_along_axis(step, init, x, axis=1, reverse=True, backend=backend)


def _gradient(backend: str, state: Any, x: Any, gain: Any) -> Any:
    def step(state: Any, x: Any, gain: Any) -> tuple[Any, Any]:
        return jnp.tanh(gain * state + x), state * x

    def total(state: Any, x: Any, gain: Any) -> Any:
        final, y = scan_along_axis(step, state, x, gain, axis=0, backend=backend)
        return final.sum() + y.sum()

    return jax.grad(total, (0, 1, 2))(state, x, gain)


def _delay_line(backend: str, x: Any, taps: Any) -> Any:
    def step(line: Any, sample: Any) -> tuple[Any, Any]:
        x, (gain, delay) = sample
        y = x + gain * line[(abs(delay) * 9).astype(int)] + 0.5 * line[-1]
        return jnp.roll(line, 1).at[0].set(y), y

    return scan_along_axis(step, jnp.ones(36), (x, taps), xs_ndim=(0, 1), backend=backend)


CASES = [
    Case(
        "last axis",
        scan_along_axis_p,
        _last_axis,
        lambda: (_noise(13), _noise(3, 13, 19), abs(_noise(3, 1))),
    ),
    Case(
        "one lane in double precision",
        scan_along_axis_p,
        _last_axis,
        lambda: (0.0, _noise(21, dtype=np.float64), 0.1),
        tolerance=1e-13,
        x64=True,
    ),
    Case(
        "backwards with a matrix",
        scan_along_axis_p,
        _backwards_with_a_matrix,
        lambda: (_noise(3, 9, 5),),
    ),
    Case("gradient", scan_along_axis_p, _gradient, lambda: (_noise(5), _noise(7, 5), _noise())),
    Case("delay line", scan_along_axis_p, _delay_line, lambda: (_noise(3, 11), _noise(11, 2))),
]
