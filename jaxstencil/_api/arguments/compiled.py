"""One `jit` for each step function, so that eager calls do not trace again."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

Function = Callable[..., Any]


def jit_per_function(
    run: Function, name: str, static: Sequence[str]
) -> Callable[[Function], Function]:
    """Maps `f` to a compiled `partial(run, f)`, which is forgotten when `f` is.

    A static argument would keep `f` alive, and with it the arrays and tracers that it closes over.
    """
    cache: dict[tuple[int, ...], Function] = {}

    def jitted(reference: Callable[[], Any]) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return run(reference(), *args, **kwargs)

        call.__name__ = name
        return jax.jit(call, static_argnames=static)

    def compiled(f: Function) -> Function:
        # A method is a new object each time that it is looked up.
        is_method = inspect.ismethod(f)
        key = (id(f.__self__), id(f.__func__)) if inspect.ismethod(f) else (id(f),)
        if key not in cache:
            forget = functools.partial(cache.pop, key)
            try:
                reference = (weakref.WeakMethod if is_method else weakref.ref)(f, forget)
            except TypeError:
                return jitted(lambda: f)
            cache[key] = jitted(reference)
        return cache[key]

    return compiled
