"""Follows the paths through a function, and merges them where they meet.

One path runs at a time. At a traced test it splits, and each side runs from the same state. A path
that ends, by `break` or otherwise, waits with its state until the place that it goes to is reached.
So the work grows with the length of the code, and a counter stays a Python int past a `break`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType
from typing import Any

import jax.numpy as jnp

from jaxstencil._api.python.arrays import Array, boxed, objects_in, plain
from jaxstencil._api.python.liveness import LiveTrace
from jaxstencil._api.python.values import Unalike, chosen, is_same, is_traced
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
        self.failure: Exception | None = None
        self.is_in_traced_loop = self.is_guessing = False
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
            self.trace = outer

    def made(self, container: Any) -> None:
        self._contents.setdefault(id(container), Contents(container, self.trace))

    def before_changing(self, container: Any) -> None:
        slot = self._contents.setdefault(id(container), Contents(container, None))
        self.originals.setdefault(slot, slot.get())

    def before_writing(self, array: Array) -> None:
        if compat.current_trace() is not self.trace:
            raise TypeError(
                "An array cannot be written to from a function that JAX traces, such as the body "
                "of a `lax` loop. Use Python's loop, or return the new array."
            )
        if array.is_ambiguous:
            raise TypeError(
                "Whether another variable shares this array depends on a traced test. Assign a "
                "copy, as in `best = values.copy()`."
            )
        self.originals.setdefault(array, array.get())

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
        merged, options = dict(states[0]), dict[Slot, list[tuple[Any, Any]]]()
        for slot in merged.keys() - dead:
            if any(not _is_one(x[slot], merged[slot], slot) for x in states):
                options[slot] = []
        for test, state in zip(tests, states):
            self.restore(state)
            for slot in options:
                if state[slot] is not UNBOUND:
                    options[slot].append((test, plain(state[slot])))
        unalike: dict[Slot, str] = {}
        for slot in [slot for slot in merged if slot in options]:
            try:
                merged[slot] = self._one_of(slot, options[slot], [x[slot] for x in states])
            except Unalike as error:
                unalike[slot] = str(error)
        self.restore(merged)
        result.set(merged[result])
        self.mark_shared({slot: [x[slot] for x in states] for slot in options}, dead)
        for slot, reason in unalike.items():
            self.spoil(slot, reason, result)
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
        return self.like(chosen(*zip(*options)), bound, slot)

    def like(self, value: Any, examples: Sequence[Any], slot: Slot) -> Any:
        """With an `Array` for each array in it, if it is for a variable or a container."""
        if isinstance(slot, Array):
            return value
        is_numpy = any(x.is_numpy for x in objects_in(list(examples)) if isinstance(x, Array))
        rebuilt = lambda x: self.like(x, examples, slot)
        if type(value) in (list, tuple):
            return type(value)(map(rebuilt, value))
        return boxed(value, self, is_numpy=is_numpy)

    def mark_shared(self, sources: dict[Slot, list[Any]], dead: Collection[Variable] = ()) -> None:
        """A merged array is a new one, so it would miss the writes to one that it may be."""
        holders: dict[int, set[Slot]] = {}
        arrays = lambda x: [each for each in objects_in(x) if isinstance(each, Array)]
        named = [slot for slot in self.variables if slot not in dead]
        for slot in named:
            for array in arrays(slot.get()):
                holders.setdefault(id(array), set()).add(slot)
        for slot in [slot for slot in sources if isinstance(slot, Variable)]:
            for source in arrays(sources[slot]):
                if source.is_numpy and holders.get(id(source), set()) - {slot}:
                    for array in source, *arrays(slot.get()):
                        array.is_ambiguous = True

    def spoil(self, slot: Slot, reason: str, *others: Variable) -> None:
        if isinstance(slot, Variable):
            return slot.set(Spoiled(reason))
        if not isinstance(slot, Contents) or slot.level is None:
            raise TypeError(
                f"A traced test decides whether an object from outside holds {reason}. Change it "
                "outside the `if` or the loop, or return the new value."
            )
        for variable in *self.variables, *others:
            if any(x is slot.container for x in objects_in(variable.get())):
                variable.set(Spoiled(reason))


def _is_one(first: Any, second: Any, slot: Slot) -> bool:
    """Equal lists are still two, to a variable."""
    is_mutable = isinstance(slot, Variable) and isinstance(first, list | dict)
    return first is second if is_mutable else is_same(first, second)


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
