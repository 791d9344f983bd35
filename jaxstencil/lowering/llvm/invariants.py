"""Values that are the same in every lane and at every cell, computed once per task."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxstencil._base.sizes import ceil_div
from jaxstencil._ir.program import ACTIVE, Node, in_order
from jaxstencil.lowering.llvm.builder import I32
from jaxstencil.lowering.llvm.emit import emit
from jaxstencil.lowering.llvm.memory import Memory

# More than this would be spilled as whole vectors, so they are kept in memory as scalars.
_MOST_IN_REGISTERS = 16
_IN_PLACE = ("carried", "fold", "loop", "write")


@dataclasses.dataclass(frozen=True)
class Invariants:
    nodes: list[Node]

    @classmethod
    def of(cls, outputs: Sequence[Node], is_shared: Callable[[Any], bool]) -> Invariants:
        """The last nodes that depend only on inputs whose labels are shared."""
        shared: set[Node] = set()
        needed = list(outputs)
        for node in in_order(outputs):
            if node.op == "input":
                label = node.params["label"]
                is_invariant = label is not ACTIVE and not node.loops and is_shared(label)
            else:
                is_invariant = node.op not in _IN_PLACE and shared.issuperset(node.args)
            if is_invariant:
                shared.add(node)
            else:
                needed += node.args
        return cls(
            [node for node in dict.fromkeys(needed) if node in shared and node.op != "constant"]
        )

    @property
    def scratch_bytes(self) -> int:
        return ceil_div(len(self.nodes), 8) * 64

    def emit(
        self, scratch: Memory, lanes: int, address: Callable[[Any], Memory]
    ) -> dict[Node, Callable[[], Any]]:
        self.store(scratch, address)
        return self.loads(scratch, lanes)

    def store(self, scratch: Memory, address: Callable[[Any], Memory]) -> None:
        """Compute them into `scratch`, from the inputs at `address(label)`."""
        code, slots = scratch.code, self._slots(scratch)
        emit(
            code,
            1,
            self.nodes,
            lambda node: address(node.params["label"]).load(1),
            consume=lambda i, value: slots[i].store_scalar(code.extract_element(value, I32(0))),
            address=address,
        )

    def loads(self, scratch: Memory, lanes: int) -> dict[Node, Callable[[], Any]]:
        """What `emit` takes as `known`, once they are stored."""
        loads = {
            node: functools.partial(slot.load, lanes, step=0)
            for node, slot in zip(self.nodes, self._slots(scratch))
        }
        if len(loads) > _MOST_IN_REGISTERS:
            return dict(loads)
        return {
            node: functools.partial(lambda vector: vector, load()) for node, load in loads.items()
        }

    def _slots(self, scratch: Memory) -> list[Memory]:
        return [(scratch + 8 * i).viewed_as(node.dtype) for i, node in enumerate(self.nodes)]
