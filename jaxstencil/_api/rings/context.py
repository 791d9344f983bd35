"""Where a call comes from: straight from Python or under a transformation, and on what."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import jax

from jaxstencil._base.compat import disable_jit, is_under_transformation

_UNCHANGED = contextlib.nullcontext()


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


def as_at_top_level(needs_x64: bool = False) -> contextlib.AbstractContextManager[None]:
    """Lets a `RingBuffer` consume its arrays, wherever it is called from.

    Another thread may have another setting of x64, under which JAX would narrow them.
    """
    has_x64 = jax.config.jax_enable_x64
    if may_consume() and has_x64 >= needs_x64:
        return _UNCHANGED
    return _top_level(has_x64 or needs_x64)


@contextlib.contextmanager
def _top_level(has_x64: bool) -> Iterator[None]:
    with (
        jax.core.eval_context(),
        jax.disable_jit(False),
        jax.enable_x64(has_x64),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@functools.cache
def is_on_cpu() -> bool:
    return jax.default_backend() == "cpu"
