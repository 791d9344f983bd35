"""The representation of a loop over time steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Loop:
    """How a step's jaxpr, which maps `(*consts, *carry, *x)` to `(*carry, *y)`, is repeated.

    The number of steps, `count`, is an operand, and is at most `length`. Step `i` takes row `i` of
    the `xs` and gives row `i` of the `ys`, whose rows from `count` on are zero. Only a loop with no
    `xs` and no `ys` may have no `length`. `progress` labels a progress bar. `backend` is the
    one that the user named, which the loops of its derivatives take too. `purpose` tells
    `explain` why the package made a loop of its own, and only such a loop `may_stop_early`, with a
    `count` that is less than its `length`.
    """

    consts: int = 0
    carries: int = 0
    length: int | None = None
    reverse: bool = False
    checkpoints: int | None = None
    progress: str | None = None
    backend: str = "auto"
    may_stop_early: bool = False
    purpose: str | None = None

    def inputs(self, values: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        carry, xs = self.outputs(values[self.consts :])
        return list(values[: self.consts]), carry, xs

    def outputs(self, values: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(values[: self.carries]), list(values[self.carries :])

    def but(self, **changes: Any) -> Loop:
        return dataclasses.replace(self, **changes)
