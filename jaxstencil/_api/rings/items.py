"""Checks of what users pass in: examples, items, masks and sizes."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import KINDS, in_native_order, is_key, kind_of
from jaxstencil._api.arguments.checks import static_int
from jaxstencil._api.arguments.convert import as_wide_array
from jaxstencil._api.rings import counting


def whole_number(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    return static_int(value, name, least, most)


def as_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    mask = as_wide_array(mask, "mask")
    if mask.dtype != bool and mask.size:
        raise TypeError(f"mask must be boolean, got {mask.dtype}. Compare it, as in `mask != 0`.")
    if mask.shape != shape:
        raise ValueError(f"mask must have one bool per item, so shape {shape}; got {mask.shape}.")
    return mask.astype(bool)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of one item, and the shape and dtype of each of its leaves."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of_example(cls, example: Any, name: str = "example") -> Layout:
        named, tree = jax.tree.flatten_with_path(example)
        if not named:
            raise ValueError(f"{name} must hold at least one array, got {example!r}.")
        leaves = [
            x if isinstance(x, jax.ShapeDtypeStruct) else as_wide_array(x, name + _path(path))
            for path, x in named
        ]
        dtypes = [
            jax.dtypes.canonicalize_dtype(in_native_order(x.dtype), allow_extended_dtype=True)
            for x in leaves
        ]
        return cls(tree, tuple(x.shape for x in leaves), tuple(dtypes))

    @classmethod
    def of_storage(cls, storage: Any, leading_axes: int = 1) -> Layout:
        leaves, tree = jax.tree.flatten(storage)
        return cls(
            tree, tuple(x.shape[leading_axes:] for x in leaves), tuple(x.dtype for x in leaves)
        )

    @functools.cached_property
    def plain_scalars(self) -> tuple[frozenset[type], ...]:
        """For each leaf, the types that NumPy assigns to it faithfully or with an OverflowError."""
        return tuple(map(_plain_scalars, self.shapes, self.dtypes))

    def example(self) -> Any:
        return self.tree.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def checked(self, item: Any, *, stacked: bool, copy: bool = True) -> list[Any]:
        """The leaves of one item, or of stacked items. Those not in JAX are cast, or copied."""
        name = "items" if stacked else "item"
        leaves: list[Any] = []
        for number, value in enumerate(split(self.tree, item, name)):
            if not stacked:
                leaves.append(self.checked_leaf(number, value, copy=copy))
                continue
            leaf, length = _LeafName(self.tree, number, name), len(leaves[0]) if leaves else None
            array = _stacked(as_wide_array(value, leaf), self.shapes[number], leaf, length)
            leaves.append(_cast(array, self.dtypes[number], leaf, copy))
        return leaves

    def checked_leaf(self, number: int, value: Any, *, copy: bool = True) -> Any:
        leaf = _LeafName(self.tree, number, "item")
        array, shape = as_wide_array(value, leaf), self.shapes[number]
        if array.shape != shape:
            hint = " To add several items, extend." if array.shape[1:] == shape else ""
            raise ValueError(
                f"{leaf} must have shape {shape}, as the ring's example did; "
                f"got {array.shape}.{hint}"
            )
        return _cast(array, self.dtypes[number], leaf, copy)


def storage_types(capacity: Any, example: Any) -> Any:
    capacity = whole_number(capacity, "capacity", 1, counting.MAX_CAPACITY)
    stacked = lambda x: jax.ShapeDtypeStruct((capacity, *x.shape), x.dtype)
    return jax.tree.map(stacked, Layout.of_example(example).example())


def partial_leaves(layout: Layout, item: Any, shape: tuple[int, ...]) -> list[Any]:
    """Leaves for an index of that shape, each stacked or single. None where `item` has none."""
    paths = _paths(layout.tree)
    given = {path: value for path, value in _by_path(item, paths).items() if value is not None}
    if not given or not given.keys() <= set(paths):
        faults = [f"item{path} is unexpected" for path in given if path and path not in paths]
        raise ValueError(
            f"item must have the structure of the ring's example, {layout.tree}, or some of its "
            f"leaves: {', '.join(faults) or f'got {jax.tree.structure(item)}'}."
        )

    def checked(path: str, single: tuple[int, ...], dtype: Any) -> Any:
        array = as_wide_array(given[path], name := f"item{path}")
        if array.shape not in (single, shape + single):
            either = f"{shape + single}, or {single} for all alike" if shape else single
            raise ValueError(f"{name} must have shape {either}; got {array.shape}.")
        return _cast(array, dtype, name, True)

    leaves = zip(paths, layout.shapes, layout.dtypes)
    return [checked(*leaf) if leaf[0] in given else None for leaf in leaves]


def split(tree: Any, item: Any, name: str) -> list[Any]:
    """One value for each leaf of `tree`. A list in a leaf's place is an array, not more tree."""
    try:
        return tree.flatten_up_to(item)
    except (TypeError, ValueError):
        expected = _paths(tree)
        got = _by_path(item, expected)
        faults = [f"{name}{path} is missing" for path in expected if path not in got]
        faults += [f"{name}{path} is unexpected" for path in got if path and path not in expected]
        detail = ", ".join(faults) or f"got {jax.tree.structure(item)}"
        raise ValueError(
            f"{name} must have the structure of the ring's example, {tree}: {detail}."
        ) from None


@dataclasses.dataclass(slots=True)
class _LeafName:
    """Spelled out only when a message needs it, since that takes longer than an append."""

    tree: Any
    number: int
    root: str

    def __str__(self) -> str:
        return self.root + _paths(self.tree)[self.number]


def _plain_scalars(shape: tuple[int, ...], dtype: Any) -> frozenset[type]:
    if shape or is_key(dtype):
        return frozenset()
    signed = (int, np.int32, np.int64)
    wider = {"i": signed, "u": (int,), "f": (*signed, float, np.float32, np.float64)}
    return frozenset([bool, np.bool_, dtype.type, *wider.get(dtype.kind, ())])


def _stacked(array: Any, shape: tuple[int, ...], leaf: object, length: int | None) -> Any:
    if array.shape == (0,):
        array = array.reshape(0, *shape)
    if not array.ndim or array.shape[1:] != shape:
        raise ValueError(
            f"{leaf} must stack items of shape {shape} along a leading axis; got {array.shape}."
        )
    if length not in (None, len(array)):
        raise ValueError(
            f"{leaf} holds {len(array)} items, but the leaves before it hold {length}. "
            "Give every leaf the same leading axis."
        )
    return array


def _cast(array: Any, dtype: Any, leaf: object, copy: bool) -> Any:
    on_host = isinstance(array, np.ndarray)
    if array.dtype == dtype:
        return array.copy() if on_host and copy else array
    given, held = kind_of(array.dtype), kind_of(dtype)
    if min(given, held) < 0 or (given > held and array.size):
        raise TypeError(
            f"{leaf} is {array.dtype}, but the ring holds {dtype} there, and will not cast one to "
            "the other. Cast it yourself, or make the ring from an example of the right dtype."
        )
    if not on_host:
        return array
    if KINDS[given] is KINDS[held] is jnp.integer and array.size:
        limits = jnp.iinfo(dtype)
        ends = (array.min(), array.max()) if array.ndim else (array,)
        for value in map(int, ends):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"{leaf} holds {value}, which does not fit the ring's {dtype}. "
                    "Make the ring from an example of a wider dtype."
                )
    return array.astype(dtype)


def _by_path(item: Any, paths: list[str]) -> dict[str, Any]:
    """Its leaves, of which whatever stands at one of `paths` is one."""
    is_leaf = lambda path, _: _path(path) in paths
    found = jax.tree.leaves_with_path(item, is_leaf, is_leaf_takes_path=True)
    return {_path(path): value for path, value in found}


def _path(path: Any) -> str:
    return jax.tree_util.keystr(path)


def _paths(tree: Any) -> list[str]:
    return [
        _path(path) for path, _ in jax.tree.leaves_with_path(tree.unflatten([0] * tree.num_leaves))
    ]
