"""Loads and stores."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxstencil.lowering.triton.source import Code, Value


def all_of(*conditions: Value | None) -> Value | None:
    """The conjunction of some conditions, where None is true."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


@dataclasses.dataclass(frozen=True)
class Memory:
    """A pointer, or a block of pointers, into a dense array. Adding to it counts elements."""

    pointer: Value
    dtype: np.dtype

    @classmethod
    def parameter(cls, code: Code, name: str, dtype: Any) -> Memory:
        return cls(Value(code, name, np.dtype(np.uintp)), np.dtype(dtype))

    def __add__(self, offset: Any) -> Memory:
        if not isinstance(offset, Value) and offset == 0:
            return self
        code = self.pointer.code
        return Memory(
            code.compute("{} + {}", self.pointer, code.index(offset), dtype=np.uintp), self.dtype
        )

    def load(self, mask: Value | None = None, otherwise: Any = 0) -> Value:
        code = self.pointer.code
        if mask is None:
            return code.assign(f"tl.load({self.pointer})", self.dtype, self.pointer.shape)
        pointer, mask, otherwise = _broadcast(self.pointer, mask, code.cast(otherwise, self.dtype))
        return code.assign(f"tl.load({pointer}, {mask}, {otherwise})", self.dtype, pointer.shape)

    def store(self, value: Any, mask: Value | None = None) -> None:
        self._write("tl.store({})", value, mask)

    def atomic_add(self, value: Any, mask: Value | None = None) -> None:
        """For 32 and 64 bits only. Floats are added in no fixed order, so sums vary by rounding."""
        self._write("tl.atomic_add({}, sem='relaxed')", value, mask)

    def _write(self, template: str, value: Any, mask: Value | None) -> None:
        code = self.pointer.code
        masks = [] if mask is None else [mask]
        arguments = _broadcast(self.pointer, code.cast(value, self.dtype), *masks)
        code.line(template.format(", ".join(map(str, arguments))))


def _broadcast(*values: Value) -> list[Value]:
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return [value.broadcast_to(shape) for value in values]
