"""A user's `ends` function as a pytree, equal for any two functions that compute alike.

People write `ends=lambda item: ...` in the call, which makes a new function each time. As a static
argument it would be compiled each time too, and `jit`'s cache would keep its arrays alive.
"""

from __future__ import annotations

import dataclasses
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxstencil._api.rings import cells
from jaxstencil._api.rings.cells import Index, Table
from jaxstencil._api.rings.items import Layout
from jaxstencil._base import compat, meshes
from jaxstencil._ir import graph
from jaxstencil._ir.jaxprs import Jaxpr


@dataclasses.dataclass(frozen=True)
class _Operation:
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    arguments: tuple[int, ...]
    result: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Predicate:
    """Values are numbered: the item's leaves, then `constants`, then one for each operation."""

    constants: list[Any]
    operations: tuple[_Operation, ...] = dataclasses.field(metadata={"static": True})
    result: int = dataclasses.field(metadata={"static": True})

    def __call__(self, item: Any) -> Any:
        values = [*jax.tree.leaves(item), *map(jax.lax.stop_gradient, self.constants)]
        for operation in self.operations:
            primitive = operation.primitive
            results = primitive.bind(
                *meshes.vary_together([values[number] for number in operation.arguments]),
                **primitive.get_bind_params(dict(operation.params)),
            )
            values.append(results[operation.result] if primitive.multiple_results else results)
        return values[self.result]


# JAX keeps a function's trace while the function lives, but takes long to find it.
_traced: weakref.WeakKeyDictionary[Any, dict[Any, Predicate]] = weakref.WeakKeyDictionary()


def at(ends: Callable[[Any], Any], storage: Any, count: Any, index: Index) -> Any:
    """XLA fuses its own gather with `ends`, and so reads only what that looks at."""
    flat = tuple(part.ravel() for part in index)
    items = cells.gather(jax.tree.map(jax.lax.stop_gradient, storage), count, flat, True, "xla")
    return jax.vmap(ends)(items).reshape(index[0].shape)


def trace(ends: Callable[[Any], Any] | None, storage: Any, streams: bool) -> Predicate | None:
    """`ends`, on one cell."""
    if ends is None:
        return None
    if not callable(ends):
        raise TypeError(
            f"ends must be a function of one item, such as lambda item: item['done']; got {ends!r}."
        )
    layout = Layout.of_storage(storage, len(Table.of(storage, streams).shape))
    can_be_kept = type(ends) is types.FunctionType and compat.is_top_level()
    known = _traced.setdefault(ends, {}) if can_be_kept else {}
    if (case := (layout, jax.config.jax_enable_x64)) in known:
        return known[case]
    traced = _predicate(jaxpr := _checked_jaxpr(ends, layout.example()))
    if not jaxpr.consts:  # An array that it closes over may change.
        known[case] = traced
    return traced


def _checked_jaxpr(ends: Callable[[Any], Any], example: Any) -> Jaxpr:
    with compat.ignoring_varying_axes():
        jaxpr = compat.make_jaxpr(ends, example)
    if [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] != [((), bool)]:
        got = ", ".join(aval.str_short() for aval in jaxpr.out_avals) or "nothing"
        raise TypeError(
            f"ends must return one bool for an item, got {got}. Compare or reduce it, as in "
            "`item['done'] != 0`, or pass streams=True if it has one for each environment."
        )
    return jaxpr


def _predicate(jaxpr: Jaxpr) -> Predicate:
    inputs, (output,) = graph.as_graph(jaxpr)
    needed = graph.ancestors([output])
    constants = [value for value in needed if value.step is None and value.label is None]
    numbers = {value: i for i, value in enumerate([*inputs, *constants])}
    operations = []
    for value in needed:
        if (step := value.step) is not None:
            arguments = tuple(numbers[argument] for argument in step.inputs)
            params = tuple(step.eqn.params.items())
            operations.append(_Operation(step.eqn.primitive, params, arguments, value.index))
            numbers[value] = len(numbers)
    return Predicate(list(map(_array, constants)), tuple(operations), numbers[output])


def _array(value: graph.Value) -> Any:
    is_jax = isinstance(value.constant, jax.Array)
    return value.constant if is_jax else np.array(value.constant, value.aval.dtype)
