"""How the summaries of a few parts of a window are merged. Nothing is ever taken out of one.

So a result is made from the values in its own window alone, and a NaN, an infinity or a huge value
leaves no trace in other windows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax


class Part(NamedTuple):
    """The summary of a number of cells, which start at an index of the window."""

    summary: Sequence[Any]
    cells: int
    start: tuple[int, ...]


class Statistic(Protocol):
    @property
    def may_overlap(self) -> bool:
        """Whether a cell may be counted twice."""

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]: ...


class Sum:
    may_overlap = False

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]:
        return [functools.reduce(lax.add, (part.summary[0] for part in parts))]

    def of_line(self, totals: Any) -> Any:
        return totals.sum(dtype=totals.dtype)


@dataclasses.dataclass(frozen=True)
class Extreme:
    is_max: bool

    @property
    def may_overlap(self) -> bool:
        return True

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]:
        keys = (part.summary[0] for part in parts)
        return [functools.reduce(lax.max if self.is_max else lax.min, keys)]

    def of_line(self, keys: Any) -> Any:
        return keys.max() if self.is_max else keys.min()


class Tied(Extreme):
    """The extreme key, and then sums over the cells that have it."""

    @property
    def may_overlap(self) -> bool:
        return False

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]:
        (best,) = super().merged(parts)
        tied = [
            [lax.select(key == best, x, lax.full_like(x, 0)) for x in sums]
            for (key, *sums), _, _ in parts
        ]
        return [best, *(functools.reduce(lax.add, column) for column in zip(*tied))]


@dataclasses.dataclass(frozen=True)
class First(Extreme):
    """The extreme key, and the least position that has it. `steps` weigh the axes of an index."""

    steps: tuple[int, ...]

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]:
        (best,) = super().merged(parts)
        positions = []
        for (key, position), _, index in parts:
            position += sum(k * step for k, step in zip(index, self.steps))
            positions.append(jnp.where(key == best, position, jnp.iinfo(position.dtype).max))
        return [best, functools.reduce(lax.min, positions)]


@dataclasses.dataclass(frozen=True)
class Comoment:
    """The sums of products about the means, for some `pairs` of variables.

    Each variable then has a pivot, which is one of its values, and the sum of differences from
    that. So a large mean cancels exactly before anything is rounded. If some cells may not count,
    the number that do comes last.
    """

    pairs: Sequence[tuple[int, int]]
    is_counted: bool
    may_overlap = False

    def merged(self, parts: Sequence[Part]) -> Sequence[Any]:
        return functools.reduce(self._of_two, parts).summary

    def _of_two(self, a: Part, b: Part) -> Part:
        m, n = (x.summary[-1] if self.is_counted else float(x.cells) for x in (a, b))
        gaps, variables = [], []
        for k in range(len(self.pairs), len(a.summary) - self.is_counted, 2):
            (a_pivot, a_total), (b_pivot, b_total) = a.summary[k : k + 2], b.summary[k : k + 2]
            pivot = jnp.where(m > 0, a_pivot, b_pivot) if self.is_counted else a_pivot
            added = b_total + n * (b_pivot - pivot)
            # The distance between the two means, times both counts.
            gaps.append(added * m - a_total * n)
            variables += [pivot, a_total + added]
        weight = 1 / (jnp.maximum(m * n * (m + n), 1) if self.is_counted else m * n * (m + n))
        products = [
            a.summary[k] + b.summary[k] + gaps[i] * (gaps[j] * weight)
            for k, (i, j) in enumerate(self.pairs)
        ]
        return Part([*products, *variables, *[m + n] * self.is_counted], a.cells + b.cells, a.start)
