"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterable, Iterator

import llvmlite.binding as llvm
import numpy as np

CACHE_LINE = 64


@dataclasses.dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bits: int

    def lanes(self, dtypes: Iterable[np.dtype], least_bytes: int = 4) -> int:
        """As many as fill a register with the widest of these types, or with values that wide."""
        return self.vector_bits // (8 * max([least_bytes, *(dtype.itemsize for dtype in dtypes)]))


_override: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def target() -> Target:
    return _override.get() or _this_machine()


@contextlib.contextmanager
def generating_for(other: Target) -> Iterator[None]:
    """Generate code for an older processor, which is how narrower vectors are tested."""
    token = _override.set(other)
    try:
        yield
    finally:
        _override.reset(token)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_bytes(level: int) -> int:
    """A core's own data cache at level 1 or 2. At 3, what these cores can count on keeping.

    A virtual machine is told the size of a cache that it shares with others.
    """
    size = _reported_bytes(level)
    return size if level < 3 else min(size, max(16, 2 * cores()) << 20)


@functools.cache
def _reported_bytes(level: int) -> int:
    """For the first core, or a cautious guess."""
    for entry in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            found, kind, size = (
                (entry / name).read_text().strip() for name in ("level", "type", "size")
            )
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * 1024
    return {1: 32, 2: 512, 3: 8192}[level] * 1024


@functools.cache
def _this_machine() -> Target:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return Target(llvm.get_host_cpu_name(), "", 128)
    bits = 512 if features.get("avx512f") else 256 if features.get("avx2") else 128
    return Target(llvm.get_host_cpu_name(), features.flatten(), bits)
