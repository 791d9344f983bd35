"""How every write takes a ring and gives the next, in the same memory where it can."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxstencil._api.arguments.arrays import is_key
from jaxstencil._api.rings import context, items
from jaxstencil._api.rings.held import AnyRing, State
from jaxstencil._base.compat import is_of_current_trace
from jaxstencil._base.sizes import comparable
from jaxstencil.primitives.ring_insert import write_rows

R = TypeVar("R", bound=AnyRing)

# XLA compiles its own update into a surrounding loop, where native code would be a call. That call
# pays only once there is enough to copy on several threads.
_LEAST_NATIVE_BYTES = 1 << 20


class Write:
    """Compiles `change(state, *arguments)`, which gives the next state. The last few are static."""

    def __init__(self, change: Callable[..., State], statics: int):
        end = change.__code__.co_argcount
        compiled = functools.partial(jax.jit, change, static_argnums=range(end - statics, end))
        self._preserving, self._consuming = compiled(), compiled(donate_argnums=0)

    def __call__(
        self, ring: R, donate: bool, *arguments: Any, layout: items.Layout | None = None
    ) -> R:
        if not (donate and context.may_consume()):
            return _keeping(ring, lambda state: self._preserving(state, *arguments))
        state = self._consuming(ring._state, *arguments)
        ring._is_consumed, ring._layout = True, None
        return ring._of(state, layout)


def _keeping(ring: R, write: Callable[[State], State]) -> R:
    """The result of a write that leaves `ring` usable.

    `return ring_insert(ring, x), ring[0]` traces the read after the write, for which XLA would copy
    the storage. So the read has the write traced again behind it, and the first one is dead code.
    """
    result = ring._of(untouched := write(ring._state))

    def redo(state: State) -> None:
        nonlocal untouched
        if result._state is untouched and not hasattr(result, "_redo_write"):
            result._state = untouched = write(state)

    if is_of_current_trace(ring._state.counter):
        ring._redo_write = redo
    return result


def written(
    storage: Any,
    rows: Any,
    *,
    slots: Any,
    masked: bool,
    backend: str,
    least_native: int = _LEAST_NATIVE_BYTES,
) -> Any:
    """One leaf, with `rows` in those slots. "auto" is native from `least_native` bytes on."""
    if is_key(storage.dtype):
        data = map(jax.random.key_data, (storage, rows))
        result = written(
            *data, slots=slots, masked=masked, backend=backend, least_native=least_native
        )
        return jax.random.wrap_key_data(result, impl=jax.random.key_impl(storage))
    if backend == "auto" and comparable(rows.size * storage.dtype.itemsize) < least_native:
        backend = "xla"
    return write_rows(
        storage, jnp.asarray(rows, storage.dtype), slots, masked=masked, backend=backend
    )
