"""Cases for `masked_while_p`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.conformance.case import Case
from jaxstencil._api.masks import masked_while
from jaxstencil.primitives.masked import masked_while_p


def _spread(*shape: int, dtype: Any = np.float32) -> Any:
    return np.random.default_rng(len(shape)).uniform(1, 40, shape).astype(dtype)


def _collatz(backend: str, starts: Any) -> Any:
    """From zero or below, which the mask leaves out, it would reach the limit."""

    def step(state: Any) -> Any:
        n, trips = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), trips + 1

    def lane(n: Any) -> Any:
        test = lambda state: state[0] != 1
        return masked_while(test, step, (n, 0), mask=n > 0, max_steps=30, backend=backend)

    return jax.vmap(lane)(starts)


def _nested(backend: str, vectors: Any, rate: Any) -> Any:
    def step(v: Any) -> Any:
        shrunk = lambda: lax.while_loop(lambda y: y > 4, lambda y: y * rate, v[0])
        return jnp.stack([v[1] / 2, lax.cond(v[0] > 9, shrunk, lambda: v[0] / 4)])

    lane = lambda v: masked_while(lambda v: v.sum() > 2, step, v, backend=backend)
    return jax.vmap(jax.vmap(lane))(vectors)


def _gradient(backend: str, starts: Any, rate: Any) -> Any:
    def total(starts: Any, rate: Any) -> Any:
        step = lambda y: rate * jnp.sqrt(y)
        lane = lambda y: masked_while(lambda y: y > 1, step, y, max_steps=7, backend=backend)
        return jax.vmap(lane)(starts).sum()

    return jax.grad(total, (0, 1))(starts, rate)


def _spiral(backend: str, radii: Any) -> Any:
    step = lambda z: z * (0.5 + 0.25j) + 0.125 / z
    lane = lambda z: masked_while(lambda z: abs(z) > 2, step, z, backend=backend)
    return jax.vmap(lane)(lax.complex(radii, -radii))


CASES = [
    Case("masked and limited", masked_while_p, _collatz, lambda: (np.arange(-3, 40, dtype="i4"),)),
    Case("nested, on vectors", masked_while_p, _nested, lambda: (_spread(3, 5, 2), 0.5)),
    Case("gradient", masked_while_p, _gradient, lambda: (_spread(9), 0.75)),
    Case(
        "complex in double precision",
        masked_while_p,
        _spiral,
        lambda: (_spread(5, dtype=np.float64),),
        tolerance=1e-13,
        x64=True,
    ),
]
