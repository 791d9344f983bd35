"""How an array is extended past its ends."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._ir.placement import may_be_split


def source_index(index: Any, size: int, rules: tuple[str, str]) -> Any:
    """The index in `range(size)` that `index` reads. Zero fill gives the nearest end."""
    low, high = (mapped(index, size, rule) for rule in rules)
    return low if rules[0] == rules[1] else jnp.where(index < 0, low, high)


def period_of(rule: str, size: int) -> int:
    """After how many cells what a rule reads past one end repeats."""
    return max(1, {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}.get(rule, 1))


def mapped(index: Any, size: int, rule: str, xp: Any = jnp) -> Any:
    """`source_index` for one rule. With NumPy as `xp`, it is worked out even while tracing."""
    if rule in ("zero", "edge") or size == 1:
        return xp.clip(index, 0, size - 1)
    if rule == "wrap":
        return index % size
    period = period_of(rule, size)
    phase = index % period
    return xp.minimum(phase, period - int(rule == "symmetric") - phase)


def extend(array: Any, axis: int, below: int, above: int, rules: tuple[str, str]) -> Any:
    """`array` with `below` and `above` more cells along `axis`."""

    def padded(rule: str, widths: tuple[int, int]) -> Any:
        if rule == "edge":
            # `jnp.pad` would slice the other axes too, which an explicit sharding forbids.
            low, high = (
                jnp.repeat(lax.index_in_dim(array, end, axis), width, axis)
                for end, width in zip((0, -1), widths)
            )
            return lax.concatenate([low, array, high], axis)
        every_axis = [widths if i == axis else (0, 0) for i in range(array.ndim)]
        return jnp.pad(array, every_axis, "constant" if rule == "zero" else rule)

    if not (below or above):
        return array
    if may_be_split(jax.typeof(array)) and set(rules) not in ({"zero"}, {"wrap"}):
        return _extend_by_shifts(array, axis, below, above, rules)
    if rules[0] == rules[1] or not (below and above):
        return padded(rules[0] if below else rules[1], (below, above))
    low = lax.slice_in_dim(padded(rules[0], (below, 0)), 0, below, axis=axis)
    return lax.concatenate([low, padded(rules[1], (0, above))], axis)


def _extend_by_shifts(array: Any, axis: int, below: int, above: int, rules: tuple[str, str]) -> Any:
    """XLA turns a shift into an exchange between neighbours, but sends a rim to every device."""
    size = array.shape[axis]

    def shifted(by: int) -> Any:
        widths = [
            (by, below + above - by, 0) if i == axis else (0, 0, 0) for i in range(array.ndim)
        ]
        return lax.pad(array, np.zeros((), array.dtype), widths)

    result = shifted(below)
    place = lax.broadcasted_iota(np.int32, result.shape, axis)
    for rule, outside in zip(rules, (range(-below, 0), range(size, size + above))):
        if rule != "zero":
            sources = np.pad(np.arange(size), (below, above), rule)  # type: ignore[call-overload]
            shifts = {i + below: i + below - int(sources[i + below]) for i in outside}
            for by in dict.fromkeys(shifts.values()):
                places = [i for i, shift in shifts.items() if shift == by]
                is_there = functools.reduce(operator.or_, (place == i for i in places))
                result = lax.select(is_there, shifted(by), result)
    return result


def fold(extended: Any, below: list[int], shape: list[int], rules: list[tuple[str, str]]) -> Any:
    """The transpose of extending every leading axis: add each outside cell to its source.

    The inside is cut out first and the thin rims are added to it, so the bulk is copied once.
    """

    def extended_again(array: Any) -> Any:
        for axis, (low, size) in enumerate(zip(below, shape)):
            above = extended.shape[axis] - low - size
            array = _extend_by_shifts(array, axis, low, above, rules[axis])
        return array

    def fold_from(block: Any, first: int) -> Any:
        inside = [slice(None)] * len(shape)
        for axis in range(first, len(shape)):
            inside[axis] = slice(below[axis], below[axis] + shape[axis])
        result = block[tuple(inside)]
        for axis in range(first, len(shape)):
            rims = (0, below[axis]), (below[axis] + shape[axis], block.shape[axis])
            for rule, (start, stop) in zip(rules[axis], rims):
                if rule != "zero" and start < stop:
                    rim = fold_from(block[(*inside[:axis], slice(start, stop))], axis + 1)
                    sources = mapped(jnp.arange(start, stop) - below[axis], shape[axis], rule)
                    result = result.at[(*[slice(None)] * axis, sources)].add(rim)
        return result

    if may_be_split(jax.typeof(extended)) and list(extended.shape[: len(shape)]) != list(shape):
        like = jax.typeof(extended).update(shape=(*shape, *extended.shape[len(shape) :]))
        return jax.linear_transpose(extended_again, like)(extended)[0]
    return fold_from(extended, 0)
