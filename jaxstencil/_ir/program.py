"""Pure scalar operations in a graph, with equal nodes shared and constants folded.

A node's `op` is the name of a JAX primitive, or one of:

- "constant" and "input", the leaves;
- "loop", whose arguments are the initial state, the test, and the next state. The last two are
  computed from its "carried" nodes, and "result" nodes take its final state. Each lane keeps its
  state once its own test fails;
- "fold", a loop with a `Counter` in place of a test. Its arguments are the initial state and the
  next, and then any nodes that each trip runs for their effects;
- "look_up", whose arguments are the input that is the first element of an array in memory, and a
  flat index into that array. The index is in bounds in every lane;
- "write", whose effect is to store its argument as an element of a result.

No rewrite here changes a floating-point result.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir import movement

BOOL = np.dtype(bool)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})

# The label of the input that tells which lanes hold real work. Loops end at once in the others.
ACTIVE = "active"

# Scalarizing makes nodes that turn out to be dead, so this is above any back end's own limit.
MOST_NODES = 200_000
# A gather takes far longer to compile than other operations do.
_MOST_LOOK_UPS = 400
_NO_LOOPS: frozenset[object] = frozenset()


class Counter(NamedTuple):
    """Counts the trips of a fold. Like folds have equal counters, and so can share their work."""

    depth: int
    trips: int


class Place(NamedTuple):
    """An integer that is the same in every lane: `first`, plus a multiple of each counter, plus
    the entry of a table of offsets at `entry`."""

    first: int
    steps: tuple[tuple[Counter, int], ...] = ()
    entry: Place | None = None

    @property
    def counters(self) -> frozenset[object]:
        own = frozenset(counter for counter, _ in self.steps)
        return own | self.entry.counters if self.entry else own

    def at(self, counts: Mapping[Counter, Any], look_up: Callable[[Any], Any]) -> Any:
        value: Any = look_up(self.entry.at(counts, look_up)) if self.entry else 0
        return sum((counts[counter] * step for counter, step in self.steps), value) + self.first


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    op: str
    args: tuple[Node, ...]
    dtype: np.dtype
    params: Mapping[str, Any]
    loops: frozenset[object]  # the enclosing loops whose state it depends on

    @property
    def constant(self) -> Any:
        """A NumPy scalar, or None if the value is not known yet."""
        return self.params["value"] if self.op == "constant" else None

    def loop_parts(self) -> tuple[tuple[Node, ...], tuple[Node, ...], Node, tuple[Node, ...]]:
        """A loop's carried nodes, initial state, test and next state."""
        count = len(self.params["carried"])
        return self.params["carried"], self.args[:count], self.args[count], self.args[count + 1 :]


class Program:
    """Makes nodes. Only nodes of one program may be combined."""

    dtypes = frozenset(map(np.dtype, movement.names("? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8")))

    def __init__(self, most_nodes: int = MOST_NODES) -> None:
        self._most = most_nodes
        self._nodes: dict[Any, Node] = {}

    def constant(self, value: Any, dtype: Any) -> Node:
        value = np.asarray(value).astype(dtype)[()]
        return self._node("constant", (), value.dtype, {"value": value}, value.tobytes())

    def input(self, label: Any, dtype: Any) -> Node:
        return self._node("input", (), np.dtype(dtype), {"label": label}, label)

    def write(self, value: Node, result: int, element: Place) -> Node:
        return self.apply("write", value, result=result, label=element)

    def apply(self, op: str, *args: Node, dtype: Any = None, **params: Any) -> Node:
        """`dtype` defaults to bool for a comparison, and otherwise to that of the last argument."""
        if dtype is None:
            dtype = BOOL if op in COMPARISONS else args[-1].dtype
        dtype = np.dtype(dtype)
        simpler = self._folded(op, args, dtype) or _simplified(op, args, dtype)
        return simpler or self._node(op, args, dtype, params, tuple(params.items()))

    def select(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        return self.apply("select_n", condition, if_false, if_true)

    def convert(self, x: Node, dtype: Any) -> Node:
        return self.apply("convert_element_type", x, dtype=dtype)

    def loop(
        self,
        initial: Sequence[Node],
        step: Callable[[Sequence[Node]], tuple[Node, Sequence[Node]]],
    ) -> list[Node]:
        """The final state, where `step(state)` gives the test and the next state."""
        loop = object()
        carried = tuple(Node("carried", (), x.dtype, {}, frozenset({loop})) for x in initial)
        test, following = step(carried)
        node = self.apply("loop", *initial, test, *following, carried=carried, loop=loop)
        return [self.apply("result", node, dtype=x.dtype, index=i) for i, x in enumerate(initial)]

    def fold(
        self,
        counter: Counter,
        initial: Sequence[Node],
        step: Callable[[Sequence[Node]], Sequence[Node]],
    ) -> list[Node]:
        """The final state, where `step(state)` gives the next."""
        carried = tuple(Node("carried", (), x.dtype, {}, frozenset({counter})) for x in initial)
        node = self.apply("fold", *initial, *step(carried), carried=carried, loop=counter)
        return [self.apply("result", node, dtype=x.dtype, index=i) for i, x in enumerate(initial)]

    def repeat(self, counter: Counter, effect: Node) -> Node:
        return self.apply("fold", effect, carried=(), loop=counter)

    def with_folds_joined(self, outputs: Sequence[Node]) -> list[Node]:
        """Like folds become one, and so share their terms, unless one waits for another."""
        levels: dict[Node, int] = {}
        groups = collections.defaultdict(list)
        for node in in_order(outputs):
            levels[node] = max((levels[x] for x in node.args), default=0) + (node.op == "fold")
            if node.op == "fold" and node.params["carried"]:
                groups[levels[node], node.params["loop"], node.loops].append(node)
        new: dict[Node, Node] = {}
        firsts: dict[Node, int] = {}
        for (_, counter, _), folds in sorted(groups.items(), key=lambda item: item[0][0]):
            carried, initial, following = tuple[Node, ...](), list[Node](), list[Node]()
            for fold in folds:
                firsts[fold], count = len(carried), len(fold.params["carried"])
                carried += fold.params["carried"]
                args = self._rebuilt(fold.args, new, firsts)
                initial += args[:count]
                following += args[count:]
            joined = self.apply("fold", *initial, *following, carried=carried, loop=counter)
            new.update(dict.fromkeys(folds, joined))
        return self._rebuilt(outputs, new, firsts) if groups else list(outputs)

    def substitute(self, outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
        """`outputs` with some nodes replaced, and simplified again."""
        return self._rebuilt(outputs, dict(replacements), {})

    def _rebuilt(
        self, outputs: Sequence[Node], new: dict[Node, Node], firsts: Mapping[Node, int]
    ) -> list[Node]:
        """`firsts` says where the state of a fold begins in that of its replacement."""
        for node in in_order(outputs, stop=new):
            args, params = tuple(new[arg] for arg in node.args), node.params
            if node.op == "result" and node.args[0] in firsts:
                params = {"index": firsts[node.args[0]] + params["index"]}
            changed = args != node.args
            new[node] = self.apply(node.op, *args, dtype=node.dtype, **params) if changed else node
        return [new[node] for node in outputs]

    def _node(
        self, op: str, args: tuple[Node, ...], dtype: np.dtype, params: Any, key: Any
    ) -> Node:
        key = op, args, dtype, key
        if (node := self._nodes.get(key)) is None:
            if len(self._nodes) >= self._most:
                raise Unsupported(f"it unrolls to more than {self._most} scalar operations")
            loops = _NO_LOOPS.union(*(arg.loops for arg in args if arg.loops))
            if op in ("input", "write"):
                loops |= getattr(params["label"], "counters", _NO_LOOPS)
            if op in ("loop", "fold"):
                loops -= {params["loop"]}
            node = self._nodes[key] = Node(op, args, dtype, params, loops)
        return node

    def _folded(self, op: str, args: Sequence[Node], dtype: np.dtype) -> Node | None:
        if op not in _FOLDS or any(arg.op != "constant" for arg in args):
            return None
        with np.errstate(all="ignore"):
            value = _FOLDS[op](dtype, *(arg.constant for arg in args))
            return None if value is None else self.constant(value, dtype)


def in_order(
    outputs: Iterable[Node], stop: Container[Node] = (), leaves: Container[Node] = ()
) -> list[Node]:
    """The nodes that `outputs` need, each after its arguments.

    The search ends at nodes in `stop`, which are left out, and at `leaves`, which are included.
    """
    ordered: list[Node] = []
    seen: set[Node] = set()
    pending = [(node, False) for node in reversed(list(outputs))]
    while pending:
        node, ready = pending.pop()
        if ready:
            ordered.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            pending.append((node, True))
            if node not in leaves:
                pending.extend((arg, False) for arg in reversed(node.args))
    return ordered


def count_operations(outputs: Sequence[Node], most: int) -> int:
    """The number of operations, once it is known to be small enough to compile."""
    operations = collections.Counter(node.op for node in in_order(outputs) if node.args)
    if (count := operations["look_up"]) > _MOST_LOOK_UPS:
        raise Unsupported(f"it unrolls to {count} look-ups, and the limit is {_MOST_LOOK_UPS}")
    count = operations.total()
    if count > most:
        raise Unsupported(f"it unrolls to {count} operations, and the limit is {most}")
    return count


def in_scope(
    outputs: Iterable[Node],
    known: Container[Node],
    loops: frozenset[object],
    leaves: Container[Node] = (),
) -> list[Node]:
    """The nodes to emit inside `loops`. The rest belong to loops nested deeper, which emit them."""
    return [node for node in in_order(outputs, known, leaves) if node.loops <= loops]


def chain_of(nodes: Iterable[Node]) -> tuple[int, int]:
    """Of nodes in order: their number, and the most of them that each wait for the one before."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = 1 + max(depths.get(arg, 0) for arg in node.args)
    return len(depths), max(depths.values(), default=0)


def labels(outputs: Iterable[Node]) -> list[Any]:
    return [node.params["label"] for node in in_order(outputs) if node.op == "input"]


def _simplified(op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
    if op == "select_n":
        if args[0].op == "constant":
            return args[1 + int(args[0].constant)]
        return args[1] if args[1] is args[2] else None
    if op in ("convert_element_type", "bitcast_convert_type") and args[0].dtype == dtype:
        return args[0]
    if op in ("and", "or", "max", "min") and args[0] is args[1]:
        return args[0]
    if op in ("and", "or", "mul", "add"):
        for known, other in (args, args[::-1]):
            if known.op != "constant":
                continue
            if dtype == BOOL and op in ("and", "or"):
                return other if known.constant == (op == "and") else known
            if op == "mul" and known.constant == 1:
                return other
            if op == "add" and dtype.kind in "iu" and known.constant == 0:
                return other
    return None


def _fold_convert(dtype: np.dtype, x: Any) -> Any:
    saturates = x.dtype.kind == "f" and dtype.kind in "iu"
    return None if saturates and not np.iinfo(dtype).min < float(x) < np.iinfo(dtype).max else x


def _fold_divide(dtype: np.dtype, x: Any, y: Any) -> Any:
    if dtype.kind == "f":
        return x / y
    return (x - np.fmod(x, y)) // y if y > 0 else None


def _ignoring_dtype(fold: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dtype, *values: fold(*values)


# Enough to work out constant indices. Code generators fold the rest themselves.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{
        op: _ignoring_dtype(getattr(operator, op))
        for op in (*COMPARISONS, "add", "sub", "mul", "xor")
    },
    "and": _ignoring_dtype(operator.and_),
    "or": _ignoring_dtype(operator.or_),
    "not": _ignoring_dtype(np.invert),
    "neg": _ignoring_dtype(np.negative),
    "abs": _ignoring_dtype(np.abs),
    "max": _ignoring_dtype(np.maximum),
    "min": _ignoring_dtype(np.minimum),
    "floor": _ignoring_dtype(np.floor),
    "ceil": _ignoring_dtype(np.ceil),
    "div": _fold_divide,
    "rem": lambda dtype, x, y: np.fmod(x, y) if y > 0 else None,
    "convert_element_type": _fold_convert,
    "bitcast_convert_type": lambda dtype, x: x.view(dtype),
}
