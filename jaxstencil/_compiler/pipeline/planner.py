"""Walks back from a program's results, and decides where each value is computed.

A value is wanted by grids, or is *due* in memory before some turn, or both. It is computed in the
expressions that want it, or stored as a field, or written to memory by a grid, or left to XLA. What
it needs is then wanted, or due, in its turn. Nodes are built afterwards, going forward.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.lift.arithmetic import REDUCTIONS
from jaxstencil._compiler.lift.lifter import InMemory, Lifter
from jaxstencil._compiler.pipeline.axes import Axes
from jaxstencil._compiler.pipeline.costs import Costs, only_moves
from jaxstencil._compiler.pipeline.demand import Demand, Later
from jaxstencil._compiler.pipeline.fields import Feed, Grid, Phase
from jaxstencil._compiler.pipeline.wants import Cluster, Want, clusters
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.index import volume
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil._ir.pipeline import Field, Parameter, Planes, Reading, Source
from jaxstencil._ir.placement import backend_name
from jaxstencil._ir.program import Node, labels

# The turn before which a program's results are due.
END = -1
# Each stage widens the margins by which tiles overlap, which costs more on more axes.
_MOST_STAGES_ON_A_PLANE, _MOST_STAGES = 24, 12
# Starting on a row costs as much as moving this many of its cells.
_ROW_COST = 64
# The CPU's generator calls the C library for these, a lane at a time, where XLA has vector code.
_FASTER_ON_XLA = movement.names("acosh asinh atanh erf erfc lgamma nextafter")


@dataclasses.dataclass(frozen=True)
class Options:
    """An array gets no grid of its own if it is smaller than these, or has less work for a cell."""

    backend: str
    least_cells: int = 2
    least_row: int = 1
    least_work: float = 0
    may_decline: bool = False

    @property
    def generator(self) -> str:
        """Whose operations the stages are written in. An added back end gets them as JAX's."""
        name = self.backend.removesuffix("_interpreter")
        return name if self.backend in ("llvm", "triton", "triton_interpreter") else "xla"

    @classmethod
    def automatic(cls, backend: str) -> Options:
        """Where XLA is as fast, it is left to do the work."""
        return cls(backend, least_cells=4096, least_row=24, least_work=2, may_decline=True)


@dataclasses.dataclass(frozen=True)
class Plan:
    """XLA computes whatever the phases do not. `left` says why, unless it is small or trivial.

    It `has_neighbours` if most cells of some grid read several elements of one array.
    """

    phases: list[Phase]
    left: dict[Step, str]
    has_neighbours: bool


class Planner:
    def __init__(self, outputs: Sequence[Value], options: Options, known: Collection[Value] = ()):
        """`known` values are in memory already."""
        self.options, self.known = options, known
        self.values = graph.ancestors(outputs)
        self.lifter = Lifter(options.generator)
        self.program = self.lifter.program
        self.axes, self.costs = Axes(self.values), Costs(self.values)
        self.due = dict.fromkeys(outputs, END)
        self.demand = Demand(self.lifter, self.axes, self.due)
        self.left: dict[Step, str] = {}
        self._has_neighbours = False
        self._grids: list[Grid] = []
        self._builds: list[Callable[[], object]] = []
        self._last_builds: list[Callable[[], object]] = []

    def plan(self) -> Plan:
        self.walk()
        grids = sorted(self._grids, key=lambda grid: -grid.turn)
        least = max((step.largest_size for step in self.costs.obstacles), default=0) / 64
        left = {step: why for step, why in self.left.items() if why and step.largest_size > least}
        return Plan([grid.finish() for grid in grids if grid.readings], left, self._has_neighbours)

    def walk(self) -> None:
        for value in reversed(self.values):
            wants = self.demand.take(value)
            self._has_neighbours = self._has_neighbours or _reads_twice(wants)
            if wants or value in self.due:
                self.place(value, wants)
        for build in (*reversed(self._builds), *self._last_builds):
            build()

    def place(self, value: Value, wants: list[Want]) -> None:
        if value.step is None or value in self.known or not getattr(value.aval, "size", 0):
            return self.leave(value, wants)
        try:
            self.check(value.step)
            wants = self._lifted(value, value.step, wants)
        except Unsupported as declined:
            self.left.setdefault(value.step, str(declined))
            return self.leave(value, wants)
        self.load(value, wants)

    def check(self, step: Step) -> None:
        if reason := self.costs.obstacles[step]:
            raise Unsupported(reason)
        if self.options.may_decline and step.name in _FASTER_ON_XLA:
            raise Unsupported(f"XLA has faster code for `{step.name}`")
        if kernel_of(step) is not None:
            asked = backend_name(step.eqn.params["backend"])
            if asked not in ("auto", self.options.backend):
                raise Unsupported(f"a stencil asks for backend={asked!r}")

    def _lifted(self, value: Value, step: Step, wants: list[Want]) -> list[Want]:
        """Plans the value, and returns the wants that will find it in memory."""
        shape = value.aval.shape
        latest = max([self.due.get(value, END), *(want.grid.turn for want in wants)])
        if self.reduces_a_grid(step):
            if not self._is_large(step.inputs[0]):
                raise Unsupported("")
            self.reduce(value, self._grid(step.inputs[0].aval.shape, latest + 1))
            return wants
        is_inline = value not in self.due and not self._is_wasteful(value, wants)
        if (reason := self.attempt(value, wants) if is_inline else "") is None:
            return []
        if not self._deserves_a_grid(value, step):
            # What XLA computes is not computed again, or the two might not compare equal.
            if only_moves(step) and (reason := self.attempt(value, wants)) is None:
                self.leave(value, [])
                return []
            raise Unsupported(reason)
        first = [want for want in wants if want.grid.turn == latest]
        if first and self.due.get(value, END) < latest and self._can_keep(value, first):
            self.write(value, first[0].grid, first)
            return [want for want in wants if want.grid.turn < latest]
        self.write(value, self._grid(shape, latest + 1), [])
        return wants

    def reduces_a_grid(self, step: Step) -> bool:
        dims = self.axes.grid_dims(step.inputs[0].aval.shape) if step.name in REDUCTIONS else ()
        return any(dim in step.eqn.params["axes"] for dim in dims)

    def _is_wasteful(self, value: Value, wants: Sequence[Want]) -> bool:
        shape = value.aval.shape
        if any(map(_is_too_deep, wants)) and value.step and not only_moves(value.step):
            return True
        planes = value.aval.size // math.prod(self.axes.extent(shape))
        return self.costs.is_worth_writing(value, clusters(wants, shape), planes)

    def _is_large(self, value: Value) -> bool:
        extent = self.axes.extent(value.aval.shape)
        return (
            math.prod(extent) >= self.options.least_cells and extent[-1] >= self.options.least_row
        )

    def _deserves_a_grid(self, value: Value, step: Step) -> bool:
        if step.name == "transpose":
            permutation = step.eqn.params["permutation"]
            order = [permutation[dim] for dim in self.axes.grid_dims(value.aval.shape)]
            if order != sorted(order):
                return False  # On its grid, every array before it would be read across its rows.
        elif step.name in ("broadcast_in_dim", "reshape", "squeeze", *movement.UNCHANGED):
            return False
        if not self._is_large(value):
            return False
        work, row = self.costs.work[value], self.axes.extent(value.aval.shape)[-1]
        return work >= self.options.least_work * max(1, _ROW_COST / row)

    def _grid(self, shape: tuple[int, ...], turn: int) -> Grid:
        for grid in self._grids:
            if grid.turn == turn and self.axes.fits(shape, grid.shape):
                return grid
        if max(size := self.axes.grid_for(shape)) >= 2**30:
            raise Unsupported("an axis has more than 2**30 cells")
        self._grids.append(Grid(self.program, size, turn))
        return self._grids[-1]

    def _can_keep(self, value: Value, wants: Sequence[Want]) -> bool:
        """Whether the grid that these are on can serve them from the planes that it writes."""
        grid, shape = wants[0].grid, value.aval.shape
        is_apart = any(x.grid is not grid or _is_too_deep(x) for x in wants)
        if is_apart or not self.axes.fits(shape, grid.shape):
            return False
        kept = self.planes(value, grid)
        return len(clusters([*kept, *wants], shape)) == len(kept)

    def planes(self, value: Value, grid: Grid) -> list[Want]:
        box, planes = self.axes.planes(value.aval.shape, grid.shape)
        return [Want(grid, indices, box, is_kept=True) for indices in planes]

    def held(self, value: Value, kept: Sequence[Want]) -> Planes:
        """The fields of some wants from `planes`, which are filled in once there are nodes."""
        grid, aval = kept[0].grid, value.aval
        array = Planes(aval.shape, aval.dtype, self.axes.planes(aval.shape, grid.shape)[0], {})
        # Planes that are interleaved in memory are written together, so one stage must make them.
        is_interleaved = math.prod(aval.shape[self.axes.grid_dims(aval.shape)[-1] + 1 :]) > 1
        hold = grid.computed if is_interleaved else grid.holding
        fields = lambda: {want.indices: hold(want.node, array.box) for want in kept}
        self._last_builds.append(lambda: array.fields.update(fields()))
        return array

    def keep(self, value: Value, grid: Grid) -> Planes:
        """Want all of a value that is yet to be placed."""
        return self.held(value, [self.demand.add(value, x) for x in self.planes(value, grid)])

    def write(self, value: Value, grid: Grid, wants: Sequence[Want]) -> None:
        self.compute(value, [*(kept := self.planes(value, grid)), *wants])
        grid.readings[value] = Reading(self.held(value, kept))

    def reduce(self, value: Value, grid: Grid) -> None:
        assert value.step is not None
        op, axes = REDUCTIONS[value.step.name], value.step.eqn.params["axes"]
        grid.readings[value] = Reading(self.keep(value.step.inputs[0], grid), op=op, axes=axes)

    def leave(self, value: Value, wants: Sequence[Want]) -> None:
        """XLA computes it, before the grids that want it."""
        self.load(value, wants)
        turn = max([self.due.get(value, END), *(want.grid.turn for want in wants)])
        for x in value.step.inputs if value.step and value not in self.known else ():
            self.due[x] = max(self.due.get(x, END), turn)

    def check_tables(self, tables: Sequence[Value]) -> None:
        """Decline unless these can be in memory before the grid runs."""

    def is_timed(self, value: Value) -> bool:
        return False

    def load(self, value: Value, wants: Sequence[Want]) -> None:
        for cluster in clusters(wants, getattr(value.aval, "shape", ())):
            grid, shape, dtype = cluster.grid, value.aval.shape, value.aval.dtype
            operand = grid.operand(Feed((value,)), shape, timed=self.is_timed(value))
            if any(index.axis is not None for index in cluster.indices):
                serve(cluster, grid.loaded(operand, cluster.indices, cluster.box, dtype))
                continue
            element = np.ravel_multi_index([index.offset for index in cluster.indices], shape)
            for want, _ in cluster.members:
                want.node = self.program.input(Parameter(operand, int(element)), dtype)

    def attempt(self, value: Value, wants: Sequence[Want]) -> str | None:
        """`compute`, which gives its reason where it would raise."""
        try:
            self.compute(value, wants)
        except Unsupported as declined:
            return str(declined)
        return None

    def compute(self, value: Value, wants: Sequence[Want]) -> None:
        """Plan every want, or decline and plan none."""
        found = clusters(wants, value.aval.shape)
        levels = {x: x.level for x in found if self.costs.is_worth_storing(value, x)}
        # Planes share most of their work, so a stage that makes some of them makes the others too.
        for other in [x for x in levels if value.step and not only_moves(value.step)]:
            alike = (x for x in found if x.grid is other.grid and x.box == other.box)
            levels |= {x: other.level for x in alike if x not in levels and x.level < other.level}
        stored = {x: self.lifter.element(value, x.indices) for x in levels}
        members = (want for x in found if x not in levels for want, _ in x.members)
        inline = [(want, self.lifter.element(value, want.indices)) for want in members]
        if value.step and value.step.name in ("gather", "stencil"):
            read = labels([*stored.values(), *(node for _, node in inline)])
            self.check_tables(
                [x for each in read if isinstance(each, InMemory) for x in each.values]
            )
        for cluster, node in stored.items():
            self.store(cluster, node, levels[cluster])
        for want, node in inline:
            built = self.demand.resolved(node, want.grid, want.box, want.levels)
            self._builds.append(functools.partial(_set_node, want, built))

    def store(
        self, cluster: Cluster, node: Node, level: int, sources: Sequence[Source] = ()
    ) -> None:
        built = self.demand.resolved(node, cluster.grid, cluster.box, frozenset({level}))

        def build() -> None:
            field = cluster.grid.computed(built(), cluster.box, level)
            field.sources += sources
            serve(cluster, field)

        self._builds.append(build)


def _is_too_deep(want: Want) -> bool:
    most = _MOST_STAGES if len(want.grid.shape) > 2 else _MOST_STAGES_ON_A_PLANE
    return max(want.levels) >= most


def _reads_twice(wants: Sequence[Want]) -> bool:
    wide = (x for x in wants if 3 * volume(x.box) > 2 * math.prod(x.grid.shape) and not x.is_kept)
    read = {(x.grid, x.indices) for x in wide if any(i.axis is not None for i in x.indices)}
    return len(read) > len({grid for grid, _ in read})


def serve(cluster: Cluster, field: Field) -> None:
    for want, offsets in cluster.members:
        want.node = cluster.grid.at(field, offsets)


def _set_node(want: Want, built: Later) -> None:
    want.node = built()
