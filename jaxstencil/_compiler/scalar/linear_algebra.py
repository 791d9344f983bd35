"""Factorisations and solves of small matrices, with LAPACK's conventions, a row at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import tables

_MOST_ROWS = 12


def _lu(a: Any) -> tuple[Any, Any, Any]:
    """The first of the largest entries is the pivot, and a pivot of zero divides nothing."""
    rows, order, pivots = list(a), [jnp.int32(i) for i in range(len(a))], []
    for k in range(min(a.shape)):
        column = jnp.stack([row[k] for row in rows[k:]])
        sizes = abs(column.real) + abs(column.imag) if jnp.iscomplexobj(a) else abs(column)
        pivots.append(k + sizes.argmax().astype(np.int32))
        for i in range(k + 1, len(rows)):
            for each in rows, order:
                _swap_if(pivots[k] == i, each, k, i)
        top = rows[k]
        for i, row in enumerate(rows[k + 1 :], k + 1):
            factor = jnp.where(top[k] == 0, row[k], row[k] / top[k])
            rows[i] = jnp.concatenate([row[:k], factor[None], row[k + 1 :] - factor * top[k + 1 :]])
    return jnp.stack(rows), jnp.stack(pivots), jnp.stack(order)


def _swap_if(test: Any, items: list[Any], i: int, j: int) -> None:
    items[i], items[j] = jnp.where(test, items[j], items[i]), jnp.where(test, items[i], items[j])


def _permutation(pivots: Any, *, permutation_size: int) -> Any:
    order = [jnp.int32(i) for i in range(permutation_size)]
    for k, pivot in enumerate(pivots):
        for i in range(permutation_size):
            _swap_if(pivot == i, order, k, i)
    return jnp.stack(order)


def _triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Any:
    a, b = a.conj() if conjugate_a else a, b if left_side else b.T
    if transpose_a == left_side:
        a, lower = a.T, not lower
    solved: dict[int, Any] = {}
    for i in range(len(a))[:: 1 if lower else -1]:
        row = b[i]
        for k, known in solved.items():
            row -= a[i, k] * known
        solved[i] = row if unit_diagonal else row / a[i, i]
    x = jnp.stack([solved[i] for i in range(len(a))])
    return x if left_side else x.T


def _cholesky(a: Any) -> Any:
    """All NaN unless the matrix is positive definite. Only its lower triangle is read."""
    columns, is_definite = list[Any](), True
    for k in range(len(a)):
        column = a[k:, k]
        for earlier in columns:
            column -= earlier[k:] * earlier[k].conj()
        is_definite &= column[0].real > 0
        root = jnp.sqrt(column[:1].real).astype(a.dtype)
        columns.append(jnp.concatenate([jnp.zeros(k, a.dtype), root, column[1:] / root]))
    return jnp.where(is_definite, jnp.stack(columns, 1), np.nan)


def _for_each(fun: Callable[..., Any], signature: str, *arrays: Any, **params: Any) -> Any:
    shape = arrays[0].shape[-2:]
    if not 0 < min(shape) <= max(shape) <= _MOST_ROWS:
        raise Unsupported(f"it has a matrix of shape {shape}, and the limit is {_MOST_ROWS} rows")
    return jnp.vectorize(functools.partial(fun, **params), signature=signature)(*arrays)


tables.STAND_INS.update(
    cholesky=functools.partial(_for_each, _cholesky, "(n,n)->(n,n)"),
    lu=functools.partial(_for_each, _lu, "(m,n)->(m,n),(k),(m)"),
    lu_pivots_to_permutation=functools.partial(_for_each, _permutation, "(k)->(m)"),
    triangular_solve=functools.partial(_for_each, _triangular_solve, "(k,k),(m,n)->(m,n)"),
)
