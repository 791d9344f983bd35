"""Emits a scalar program as vector instructions, one program instance to a lane."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import movement
from jaxstencil._ir.emitter import Operation, SplitLoop, Walk
from jaxstencil._ir.program import ACTIVE, COMPARISONS, Counter, Node, count_operations, in_order
from jaxstencil.lowering.llvm.builder import Code, Int, Variable, scalar_type
from jaxstencil.lowering.llvm.memory import Memory

# LLVM's time grows faster than the size of a basic block. This many take several seconds.
_MOST_OPERATIONS = 24_000

# Operations that take the same time on any input, even what a finished lane goes on to compute.
STEADY = COMPARISONS | movement.names(
    "abs add and carried constant convert_element_type div max min mul neg not or select_n sqrt sub"
)

# A node's value in each of the vectors that are in flight.
Vectors = list[Any]


def check_size(outputs: Sequence[Node]) -> int:
    return count_operations(outputs, _MOST_OPERATIONS)


@dataclasses.dataclass(frozen=True)
class Site:
    """What a rule given to `register_op("llvm", ...)` gets, beside its vector operands."""

    builder: Code
    dtype: np.dtype
    operand_dtypes: tuple[np.dtype, ...]
    lanes: int

    def constant(self, value: Any, dtype: Any = None) -> Any:
        """A vector with `value` in every lane, of the result's dtype by default."""
        return self.builder.constant(value, self.dtype if dtype is None else dtype, self.lanes)

    def intrinsic(self, name: str, *operands: Any) -> Any:
        """Call `llvm.<name>`, whose result has the type of its first operand."""
        return self.builder.intrinsic(name, *operands)

    def inline(self, fun: Callable[..., Any], *operands: Any) -> Any:
        """Emit a JAX function of scalars."""
        scalarizer = Scalarizer.for_backend("llvm")
        inputs = [scalarizer.program.input(i, self._dtype_of(x, i)) for i, x in enumerate(operands)]
        result = scalarizer.function(fun, *inputs)
        return emit(
            self.builder, self.lanes, [result], lambda node: operands[node.params["label"]]
        )[0]

    def _dtype_of(self, vector: Any, place: int) -> np.dtype:
        """LLVM's integers have no sign. One is signed unless the operand in its place is not."""
        candidates = [*self.operand_dtypes[place : place + 1], *map(np.dtype, "?bhiqfd")]
        return next(dtype for dtype in candidates if scalar_type(dtype) == vector.type.element)

    def _checked(self, name: str, result: Any) -> Any:
        if getattr(result, "type", None) != ir.VectorType(scalar_type(self.dtype), self.lanes):
            raise TypeError(
                f"The 'llvm' rule for {name} returned {result!r}, where a vector "
                f"of {self.dtype} was expected."
            )
        return result


def emit(
    code: Code,
    lanes: int,
    outputs: Sequence[Node],
    load: Callable[[Node], Any],
    *,
    active: Any = None,
    known: Mapping[Node, Callable[[], Any]] | None = None,
    consume: Callable[[int, Any], None] | None = None,
    write: Callable[[Node, Any], None] | None = None,
    counts: dict[Counter, Int] | None = None,
    address: Callable[[Any], Memory] | None = None,
) -> list[Any]:
    """Vectors for `outputs`.

    `load(node)` gives an input, and `known[node]()` a node that was computed elsewhere. Both are
    called just before the first use. `active` masks the lanes that hold real work, by default all.
    `consume(i, vector)` is called as soon as output `i` is ready, so that it can free a register.
    `write(node, vector)` does a "write". `counts` is kept filled with the trip of each open fold.
    `address(label)` says where the array of a "look_up" begins.
    """
    counts = {} if counts is None else counts
    walk = _Emitter(
        code, lanes, [load], active, known or {}, outputs, write, counts, address
    ).walk()
    for index, node in enumerate(outputs):
        (vectors,) = walk.values([node])
        if consume is not None:
            consume(index, vectors[0])
    return [vectors[0] for vectors in walk.values(outputs)]


def emit_together(
    code: Code,
    lanes: int,
    outputs: Sequence[Node],
    loads: Sequence[Callable[[Node], Any]],
    *,
    known: Mapping[Node, Callable[[], Any]] | None = None,
    counts: dict[Counter, Int] | None = None,
    address: Callable[[Any], Memory] | None = None,
) -> list[list[Any]]:
    """For each output, a vector for each of `loads`.

    The vectors go round each loop together, so that one has work while another waits for a result.
    """
    counts = {} if counts is None else counts
    emitter = _Emitter(code, lanes, loads, None, known or {}, outputs, None, counts, address)
    return emitter.walk().values(outputs)


@dataclasses.dataclass(frozen=True)
class _Emitter:
    code: Code
    lanes: int
    loads: Sequence[Callable[[Node], Any]]
    active: Any
    known: Mapping[Node, Callable[[], Any]]
    outputs: Sequence[Node]
    store: Any
    counts: dict[Counter, Int]
    address: Any

    def walk(self) -> Walk:
        return Walk("llvm", self, self._given, self.known)

    def _given(self, node: Node) -> Vectors:
        if node in self.known:
            return [self.known[node]()] * len(self.loads)
        if node.params["label"] is not ACTIVE:
            return [load(node) for load in self.loads]
        return self.constant(np.True_) if self.active is None else [self.active] * len(self.loads)

    def constant(self, value: np.generic) -> Vectors:
        return [self.code.constant(value, value.dtype, self.lanes)] * len(self.loads)

    def apply(self, operation: Operation, operands: Sequence[Vectors]) -> Vectors:
        site = Site(self.code, operation.dtype, operation.operand_dtypes, self.lanes)
        results = (operation.rule(site, *(x[i] for x in operands)) for i in range(len(self.loads)))
        return [site._checked(operation.name, result) for result in results]

    def load(self, array: Any, index: Vectors) -> Vectors:
        table = self.address(array)
        return [table.gather(Int(self.code, x)) for x in index]

    def write(self, node: Node, value: Vectors) -> Vectors:
        return [self.store(node, *value)]

    def fold(self, counter: Counter, initial: Sequence[Vectors], step: Any) -> list[Vectors]:
        state = [list(map(self.code.variable, x)) for x in initial]
        with self.code.loop(0, counter.trips) as self.counts[counter]:
            for variables, new in zip(state, step(_read(state))):
                for variable, vector in zip(variables, new):
                    variable.set(vector)
        return _read(state) or [[]]

    def loop(self, loop: SplitLoop) -> list[Vectors]:
        code, frozen = self.code, self._frozen(loop)
        state = [list(map(code.variable, x)) for x in loop.initial]
        # State that runs on could pass the test again, so a lane remembers that it has left.
        flags = [_Flags(code, self.lanes, loop.dtypes) for _ in self.loads]
        cleared = lambda tests: [x.clear_unless(y[i] for y in tests) for i, x in enumerate(flags)]
        cleared(loop.fixed_tests())
        with code.forever() as leave_unless:
            running = cleared(loop.changing_tests(current := _read(state)))
            leave_unless(code.any(functools.reduce(code.or_, running)))
            for variables, old, new, is_frozen in zip(state, current, loop.step(), frozen):
                for variable, *choice in zip(variables, running, new, old):
                    variable.set(code.select(*choice) if is_frozen else choice[1])
        return _read(state)

    def _frozen(self, loop: SplitLoop) -> list[bool]:
        """Which state a lane keeps once it has left. Keeping it costs a select on every trip."""
        carried, _, test, following = loop.node.loop_parts()
        if any(node.op not in STEADY for node in in_order([test, *following], stop=loop.before)):
            return [True] * len(carried)
        return [(loop.node, index) in self._results for index in range(len(carried))]

    @functools.cached_property
    def _results(self) -> set[tuple[Node, int]]:
        return {(x.args[0], x.params["index"]) for x in in_order(self.outputs) if x.op == "result"}


class _Flags:
    """A flag for each lane. As bits, LLVM would pack and unpack them on every trip."""

    def __init__(self, code: Code, lanes: int, beside: Sequence[np.dtype]):
        dtype = f"i{max([4, *(each.itemsize for each in beside)])}"
        self._code, self._zero = code, code.constant(0, dtype, lanes)
        self._words = code.variable(code.constant(-1, dtype, lanes))

    def clear_unless(self, masks: Iterable[Any]) -> Any:
        """The flags that are left."""
        words = self._words.get()
        for mask in masks:
            words = self._code.and_(words, self._code.sext(mask, self._zero.type))
        self._words.set(words)
        return self._code.icmp_signed("<", words, self._zero)


def _read(state: Sequence[Sequence[Variable]]) -> list[list[Any]]:
    return [[variable.get() for variable in variables] for variables in state]
