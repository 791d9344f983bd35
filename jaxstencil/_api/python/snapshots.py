"""Keeps what a NumPy array held when it was used.

A jaxpr holds the array itself. So `u = v * x; v *= 2`, which JAX can trace, would change `u` too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.python.wrapping import note_wrapped_ints
from jaxstencil._base import compat

# A larger array is a table from outside, and no scratch array.
_LARGEST = 1 << 16


class _Copying(compat.InterposedTrace):
    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Any, np.ndarray] = {}

    def apply(self, operation: compat.Operation, operands: Sequence[Any]) -> Any:
        return operation(self.parent, list(map(self._copy, operands)))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        if primitive.name == "jit":
            note_wrapped_ints(compat.closed(params["jaxpr"]), operands)
        return super().process_primitive(primitive, operands, params)

    def _call(self, call: compat.Operation, operands: Sequence[Any]) -> Any:
        return self.apply(call, operands)

    def _copy(self, x: Any) -> Any:
        if not (isinstance(x, np.ndarray) and x.flags.writeable and x.size <= _LARGEST):
            return x
        return self._copies.setdefault((jax.typeof(x), x.tobytes()), x.copy())


def with_snapshots(fun: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fun, updated=())
    def run(*args: Any) -> Any:
        with compat.in_trace(_Copying()):
            return fun(*args)

    return run
