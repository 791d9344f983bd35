"""Where an index past the end of an axis reads from."""

from __future__ import annotations

from jaxstencil.lowering.triton.memory import all_of
from jaxstencil.lowering.triton.source import Value


def source_index(
    index: Value, size: int, rules: tuple[str, str], touched: tuple[int, int]
) -> tuple[Value, Value | None]:
    """The index that is read, and whether it is read at all or a zero stands in (None: always).

    Both are right for indices within `touched`, the least and greatest that matter.
    """
    source, present = index, None
    for side, (rule, excess) in enumerate(zip(rules, (-touched[0], touched[1] + 1 - size))):
        if excess > 0:
            inside = index < size if side else index >= 0
            if rule == "zero":
                present = all_of(present, inside)
            else:
                source = source.where(inside, _outside(index, size, rule, side, excess))
    return source, present


def _outside(index: Value, size: int, rule: str, side: int, excess: int) -> Value:
    if rule == "edge" or size == 1:
        return index.code.index(side * (size - 1))
    # A GPU has no instruction for a remainder, and within one length of the array none is needed.
    is_near, gap = excess < size, int(rule == "symmetric")
    if rule == "wrap":
        return index + (-size if side else size) if is_near else index.modulo(size)
    period = 2 * (size - 1 + gap)
    if is_near:
        return side * period - gap - index
    phase = index.modulo(period)
    return phase.min(period - gap - phase)
