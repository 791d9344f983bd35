"""Rows read from the same places in each array of one ring's storage.

It is a gather, and a primitive only so that a large one can run as native code, which fetches rows
ahead of their use. Tangent reads are JAX's own gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from jaxstencil._base import compat
from jaxstencil._base.sizes import any_symbolic, comparable
from jaxstencil._ir.jaxprs import pick, place
from jaxstencil.primitives.shortcut import Shortcut
from jaxstencil.primitives.tangents import is_nonzero, zero_tangent

SKIP = -1

_LEAST_ZERO_BYTES = 2 << 20


def read_rows(
    leaves: Sequence[Any], places: Sequence[Any], *, masked: bool, backend: str
) -> list[Any]:
    """`leaf[*places]` for each leaf. The places are slots, and perhaps streams: int32, in range.

    If `masked`, a slot of `SKIP` reads zeros.
    """
    is_copied = [places[0].size > 0 and _is_whole_bytes(leaf) for leaf in leaves]
    copied: Sequence[Any] = pick(leaves, is_copied)
    if copied:
        copied = _read(*places, *copied, rank=len(places), masked=masked, backend=backend)
    others = [
        None if flag else gather(x, places, masked=masked) for x, flag in zip(leaves, is_copied)
    ]
    return place(copied, is_copied, others)


def zero_rows(shape: tuple[int, ...], dtype: Any) -> Any:
    """New storage, in the kind of memory that is quickest to read at random."""
    like = jax.ShapeDtypeStruct(shape, dtype)
    is_large = _is_whole_bytes(like) and comparable(like.size * dtype.itemsize) >= _LEAST_ZERO_BYTES
    # Not every 8-bit float has a zero of zero bits.
    if not is_large or any_symbolic(shape) or np.zeros(1, dtype)[0] != 0:
        return jnp.zeros(shape, dtype)
    return _zeros(np.zeros((), dtype), shape=shape, backend="auto")[0]


def gather(storage: Any, places: Sequence[Any], *, masked: bool) -> Any:
    slots, *streams = places
    in_range = (jnp.maximum(slots, 0) if masked else slots), *streams
    sharding, layout = jax.typeof(storage).sharding, None
    if any(sharding.spec[: len(places)]):
        # JAX cannot infer this if the slots or the streams are split between devices.
        spec = *jax.typeof(slots).sharding.spec, *sharding.spec[len(places) :]
        layout = sharding.update(spec=jax.P(*spec))
    rows = storage.at[in_range].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=layout
    )
    if not masked:
        return rows
    wanted = jnp.expand_dims(slots != SKIP, range(slots.ndim, rows.ndim))
    return jnp.where(wanted, rows, jnp.zeros_like(rows))


def _is_whole_bytes(leaf: Any) -> bool:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended) or comparable(leaf.size) == 0:
        return False
    return leaf.dtype == bool or jax.dtypes.itemsize_bits(leaf.dtype) >= 8


def _gather_each(*arrays: Any, rank: int, masked: bool) -> list[Any]:
    return [gather(leaf, arrays[:rank], masked=masked) for leaf in arrays[rank:]]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    rank, results = params["rank"], _read.primitive.bind(*primals, **params)
    moves = [is_nonzero(x) for x in tangents[rank:]]
    leaves = place(pick(tangents[rank:], moves), moves, primals[rank:])
    found = _read(*primals[:rank], *leaves, **{**params, "backend": "xla"})
    return results, place(pick(found, moves), moves, map(zero_tangent, results))


def _transpose(cotangents: Sequence[Any], *arrays: Any, **params: Any) -> Any:
    is_linear = list(map(ad.is_undefined_primal, arrays))

    def read(*linear: Any) -> Any:
        found = _read(*place(linear, is_linear, arrays), **{**params, "backend": "xla"})
        return pick(found, is_linear[params["rank"] :])

    pull = jax.linear_transpose(read, *(x.aval for x in pick(arrays, is_linear)))
    given = pick(cotangents, is_linear[params["rank"] :])
    return place(pull(list(map(ad.instantiate_zeros, given))), is_linear, [None] * len(arrays))


def _without_unused(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    taken = [any(used)] * eqn.params["rank"] + list(used)
    mapped = tuple(tuple(pick(flags, taken)) for flags in eqn.params["mapped"])
    if not any(used):
        return taken, None
    if not all(map(any, mapped)):  # A batch axis would have no operand left to give its size.
        return [True] * len(taken), eqn
    invars, outvars = pick(eqn.invars, taken), pick(eqn.outvars, used)
    return taken, eqn.replace(
        invars=invars, outvars=outvars, params={**eqn.params, "mapped": mapped}
    )


_zeros = Shortcut("ring_zeros", lambda zero, shape: [jnp.full(shape, zero)], "ring_rows", "zeros")
_read = Shortcut("ring_read", _gather_each, "ring_rows", "read")
ad.primitive_jvps[_read.primitive] = _jvp
ad.primitive_transposes[_read.primitive] = _transpose
compat.register_dce(_read.primitive, _without_unused)
