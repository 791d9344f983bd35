"""What translated code calls. On values that are not traced, each does just what Python would."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.python import arrays, loops, suspects, values
from jaxstencil._api.python.arrays import Array, Origin, plain
from jaxstencil._api.python.paths import (
    BREAK,
    NEXT,
    RETURN,
    Jump,
    Paths,
    Spoiled,
    Variable,
    is_one,
    truth,
)
from jaxstencil._base import compat

Block = Callable[..., Any]

index = np.s_

_current: contextvars.ContextVar[Paths] = contextvars.ContextVar("paths")

_NOT_KNOWN = {
    "assert": "An `assert` cannot test a traced value. Return NaN or a flag, and test the result.",
    "filter": (
        "The length of a list cannot depend on a traced test. Write `x if test else 0` for each "
        "item, or use `np.nan` and a function such as `np.nanmedian`."
    ),
}
_OPERATORS = {
    name: getattr(operator, function)
    for name, function in map(
        str.split,
        """Add add,Sub sub,Mult mul,Div truediv,FloorDiv floordiv,Mod mod,Pow pow,MatMult matmul,
        LShift lshift,RShift rshift,BitAnd and_,BitOr or_,BitXor xor,Invert invert,UAdd pos,
        USub neg,Eq eq,NotEq ne,Lt lt,LtE le,Gt gt,GtE ge,Is is_,IsNot is_not""".split(","),
    )
}
_COMPARISONS = ("Eq", "NotEq", "Lt", "LtE", "Gt", "GtE")
_ARITHMETIC = ("Add", "Sub", "Mult", "Pow", "LShift", "UAdd", "USub")


def function(body: Block, own: Sequence[str], outer: Sequence[str] = ()) -> Any:
    """Run a function that has the variables named in `own`, and assigns those in `outer`."""
    paths = _current.get(None)
    if paths is not None and compat.current_trace() is paths.trace:
        return _in_frame(paths, body, own, outer)
    token = _current.set(paths := Paths())
    try:
        with paths.in_new_trace():
            value = plain(_in_frame(paths, body, own, outer))
    finally:
        _current.reset(token)
    if paths.failure is not None:
        raise TypeError("An error under a traced test cannot be caught.") from paths.failure
    return value


def _in_frame(paths: Paths, body: Any, own: Sequence[str], outer: Sequence[str]) -> Any:
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    for name in outer:
        if not any(x.cell is cells[name] for x in paths.variables):
            check_global()
    variables = [Variable(name, cells[name]) for name in own if name in cells]
    for variable in variables:
        array = arrays.boxed(variable.get(), paths, origin=Origin.BORROWED)
        if array is not variable.get():
            variable.set(array)
    paths.variables += variables
    try:
        return paths.join(body, (NEXT, RETURN), dead=len(variables))
    except NameError as error:
        for x in paths.variables:
            if isinstance(spoiled := x.get(), Spoiled) and f"'{x.name}'" in str(error):
                raise TypeError(
                    f"A traced test decides whether `{x.name}` holds {spoiled.reason}. "
                    + spoiled.fix
                ).with_traceback(error.__traceback__) from None
        raise
    finally:
        del paths.variables[len(paths.variables) - len(variables) :]


def writable(argument: Any) -> Any:
    return arrays.boxed_within(argument, _current.get())


def to_copy(x: Any) -> Any:
    """Stands for whatever is before `.copy()`."""
    return result(x, [x])


def leave(end: str, value: Any) -> None:
    raise Jump(end, value)


def _nothing() -> None:
    pass


def choose(test: Any, first: Block, second: Block) -> Any:
    if isinstance(test := truth(test), bool):
        return first() if test else second()
    return _current.get().split(test, first, second)


def if_(test: Any, body: Block, otherwise: Block | None) -> None:
    choose(test, body, otherwise or _nothing)


def for_(items: Any, body: Block, otherwise: Block | None) -> None:
    paths = _current.get()
    _with_else(paths, functools.partial(loops.for_loop, paths, items, body), otherwise)


def while_(test: Block, body: Block, otherwise: Block | None, is_endless: bool) -> None:
    paths = _current.get()
    loop = functools.partial(loops.while_loop, paths, test, body, is_endless=is_endless)
    _with_else(paths, loop, otherwise)


def _with_else(paths: Paths, loop: Block, otherwise: Block | None) -> None:
    """A `break` in the `else` belongs to the loop outside."""
    if otherwise is None:
        return paths.join(loop, (NEXT, BREAK))
    with loops.hidden(paths, False) as (has_ended,):

        def to_its_end() -> None:
            loop()
            has_ended.set(True)

        paths.join(to_its_end, (NEXT, BREAK))
        test = has_ended.get()
    if_(test, otherwise, None)


def logical(kind: str, first: Block, *others: Block) -> Any:
    value = first()
    if not others:
        return value
    # A bool is known on the side that it decides, so `test and False` is known too.
    is_test = _is_bool(value) and values.is_traced(value) and not value.ndim
    sides = lambda: logical(kind, *others), lambda: kind == "Or" if is_test else value
    return choose(value, *sides[:: 1 if kind == "And" else -1])


def compare(left: Any, link: tuple[str, Block], *others: tuple[str, Block]) -> Any:
    kind, right = link[0], link[1]()
    if kind in ("In", "NotIn"):
        value = _contains(plain(right), plain(left))
        value = value if kind == "In" else operate("Not", value)
    elif "Is" not in kind:
        value = operate(kind, left, right)
    elif all(_is_bool(x) and not np.ndim(x) for x in (left, right)) and values.is_traced(
        (left, right)
    ):
        suspects.confirm()
        value = left == right if kind == "Is" else left != right
    else:
        value = _OPERATORS[kind](left, right)
    return logical("And", lambda: value, *[lambda: compare(right, *others)] * bool(others))


def _contains(items: Any, x: Any) -> Any:
    if not (values.is_traced(x) or (values.is_numeric(x) and values.is_traced(items))):
        return x in items
    if isinstance(items, range) and items:
        return (x >= min(items)) & (x <= max(items)) & ((x - items.start) % items.step == 0)
    if isinstance(x, tuple):
        return functools.reduce(operator.or_, (operate("Eq", x, item) for item in items), False)
    return (jnp.asarray(items if values.is_array(items) else list(items)) == x).any()


def operate(kind: str, *operands: Any) -> Any:
    # Python takes `~True` for -2, but numba and a traced bool take it for False.
    if kind == "Invert" and isinstance(operands[0], bool):
        suspects.confirm()
        return not operands[0]
    if kind == "Not":
        return not test if isinstance(test := truth(operands[0]), bool) else ~test
    given = [plain(x) if isinstance(x, Array) else x for x in operands]
    is_sequence = all(isinstance(x, list | tuple) for x in given)
    if kind in _COMPARISONS and is_sequence and values.is_traced(plain(given)):
        return _in_order(kind, *given)
    if kind in _ARITHMETIC and all(map(values.is_numeric, given)):
        is_and = kind == "Mult" and all(map(_is_bool, given))
        if _is_cut_by_numpy(kind, given):
            suspects.confirm()
        if not is_and and all(
            _is_bool(x) or isinstance(x, int) or getattr(x, "dtype", None) == np.int32
            for x in given
        ):
            given = [x.astype(np.int32) if values.is_array(x) and _is_bool(x) else x for x in given]
        given = list(map(values.widened, given))
    elif kind in _COMPARISONS and (known := _beyond_its_type(kind, *given)) is not None:
        return result(known, operands)
    elif values.is_traced(given):
        given = values.beside_python_ints(given)
    if kind == "Div":
        given = values.for_division(given)
    if any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) for x in given):
        # JAX would make an int32 of it first.
        given = [float(x) if type(x) is int and abs(x) >= 2**31 else x for x in given]
    elif values.is_traced(given):
        given = values.beside_large_ints(given)
    if kind in ("Div", "FloorDiv", "Mod") and values.is_traced(given[1]):
        note_unraised()
    if _may_outgrow_its_type(kind, given):
        _needs_constant()
    if kind == "Pow" and (power := values.whole_power(*given)) is not None:
        return result(power, operands)
    return result(computed(_OPERATORS[kind], given, _OPERATORS[kind]), operands)


def _is_cut_by_numpy(kind: str, operands: Sequence[Any]) -> bool:
    """Whether arithmetic on constant scalars gives a value that their narrow type cannot hold."""
    narrow = [x for x in operands if isinstance(x, np.generic) and suspects.is_narrow(x)]
    if not narrow or len(narrow) + sum(isinstance(x, int) for x in operands) < len(operands):
        return False
    if kind in ("Pow", "LShift") and not 0 <= operands[1] < 64:
        return True
    exact, dtype = _OPERATORS[kind](*map(int, operands)), np.result_type(*operands)
    return exact not in (0, 1) if dtype == np.bool_ else values.wraps(exact, dtype)


def _beyond_its_type(kind: str, *pair: Any) -> Any:
    """A comparison of integers with an int that JAX would wrap to their type, or else None."""
    for x, bound in pair, pair[::-1]:
        is_typed = isinstance(x, jax.Array) and not x.weak_type
        limits = jnp.iinfo(x.dtype) if is_typed and jnp.issubdtype(x.dtype, np.integer) else None
        if limits and type(bound) is int and not limits.min <= bound <= limits.max:
            return jnp.full(x.shape, _OPERATORS[kind](*(0 if y is x else y for y in pair)))
    return None


def _in_order(kind: str, first: Any, second: Any) -> Any:
    """The first items that differ decide."""
    value = _OPERATORS[kind](len(first), len(second))
    for x, y in reversed(list(zip(first, second))):
        value = jnp.where(truth(operate("Eq", x, y)), value, truth(operate(kind, x, y)))
    return value


def _may_outgrow_its_type(kind: str, operands: Sequence[Any]) -> bool:
    """Of the ints that would be Python's, if their loop were unrolled."""
    traced = [x for x in operands if isinstance(x, jax.core.Tracer)]
    counters = [x for x in map(jax.typeof, traced) if x.weak_type and x.dtype.kind == "i"]
    is_whole = len(counters) + sum(isinstance(x, int) for x in operands) == 2
    return is_whole and len(counters) >= {"Pow": 1, "LShift": 1, "Mult": 2}.get(kind, 3)


def computed(fun: Block, operands: Sequence[Any], lenient: Block) -> Any:
    """On a path that may never be taken, `1 / 0` and the like give what they would if traced."""
    try:
        return fun(*operands)
    except (ArithmeticError, ValueError):
        paths, are_constants = _current.get(None), all(type(x) in (int, float) for x in operands)
        if paths is None or paths.is_certain or not are_constants:
            raise
        return lenient(*map(jnp.asarray, operands))


def _is_bool(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == np.bool_


def until_decided(items: Iterator[Any], decisive: bool) -> list[Any]:
    """For `any` and `all`. Past a traced item every one is computed, so none may have an effect."""
    paths, found, before = _current.get(), [], None
    for item in map(truth, items):
        found.append(item)
        if item is decisive:
            break
        before = before or (None if isinstance(item, bool) else paths.state())
    if before and not all(
        is_one(paths.completed(before)[x], y, x) for x, y in paths.state().items()
    ):
        raise TypeError(
            "`any` and `all` cannot stop at a traced item, so the later ones must not assign or "
            "write to anything. Write a loop with `break`."
        )
    return found


def augmented(kind: str, old: Any, other: Any, role: str) -> Any:
    """`role` is "item", which is stored back, "effect" if nothing is returned, or "name"."""
    if isinstance(old, Array):
        held = (x for each in _current.get().variables for x in arrays.reachable(each.get()))
        names, origin = sum(x is old.base for x in held), old.base.origin
        if old.is_numpy:
            if names > 1:
                suspects.confirm()
            old.write(..., plain(operate(kind, old, other)))
            return old
        if role == "effect" and (names > 1 or origin is Origin.BORROWED):
            suspects.warn_of_lost_update(is_for_effect=True)
        elif role == "name" and names > (2 if origin is Origin.PART else 1):
            suspects.warn_of_lost_update(is_for_effect=False)
    if isinstance(old, list | dict | set):
        name = _OPERATORS[kind].__name__.rstrip("_")
        return getattr(operator, f"i{name}")(changing(old), other)
    return operate(kind, old, other)


def result(value: Any, given: Sequence[Any], *, is_numpy: bool = False) -> Any:
    is_numpy = is_numpy or any(x.is_numpy for x in given if isinstance(x, Array))
    if type(value) is list and not any(value is x for x in given):
        return made(value)
    paths = _current.get(None)
    return value if paths is None else arrays.boxed(value, paths, is_numpy=is_numpy)


def made(container: Any) -> Any:
    return container if (paths := _current.get(None)) is None else paths.made(container)


def changing(target: Any) -> Any:
    """`target`, whose items or attributes are about to change."""
    contents = (
        target if isinstance(target, list | dict | set) else getattr(target, "__dict__", None)
    )
    if isinstance(contents, list | dict | set):
        _current.get().before_changing(contents)
    else:
        check_global()
    return target


class Items:
    """Stands for whatever is before `[`."""

    def __init__(self, target: Any):
        self.target = target

    def __getitem__(self, index: Any) -> Any:
        target, index = self.target, plain(index)
        if isinstance(target, Array):
            return target.read(index)
        if values.is_array(target):
            return result(arrays.item(target, index), [])
        if values.is_traced(index):
            if isinstance(target, list | tuple | range):
                return picked(list(target), index)
            _needs_constant()
        value = target[index]
        return value if isinstance(target, list | tuple | dict) else result(value, [])

    def __setitem__(self, index: Any, value: Any) -> None:
        target, index = self.target, plain(index)
        if values.is_traced(index):
            _needs_constant()
        if isinstance(target, Array):
            target.write(index, plain(value))
        elif values.is_array(target):
            raise TypeError(arrays.NOT_WRITABLE)
        elif isinstance(target, list) and values.is_traced(index):
            place = _from_start(index, len(target))
            for i, old in enumerate(changing(target)):
                target[i] = pick([place == i], [value, old])
        else:
            is_container = isinstance(target, MutableSequence | MutableMapping)
            (changing(target) if is_container else target)[index] = value

    def __delitem__(self, index: Any) -> None:
        del changing(self.target)[index]


def _needs_constant() -> None:
    if _current.get().is_guessing:
        raise loops.NeedsConstant


def picked(items: list[Any], index: Any) -> Any:
    place = _from_start(index, len(items))
    if all(map(values.is_numeric, items)):
        with jax.numpy_dtype_promotion("standard"):
            return result(jnp.asarray(items)[place], [])
    return pick([place == i for i in range(len(items))], items)


def _from_start(index: Any, size: int) -> Any:
    index = index.astype(np.int32) if _is_bool(index) else index
    return jnp.where(index < 0, jnp.maximum(index + size, 0), index)


def pick(tests: Sequence[Any], items: Sequence[Any]) -> Any:
    try:
        return _current.get().pick(tests, items)
    except values.Unalike as error:
        raise TypeError(f"A traced value cannot pick {error}. Use `if` and `elif`.") from None


def assign(variable: Any, value: Any) -> Any:
    variable.__closure__[0].cell_contents = value
    return value


def known(test: Any, role: str) -> bool:
    if not isinstance(test := truth(test), bool):
        raise TypeError(_NOT_KNOWN[role])
    return test


def check_raise() -> None:
    if not _current.get().is_certain:
        raise TypeError(
            "A `raise` cannot depend on a traced test. Return NaN or a flag, and test the result."
        )


def note_unraised() -> None:
    """Python might raise here, where traced code gives NaN or an infinity."""
    if (paths := _current.get(None)) is not None:
        paths.unraised += 1


@contextlib.contextmanager
def expecting_faults() -> Iterator[None]:
    before = (paths := _current.get()).unraised
    try:
        yield
    finally:
        if paths.unraised > before:
            raise TypeError(
                "A division or a `math` function never raises on a traced value, so this `except` "
                "would not run. Test first, as in `x / y if y else 0.0`."
            )


def check_finally() -> None:
    if not _current.get().is_certain:
        raise TypeError(
            "`finally` cannot be mixed with traced tests. Repeat its code in each path."
        )


def check_global() -> None:
    if not _current.get().is_certain:
        raise TypeError(
            "What lives outside this function cannot be changed under a traced test. Return the "
            "new value."
        )
