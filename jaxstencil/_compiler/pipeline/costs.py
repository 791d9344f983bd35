"""The one cost model: whether a value is computed where it is used, stored, or written to memory.

Costs count operations for each element, from the program's arrays on. They count shared work
again, which errs towards storing.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from jaxstencil._compiler.lift.arithmetic import REDUCTIONS
from jaxstencil._compiler.lift.indexed import UPDATES
from jaxstencil._compiler.lift.lifter import obstacle
from jaxstencil._compiler.lift.windows import taps
from jaxstencil._compiler.pipeline.points import parts_of_write
from jaxstencil._compiler.pipeline.wants import Cluster
from jaxstencil._ir import movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import volume
from jaxstencil._ir.kernel_view import kernel_of

JOINS = movement.names("concatenate pad stack tile")
_PICKS = movement.names("dynamic_slice gather iota") | movement.UNCHANGED
_CHEAP = movement.names(
    """abs add add_any and convert_element_type eq ge gt integer_pow jaxstencil_from_f16
    jaxstencil_to_f16 le lt max min mul ne neg not or select_n square sub xor"""
)
_DEAR = {"erf_inv": 50, "threefry2x32": 80}
_COSTLY, _MOST = 8, 128
# What it costs to store a field in cache and read it back, and to do so through memory.
_STORE, _MEMORY = 4, 16
# Copies that only serve a border cost nothing to run, but this much code is too much to repeat.
_MOST_REPEATED = 96
_MOST_COPIES = 4


def only_moves(step: Step) -> bool:
    if step.name == "convert_element_type":
        return step.avals[0].dtype == step.inputs[0].aval.dtype
    return step.name in _PICKS or movement.is_move(step.name)


def is_cheap_to_repeat(step: Step) -> bool:
    """At every step of a loop, beside what a second copy of a coefficient would cost to read."""
    arrays = {x for x in step.inputs if getattr(x.aval, "size", 0) > 1}
    is_cheap = step.name in _CHEAP and len(arrays) == 1 and step.eqn.params.get("y", 2) > 0
    return not obstacle(step) and (is_cheap or only_moves(step) or step.name in UPDATES)


class Costs:
    """`code[value]` has all that an element may need, and `work[value]` what the average does."""

    def __init__(self, values: Sequence[Value]):
        self.obstacles = {s: obstacle(s) for s in {value.step for value in values} if s}
        self.code: dict[Value, float] = collections.defaultdict(float)
        self.work: dict[Value, float] = collections.defaultdict(float)
        for value in values:
            if value.step is not None and not self.obstacles[value.step] and value.aval.size > 1:
                self._count(value, value.step)

    def _count(self, value: Value, step: Step) -> None:
        share = lambda x: min(x.aval.size / value.aval.size, 1)
        code, work = [self.code[x] for x in step.inputs], [self.work[x] for x in step.inputs]
        work = [each * share(x) for each, x in zip(work, step.inputs)]
        if only_moves(step):
            own = float(step.name in JOINS)
            totals = own + max(code, default=0), own + sum(work)
        elif step.name in UPDATES:
            written = parts_of_write(step)[1]
            totals = 1 + sum(code), share(written) + sum(work)
        else:
            own = _operations(step, value)
            totals = own + sum(code), own + sum(work)
        self.code[value], self.work[value] = (min(total, _MOST) for total in totals)

    def is_worth_storing(self, value: Value, cluster: Cluster) -> bool:
        """Whether a stage should keep it in cache for later ones."""
        assert value.step is not None
        cells, cost = volume(cluster.box), self.code[value]
        if 8 * cells < math.prod(cluster.grid.shape):
            return False
        uses = {(x.indices, level): x for x, _ in cluster.members[::-1] for level in x.levels}
        wide = [x for x in uses.values() if 2 * volume(x.box) > cells]
        if len(wide) > 1 and any(x.is_kept for x in wide):
            return True
        if only_moves(value.step):
            return value.step.name in JOINS and len(wide) > 1 and cost > _STORE
        return (len(wide) - 1) * cost > _STORE or (len(uses) - 1) * cost > _MOST_REPEATED

    def is_worth_writing(self, value: Value, clusters: Sequence[Cluster], planes: int) -> bool:
        """Whether computing it once, into memory, beats computing it for each cluster."""
        assert value.step is not None
        if only_moves(value.step):
            return False
        repeats = sum(volume(cluster.box) for cluster in clusters) / value.aval.size - 1
        is_bloated = len(clusters) > _MOST_COPIES * planes and self.code[value] >= _MOST
        return is_bloated or repeats * max(self.code[value], 1) > _MEMORY


def _operations(step: Step, value: Value) -> float:
    if (kernel := kernel_of(step)) is not None:
        return taps(step) + len(kernel.reads)
    if step.name in _DEAR:
        return _DEAR[step.name]
    if step.name == "dot_general":
        summed = step.eqn.params["dimension_numbers"][0][0]
        return 2 * math.prod(step.inputs[0].aval.shape[axis] for axis in summed)
    if step.name in REDUCTIONS:
        return step.inputs[0].aval.size / value.aval.size
    return 1 if step.name in _CHEAP else max(taps(step), _COSTLY)
