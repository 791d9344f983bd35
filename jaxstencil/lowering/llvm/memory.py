"""Loads and stores of vectors. A lane that is masked off touches no memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxstencil.lowering.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Int,
    scalar_type,
    stored_type,
    type_suffix,
)

# Up to this step between lanes, loading every element and shuffling beats a gather.
_WIDEST_SHUFFLED = 4


@dataclasses.dataclass(frozen=True)
class Memory:
    """A pointer to elements of one dtype. `memory + n` points n elements further on."""

    code: Code
    pointer: Any
    dtype: np.dtype

    def __add__(self, offset: Int | int) -> Memory:
        if isinstance(offset, int) and offset == 0:
            return self
        return Memory(self.code, self._address(self.code.int(offset)), self.dtype)

    def viewed_as(self, dtype: Any) -> Memory:
        return Memory(self.code, self.pointer, np.dtype(dtype))

    def load_scalar(self) -> Any:
        value = self.code.load(self.pointer, typ=stored_type(self.dtype), align=self.dtype.itemsize)
        return self._from_stored(value)

    def load_index(self) -> Int:
        """A signed integer of any width."""
        return self.code.int(self.code.sext(self.load_scalar(), I64))

    def store_scalar(self, value: Any) -> None:
        self.code.store(self._to_stored(value), self.pointer, align=self.dtype.itemsize)

    def load(
        self,
        lanes: int,
        mask: Int | None = None,
        step: int = 1,
        otherwise: Any = None,
        *,
        widest_shuffled: int = _WIDEST_SHUFFLED,
    ) -> Any:
        """Lane i gets element `i * step`. Lanes that are masked off get `otherwise`, or zero."""
        code = self.code
        if step == 0 and mask is None:
            return code.splat(self.load_scalar(), lanes)
        if step == -1 and mask is None:
            backwards = (self + (1 - lanes)).load(lanes)
            return code.shuffle(backwards, backwards, range(lanes)[::-1])
        if 1 < step <= widest_shuffled and mask is None:
            # Two overlapping halves cover the elements without reading past the last one.
            half = lanes * step // 2
            rest = (lanes - 1) * step + 1 - half
            picks = [i if i < half else i - rest + half for i in range(0, lanes * step, step)]
            return code.shuffle(self.load(half), (self + rest).load(half), picks)
        if step != 1:
            return self.gather(code.lane_numbers(lanes) * step, mask, otherwise)
        kind = ir.VectorType(stored_type(self.dtype), lanes)
        if mask is None:
            return self._from_stored(code.load(self.pointer, typ=kind, align=self.dtype.itemsize))
        return self._masked_load("load", self.pointer, kind, mask, otherwise)

    def store(self, value: Any, mask: Int | None = None, step: int = 1) -> None:
        if step != 1:
            self.scatter(value, self.code.lane_numbers(value.type.count) * step, mask)
        elif mask is None:
            self.code.store(self._to_stored(value), self.pointer, align=self.dtype.itemsize)
        else:
            self._masked_store("store", self.pointer, value, mask)

    def gather(self, offsets: Int, mask: Int | None = None, otherwise: Any = None) -> Any:
        kind = ir.VectorType(stored_type(self.dtype), offsets.value.type.count)
        return self._masked_load("gather", self._address(offsets), kind, mask, otherwise)

    def scatter(self, value: Any, offsets: Int, mask: Int | None = None) -> None:
        self._masked_store("scatter", self._address(offsets), value, mask)

    def prefetch(self, *, for_writing: bool = False, level: int = 2) -> None:
        """A hint, which is harmless at any address."""
        self.code.external(
            "llvm.prefetch.p0", VOID, self.pointer, I32(int(for_writing)), I32(4 - level), I32(1)
        )

    def combined(self, op: str, x: Any, y: Any) -> Any:
        """The "add" or "sub" of two values of this dtype. Bools add by `or`."""
        instruction = {"f": "f" + op, "b": "or_"}.get(self.dtype.kind, op)
        return getattr(self.code, instruction)(x, y)

    def add_lanes(self, vector: Any) -> None:
        """Add every lane of a vector to the one element here."""
        total = self.code.fold_lanes(lambda x, y: self.combined("add", x, y), vector)
        self.store(self.combined("add", self.load(1), total))

    def _address(self, offset: Int) -> Any:
        address = self.code.gep(self.pointer, [offset.value], source_etype=stored_type(self.dtype))
        if isinstance(offset.value.type, ir.VectorType):
            address.type = ir.VectorType(POINTER, offset.value.type.count)
        return address

    def _masked_load(
        self, how: str, address: Any, kind: Any, mask: Int | None, otherwise: Any
    ) -> Any:
        fill = kind(None) if otherwise is None else self._to_stored(otherwise)
        name = f"llvm.masked.{how}.{type_suffix(kind)}.{type_suffix(address.type)}"
        value = self.code.external(name, kind, address, self._mask(mask, kind.count), fill)
        return self._from_stored(self._aligned(value, 0))

    def _masked_store(self, how: str, address: Any, value: Any, mask: Int | None) -> None:
        value = self._to_stored(value)
        name = f"llvm.masked.{how}.{type_suffix(value.type)}.{type_suffix(address.type)}"
        self._aligned(
            self.code.external(name, VOID, value, address, self._mask(mask, value.type.count)), 1
        )

    def _aligned(self, call: Any, argument: int) -> Any:
        call.arg_attributes[argument] = ir.ArgumentAttributes()
        call.arg_attributes[argument].align = self.dtype.itemsize
        return call

    def _mask(self, mask: Int | None, lanes: int) -> Any:
        if mask is None:
            return self.code.filled(ir.VectorType(I1, lanes), 1)
        is_vector = isinstance(mask.value.type, ir.VectorType)
        return mask.value if is_vector else self.code.splat(mask.value, lanes)

    def _from_stored(self, value: Any) -> Any:
        if scalar_type(self.dtype) != I1:
            return value
        return self.code.icmp_unsigned("!=", value, value.type(None))

    def _to_stored(self, value: Any) -> Any:
        if scalar_type(self.dtype) != I1:
            return value
        is_vector = isinstance(value.type, ir.VectorType)
        return self.code.zext(value, ir.VectorType(I8, value.type.count) if is_vector else I8)


def store_interleaved(target: Memory, vectors: Sequence[Any], mask: Int | None = None) -> None:
    code, lanes = target.code, vectors[0].type.count
    joined = list(vectors)
    while len(joined) > 1:
        pairs = zip(joined[::2], [*joined[1::2], joined[-1]])
        joined = [code.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
    places = [(lane, k) for lane in range(lanes) for k in range(len(vectors))]
    if mask is not None:
        mask = Int(code, code.shuffle(mask.value, mask.value, [lane for lane, _ in places]))
    target.store(code.shuffle(joined[0], joined[0], [k * lanes + lane for lane, k in places]), mask)


def call_as_function(code: Code, emit: Callable[..., None], *arguments: Any) -> None:
    """`emit(code, *arguments)`, for pytrees of `Int` and `Memory`, in a function of its own.

    LLVM merges those that are equal, and inlines one that is called once.
    """
    leaves, tree = jax.tree.flatten(arguments)
    values = [x.pointer if isinstance(x, Memory) else x.value for x in leaves]
    name = code.module.get_unique_name("part")
    body = Code.define(code.module, name, VOID, [value.type for value in values])
    body.function.linkage = "internal"
    given = [
        Memory(body, value, x.dtype) if isinstance(x, Memory) else Int(body, value)
        for x, value in zip(leaves, body.function.args)
    ]
    emit(body, *jax.tree.unflatten(tree, given))
    body.ret_void()
    code.call(body.function, values)
