"""The cells of a sweep's wavefronts, for back ends that compute one whole front at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.sweep import Sweep, slopes


@dataclasses.dataclass(frozen=True)
class Fronts:
    """Front `t` has the cells with `sum(weights * cell) == t`, in the direction of travel."""

    sizes: tuple[int, ...]
    weights: Sequence[int]
    reverse: tuple[bool, ...]

    @classmethod
    def of(cls, sweep: Sweep) -> Fronts:
        return cls(sweep.kernel.shape, slopes(sweep.dependences, len(sweep.reverse)), sweep.reverse)

    @property
    def count(self) -> int:
        return self._duration(0)

    @property
    def widths(self) -> list[int]:
        """The most indices that a front has along each axis, given those along the ones before."""
        return [
            min(size, ceil_div(self._duration(k + 1), weight)) if weight else size
            for k, (size, weight) in enumerate(zip(self.sizes, self.weights))
        ]

    def cell(
        self,
        time: Any,
        places: Sequence[Any],
        minimum: Callable[[Any, Any], Any],
        maximum: Callable[[Any, Any], Any],
    ) -> list[Any]:
        """The cell at these `places`, each of which is below its width.

        A front that is narrower repeats its last cell. So every place has real work, whose result
        is right, and nothing needs a mask.
        """
        cell = []
        for k, (place, size, weight) in enumerate(zip(places, self.sizes, self.weights)):
            index = place
            if weight:
                least = maximum(time + (weight - self._duration(k + 1)), 0) // weight
                index = minimum(minimum(least + place, time // weight), size - 1)
                time = time - index * weight
                index = size - 1 - index if self.reverse[k] else index
            cell.append(index)
        return cell

    def _duration(self, first: int) -> int:
        """The number of fronts in a box of the axes from `first` on."""
        return 1 + sum(w * (n - 1) for w, n in zip(self.weights[first:], self.sizes[first:]) if w)

    def __str__(self) -> str:
        return f"{self.count} wavefronts, one after another, with slopes {tuple(self.weights)}"
