"""Obeys the types that a function was given in its numba decorator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.python import library, values

_LOSSY = 100


def call_as(compiled: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """`run` is the Python function behind numba's `compiled` one."""
    dispatcher = getattr(compiled, "_dispatcher", compiled)
    for name, kind in dispatcher.locals.items():
        if np.issubdtype(dtype := _dtype(kind) or float, np.integer):
            raise TypeError(
                f"numba's `locals=` cannot be obeyed. Leave `{name}` out of it, and write "
                f"`{name} = np.{np.dtype(dtype)}(...)`."
            )
    # Without declared signatures, those that it has are only what it happened to be called with.
    is_declared = getattr(compiled, "_frozen", False) or not getattr(compiled, "_can_compile", True)
    signatures = [x.signature for x in dispatcher.overloads.values()] if is_declared else []
    if not signatures:
        return run(*args, **kwargs)
    distance = lambda signature: sum(map(_distance, args, signature.args))
    # A ufunc takes the first that loses nothing.
    is_ufunc = dispatcher is not compiled
    signature = min(signatures, key=lambda x: distance(x) // _LOSSY if is_ufunc else distance(x))
    names = dispatcher.py_func.__code__.co_varnames
    kinds = dict(zip(names, signature.args))
    kwargs = {name: _cast(x, kinds.get(name)) for name, x in kwargs.items()}
    return _cast(run(*map(_cast, args, signature.args), **kwargs), signature.return_type)


def _dtype(kind: Any) -> Any:
    """None unless it is the type of a scalar."""
    dtype = library.as_dtype(kind)
    return None if dtype is kind else jax.dtypes.canonicalize_dtype(dtype)


def _distance(x: Any, kind: Any) -> int:
    """An exact match is best, and then a cast that loses nothing."""
    if (dtype := _dtype(kind)) is None or not values.is_numeric(x):
        return 0
    own = jnp.result_type(x)
    return 0 if own == dtype else 1 if np.can_cast(own, dtype) else _LOSSY


def _cast(x: Any, kind: Any) -> Any:
    if isinstance(x, tuple) and hasattr(kind, "types"):
        items = list(map(_cast, x, kind.types))
        return x._make(items) if hasattr(x, "_make") else tuple(items)
    if (dtype := _dtype(kind)) is None or not values.is_numeric(x):
        return x
    return x.astype(dtype) if values.is_traced(x) else np.asarray(x).astype(dtype)[()]
