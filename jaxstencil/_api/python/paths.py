"""Follows the paths through a function, and merges them where they meet.

One path runs at a time. At a traced test it splits, and each side runs from the same state. A path
that ends, by `break` or otherwise, waits with its state until the place that it goes to is reached.
So the work grows with the length of the code, and a counter stays a Python int past a `break`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._api.python.arrays import Array, boxed, changeable_parts, children, plain, reachable
from jaxstencil._api.python.liveness import LiveTrace
from jaxstencil._api.python.sharing import Fact, Sharing
from jaxstencil._api.python.values import Unalike, chosen, is_opaque, is_same, is_traced
from jaxstencil._base import compat

# How a path ends. Three are named as their statements are. One that is GONE has split into others.
NEXT, CONTINUE, BREAK, RETURN, GONE = "Next", "Continue", "Break", "Return", "Gone"
UNBOUND: Any = object()


class Jump(BaseException):
    def __init__(self, end: str, value: Any = None):
        self.end, self.value = end, value


@dataclasses.dataclass(frozen=True)
class Spoiled:
    """Stands for a variable that the paths disagree on. That matters only if it is read."""

    reason: str
    fix: str = "Give it numbers or arrays of one shape on every path, such as `np.zeros(9)`."


_STALE = Spoiled(
    "what has since been changed under another name",
    "Assign a copy, as in `best = values.copy()`, or change each in a branch of its own.",
)


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    cell: CellType = dataclasses.field(default_factory=CellType)
    absent: Any = UNBOUND

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return self.absent

    def set(self, value: Any) -> None:
        self.cell.cell_contents, self.absent = value, UNBOUND
        if value is UNBOUND or isinstance(value, Spoiled):
            del self.cell.cell_contents
            self.absent = value


@dataclasses.dataclass(eq=False)
class Contents:
    """Of a list, a dict or a set. `level` is the trace in which it was made, if that is known."""

    container: Any
    level: Any
    key: int

    def get(self) -> Any:
        return (frozenset if isinstance(self.container, set) else type(self.container).copy)(
            self.container
        )

    def set(self, value: Any) -> None:
        self.container.clear()
        (self.container.extend if isinstance(value, list) else self.container.update)(value)


Slot = Variable | Contents | Array
State = dict[Slot, Any]


@dataclasses.dataclass
class Path:
    end: str
    live: Any
    state: State
    value: Any = None


class Paths:
    def __init__(self) -> None:
        self.trace: Any = None
        self.waiting: list[Path] = []
        self.variables: list[Variable] = []
        # What each thing that has been written to held at first, and so on paths that ended before.
        self.originals: State = {}
        self.unraised = 0
        self.failure: Exception | None = None
        self.is_in_traced_loop = self.is_guessing = False
        self.keys, self.sharing = itertools.count(), Sharing(lambda x: self._slot_of(x).key)
        self._contents: dict[int, Contents] = {}

    @property
    def is_certain(self) -> bool:
        """Whether Python's running this code means that it runs, once."""
        return self.trace.live is True and not self.is_in_traced_loop

    @contextlib.contextmanager
    def in_new_trace(self) -> Iterator[None]:
        outer, self.trace = self.trace, LiveTrace()
        try:
            with compat.in_trace(self.trace):
                yield
        finally:
            self.trace.close()
            is_gone = lambda slot: getattr(slot, "level", None) is self.trace
            self.originals = {x: old for x, old in self.originals.items() if not is_gone(x)}
            self._contents = {i: x for i, x in self._contents.items() if not is_gone(x)}
            self.trace = outer

    def made(self, container: Any) -> Any:
        self._slot_of(container, self.trace)
        return container

    def _slot_of(self, x: Any, level: Any = None) -> Array | Contents:
        if isinstance(x, Array):
            return x
        return self._contents.setdefault(id(x), Contents(x, level, next(self.keys)))

    def before_changing(self, x: Any) -> None:
        slot = self._slot_of(x)
        self.originals.setdefault(slot, slot.get())
        if partners := self.sharing.partners.get(slot.key):
            key = lambda x: (x if isinstance(x, Array) else self._contents.get(id(x), slot)).key
            self._spoil_holders(lambda x: key(x) in partners, _STALE)

    def before_writing(self, array: Array) -> None:
        if compat.current_trace() is not self.trace:
            raise TypeError(
                "An array cannot be written to from a function that JAX traces, such as the body "
                "of a `lax` loop. Use Python's loop, or return the new array."
            )
        self.before_changing(array)

    def state(self) -> State:
        return {slot: slot.get() for slot in (*self.variables, *self.originals)}

    def completed(self, state: State) -> State:
        return {x: state.get(x, self.originals.get(x)) for x in (*self.variables, *self.originals)}

    def restore(self, state: State) -> None:
        for slot, value in self.completed(state).items():
            slot.set(value)

    def split(self, test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        """The value of whichever runs."""
        live, state, mark = self.trace.live, self.state(), len(self.waiting)
        for block, holds in (first, test), (second, ~test):
            self.restore(state)
            self.trace.live = holds if live is True else live & holds
            try:
                self.run_and_wait(block)
            except Exception as error:
                self.failure = error  # If it is caught, the state is that of no real path.
                raise
        return self.resume(mark, [NEXT], live, [test, None])

    def run_and_wait(self, block: Callable[[], Any]) -> None:
        end, value = _run(block)
        if end != GONE:
            self.waiting.append(Path(end, self.trace.live, self.state(), value))

    def join(self, block: Callable[[], Any], ends: Collection[str], *, dead: int = 0) -> Any:
        """Run a block, and go on with the paths that leave it in one of these ways.

        The last `dead` variables are not merged.
        """
        live, mark = self.trace.live, len(self.waiting)
        end, value = _run(block)
        if len(self.waiting) == mark:
            if end not in ends:
                raise Jump(end, value)
            return value
        if end != GONE:
            self.waiting.append(Path(end, self.trace.live, self.state(), value))
        return self.resume(mark, ends, live, dead=dead)

    def resume(
        self, mark: int, ends: Collection[str], live: Any, tests: Sequence[Any] = (), dead: int = 0
    ) -> Any:
        """Merge the paths since `mark` that have these ends. All the paths together are `live`."""
        paths = [path for path in self.waiting[mark:] if path.end in ends]
        self.waiting[mark:] = [path for path in self.waiting[mark:] if path.end not in ends]
        if not paths:
            raise Jump(GONE)
        is_whole, lives = len(self.waiting) == mark, [path.live for path in paths]
        self.trace.live = live if is_whole else functools.reduce(operator.or_, lives)
        if len(paths) == 1:
            self.restore(paths[0].state)
            return paths[0].value
        return self._merge(paths, tests or lives, self.variables[len(self.variables) - dead :])

    def _merge(self, paths: Sequence[Path], tests: Sequence[Any], dead: list[Variable]) -> Any:
        result = Variable("")
        states = [self.completed(path.state) | {result: path.value} for path in paths]
        merged, facts = dict(states[0]), set[Fact]()
        options: dict[Slot, list[tuple[Any, Any]]] = {
            slot: []
            for slot, first in merged.items()
            if slot not in dead and any(not is_one(x[slot], first, slot) for x in states)
        }
        for test, state in zip(tests, states):
            self.restore(state)
            facts |= self.sharing.facts({slot: state[slot] for slot in options})
            for slot in options:
                if state[slot] is not UNBOUND:
                    options[slot].append((test, _snapshot(state[slot])))
        unalike: dict[Slot, Spoiled] = {}
        for slot in options:
            try:
                merged[slot] = self._one_of(slot, options[slot], [x[slot] for x in states])
            except Unalike as error:
                unalike[slot] = Spoiled(str(error))
        self.restore(merged)
        result.set(merged[result])
        self.sharing.record({slot: merged[slot] for slot in options}, facts)
        for slot, spoiled in unalike.items():
            self.spoil(slot, spoiled, result)
        if isinstance(value := result.get(), Spoiled):
            raise TypeError(
                f"A traced test decides whether this gives {value.reason}. Make every path give "
                "values of the same shape, and end each with `return` if any has one."
            )
        return value

    def _one_of(self, slot: Slot, options: list[tuple[Any, Any]], given: list[Any]) -> Any:
        if spoiled := [x for x in given if isinstance(x, Spoiled)]:
            return spoiled[0]
        bound = [x for x in given if x is not UNBOUND]
        if all(x is bound[0] for x in bound) and isinstance(slot, Variable):
            return bound[0]
        value = chosen(*zip(*options))
        return value if isinstance(slot, Array) else self.like(value, bound, keeps=True)

    def pick(self, tests: Sequence[Any], items: Sequence[Any]) -> Any:
        """The item whose test holds, or else the last."""
        value = self.like(chosen(tests, plain(list(items))), items, keeps=True)
        facts = (fact for x in items for fact in self.sharing.facts({None: x}))
        self.sharing.record({None: value}, list(facts))
        return value

    def like(self, value: Any, examples: Sequence[Any], *, keeps: bool = False) -> Any:
        """A plain value in the form of the examples. `keeps` the parts that they all share."""
        if keeps and len(examples) > 1 and all(x is examples[0] for x in examples):
            return examples[0]
        if type(value) is dict and examples and examples[0].keys() == value.keys():
            value = {key: value[key] for key in examples[0]}
        parts, rebuild = children(value)
        if rebuild is None:
            is_numpy = any(x.is_numpy for x in examples if isinstance(x, Array))
            return boxed(value, self, is_numpy=is_numpy)
        inside = [children(x)[0] for x in examples]
        like = lambda key: self.like(parts[key], [x[key] for x in inside if key in x], keeps=keeps)
        new = rebuild(list(map(like, parts)))
        return self.made(new) if isinstance(new, list | dict) else new

    def spoil(self, slot: Slot, spoiled: Spoiled, *others: Variable) -> None:
        if isinstance(slot, Variable):
            return slot.set(spoiled)
        if not isinstance(slot, Contents) or slot.level is None:
            raise TypeError(
                f"A traced test decides whether an object from outside holds {spoiled.reason}. "
                "Change it outside the `if` or the loop, or return the new value."
            )
        self._spoil_holders(lambda x: x is slot.container, spoiled, *others)

    def _spoil_holders(
        self, is_lost: Callable[[Any], bool], spoiled: Spoiled, *others: Variable
    ) -> None:
        for variable in *self.variables, *others:
            if any(map(is_lost, reachable(variable.get()))):
                variable.set(spoiled)


def _snapshot(x: Any) -> Any:
    """Its plain value, in containers that restoring another path's state will not change."""
    return jax.tree.map(lambda leaf: leaf, plain(x), is_leaf=is_opaque)


def is_one(first: Any, second: Any, slot: Slot) -> bool:
    """Equal lists are still two, unless they are copies that were taken as state."""
    is_copy = isinstance(slot, Contents)
    parts = lambda x: [id(part) for path, part in changeable_parts(x) if path or not is_copy]
    return first is second or (is_same(first, second) and parts(first) == parts(second))


def _run(block: Callable[[], Any]) -> tuple[str, Any]:
    try:
        return NEXT, block()
    except Jump as jump:
        return jump.end, jump.value


def truth(value: Any) -> Any:
    """A Python bool, or a traced scalar."""
    value = plain(value) if isinstance(value, Array) else value
    if isinstance(value, list | tuple | dict | slice) or not is_traced(value):
        return bool(value)
    if value.size != 1:
        raise TypeError(
            f"A test must be one value, and this has shape {value.shape}. Use `.any()` or `.all()`."
        )
    value = value.reshape(()) if value.ndim else value
    return value if value.dtype == jnp.bool_ else value != 0
