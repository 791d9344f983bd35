"""Symbolic zeros, for JVP and transpose rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxstencil.primitives.batch_axes import sharded_like


def is_nonzero(tangent: Any) -> bool:
    """An integer's tangent is zero, even where JAX has made an array of it."""
    is_symbolic = isinstance(tangent, ad.Zero)
    return not is_symbolic and jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)


def zero_tangent(primal: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def transposed(
    pull: Callable[[list[Any], list[int], dict[int, Any]], Mapping[int, Any]],
    cotangents: Sequence[Any],
    arrays: Sequence[Any],
) -> list[Any]:
    """What a transpose rule returns, given `pull(operands, unknown, cotangents)`.

    That gets abstract values for the unknown operands. It takes and gives no zero cotangent.
    """
    unknown = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    operands = [array.aval if i in unknown else array for i, array in enumerate(arrays)]
    found = pull(operands, unknown, given) if given else {}
    return [sharded_like(found[i], x) if i in found else None for i, x in enumerate(operands)]
