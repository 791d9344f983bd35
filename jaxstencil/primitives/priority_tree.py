"""A tree over priorities, in which a draw and an update each touch one cache line for each level.

`nodes` is float32 [rows, 16]. Its first rows hold a priority for each cell. Each level after that
holds the mean of every row of the level before, up to a level of one row. A mean, unlike a sum,
cannot overflow. It is always taken afresh from its row, so no error builds up.

Native code adds in the order that is written here, and so draws the same cells.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base import meshes
from jaxstencil._base.sizes import ceil_div
from jaxstencil.primitives.ring_read import SKIP
from jaxstencil.primitives.shortcut import Shortcut

WIDTH = 16
_SHARE = np.float32(1 / WIDTH)

# The first row of each level from the cells up, and then the number of rows.
Starts = tuple[int, ...]


def level_starts(cells: int) -> Starts:
    rows = [ceil_div(cells, WIDTH)]
    while rows[-1] > 1:
        rows.append(ceil_div(rows[-1], WIDTH))
    return tuple(itertools.accumulate(rows, initial=0))


def least_priority(starts: Starts) -> np.float32:
    """A smaller one could be flushed to zero on its way to the top."""
    return np.finfo(np.float32).tiny * np.float32(WIDTH ** len(starts))


def built(priorities: Any) -> Any:
    """The nodes over a flat array."""
    in_rows = lambda x: jnp.pad(x, (0, -len(x) % WIDTH)).reshape(-1, WIDTH)
    levels = [in_rows(priorities)]
    while len(levels[-1]) > 1:
        levels.append(in_rows(_means(levels[-1])))
    return jnp.concatenate(levels)


def without_repeats(cells: Any) -> Any:
    """`SKIP` in place of each of a flat array's values that comes again later."""
    if len(cells) < 2:
        return cells
    places = lax.iota(np.int32, len(cells)) + jnp.zeros_like(cells)
    ordered, places = lax.sort((cells, places), num_keys=2)
    is_last = ordered != jnp.pad(ordered[1:], (0, 1), constant_values=SKIP)
    return meshes.scattered(cells, places, jnp.where(is_last, ordered, SKIP), is_unique=True)


def _means(rows: Any) -> Any:
    rows = rows * _SHARE
    while (half := rows.shape[1] // 2) > 0:
        rows = rows[:, :half] + rows[:, half:]
    return rows[:, 0]


def _running_sums(rows: Any) -> Any:
    for step in 1, 2, 4, 8:
        rows = rows + _shifted(rows, step)
    return rows


def _shifted(rows: Any, step: int) -> Any:
    return jnp.pad(rows[:, :-step], ((0, 0), (step, 0)))


def _get(nodes: Any, *indices: Any) -> Any:
    return nodes.at[indices].get(mode="clip", wrap_negative_indices=False)


def _set(nodes: Any, cells: Any, priorities: Any, *, starts: Starts, repeats: bool) -> list[Any]:
    """Each of the flat `cells` gets its priority, unless it is `SKIP`. The last one wins."""
    cells = without_repeats(cells) if repeats else cells
    values, is_wanted = priorities, cells != SKIP
    for level, start in enumerate(starts[:-1]):
        if level:
            values = _means(_get(nodes, starts[level - 1] + cells))
        row = jnp.where(is_wanted, start + cells // WIDTH, starts[-1])
        nodes = meshes.scattered(nodes, (row, cells % WIDTH), values, is_unique=False)
        cells = cells // WIDTH
    return [nodes]


def _descend(nodes: Any, fractions: Any, *, starts: Starts) -> list[Any]:
    """A cell and its probability for each column of `fractions`, which has a row for each level.

    One fraction for the whole way down would not have the bits to tell a million cells apart.
    If every priority is zero, so is the probability, and the cell is `SKIP`.
    """
    lanes = lax.broadcasted_iota(np.int32, (1, WIDTH), 1)
    cells = jnp.zeros_like(fractions[0], np.int32)
    for start, fraction in zip(starts[-2::-1], fractions):
        rows = _get(nodes, start + cells) * _SHARE
        sums = _running_sums(rows)
        # The first that is positive has exactly nothing before it, so one always passes.
        is_passed = (rows > 0) & (_shifted(sums, 1) <= fraction[:, None] * sums[:, -1:])
        cells = cells * WIDTH + jnp.where(is_passed, lanes, 0).max(axis=1)
    top, own = _means(nodes[-1:]), _get(nodes, cells // WIDTH, cells % WIDTH)
    # XLA may multiply by the reciprocal of a divisor that all share, and that can underflow.
    shares = own / jnp.where(own > 0, top, 1)
    return [jnp.where(top > 0, cells, SKIP), shares * _SHARE ** (len(starts) - 1)]


set_priorities = Shortcut("priority_set", _set, "priority_tree", "set_priorities")
descend = Shortcut("priority_draw", _descend, "priority_tree", "descend")
