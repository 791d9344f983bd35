"""Kernels that read one another's results. A back end runs them in turn, or a tile at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxstencil._ir.kernel import (
    ZERO_FILL,
    Extension,
    Kernel,
    Reader,
    Span,
    Tap,
    make_kernel,
    trace_body,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """Arrays are known by number. No tap on the result of another pass leaves that result."""

    kernel: Kernel
    operands: tuple[int, ...]
    results: tuple[int, ...]


# Gives the results of the last pass. Of the arrays that passes make, it gets only the types.
Run = Callable[[Sequence[Pass], Sequence[Any]], list[Any]]


class Passes:
    """Collects passes, and runs those behind a result when that is asked for.

    If `run` `has_loops`, it reads only those cells of a window that a reduction takes.
    """

    def __init__(
        self,
        arrays: Sequence[Any],
        extensions: Sequence[Extension],
        run: Run,
        *,
        has_loops: bool = False,
    ):
        self.has_loops = has_loops
        self.arrays, self._extensions, self._run = list(arrays), list(extensions), run
        self._makers: dict[int, Pass] = {}

    def add(
        self,
        shape: Sequence[int],
        body: Callable[[Reader], Sequence[Any]],
        kept: Sequence[tuple[int, ...]] | None = None,
    ) -> tuple[int, ...]:
        kernel, used = make_kernel(shape, self._extensions, trace_body(self.arrays, body), kept)
        results = tuple(map(self.given, kernel.results))
        self._makers.update(dict.fromkeys(results, Pass(kernel, tuple(used), results)))
        return results

    def given(self, array: Any) -> int:
        self.arrays.append(array)
        self._extensions.append((ZERO_FILL,) * len(array.shape))
        return len(self.arrays) - 1

    def only(self, kernel: Kernel) -> list[Any]:
        """The results of a kernel on the arrays that were given."""
        operands = tuple(range(len(self.arrays)))
        results = tuple(map(self.given, kernel.results))
        return self._run([Pass(kernel, operands, results)], self.arrays)

    def computed(self, results: Sequence[int]) -> list[Any]:
        """All the results of one pass."""
        needed = {self._makers[results[0]]}
        for each in reversed(self._makers.values()):
            if each in needed:
                needed.update(self._makers[i] for i in each.operands if i in self._makers)
        return self._run(sorted(needed, key=lambda each: each.results), self.arrays)


def one_by_one(apply: Callable[[Kernel, Sequence[Any]], Sequence[Any]]) -> Run:
    def run(passes: Sequence[Pass], arrays: Sequence[Any]) -> list[Any]:
        known = dict(enumerate(arrays))
        for each in passes:
            known.update(zip(each.results, apply(each.kernel, [known[i] for i in each.operands])))
        return [known[i] for i in passes[-1].results]

    return run


def shifted(array: int, rank: int, offsets: Mapping[int, int]) -> Tap:
    return Tap(tuple(Span(axis, offsets.get(axis, 0)) for axis in range(rank)), array)
