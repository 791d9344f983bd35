"""How a pipeline runs on the CPU, as plain data."""

from __future__ import annotations

import dataclasses
import math

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.pipeline import Reading
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.wavefront.layout import Layout
from jaxstencil.lowering.llvm.wavefront.stage import Stage


@dataclasses.dataclass(frozen=True)
class Schedule:
    """At most `length` steps, if that is known.

    Each of the `chains` numbers some arrays of the state, of which a pass makes the first, and the
    others are the same array at earlier passes. If a pass takes one step, the pipeline has no state
    of its own, and these are as in `OneStep`.
    """

    layout: Layout
    stages: list[Stage]
    chains: list[list[int]]
    length: int | None

    @property
    def tabled(self) -> list[Reading]:
        """The readings that have a row for each step."""
        pipeline = self.layout.geometry.pipeline
        return pipeline.readings[: len(pipeline.readings) + len(pipeline.state) - len(self.chains)]

    def is_in_place(self, chain: list[int]) -> bool:
        """Whether each pass writes over the chain's oldest array."""
        pipeline = self.layout.geometry.pipeline
        if pipeline.state:
            return False
        oldest = chain[-1] - sum(map(len, self.chains))
        old = [x for x in pipeline.loaded if x.operand and x.operand.index == oldest]
        new = pipeline.readings[len(self.tabled) + self.chains.index(chain)].array.fields
        return self.layout.can_overwrite(old, new.values())

    @property
    def overwriting(self) -> list[int]:
        """The numbers of the readings that are stored where the pass has just loaded from."""
        return [k for k, x in enumerate(self.chains, len(self.tabled)) if self.is_in_place(x)]

    @property
    def spared(self) -> list[list[int]]:
        """The chains that need one more array than their results."""
        passes = math.inf if self.length is None else ceil_div(self.length, self.layout.depth)
        return [x for x in self.chains if passes > len(x) and not self.is_in_place(x)]

    @property
    def array_bytes(self) -> int:
        """What a pass touches."""
        carried, fixed, read, written = self.layout.geometry.bytes_per_cell
        per_cell = 2 * carried + fixed + (read + written) * self.layout.depth
        return per_cell * math.prod(self.layout.geometry.shape)

    @property
    def fetches(self) -> bool:
        """Rings that are far from the core already use all the requests that it can have open."""
        is_near = self.layout.scratch_bytes <= host.cache_bytes(2)
        return is_near and self.array_bytes > host.cache_bytes(2) * host.cores()

    def __str__(self) -> str:
        depth = self.layout.depth
        steps = f"{depth} step{'s' * (depth > 1)} per pass" if self.chains else "a pass"
        return f"{steps}, of {self.layout}"
