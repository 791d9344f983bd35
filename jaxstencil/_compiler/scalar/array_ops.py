"""Reductions, products and sorts of small arrays, as scalar operations."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.arrays import Nodes, elementwise, from_lines, from_list, lines
from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import tables
from jaxstencil._ir.graph import Step
from jaxstencil._ir.program import BOOL, Node, Program

_LONGEST_SORT = 256
# Longer reductions are split in halves, which hides each operation's latency and rounds less.
_LONGEST_CHAIN = 15


def combine(program: Program, op: str, nodes: Sequence[Node], dtype: np.dtype) -> Node:
    if dtype == BOOL:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    if not nodes:
        return program.constant(_identity(op, dtype), dtype)
    if len(nodes) > _LONGEST_CHAIN:
        halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        nodes = [combine(program, op, half, dtype) for half in halves]
    return functools.reduce(functools.partial(program.apply, op), nodes)


def _identity(op: str, dtype: np.dtype) -> Any:
    if op in ("max", "min"):
        low, high = (
            (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return low if op == "max" else high
    return {"mul": 1, "and": -1}.get(op, 0)


def _reduce(op: str, s: Scalarizer, step: Step, x: Nodes, *, axes: Any, **_: Any) -> Nodes:
    rows, shape = lines(x, axes)
    return from_list(
        [combine(s.program, op, row, step.inputs[0].aval.dtype) for row in rows], shape
    )


def _accumulate(op: str, s: Scalarizer, step: Step, x: Nodes, *, axis: int, reverse: bool) -> Nodes:
    rows, shape = lines(x, [axis])
    way = -1 if reverse else 1
    both = lambda a, b: combine(s.program, op, [a, b], a.dtype)
    totals = [list(itertools.accumulate(row[::way], both))[::way] for row in rows]
    return from_lines(totals, shape, axis, x.shape[axis])


def winner(p: Program, beats: str, a: tuple[Node, ...], b: tuple[Node, ...]) -> tuple[Node, ...]:
    """Of two values, each with its position, the first extreme or the first NaN."""
    wins = p.apply(beats, b[0], a[0])
    if a[0].dtype.kind == "f":
        is_first_nan = p.apply("and", p.apply("ne", b[0], b[0]), p.apply("eq", a[0], a[0]))
        wins = p.apply("or", wins, is_first_nan)
    return tuple(p.select(wins, y, x) for x, y in zip(a, b))


def _arg_extreme(
    beats: str, s: Scalarizer, step: Step, x: Nodes, *, axes: Any, index_dtype: Any
) -> Nodes:
    def position(row: Sequence[Node]) -> Node:
        pairs: list[Any] = [
            (node, s.program.constant(i, index_dtype)) for i, node in enumerate(row)
        ]
        return functools.reduce(functools.partial(winner, s.program, beats), pairs)[1]

    rows, shape = lines(x, axes)
    return from_list(map(position, rows), shape)


def _dot_general(
    s: Scalarizer, step: Step, x: Nodes, y: Nodes, *, dimension_numbers: Any, **_: Any
) -> Nodes:
    p, aval = s.program, step.avals[0]
    batches = int(np.prod([x.shape[axis] for axis in dimension_numbers[1][0]]))

    def rows(array: Nodes, summed: Sequence[int], batch: Sequence[int]) -> list[list[list[Node]]]:
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        moved = elementwise(
            lambda n: p.convert(n, aval.dtype), array.transpose([*batch, *free, *summed])
        )
        every, _ = lines(moved, range(len(batch) + len(free), array.ndim))
        count = len(every) // max(batches, 1)
        return [every[i * count : (i + 1) * count] for i in range(batches)]

    def dot(left: Sequence[Node], right: Sequence[Node]) -> Node:
        products = [combine(p, "mul", pair, aval.dtype) for pair in zip(left, right)]
        return combine(p, "add", products, aval.dtype)

    left, right = map(rows, (x, y), *dimension_numbers)
    return from_list(
        [dot(a, b) for some, others in zip(left, right) for a in some for b in others], aval.shape
    )


def _comparators(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""

    def merge(indices: range) -> Iterator[tuple[int, int]]:
        if len(indices) == 2:
            yield indices[0], indices[1]
        else:
            yield from merge(indices[0::2])
            yield from merge(indices[1::2])
            yield from zip(indices[1:-1:2], indices[2::2])

    def sort(indices: range) -> Iterator[tuple[int, int]]:
        if len(indices) > 1:
            yield from sort(indices[: len(indices) // 2])
            yield from sort(indices[len(indices) // 2 :])
            yield from merge(indices)

    if size > _LONGEST_SORT:
        raise Unsupported(f"it sorts {size} values, and the limit is {_LONGEST_SORT}")
    # The missing elements up to a power of two act as infinities, which never move.
    return ((i, j) for i, j in sort(range(1 << max(size - 1, 0).bit_length())) if j < size)


def _flip_negatives(p: Program, bits: Node) -> Node:
    """Maps a float's bits to an integer with the same order, and back."""
    sign = p.apply(
        "shift_right_arithmetic", bits, p.constant(8 * bits.dtype.itemsize - 1, bits.dtype)
    )
    return p.apply(
        "xor", bits, p.apply("and", sign, p.constant(np.iinfo(bits.dtype).max, bits.dtype))
    )


def _sort_key(p: Program, x: Node, *, ties_zeros: bool) -> Node:
    """An integer that orders as `lax.sort` does, with NaN last."""
    if x.dtype.kind != "f":
        return x
    if ties_zeros:
        x = p.apply("add", x, p.constant(0, x.dtype))
    x = p.select(p.apply("ne", x, x), p.constant(np.nan, x.dtype), x)
    return _flip_negatives(p, p.apply("bitcast_convert_type", x, dtype=f"i{x.dtype.itemsize}"))


def _sort_values(p: Program, row: Sequence[Node]) -> list[Node]:
    keys = [_sort_key(p, x, ties_zeros=False) for x in row]
    for i, j in _comparators(len(keys)):
        keys[i], keys[j] = (
            combine(p, op, [keys[i], keys[j]], keys[i].dtype) for op in ("min", "max")
        )
    if not row or row[0].dtype.kind != "f":
        return keys
    return [
        p.apply("bitcast_convert_type", _flip_negatives(p, k), dtype=row[0].dtype) for k in keys
    ]


def _sort_records(
    p: Program, keys: Sequence[Sequence[Node]], payloads: Sequence[Sequence[Node]]
) -> list[Any]:
    """Sort the `payloads` by `keys`. Original positions break ties, which makes it stable."""
    positions = [p.constant(i, np.int32) for i in range(len(keys[0]))]
    records = list(zip(*keys, positions, *payloads))
    for i, j in _comparators(len(records)):
        swap = p.constant(False, BOOL)
        for a, b in reversed(list(zip(records[i], records[j]))[: len(keys) + 1]):
            swap = p.apply("or", p.apply("gt", a, b), p.apply("and", p.apply("eq", a, b), swap))
        pairs = list(zip(records[i], records[j]))
        records[i] = tuple(p.select(swap, b, a) for a, b in pairs)
        records[j] = tuple(p.select(swap, a, b) for a, b in pairs)
    return [[record[len(keys) + 1 + k] for record in records] for k in range(len(payloads))]


def _sort(
    s: Scalarizer, step: Step, *arrays: Nodes, dimension: int, num_keys: int, **_: Any
) -> list[Nodes]:
    p, shape = s.program, lines(arrays[0], [dimension])[1]

    def sorted_rows(*rows: Sequence[Node]) -> list[Any]:
        if len(rows) == 1:
            return [_sort_values(p, rows[0])]
        keys = [[_sort_key(p, x, ties_zeros=True) for x in row] for row in rows[:num_keys]]
        return _sort_records(p, keys, rows)

    results = list(map(sorted_rows, *(lines(x, [dimension])[0] for x in arrays)))
    size = arrays[0].shape[dimension]
    return [from_lines([r[k] for r in results], shape, dimension, size) for k in range(len(arrays))]


def _select_n(s: Scalarizer, step: Step, which: Nodes, *cases: Nodes) -> Nodes:
    return elementwise(lambda index, *options: choose(s.program, index, options), which, *cases)


def choose(p: Program, index: Node, options: Sequence[Node]) -> Node:
    """`options[index]`, with the index clamped."""
    if index.op == "constant":
        return options[min(max(int(index.constant), 0), len(options) - 1)]
    if index.dtype == BOOL:
        return p.select(index, options[-1], options[0])
    chosen = options[0]
    for i, option in enumerate(options[1 : np.iinfo(index.dtype).max + 1], 1):
        chosen = p.select(p.apply("ge", index, p.constant(i, index.dtype)), option, chosen)
    return chosen


def clamped(p: Program, index: Node, last: int, dtype: Any) -> Node:
    """An integer of any type, moved into the range from 0 to `last`."""
    low, high = (p.constant(x, index.dtype) for x in (0, min(last, np.iinfo(index.dtype).max)))
    return p.convert(p.apply("min", p.apply("max", index, low), high), dtype)


def _add_tangents(p: Program, x: Node, y: Node) -> Node:
    """A zero here pads an array. The sign of a tangent's zero means nothing."""
    return x if y.constant == 0 else y if x.constant == 0 else p.apply("add", x, y)


def _iota(s: Scalarizer, step: Step, *, shape: Any, dimension: int, **_: Any) -> Nodes:
    return s.constants(np.indices(shape)[dimension], step.avals[0])


def _counts(s: Scalarizer, step: Step, *, shape: Any, **_: Any) -> list[Nodes]:
    """The high and the low words of each element's flat index."""
    flat = np.arange(step.avals[0].size).reshape(shape)
    return list(map(s.constants, (flat >> 32, flat), step.avals))


def _empty(s: Scalarizer, step: Step, **_: Any) -> Nodes:
    """The derivative of a `cond` has these for the residuals of the branch that is not taken."""
    return s.constants(np.zeros(step.avals[0].shape), step.avals[0])


def _cast(op: str, s: Scalarizer, step: Step, x: Nodes, **_: Any) -> Nodes:
    aval = step.avals[0]
    if aval.shape != x.shape:
        raise Unsupported("it has a bitcast between types of different sizes")
    return elementwise(lambda node: s.program.apply(op, node, dtype=aval.dtype), x)


_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
REDUCTIONS = {
    **{f"reduce_{name}": op for name, op in _COMBINERS.items()},
    **{f"reduce_{op}": op for op in ("and", "or", "xor")},
}

_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_reduce, op) for name, op in REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_accumulate, op) for name, op in _COMBINERS.items()},
    **{op: functools.partial(_cast, op) for op in ("convert_element_type", "bitcast_convert_type")},
    "add_any": lambda s, step, x, y: elementwise(functools.partial(_add_tangents, s.program), x, y),
    "argmax": functools.partial(_arg_extreme, "gt"),
    "argmin": functools.partial(_arg_extreme, "lt"),
    "dot_general": _dot_general,
    "empty": _empty,
    "empty2": _empty,
    "iota": _iota,
    "iota_2x32_shape": _counts,
    "select_n": _select_n,
    "sort": _sort,
}
tables.UNROLLED.update(_RULES)
