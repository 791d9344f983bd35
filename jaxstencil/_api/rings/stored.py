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
from jaxstencil._api.rings.ranking import Ranking, ranking_over

VERSION = 1
# A checkpoint records a pytree's paths and leaves and nothing else, so the paths carry its version.
KEYS = tuple(map(jax.tree_util.DictKey, ["v1_storage", "v1_count"]))
_RANKING_SCALARS = "largest", "serial"

Record = dict[str, Any]


def priority_keys(streams: bool) -> tuple[Any, ...]:
    names = "v1_stream_priorities" if streams else "v1_priorities", "v1_largest", "v1_serial"
    return *KEYS, *map(jax.tree_util.DictKey, names)


def write(storage: Any, count: Any, ranking: Ranking | None) -> Record:
    leaves, tree = jax.tree.flatten(storage)
    for leaf in *leaves, count, *jax.tree.leaves(ranking):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
            raise TypeError(
                f"Only a ring of concrete arrays can be pickled, and this one holds {leaf!r:.80}. "
                "Pickle it outside any transformation."
            )
    # Until a ring is full, its later slots hold no item.
    used = None if count.ndim else int(count)
    record = {
        "version": VERSION,
        "structure": jax.tree.unflatten(tree, range(len(leaves))),
        "storage": [_write_array(leaf, used) for leaf in leaves],
        "count": _write_array(count, None),
    }
    if ranking is not None:
        on_host = jax.device_get(ranking)
        shape = leaves[0].shape[count.ndim : count.ndim + 1 + ranking.streams]
        record["priorities"] = _write_array(on_host.by_slot(shape), used)
        record |= {name: _write_array(getattr(on_host, name), None) for name in _RANKING_SCALARS}
    return record


def read(record: Record) -> tuple[Any, Any, Ranking | None]:
    """The storage, the count and any ranking, in new memory on the default device."""
    check_version(record)
    storage = jax.tree.map(lambda i: _read_array(record["storage"][i]), record["structure"])
    count = _read_array(record["count"])
    if "priorities" not in record:
        return storage, count, None
    arrays = (_read_array(record[name]) for name in ("priorities", *_RANKING_SCALARS))
    return storage, count, ranking_over(*arrays)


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
