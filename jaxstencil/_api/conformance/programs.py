"""Cases for ordinary JAX under `fuse`, and for `steps_p`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.conformance.case import Case, numbers
from jaxstencil._api.programs import fuse
from jaxstencil._api.stepping import scan
from jaxstencil.primitives.fused import fused_p
from jaxstencil.primitives.steps import steps_p


def _flux(u: Any, rate: Any) -> Any:
    slope = jnp.roll(u, -1, 1) - u
    flux = rate * slope / (1 + abs(slope))
    return (u + flux - jnp.roll(flux, 1, 1)).at[0].set(u[1])


def _channels(backend: str, image: Any) -> Any:
    def halved(image: Any) -> Any:
        grey = jnp.pad(image @ jnp.array([0.25, 0.5, 0.25]), 1, "reflect")
        edges = grey[2::2, 1:-1] - grey[:-2:2, 1:-1]
        return edges[..., None] * image[::2], abs(edges).max(0)

    return fuse(halved, backend=backend)(image)


def _pullback(backend: str, u: Any, rate: Any) -> Any:
    return jax.vjp(fuse(_flux, backend=backend), u, rate)[1](u)


def _driven(backend: str, u: Any, rates: Any) -> Any:
    def step(u: Any, rate: Any) -> Any:
        return _flux(u, rate), u[2, 3]

    return scan(step, u, rates, reverse=True, backend=backend)


CASES = [
    Case("channels, a pad and strides", fused_p, _channels, lambda: (numbers(9, 37, 3),)),
    Case("a pullback", fused_p, _pullback, lambda: (numbers(7, 37), 0.25)),
    Case("driven steps", steps_p, _driven, lambda: (numbers(7, 37), numbers(3))),
]
