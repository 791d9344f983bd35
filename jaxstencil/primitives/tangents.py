"""Symbolic zeros, for JVP rules."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad


def is_nonzero(tangent: Any) -> bool:
    """An integer's tangent is zero, even where JAX has made an array of it."""
    is_symbolic = isinstance(tangent, ad.Zero)
    return not is_symbolic and jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)


def zero_tangent(primal: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())
