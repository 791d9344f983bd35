"""One term of an adjoint."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._ir.kernel import Tap


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """Part of a tap's cotangent: along each axis, element `picks[k]` at cell `+ shifts[k]`."""

    tap: Tap
    picks: tuple[np.ndarray, ...]
    shifts: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.picks))

    def points(self) -> list[tuple[tuple[int, ...], frozenset[tuple[int, int]]]]:
        """Each element's index in the tap's value, and its nonzero shifts by axis."""
        return [
            (
                tuple(int(p[k]) for s, p, k in zip(self.tap.spans, self.picks, ks) if s.size),
                frozenset(
                    (s.axis, int(d[k])) for s, d, k in zip(self.tap.spans, self.shifts, ks) if d[k]
                ),
            )
            for ks in itertools.product(*map(range, self.shape))
        ]


def all_of(conditions: Sequence[Any]) -> Any:
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, present) if present else None
