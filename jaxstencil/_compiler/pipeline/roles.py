"""Sorts the values of a time step by when they can be computed."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.loop import Loop


class Role(enum.IntEnum):
    FIXED = 0  # once, before the loop
    BEFORE = 1  # for every step, before the grid's turn: clocks, wavelets
    GRID = 2
    AFTER = 3  # for every step, from readings of the grid: traces, energies


class Roles:
    """`roles[value]`, where `fields` are the inputs that are on a grid of this `shape`.

    A value that follows from a field counts as on the grid, whether or not a grid computes it.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        loop: Loop,
        shape: tuple[int, ...],
        fields: Collection[Value],
    ):
        self.shape, self.values = shape, graph.ancestors(outputs)
        self.consts, self.carry, self.xs = loop.inputs(inputs)
        self.following, self.ys = loop.outputs(outputs)
        self._roles = dict.fromkeys(self.consts, Role.FIXED)
        for value in (*self.carry, *self.xs):
            self._roles[value] = Role.GRID if value in fields else Role.BEFORE
        while True:
            self._roles.update((v, self.role(v)) for v in self.values if v.label is None)
            late = [
                old
                for old, new in zip(self.carry, self.following)
                if self[old] == Role.BEFORE and self[new] > Role.BEFORE
            ]
            if not late:
                break
            self._roles.update(dict.fromkeys(late, Role.AFTER))

    def __getitem__(self, value: Value) -> Role:
        return self._roles[value]

    def role(self, value: Value) -> Role:
        inputs = value.step.inputs if value.step else ()
        return max((self[x] for x in inputs), default=Role.FIXED)
