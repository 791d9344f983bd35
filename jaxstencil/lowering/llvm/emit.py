"""Emits a scalar program as vector instructions, one program instance to a lane."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import movement, tables
from jaxstencil._ir.program import (
    ACTIVE,
    COMPARISONS,
    Counter,
    Node,
    count_operations,
    in_order,
    in_scope,
)
from jaxstencil.lowering.llvm.builder import Code, Int, Variable, scalar_type
from jaxstencil.lowering.llvm.memory import Memory

# LLVM's time grows faster than the size of a basic block. This many take several seconds.
_MOST_OPERATIONS = 24_000

# Operations that take the same time on any input, even what a finished lane goes on to compute.
STEADY = COMPARISONS | movement.names(
    "abs add and carried constant convert_element_type div max min mul neg not or select_n sqrt sub"
)

# A node's value in each of the vectors that are in flight.
_Values = dict[Node, list[Any]]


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
                f"The 'llvm' rule for {name.partition('#')[0]} returned {result!r}, where a vector "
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
    emitter = _Emitter(code, lanes, [load], active, known or {}, outputs, write, counts, address)
    values: _Values = {}
    for index, node in enumerate(outputs):
        emitter.run([node], values, frozenset())
        if consume is not None:
            consume(index, values[node][0])
    return [values[node][0] for node in outputs]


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
    values: _Values = {}
    counts = {} if counts is None else counts
    emitter = _Emitter(code, lanes, loads, None, known or {}, outputs, None, counts, address)
    emitter.run(outputs, values, frozenset())
    return [values[node] for node in outputs]


@dataclasses.dataclass(frozen=True)
class _Emitter:
    code: Code
    lanes: int
    loads: Sequence[Callable[[Node], Any]]
    active: Any
    known: Mapping[Node, Callable[[], Any]]
    outputs: Sequence[Node]
    write: Any = None
    counts: dict[Counter, Int] = dataclasses.field(default_factory=dict)
    address: Any = None

    def run(self, outputs: Sequence[Node], values: _Values, loops: frozenset[object]) -> None:
        ops, count = tables.OPS["llvm"], len(self.loads)
        for node in in_scope(outputs, values, loops, leaves=self.known):
            if node in self.known:
                values[node] = [self.known[node]()] * count
            elif node.op == "constant":
                values[node] = [self.code.constant(node.constant, node.dtype, self.lanes)] * count
            elif node.op == "input":
                values[node] = self._input(node)
            elif node.op == "loop":
                values[node] = self._loop(node, values, loops)
            elif node.op == "fold":
                values[node] = self._fold(node, values, loops)
            elif node.op == "write":
                values[node] = [self.write(node, *values[node.args[0]])]
            elif node.op == "look_up":
                table = self.address(node.args[0].params["label"])
                values[node] = [table.gather(Int(self.code, x)) for x in values[node.args[1]]]
            elif node.op == "result":
                values[node] = values[node.args[0]][node.params["index"]]
            else:
                site = Site(
                    self.code, node.dtype, tuple(arg.dtype for arg in node.args), self.lanes
                )
                rule = functools.partial(ops[node.op], site, **node.params)
                values[node] = [
                    site._checked(node.op, rule(*(values[arg][i] for arg in node.args)))
                    for i in range(count)
                ]

    def _input(self, node: Node) -> list[Any]:
        if node.params["label"] is not ACTIVE:
            return [load(node) for load in self.loads]
        active = self.code.constant(True, bool, self.lanes) if self.active is None else self.active
        return [active] * len(self.loads)

    def _fold(self, node: Node, values: _Values, loops: frozenset[object]) -> list[Any]:
        carried, counter, inner = node.params["carried"], node.params["loop"], dict(values)
        state = [list(map(self.code.variable, values[x])) for x in node.args[: len(carried)]]
        following = node.args[len(carried) :]
        with self.code.loop(0, counter.trips) as self.counts[counter]:
            inner.update(zip(carried, _read(state)))
            self.run(following, inner, loops | {counter})
            for variables, new in zip(state, following):
                for variable, vector in zip(variables, inner[new]):
                    variable.set(vector)
        return _read(state) or [[]]

    def _loop(self, node: Node, values: _Values, loops: frozenset[object]) -> list[Any]:
        code = self.code
        carried, initial, test, following = node.loop_parts()
        state = [list(map(code.variable, values[x])) for x in initial]
        inner, loops = dict(values), loops | {node.params["loop"]}
        frozen = self._frozen(node, values)
        # State that runs on could pass the test again, so a lane remembers that it has left.
        running = [_Flags(code, self.lanes, carried) for _ in self.loads]
        conditions = _conjuncts(test)
        changing = [x for x in conditions if x not in values]
        for i, flags in enumerate(running):
            flags.clear_unless(values[x][i] for x in conditions if x in values)
        with code.forever() as leave_unless:
            inner.update(zip(carried, _read(state)))
            self.run(changing, inner, loops)
            inner[test] = [
                flags.clear_unless(inner[x][i] for x in changing) for i, flags in enumerate(running)
            ]
            leave_unless(code.any(functools.reduce(code.or_, inner[test])))
            self.run(following, inner, loops)
            for variables, old, new, is_frozen in zip(state, carried, following, frozen):
                for variable, *choice in zip(variables, inner[test], inner[new], inner[old]):
                    variable.set(code.select(*choice) if is_frozen else choice[1])
        return _read(state)

    def _frozen(self, loop: Node, values: _Values) -> list[bool]:
        """Which state a lane keeps once it has left. Keeping it costs a select on every trip."""
        carried, _, test, following = loop.loop_parts()
        if any(node.op not in STEADY for node in in_order([test, *following], stop=values)):
            return [True] * len(carried)
        return [(loop, index) in self._results for index in range(len(carried))]

    @functools.cached_property
    def _results(self) -> set[tuple[Node, int]]:
        return {(x.args[0], x.params["index"]) for x in in_order(self.outputs) if x.op == "result"}


class _Flags:
    """A flag for each lane. As bits, LLVM would pack and unpack them on every trip."""

    def __init__(self, code: Code, lanes: int, beside: Sequence[Node]):
        dtype = f"i{max([4, *(node.dtype.itemsize for node in beside)])}"
        self._code, self._zero = code, code.constant(0, dtype, lanes)
        self._words = code.variable(code.constant(-1, dtype, lanes))

    def clear_unless(self, masks: Iterable[Any]) -> Any:
        """The flags that are left."""
        words = self._words.get()
        for mask in masks:
            words = self._code.and_(words, self._code.sext(mask, self._zero.type))
        self._words.set(words)
        return self._code.icmp_signed("<", words, self._zero)


def _conjuncts(test: Node) -> list[Node]:
    return [x for arg in test.args for x in _conjuncts(arg)] if test.op == "and" else [test]


def _read(state: Sequence[Sequence[Variable]]) -> list[list[Any]]:
    return [[variable.get() for variable in variables] for variables in state]
