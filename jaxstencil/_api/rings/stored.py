"""The stored form of a ring, which docs/rings.md specifies.

Every later release must open it. So it is built from Python's own types alone, and a change needs a
new version number and a reader beside the old one.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import is_key

VERSION = 1
# A checkpoint records a pytree's paths and leaves and nothing else, so the paths carry its version.
STORAGE_KEY = jax.tree_util.DictKey("v1_storage")
COUNT_KEY = jax.tree_util.DictKey("v1_count")

Record = dict[str, Any]


def write(storage: Any, count: Any) -> Record:
    leaves, tree = jax.tree.flatten(storage)
    for leaf in *leaves, count:
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
            raise TypeError(
                f"Only a ring of concrete arrays can be pickled, and this one holds {leaf!r:.80}. "
                "Pickle it outside any transformation."
            )
    # Until a ring is full, its later slots have never been written.
    used = None if count.ndim else int(count)
    return {
        "version": VERSION,
        "structure": jax.tree.unflatten(tree, range(len(leaves))),
        "storage": [_write_array(leaf, used) for leaf in leaves],
        "count": _write_array(count, None),
    }


def read(record: Record) -> tuple[Any, Any]:
    """The storage and the count, in new memory on the default device."""
    check_version(record)
    storage = jax.tree.map(lambda i: _read_array(record["storage"][i]), record["structure"])
    return storage, _read_array(record["count"])


def check_version(record: Record) -> None:
    if (version := record.get("version")) != VERSION:
        raise ValueError(
            f"This ring is stored in format version {version}, and this release of jaxstencil "
            f"reads version {VERSION}. Upgrade jaxstencil."
        )


def _write_array(array: Any, rows: int | None) -> Record:
    impl = str(jax.random.key_impl(array)) if is_key(array.dtype) else None
    host = np.asarray(jax.random.key_data(array) if impl else array)
    data = _little_endian(host if rows is None else host[:rows]).tobytes()
    return {"dtype": host.dtype.name, "shape": host.shape, "data": data, "key_impl": impl}


def _read_array(record: Record) -> Any:
    name, shape, impl = record["dtype"], record["shape"], record["key_impl"]
    dtype = np.dtype(getattr(jnp, name))
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise ValueError(
            f"This stored ring holds {dtype}, which JAX would narrow to {narrow}. Turn on "
            "jax_enable_x64 before loading it."
        )
    given = _little_endian(np.frombuffer(record["data"], dtype))
    host = np.zeros(math.prod(shape), dtype)
    host[: given.size] = given
    # JAX cannot update in place what it has borrowed from NumPy.
    array = jnp.array(host.reshape(shape), copy=True)
    return jax.random.wrap_key_data(array, impl=impl) if impl else array


def _little_endian(array: np.ndarray) -> np.ndarray:
    return array if np.little_endian else array.byteswap()
