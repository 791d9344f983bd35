"""Where a call comes from: straight from Python or under a transformation, and on what."""

from __future__ import annotations

import functools

import jax

from jaxstencil._base.compat import disable_jit, is_under_transformation


def is_eager() -> bool:
    """Under `disable_jit` the body of a `jit` or `scan` looks eager, yet must act as if traced."""
    return not (is_under_transformation() or disable_jit.value)


def may_consume() -> bool:
    """Not under `debug_nans` or `debug_infs`, which run a call again on the same arguments."""
    return not (
        is_under_transformation()
        or disable_jit.value
        or jax.debug_nans.value
        or jax.debug_infs.value
    )


@functools.cache
def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"
