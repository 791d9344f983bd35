"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import pathlib
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

import llvmlite.binding as llvm
import numpy as np

CACHE_LINE = 64
_CAUTIOUS_BYTES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}


@dataclasses.dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bits: int

    @property
    def has_near_last_cache(self) -> bool:
        """Zen gives each few cores a last cache of their own, almost as fast as the second."""
        return self.cpu.startswith("znver")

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

    A virtual machine is told the size of a cache that it shares with others, which on Zen are few.
    """
    size = _reported_bytes().get(level) or _CAUTIOUS_BYTES[level]
    is_own = level < 3 or target().has_near_last_cache
    return size if is_own else min(size, max(16, 2 * cores()) << 20)


@functools.cache
def _reported_bytes() -> dict[int, int]:
    """By level, for those that the system tells of."""
    with contextlib.suppress(OSError, ValueError):
        return _on_macos() if sys.platform == "darwin" else _on_linux()
    return {}


def _on_linux() -> dict[int, int]:
    """For the first core. Some ARM machines list a cache without its size."""
    read = lambda size, name: size.with_name(name).read_text().strip()
    return {
        int(read(size, "level")): int(read(size, "size").removesuffix("K")) << 10
        for size in pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if read(size, "type") != "Instruction"
    }


def _on_macos() -> dict[int, int]:
    """The plain names are for the slowest cores. Apple's share their L2, and report no L3."""
    report = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
    facts = {name: int(n) for name, n in re.findall(r"^hw\.(\S+): (\d+)$", report, re.MULTILINE)}
    fact = lambda name: facts.get(f"perflevel0.{name}", facts.get(name, 0))
    last = fact("l3cachesize")
    sharers = 1 if last else max(1, fact("cpusperl2"))
    return {
        1: fact("l1dcachesize"),
        2: fact("l2cachesize") // sharers,
        3: last or fact("l2cachesize"),
    }


@functools.cache
def _this_machine() -> Target:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return Target(llvm.get_host_cpu_name(), "", 128)
    bits = 512 if features.get("avx512f") else 256 if features.get("avx2") else 128
    return Target(llvm.get_host_cpu_name(), features.flatten(), bits)
