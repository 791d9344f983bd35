"""Conformance cases for `as_strided_p`, and for the writes that are its derivatives."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.conformance.case import Case, numbers
from jaxstencil._api.views.strided import as_strided, strided_add, strided_set
from jaxstencil.primitives.as_strided import as_strided_p


def _windows(backend: str, x: Any) -> Any:
    return as_strided(x, (2, 150, 7), (0, 2, -1), 9, backend=backend)


def _at_offsets(backend: str, x: Any, offsets: Any) -> Any:
    view = lambda offset: as_strided(x, (3, 4), (-2, 1), offset, backend=backend)
    return jax.vmap(view)(offsets)


def _pullback(backend: str, x: Any, offsets: Any) -> Any:
    views, pull = jax.vjp(lambda x: _at_offsets(backend, x, offsets), x)
    return pull(views)


def _diagonals(backend: str, x: Any, values: Any) -> Any:
    x = strided_add(x, values, (len(x), 3), (16, 5), 1, backend=backend)
    x = strided_set(x.astype(jnp.bfloat16), 7, (len(x), 4), (16, 5), backend=backend)
    return as_strided(x, (len(x), 4, 4), (16, 1, 4), backend=backend).astype(np.float32)


def _many() -> tuple[Any, ...]:
    return numbers(5, 8), np.array([-3, 0, 11, 12, 36, 99], np.int32)


CASES = [
    Case("overlapping windows", as_strided_p, _windows, lambda: (numbers(20, 17),)),
    Case("clamped offsets", as_strided_p, _at_offsets, _many),
    Case("a pullback", as_strided_p, _pullback, _many),
    Case("diagonals", as_strided_p, _diagonals, lambda: (numbers(300, 4, 4), numbers(3))),
]
