"""`masked` and `vmap`, which mend code that is written with JAX's own control flow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.masks.rewrite import call_rewritten


def masked(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, with its `lax.cond`, `lax.switch` and `lax.while_loop` replaced by masked ones.

    The values are the same. Under `vmap`, a lane then runs only the code that it would run alone,
    and the loops gain reverse-mode derivatives. Apply it before `jax.vmap`, not after.

    JAX arrays among the arguments are traced, as under `jit`. Anything else is passed as it is.
    """
    check_function(fun, "fun")

    @functools.wraps(fun, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_rewritten(lambda args, kwargs: fun(*args, **kwargs), (args, kwargs))
        except ValueError as error:
            if "Reverse-mode differentiation does not work for lax.while_loop" in str(error):
                error.add_note("Apply masked before grad, as in jax.grad(jaxstencil.masked(f)).")
            raise

    return rewritten


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, **kwargs: Any
) -> Callable[..., Any]:
    """`jax.vmap(masked(fun), ...)`: it ends whenever each lane alone would, with its values."""
    return jax.vmap(masked(fun), in_axes, out_axes, **kwargs)
