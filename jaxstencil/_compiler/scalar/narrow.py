"""Computes integers in the narrowest types that hold all their values. No result changes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxstencil._ir.program import BOOL, COMPARISONS, Node, Program, in_order

# The least value and the greatest.
Range = tuple[int, int]

_NARROW = tuple(map(np.dtype, ("i1", "u1", "i2", "u2")))
# These are at their extremes where their operands are.
_AT_CORNERS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "max": max,
    "min": min,
}


class Narrower:
    """`nodes[x]` has the values of `x`, which are within `ranges[x]` if they are integers."""

    def __init__(self, program: Program):
        self.program = program
        self.nodes: dict[Node, Node] = {}
        self.ranges: dict[Node, Range | None] = {}

    def as_type(self, node: Node, dtype: np.dtype) -> Node:
        return self.program.convert(self.nodes[node], dtype)

    def take(
        self, outputs: Sequence[Node], given: Callable[[Node], tuple[Node, Range | None]]
    ) -> None:
        """`given(input)` is an input in its new type, and its range if more is known of that."""
        for node in in_order(outputs, stop=self.nodes):
            made, bounds = node, None
            if node.op == "input":
                made, bounds = given(node)
            elif node.op == "constant" and node.dtype.kind != "f":
                bounds = int(node.constant), int(node.constant)
            elif node.args:
                made, bounds = self._operation(node)
            self.nodes[node], self.ranges[node] = made, bounds or _range_of(node.dtype)

    def _operation(self, node: Node) -> tuple[Node, Range | None]:
        whole, numbers = _range_of(node.dtype), node.args[node.op == "select_n" :]
        given = [bounds for x in numbers if (bounds := self.ranges[x])]
        exact = _result(node.op, given) if whole and len(given) == len(numbers) else None
        dtype, args = node.dtype, [self.as_type(x, x.dtype) for x in node.args]
        if node.op == "convert_element_type":
            args = [self.nodes[node.args[0]]]
        if not (whole and exact and _holds(whole, exact)):
            return self.program.apply(node.op, *args, dtype=dtype, **node.params), whole
        if node.op == "convert_element_type":
            return self.program.convert(args[0], _narrowest(dtype, [exact])), exact
        working = _narrowest(numbers[0].dtype, [exact, *given])
        args[-len(numbers) :] = [self.as_type(x, working) for x in numbers]
        # A value that is never negative may now have its top bit set.
        op = "shift_right_logical" if node.op == "shift_right_arithmetic" else node.op
        return self.program.apply(op, *args, **node.params), exact


def _result(op: str, given: Sequence[Range]) -> Range | None:
    """The range of an operation on unbounded integers, if it is one that can be narrowed."""
    least, most = min(low for low, _ in given), max(high for _, high in given)
    if op in _AT_CORNERS:
        corners = [_AT_CORNERS[op](*corner) for corner in itertools.product(*given)]
        return min(corners), max(corners)
    if op in ("and", "or", "xor") and least >= 0:
        return 0, (1 << most.bit_length()) - 1
    if op in ("div", "rem") and least >= 0 and given[1][0] > 0:
        (low, high), (smallest, largest) = given
        return (low // largest, high // smallest) if op == "div" else (0, min(high, largest - 1))
    if op.startswith("shift_right") and least >= 0 and given[1][1] < 8:
        return given[0][0] >> given[1][1], given[0][1] >> given[1][0]
    if op == "shift_left" and least >= 0 and given[1][1] < 8:
        return given[0][0] << given[1][0], given[0][1] << given[1][1]
    if op == "abs":
        return 0, max(most, -least)
    if op in ("select_n", "convert_element_type"):
        return least, most
    return (0, 1) if op in COMPARISONS else None


def _range_of(dtype: np.dtype) -> Range | None:
    if dtype.kind == "f":
        return None
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _holds(outer: Range | None, inner: Range) -> bool:
    return outer is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def _narrowest(dtype: np.dtype, ranges: Sequence[Range]) -> np.dtype:
    narrower = (x for x in _NARROW if x.itemsize < dtype.itemsize)
    return next((x for x in narrower if all(_holds(_range_of(x), r) for r in ranges)), dtype)
