"""Cases for `sweep_p`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.conformance.case import Case, numbers
from jaxstencil._api.stencils.sweep import sweep
from jaxstencil.primitives.sweep import sweep_p


def _relax(backend: str, u: Any, source: Any) -> Any:
    def kernel(u: Any, source: Any) -> Any:
        return 0.2 * (u[-1, 0] + u[1, -1] + u[0, -1] + u[0, 1]) + source[0, 1]

    rules = [("reflect", "keep"), ("edge", "constant")]
    return sweep(kernel, reverse=(True, False), boundary=rules, backend=backend)(u, source)


def _two_fields_in_a_batch(backend: str, x: Any) -> Any:
    def kernel(fields: Any) -> Any:
        count, level = fields
        return count[-1] + (level[-2] > 0.7), level[0] + 0.5 * level[-1] * level[1]

    return sweep(kernel, boundary="wrap", axes=1, backend=backend)((x.astype(jnp.int32), x))


def _gradient_of_a_warp(backend: str, cost: Any) -> Any:
    def kernel(total: Any) -> Any:
        return total[0, 0] + 0.5 * jnp.logaddexp(total[-1, -1], total[0, -1])

    warp = sweep(kernel, boundary="constant", backend=backend)
    return jax.grad(lambda cost: warp(cost)[-1].sum())(cost)


CASES = [
    Case("with a source", sweep_p, _relax, lambda: (numbers(11, 19), 1 - numbers(11, 19))),
    Case("two fields in a batch", sweep_p, _two_fields_in_a_batch, lambda: (numbers(35, 7, 2),)),
    Case("gradient", sweep_p, _gradient_of_a_warp, lambda: (numbers(9, 6),)),
]
