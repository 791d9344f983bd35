"""Works out the integers that a program computes from constants, such as indices and shifts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value

_MOST_ELEMENTS = 1 << 24
LARGEST_TABLE = 1 << 14


def _dividing(fun: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y, **_: fun(x, y) if np.all(y > 0) else None


def _select(which: Any, *cases: Any) -> Any:
    return np.choose(which.astype(int), cases, mode="clip")


def _iota(*, shape: Any, dimension: int, **_: Any) -> Any:
    return np.broadcast_to(np.indices(shape, sparse=True)[dimension], shape)


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any) -> Any:
    firsts = [np.clip(i, 0, n - size) for i, n, size in zip(starts, x.shape, slice_sizes)]
    return x[tuple(slice(first, first + size) for first, size in zip(firsts, slice_sizes))]


def _plain(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs, **_: fun(*xs)


_UFUNCS = dict(
    pair.split(":")
    for pair in """abs:abs add:add and:bitwise_and eq:equal ge:greater_equal gt:greater
    le:less_equal lt:less max:maximum min:minimum mul:multiply ne:not_equal neg:negative
    not:invert or:bitwise_or sign:sign sub:subtract xor:bitwise_xor""".split()
)
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(np, ufunc)) for name, ufunc in _UFUNCS.items()},
    **dict.fromkeys(
        ("convert_element_type", "pvary", "stage", "stop_gradient"), _plain(np.asarray)
    ),
    "clamp": _plain(lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    "div": _dividing(lambda x, y: (x - np.fmod(x, y)) // y),
    "dynamic_slice": _dynamic_slice,
    "iota": _iota,
    "rem": _dividing(np.fmod),
    "select_n": _select,
}


class Constants:
    def __init__(self, given: Mapping[Value, np.ndarray] | None = None) -> None:
        self._known: dict[Value, Any] = dict(given or {})

    def of(self, value: Value) -> np.ndarray | None:
        """None unless it holds integers or bools that need no input of the program."""
        if value not in self._known:
            graph.evaluate(
                [value], lambda _: None, known=self._known, constant=_given, apply=_folded
            )
        return self._known[value]


def is_foldable(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu" and aval.size <= _MOST_ELEMENTS


def is_table(array: Any) -> bool:
    """Whether it is known now, and small enough to be kept in a program as its indices."""
    aval = jax.typeof(array)
    is_known = not isinstance(array, (jax.core.Tracer, jax.Ref))
    return is_known and is_foldable(aval) and aval.size <= LARGEST_TABLE


def _given(value: Value) -> np.ndarray | None:
    if not (value.is_concrete and is_foldable(value.aval)):
        return None
    return np.asarray(value.constant).astype(value.aval.dtype, copy=False)


def _folded(step: Step, arrays: Sequence[Any]) -> list[Any]:
    avals, results = step.avals, [None] * len(step.avals)
    if all(x is not None for x in arrays) and all(map(is_foldable, avals)):
        if movement.is_move(step.name):
            results = list[Any](movement.move(step.name, list(arrays), step.eqn.params))
        elif step.name in _FOLDS:
            with np.errstate(all="ignore"):
                results = [_FOLDS[step.name](*arrays, **step.eqn.params)]
    typed = lambda x, aval: np.asarray(x).astype(aval.dtype, copy=False)
    return [x if x is None else typed(x, aval) for x, aval in zip(results, avals)]
