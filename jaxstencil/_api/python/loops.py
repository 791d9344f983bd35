"""Python's loops. One is unrolled while its course is known, and is otherwise a `while_loop`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._api.python import values
from jaxstencil._api.python.arrays import Array, plain
from jaxstencil._api.python.paths import (
    BREAK,
    CONTINUE,
    NEXT,
    RETURN,
    UNBOUND,
    Contents,
    Jump,
    Paths,
    Slot,
    Spoiled,
    State,
    Variable,
    is_one,
    truth,
)
from jaxstencil._api.python.sharing import Fact

Block = Callable[..., Any]

# A longer loop stays a loop, unless its counter has to be a constant.
_LONGEST_UNROLLED = 64
# By now, a loop that only a traced test has left would be unrolled for ever.
_MOST_TRACED_EXITS = 1024
_IN_TRIP = NEXT, CONTINUE


class NeedsConstant(Exception):
    """Ends the attempt to keep a loop rolled."""


class _Unsettled(Exception):
    """The state of a loop has grown, so its trip must be traced again."""


@dataclasses.dataclass(frozen=True)
class TracedRange:
    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("A `range` with a traced bound works only in a `for` statement of its own.")


def for_loop(paths: Paths, items: Any, body: Block) -> None:
    if isinstance(items, TracedRange):
        return _over_range(paths, items, body)
    is_long = isinstance(items, range) and len(items) > _LONGEST_UNROLLED
    before, mark = paths.state() if is_long else {}, len(paths.waiting)
    for trip, item in enumerate(items):
        if trip == 1 and is_long and _has_traced_work(paths, before, mark):
            rest = TracedRange(item, items.stop, items.step)
            if _guess(paths, functools.partial(_over_range, paths, rest, body)):
                return
        paths.join(functools.partial(body, item), _IN_TRIP)


def while_loop(paths: Paths, test: Block, body: Block, *, is_endless: bool) -> None:
    before, mark, may_guess = paths.state(), len(paths.waiting), True
    for trip in itertools.count():
        if (going := truth(test())) is False:
            return
        exits, rolled = len(paths.waiting) - mark, functools.partial(_Rolled, paths, test, body)
        if going is not True or exits > (0 if is_endless else _MOST_TRACED_EXITS):
            return rolled().run(going, is_endless=is_endless)
        if may_guess and (exits or trip == _LONGEST_UNROLLED):
            may_guess = False
            if _has_traced_work(paths, before, mark) and _guess(paths, rolled().run):
                return
        paths.join(body, _IN_TRIP)


def _has_traced_work(paths: Paths, before: State, mark: int) -> bool:
    before = paths.completed(before)
    changed = [x for slot, x in paths.state().items() if x is not before[slot]]
    return len(paths.waiting) > mark or values.is_traced(plain(changed))


def _guess(paths: Paths, run: Block) -> bool:
    """Whether `run` worked. If not, nothing has changed."""
    state, mark, was_guessing = paths.state(), len(paths.waiting), paths.is_guessing
    live, failure, paths.is_guessing = paths.trace.live, paths.failure, True
    try:
        run()
    except Exception:
        paths.restore(state)
        paths.trace.live, paths.failure, paths.waiting[mark:] = live, failure, []
        return False
    finally:
        paths.is_guessing = was_guessing
    return True


def _over_range(paths: Paths, items: TracedRange, body: Block) -> None:
    def test() -> Any:
        i, stop, step = counter.get(), items.stop, items.step
        if not values.is_traced(step):
            return i < stop if step > 0 else i > stop
        return ((step > 0) & (i < stop)) | ((step < 0) & (i > stop))

    def trip() -> None:
        counter.set((i := counter.get()) + items.step)
        body(i)

    with hidden(paths, items.start) as (counter,):
        _Rolled(paths, test, trip).run(truth(test()))


@contextlib.contextmanager
def hidden(paths: Paths, *initial: Any) -> Iterator[list[Variable]]:
    variables = [Variable("") for _ in initial]
    for variable, value in zip(variables, initial):
        variable.set(value)
    paths.variables += variables
    try:
        yield variables
    finally:
        del paths.variables[-len(variables) :]


class _Rolled:
    """What a trip changes is carried. That is found by tracing trips until no more is."""

    def __init__(self, paths: Paths, test: Block, body: Block):
        self.paths, self.test, self.body = paths, test, body
        self.types: dict[Slot, Any] = {}
        self.examples: dict[Slot, list[Any]] = {}
        self.unalike: dict[Slot, Spoiled] = {}
        self.facts: set[Fact] = set()
        self.first_key = next(paths.keys)

    def run(self, going: Any = True, *, is_endless: bool = False) -> None:
        paths, live = self.paths, self.paths.trace.live
        going = jnp.asarray(going if live is True else live & going)
        with hidden(paths, going, False, False, UNBOUND) as own:
            self.going, self.broke, self.returned, self.result = own
            self.types[self.going], self.examples[self.going] = values.common_type([going]), []
            self.before, was_inside = paths.state(), paths.is_in_traced_loop
            # Lanes that are not live take no trip, so the loop needs no guard.
            paths.trace.live, paths.is_in_traced_loop = True, True
            try:
                self._enter(self._settled())
            finally:
                paths.trace.live, paths.is_in_traced_loop = live, was_inside
            broke, returned, result = (x.get() for x in own[1:])
        if isinstance(result, Spoiled):
            raise TypeError(f"This loop returns {result.reason}. Return values of one shape.")
        if is_endless and values.is_traced(returned) and not values.is_traced(broke):
            _jump(RETURN, result)
        for end, test in (RETURN, returned), (BREAK, broke):
            if values.is_traced(test):
                paths.split(test, functools.partial(_jump, end, result), lambda: None)

    def _settled(self) -> list[Any]:
        while True:
            self.before = self.paths.completed(self.before)
            self.paths.restore(self.before)
            initial = [self._typed(slot, self.before[slot]) for slot in self.types]
            with contextlib.suppress(_Unsettled):
                return lax.while_loop(lambda xs: xs[0], lambda xs: self._trip(xs), initial)

    def _typed(self, slot: Slot, value: Any) -> Any:
        if value is UNBOUND or isinstance(value, Spoiled):
            return jax.tree.map(values.zeros, self.types[slot])
        return jax.tree.map(values.of_type, plain(value), self.types[slot])

    def _enter(self, carried: list[Any]) -> None:
        self.paths.restore(self.before)
        facts = self.facts | self._facts(self.before)
        for slot, value in zip(self.types, carried):
            if isinstance(slot, Array):
                slot.set(value)
            elif not isinstance(self.before[slot], Spoiled):
                slot.set(self.paths.like(value, self.examples.get(slot, [])))
        self.paths.sharing.record({slot: slot.get() for slot in self.types}, facts)
        for slot, spoiled in self.unalike.items():
            self.paths.spoil(slot, spoiled)

    def _facts(self, state: State) -> set[Fact]:
        """What a trip has made is gone by the next, unless it is carried."""
        facts = self.paths.sharing.facts({slot: state[slot] for slot in self.types})
        return {x for x in facts if not isinstance(x[1], int) or x[1] < self.first_key}

    def _trip(self, carried: list[Any]) -> list[Any]:
        paths, mark = self.paths, len(self.paths.waiting)
        with paths.in_new_trace():
            self._enter(carried)
            given = paths.state()
            paths.run_and_wait(self._body_and_test)
            for path in paths.waiting[mark:]:
                if path.end != NEXT:
                    flag = self.broke if path.end == BREAK else self.returned
                    path.state |= {self.going: False, flag: True}
                    path.state |= {self.result: path.value} if path.end == RETURN else {}
                path.value = None
            paths.resume(mark, [NEXT, BREAK, RETURN], True)
            given, after = paths.completed(given), paths.state()
            self.before = paths.completed(self.before)
            outer = [x for x in after if getattr(x, "level", None) is not paths.trace]
            changed = [x for x in outer if not is_one(after[x], given[x], x)]
            grown = [slot for slot in changed if self._has_grown(slot, after[slot])]
            facts = self._facts(after) - self.facts
            self.facts |= facts
            if grown or facts:
                raise _Unsettled
            carried = [self._typed(slot, after[slot]) for slot in self.types]
        paths.restore(self.before)  # Or the variables would leak this trip's tracers.
        return carried

    def _body_and_test(self) -> None:
        self.paths.join(self.body, _IN_TRIP)
        self.going.set(truth(self.test()))

    def _has_grown(self, slot: Slot, new: Any) -> bool:
        if slot in self.unalike or new is UNBOUND:
            return False
        old = self.types.get(slot, self.before[slot])
        examples = [x for x in (old, new) if x is not UNBOUND and not isinstance(x, Spoiled)]
        self.examples.setdefault(slot, examples)
        try:
            if isinstance(new, Spoiled):
                raise values.Unalike
            columns, structure = values.in_columns(plain(examples))
            types = structure.unflatten(map(values.common_type, columns))
        except values.Unalike as error:
            if self.paths.is_guessing and isinstance(slot, Contents):
                raise NeedsConstant from None
            self.unalike[slot] = new if isinstance(new, Spoiled) else Spoiled(str(error))
            self.types.pop(slot, None)
            return True
        has_grown = slot not in self.types or jax.tree.leaves(types) != jax.tree.leaves(old)
        self.types[slot] = types
        return has_grown


def _jump(end: str, value: Any) -> None:
    raise Jump(end, value if end == RETURN else None)
