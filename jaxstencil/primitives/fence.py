"""An identity that makes XLA finish reading an array before it overwrites that array.

XLA updates in place only where data flow puts every read of the old array before the write. A loop
that reads a ring and then inserts into it has no such flow, and so copies the ring twice a step.
Passing what was read through a fence, with the integer that places the next write, supplies it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxstencil._base import compat, meshes
from jaxstencil.primitives.shortcut import Shortcut

_fence_p = core.Primitive("ring_fence")
_fence_p.multiple_results = True


def fence(position: Any, values: Sequence[Any], is_large: bool = False) -> tuple[Any, list[Any]]:
    """Both unchanged, with `position` ready only once `values` are.

    `position` is an integer array that never holds the largest value of its dtype. On the CPU,
    XLA's fence copies the values, so large ones get a native fence, which does not.
    """
    position, *fenced = _fence_p.bind(position, *values, needed=True, is_large=is_large)
    return position, fenced


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return _fence_p.bind(*primals, **params), list(tangents)


def _transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
    return [c if ad.is_undefined_primal(x) else None for c, x in zip(cotangents, arrays)]


def _prune(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """A fence keeps no read alive, and does nothing if no write follows it."""
    if not any(used):
        return used, None
    kept = [True, *used[1:]]
    return kept, eqn.replace(
        invars=[var for var, keep in zip(eqn.invars, kept) if keep],
        outvars=[var for var, keep in zip(eqn.outvars, kept) if keep],
        params={**eqn.params, "needed": eqn.params["needed"] and used[0] and any(used[1:])},
    )


def _barrier(*arrays: Any) -> Any:
    return lax.optimization_barrier(arrays)


def _branch(position: Any, *values: Any) -> Any:
    """Some versions drop barriers before they fuse for the CPU. None fuses through a branch."""
    always = position.ravel()[0] != jnp.array(jnp.iinfo(position.dtype).max, position.dtype)
    arrays = position, *values
    return lax.cond(always, lambda: arrays, lambda: tuple(map(jnp.zeros_like, arrays)))


_opaque = Shortcut("ring_order", _branch, "ring_rows", "pass_through")


def _lower(ctx: Any, *operands: Any, needed: bool, is_large: bool, on_cpu: bool = False) -> Any:
    if not needed or ctx.avals_in[0].size == 0:
        return operands
    rule: Any = _barrier
    if on_cpu and not compat.is_partitioned_by_xla(ctx):
        has_keys = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in ctx.avals_in)
        rule = functools.partial(_opaque, backend="auto" if is_large and not has_keys else "xla")
    local = ctx.replace(avals_in=[meshes.unvarying(aval) for aval in ctx.avals_in])
    return mlir.lower_fun(rule, multiple_results=True)(local, *operands)


_fence_p.def_impl(lambda *arrays, **_: arrays)
_fence_p.def_abstract_eval(lambda *avals, **_: avals)
batching.primitive_batchers[_fence_p] = lambda arrays, dims, **params: (
    _fence_p.bind(*arrays, **params),
    dims,
)
ad.primitive_jvps[_fence_p] = _jvp
ad.primitive_transposes[_fence_p] = _transpose
compat.register_dce(_fence_p, _prune)
mlir.register_lowering(_fence_p, _lower)
mlir.register_lowering(
    _fence_p, lambda *args, **params: _lower(*args, **params, on_cpu=True), platform="cpu"
)
