"""Reads near the ends of an axis, without touching anything outside the array."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory


def source_index(index: Int, size: int, rules: tuple[str, str]) -> Int:
    """The index in `range(size)` that `index` reads. Zero fill gives the nearest end."""
    low = _mapped(index, size, rules[0])
    return low if rules[0] == rules[1] else low.where(index < 0, _mapped(index, size, rules[1]))


def _mapped(index: Int, size: int, rule: str) -> Int:
    if rule in ("zero", "edge") or size == 1:
        return index.max(0).min(size - 1)
    if rule == "wrap":
        return index.modulo(size)
    period = 2 * size - 2 if rule == "reflect" else 2 * size
    phase = index.modulo(period)
    return phase.min(period - (rule == "symmetric") - phase)


def has_source(
    index: Int, size: int, rules: tuple[str, str], touched: tuple[int, int]
) -> Int | None:
    """Whether `index` reads an element and not a zero, or None if it always does."""
    below = index >= 0 if rules[0] == "zero" and touched[0] < 0 else None
    above = index < size if rules[1] == "zero" and touched[1] >= size else None
    return both(below, above)


def both(first: Int | None, second: Int | None) -> Int | None:
    """The conjunction of two conditions, where None is true."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclasses.dataclass(frozen=True)
class Line:
    """An array along the axis that vectors run on: `size` cells of `channels` elements each.

    Elements are `step` apart in memory. `touched` bounds the cells that are read.
    """

    memory: Memory
    size: int
    rules: tuple[str, str]
    touched: tuple[int, int]
    channels: int = 1
    step: int = 1

    def load(self, first: Int, lanes: int, mask: Int, stride: int = 1) -> Any:
        """Elements `first + stride * lane`, where those outside follow the rules."""
        code, length = self.memory.code, self.size * self.channels
        crossed = [self.touched[0] < 0, self.touched[1] >= self.size]
        if not any(crossed):
            return (self.memory + first * self.step).load(lanes, mask, self.step * stride)
        if stride != 1 or not all(self._is_simple(side) for side in (0, 1) if crossed[side]):
            return self._gather(first + code.lane_numbers(lanes) * stride, mask)
        start, stop = 0 - first if crossed[0] else None, length - first if crossed[1] else None
        value = (self.memory + first).load(lanes, mask & code.lanes_between(start, stop, lanes))
        for side, ends in enumerate([(None, start), (stop, None)]):
            if crossed[side] and self.rules[side] != "zero":
                value = self._fill(side, first, value, mask & code.lanes_between(*ends, lanes))
        return value

    def _is_simple(self, side: int) -> bool:
        """Whether the cells outside one end are a single run of cells inside."""
        rule, excess = self.rules[side], [-self.touched[0], self.touched[1] + 1 - self.size][side]
        is_run = excess < self.size and (rule == "wrap" or self.channels == 1)
        return self.step == 1 and (rule == "zero" or is_run)

    def _fill(self, side: int, first: Int, value: Any, outside: Int) -> Any:
        code, rule, lanes = self.memory.code, self.rules[side], value.type.count
        length = self.size * self.channels
        if rule == "wrap":
            return (self.memory + (first + (-length if side else length))).load(
                lanes, outside, otherwise=value
            )
        if rule == "edge":
            end = (self.memory + side * (length - 1)).load(lanes, step=0)
            return code.select(outside.value, end, value)
        reverse = lambda vector: code.shuffle(vector, vector, range(lanes - 1, -1, -1))
        gap = int(rule == "symmetric")
        mirror = 2 * length - 2 + gap if side else -gap
        mirrored = (self.memory + (mirror - (lanes - 1) - first)).load(
            lanes, Int(code, reverse(outside.value))
        )
        return code.select(outside.value, reverse(mirrored), value)

    def _gather(self, elements: Int, mask: Int) -> Any:
        channel = elements.modulo(self.channels) if self.channels > 1 else 0
        cells = (elements - channel) // self.channels
        sources = source_index(cells, self.size, self.rules) * self.channels + channel
        present = has_source(cells, self.size, self.rules, self.touched)
        return self.memory.gather(sources * self.step, both(mask, present))
