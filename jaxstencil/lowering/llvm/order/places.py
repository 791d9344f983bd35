"""Order statistics of any keys in any footprint, after Suomela (2014).

The keys of a tile are sorted once, so that each has a place of its own. A window is then a set of
places, kept as bits. A step flips two bits for each run of the footprint, and the word that holds
the wanted rank is seldom far from where it was.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._base.sizes import ceil_div, round_up, steps_of
from jaxstencil._compiler.windows.footprint import runs
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.builder import I1, I32, I64, Int, Variable, scalar_type
from jaxstencil.lowering.llvm.memory import Memory
from jaxstencil.lowering.llvm.order.tile import Geometry, Tile, flat, loops

_FEWEST_KEYS = 1024
_DIGITS = 256
_SKIPPED_WORDS = 8
_MOST_UNROLLED_RUNS = 4


class Places:
    def __init__(self, geometry: Geometry, as_indices: bool):
        self.as_indices, self.geometry, axes = as_indices, geometry, geometry.footprint.axes
        # A tile of 3 windows a side sorts each key 1.3 times along that axis.
        least = round(_FEWEST_KEYS ** (1 / len(axes)))
        self.tile = [1] * len(geometry.cells)
        for axis in axes:
            side = ceil_div(max(3 * geometry.reach[axis], least), geometry.strides[axis])
            self.tile[axis] = min(side, geometry.cells[axis])
        patch = geometry.footprint.field_shape(self.tile)
        self.steps, self.size = steps_of(patch), math.prod(patch)
        corners, lengths = runs(geometry.footprint.dilated() >= 0, geometry.axis)
        starts = np.ravel_multi_index(corners.T, patch)
        self.runs = np.stack([starts, starts + lengths * self.steps[geometry.axis]], 1)
        self.tables = [self.runs.astype(np.int32)]
        self.unsigned = np.dtype(f"u{geometry.dtype.itemsize}")
        self.words = ceil_div(self.size, 64) + 2 * _SKIPPED_WORDS
        sizes = [self.size * n for n in (*[self.unsigned.itemsize] * 2, 4, 4, 4)]
        sizes += [4 * _DIGITS * self.unsigned.itemsize, 8 * self.words]
        self.starts = np.cumsum([0, *(round_up(size, 64) for size in sizes)]).tolist()
        self.scratch_bytes = self.starts[-1]

    def __str__(self) -> str:
        return "sorted places"

    def emit(self, tile: Tile, scratch: Memory, tables: Sequence[Memory]) -> None:
        code, geometry = scratch.code, self.geometry
        types = [self.unsigned, self.unsigned, "i4", "i4", "i4", "i4", "u8"]
        keys, spare_keys, sources, spare_sources, places, counts, bits = (
            (scratch + start).viewed_as(dtype) for start, dtype in zip(self.starts, types)
        )
        sign = scalar_type(self.unsigned)(int(np.iinfo(geometry.dtype).min))
        patch = {
            axis: (tile.cells[axis] - 1) * geometry.strides[axis] + geometry.reach[axis]
            for axis in geometry.footprint.axes
        }
        size, corner = code.variable(code.int(0)), tile.corner
        with loops(code, patch) as index:
            key = (tile.keys + (corner + flat(index, geometry.steps))).load_scalar()
            (keys + size.get()).store_scalar(code.xor(key, sign))
            _store(sources + size.get(), flat(index, self.steps))
            size.set(size.get() + 1)
        keys, sources = _sorted(size.get(), (keys, sources), (spare_keys, spare_sources), counts)
        with code.loop(0, size.get()) as place:
            _store(places + (sources + place).load_index(), place)

        def answer(place: Int) -> Any:
            if not self.as_indices:
                return code.xor((keys + place).load_scalar(), sign)
            left, index = (sources + place).load_index(), {}
            for axis in patch:
                index[axis], left = left // self.steps[axis], left % self.steps[axis]
            return code.trunc((corner + flat(index, geometry.steps)).value, I32)

        with loops(code, {a: tile.cells[a] for a in patch if a != geometry.axis}) as row:
            steps = np.multiply(self.steps, geometry.strides).tolist()
            self._slide(tile, row, places + flat(row, steps), bits, tables[0], answer)

    def _slide(
        self,
        tile: Tile,
        row: dict[int, Int],
        places: Memory,
        bits: Memory,
        table: Memory,
        answer: Any,
    ) -> None:
        code, axis = bits.code, self.geometry.axis
        step, stride = self.steps[axis], self.geometry.strides[axis]
        code.zero_bytes(bits.pointer, 8 * self.words)
        window = _Window(bits + _SKIPPED_WORDS, len(tile.results))

        def for_each_run(visit: Any) -> None:
            if len(self.runs) <= _MOST_UNROLLED_RUNS:
                for start, stop in self.runs.tolist():
                    visit(start, stop)
                return
            with code.loop(0, 2 * len(self.runs), 2) as k:
                visit((table + k).load_index(), (table + (k + 1)).load_index())

        def fill(start: Any, stop: Any) -> None:
            with code.loop(start, stop, step) as k:
                window.flip((places + k).load_index(), 1)

        def move(at: Memory, start: Any, stop: Any) -> None:
            window.flip((at + start).load_index(), -1)
            window.flip((at + stop).load_index(), 1)

        for_each_run(fill)
        with code.loop(0, tile.cells[axis]) as x:
            with code.loop(((x - 1) * stride).max(0), x * stride) as k:
                for_each_run(lambda start, stop: move(places + k * step, start, stop))
            cell = tile.cell({**row, axis: x})
            for which, result in enumerate(tile.results):
                (result + cell).store_scalar(answer(window.place_of(which, tile.rank(which, cell))))


class _Window:
    """For each rank that is followed: a word, and how many bits are set in the words before it."""

    def __init__(self, bits: Memory, ranks: int):
        self.bits, self.code = bits, bits.code
        zero = lambda: self.code.variable(self.code.int(0))
        self.cursors: list[tuple[Variable, Variable]] = [(zero(), zero()) for _ in range(ranks)]

    def flip(self, place: Int, change: int) -> None:
        code = self.code
        word = code.int(code.lshr(place.value, I64(6)))
        bit = code.shl(I64(1), (place & 63).value)
        (self.bits + word).store_scalar(code.xor((self.bits + word).load_scalar(), bit))
        for cursor, before in self.cursors:
            is_before = code.int(code.zext((word < cursor.get()).value, I64))
            before.set(before.get() + is_before * change)

    def place_of(self, which: int, rank: Int) -> Int:
        code, (cursor, before) = self.code, self.cursors[which]
        count = lambda: _count(code.int((self.bits + cursor.get()).load_scalar()))
        with code.forever() as leave_unless:
            leave_unless(before.get() > rank)
            cursor.set(cursor.get() - 1)
            before.set(before.get() - (found := count()))
            self._skip_if(found.equals(0), cursor, -1)
        with code.forever() as leave_unless:
            leave_unless(before.get() + (found := count()) <= rank)
            before.set(before.get() + found)
            cursor.set(cursor.get() + 1)
            self._skip_if(found.equals(0), cursor, 1)
        word = code.int((self.bits + cursor.get()).load_scalar())
        return cursor.get() * 64 + _nth_bit(word, rank - before.get())

    def _skip_if(self, is_empty: Int, cursor: Variable, way: int) -> None:
        """Between two kinds of value lie many empty words. Some bit is set beyond them."""
        code = self.code
        with code.when(is_empty), code.forever() as leave_unless:
            words = (self.bits + (cursor.get() - _SKIPPED_WORDS * (way < 0))).load(_SKIPPED_WORDS)
            leave_unless(~code.any(code.icmp_unsigned("!=", words, words.type(None))))
            cursor.set(cursor.get() + way * _SKIPPED_WORDS)


def _count(word: Int) -> Int:
    return word.code.int(word.code.intrinsic("ctpop", word.value))


def _nth_bit(word: Int, n: Int) -> Int:
    code = word.code
    # Before AVX-512, AMD's processors took hundreds of cycles over this instruction.
    if {"+avx512f", "+bmi2"} <= set(host.target().features.split(",")):
        bit = code.external("llvm.x86.bmi.pdep.64", I64, code.shl(I64(1), n.value), word)
        return code.int(code.intrinsic("cttz", bit, I1(0)))
    position = code.int(0)
    for half in 32, 16, 8, 4, 2, 1:
        lower = _count(code.int(code.lshr(word.value, position.value)) & (1 << half) - 1)
        position, n = (
            (position + half).where(lower <= n, position),
            (n - lower).where(lower <= n, n),
        )
    return position


def _sorted(
    size: Int, first: tuple[Memory, Memory], second: tuple[Memory, Memory], counts: Memory
) -> tuple[Memory, Memory]:
    """A radix sort of unsigned keys with a payload, which skips the bytes that all keys share."""
    code, width = size.code, first[0].dtype.itemsize
    wide = lambda keys, i: code.zext((keys + i).load_scalar(), I64)
    digit = lambda key, byte: code.int(code.lshr(key, code.int(byte * 8).value)) & (_DIGITS - 1)
    code.zero_bytes(counts.pointer, 4 * _DIGITS * width)
    with code.loop(0, size) as i:
        key = wide(first[0], i)
        for each in range(width):
            _add_one(counts + (digit(key, each) + each * _DIGITS))
    pointers = [code.variable(memory.pointer) for memory in (*first, *second)]
    current = lambda: [
        dataclasses.replace(memory, pointer=pointer.get())
        for memory, pointer in zip((*first, *second), pointers)
    ]
    with code.loop(0, width) as byte:
        keys, payload, new_keys, new_payload = current()
        starts = counts + byte * _DIGITS
        with code.when((starts + digit(wide(keys, 0), byte)).load_index() < size):
            total = code.variable(code.int(0))
            with code.loop(0, _DIGITS) as k:
                count = (starts + k).load_index()
                _store(starts + k, total.get())
                total.set(total.get() + count)
            with code.loop(0, size) as i:
                key, carried = (keys + i).load_scalar(), (payload + i).load_scalar()
                place = _add_one(starts + digit(code.zext(key, I64), byte))
                (new_keys + place).store_scalar(key)
                (new_payload + place).store_scalar(carried)
            for pointer, memory in zip(pointers, (new_keys, new_payload, keys, payload)):
                pointer.set(memory.pointer)
    keys, payload, *_ = current()
    return keys, payload


def _add_one(counter: Memory) -> Int:
    _store(counter, (count := counter.load_index()) + 1)
    return count


def _store(memory: Memory, number: Int) -> None:
    memory.store_scalar(memory.code.trunc(number.value, I32))
