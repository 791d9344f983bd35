"""The reductions of a window that have algorithms of their own.

Terms come in three kinds. A *field* is the same function of its own cell at every cell of the
window. A *weight* is the same in every window. A *scalar* is the same throughout one window.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxstencil._compiler.windows.footprint import Footprint
from jaxstencil._ir.elements import Picked, Term
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import Point

# A field of bools, and the value that it has where a term counts.
Gate = tuple[Term, bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    """`reads` says what each leaf of a field reads for the element at which a window starts."""

    footprint: Footprint
    reads: Mapping[Picked, Point]

    @property
    def scalars(self) -> Sequence[Value]:
        """The values of the kernel that it needs at each cell."""
        return ()


@dataclasses.dataclass(frozen=True, eq=False)
class Total(Reduction):
    """The sum of the product of some fields and weights, with each of `divisors` applied after.

    `weights` are constant, in the shape of the footprint. `factors` are weights that are traced.
    """

    fields: Sequence[Term]
    gates: Sequence[Gate]
    weights: np.ndarray | None
    factors: Sequence[Term]
    divisors: Sequence[Term]


@dataclasses.dataclass(frozen=True, eq=False)
class Spread(Reduction):
    """The sum of `(x - centre) * (y - centre)`. With one variable, it is the sum of squares."""

    variables: Sequence[tuple[Term, Picked]]
    gates: Sequence[Gate]

    @property
    def scalars(self) -> Sequence[Value]:
        return [centre.value for _, centre in self.variables]


@dataclasses.dataclass(frozen=True, eq=False)
class Ordered(Reduction):
    """Every value of `field` fits in `dtype`, in which they are compared."""

    field: Term
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Extremum(Ordered):
    """`filler` stands in the holes of the footprint, if it was made by a `where`."""

    is_max: bool
    filler: Term | None

    @property
    def scalars(self) -> Sequence[Value]:
        return [self.filler.value] if self.filler else []


@dataclasses.dataclass(frozen=True, eq=False)
class Location(Ordered):
    """The number of the first extreme term, which grows by `steps` along the axes."""

    is_max: bool
    steps: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Ranks(Ordered):
    """Some of the sorted values, or the numbers of their terms.

    `picks` has, for each value of the kernel that takes some, their ranks or else the value that
    holds them. Where the first of `override` is true, all the values are its second.
    """

    is_numbers: bool
    override: tuple[Term, Term] | None
    picks: dict[Value, np.ndarray | Value]

    @property
    def scalars(self) -> Sequence[Value]:
        computed = [ranks for ranks in self.picks.values() if isinstance(ranks, Value)]
        return [*computed, *(each.value for each in self.override or ())]
