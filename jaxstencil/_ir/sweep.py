"""The representation of a sweep: a kernel that also reads its own results, at earlier cells.

Such a tap has a fixed offset, and gives zero outside the domain. What a boundary rule does to the
order of reads is arithmetic in the body, so the offsets alone say which cells wait for which.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import ZERO_FILL, Extension, Kernel, Read, Tap

Offset = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Cells are visited in row-major order, and backwards along the axes that `reverse` marks.

    The kernel's last operands are no arrays: they are its own results `fed[0]`, `fed[1]`... The
    first `shown` results are returned. The others only pass values on to later cells.
    """

    kernel: Kernel
    reverse: tuple[bool, ...]
    fed: tuple[int, ...]
    shown: int

    @property
    def count(self) -> int:
        """The number of arrays."""
        return len(self.kernel.extensions) - len(self.fed)

    @functools.cached_property
    def feeds(self) -> dict[int, int]:
        """The result that each of those last operands is."""
        return dict(enumerate(self.fed, self.count))

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return self.kernel.results[: self.shown]

    def operands(self, arrays: Sequence[Any]) -> list[Any]:
        results = self.kernel.results
        return [*arrays, *(results[i] for i in self.fed)]

    def offset(self, tap: Tap) -> Offset:
        """For each of its spans, how far ahead it reads, in the direction of travel."""
        return tuple(-s.start if self.reverse[s.axis] else s.start for s in tap.spans)

    @functools.cached_property
    def dependences(self) -> frozenset[Offset]:
        """The offsets of the cells that a cell waits for. Each is lexicographically negative."""
        return frozenset(
            self.offset(tap) for taps in self.kernel.taps[self.count :] for tap in taps
        )

    @property
    def free_axes(self) -> list[int]:
        """Those along which no cell waits for another."""
        return [a for a in range(len(self.reverse)) if not any(d[a] for d in self.dependences)]

    def showing(self, results: Sequence[int]) -> tuple[Sweep, list[int]]:
        """The sweep for just these results, and the indices of the arrays that it reads."""
        kernel = self.kernel
        return make_sweep(
            kernel.shape, self.reverse, kernel.extensions, kernel.body, self.feeds, results
        )

    def __repr__(self) -> str:
        return (
            f"Sweep(shape={self.kernel.shape}, reverse={self.reverse}, "
            f"waits_for={len(self.dependences)}, results={self.shown})"
        )


def make_sweep(
    shape: Sequence[int],
    reverse: Sequence[bool],
    extensions: Sequence[Extension],
    body: Sequence[Value],
    feeds: Mapping[int, int],
    shown: Iterable[int],
) -> tuple[Sweep, list[int]]:
    """A sweep on just the arrays that the `shown` results need, and the indices of those arrays.

    A tap on one of the operands in `feeds` reads a result, and needs no entry in `extensions`.
    """
    results, operands = list(shown), set[int]()
    count = len(results)
    for result in results:
        labels = [value.label for value in graph.inputs_of([body[result]])]
        operands.update(read.operand for read in labels if isinstance(read, Tap))
        results += sorted({feeds[i] for i in operands if i in feeds}.difference(results))
    used, fed = sorted(operands.difference(feeds)), sorted(operands.intersection(feeds))
    numbers = {old: new for new, old in enumerate(used + fed)}

    def renumbered(read: Read) -> Read:
        return Tap(read.spans, numbers[read.operand]) if isinstance(read, Tap) else read

    kernel = Kernel(
        tuple(shape),
        (*(extensions[i] for i in used), *[(ZERO_FILL,) * len(shape)] * len(fed)),
        tuple(graph.relabel([body[i] for i in results], renumbered)),
        (tuple(range(len(shape))),) * len(results),
    )
    return Sweep(kernel, tuple(reverse), tuple(results.index(feeds[i]) for i in fed), count), used


def is_earlier(offset: Sequence[int]) -> bool:
    return next(filter(None, offset), 0) < 0


def slopes(dependences: Iterable[Offset], rank: int) -> list[int]:
    """The least weights for which `sum(weights * cell)` is later than that of every dependence.

    Cells with the same sum make a wavefront, and can be computed at once.
    """
    weights = [0] * rank
    for offset in sorted(dependences, reverse=True, key=_first_axis):
        axis = _first_axis(offset)
        ahead = sum(w * d for w, d in zip(weights[axis + 1 :], offset[axis + 1 :]))
        weights[axis] = max(weights[axis], ceil_div(ahead + 1, -offset[axis]))
    return weights


def _first_axis(offset: Offset) -> int:
    return next(axis for axis, distance in enumerate(offset) if distance)
