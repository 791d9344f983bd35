"""What translated code calls. On values that are not traced, each does just what Python would."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import operator
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.python import arrays, library, loops, source, translate, values
from jaxstencil._api.python.arrays import Array, plain
from jaxstencil._api.python.paths import (
    BREAK,
    NEXT,
    RETURN,
    Jump,
    Paths,
    Spoiled,
    Variable,
    truth,
)
from jaxstencil._base import compat

Block = Callable[..., Any]

index = np.s_

_current: contextvars.ContextVar[Paths] = contextvars.ContextVar("paths")
_unread: contextvars.ContextVar[list[types.CodeType]] = contextvars.ContextVar("unread")

_NEVER_TRANSLATED = (*jax.__path__, *np.__path__, compat.OWN_FOLDER)
_INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))
_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_KEEP_ARRAYS = (enumerate, iter, len, list, next, reversed, tuple, zip)
_CONSUMERS = (all, any, math.fsum, math.prod, max, min, sorted)
_CHANGES = (
    "add append clear discard extend insert pop popitem remove reverse setdefault sort update"
)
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
_ARITHMETIC = ("Add", "Sub", "Mult", "Pow", "LShift", "UAdd", "USub")


@contextlib.contextmanager
def noting_unread() -> Iterator[list[types.CodeType]]:
    """Collects the code whose source was not found."""
    token = _unread.set([])
    try:
        yield _unread.get()
    finally:
        _unread.reset(token)


def outermost(fun: Block, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function for JAX, which gives and takes plain values."""
    return function(lambda: call(fun, *args, **kwargs), ())


def function(body: Block, own: Sequence[str], outer: Sequence[str] = ()) -> Any:
    """Run a function that has the variables named in `own`, and assigns those in `outer`."""
    paths = _current.get(None)
    if paths is not None and compat.current_trace() is paths.trace:
        return _in_frame(paths, body, own, outer)
    token = _current.set(paths := Paths())
    try:
        with paths.in_new_trace():
            result = plain(_in_frame(paths, body, own, outer))
    finally:
        _current.reset(token)
    if paths.failure is not None:
        raise TypeError("An error under a traced test cannot be caught.") from paths.failure
    return result


def _in_frame(paths: Paths, body: Any, own: Sequence[str], outer: Sequence[str]) -> Any:
    cells = dict(zip(body.__code__.co_freevars, body.__closure__ or ()))
    for name in outer:
        if not any(x.cell is cells[name] for x in paths.variables):
            check_global()
    variables = [Variable(name, cells[name]) for name in own if name in cells]
    for variable in variables:
        variable.set(arrays.boxed(variable.get(), paths))
    paths.variables += variables
    try:
        return paths.join(body, (NEXT, RETURN), dead=len(variables))
    except NameError as error:
        for x in paths.variables:
            if isinstance(spoiled := x.get(), Spoiled) and f"'{x.name}'" in str(error):
                raise TypeError(
                    f"A traced test decides whether `{x.name}` holds {spoiled.reason}. Give it "
                    "numbers or arrays of one shape on every path, such as `np.zeros(9)`."
                ).with_traceback(error.__traceback__) from None
        raise
    finally:
        del paths.variables[len(paths.variables) - len(variables) :]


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
    sides = lambda: logical(kind, *others), lambda: value
    return choose(value, *sides[:: 1 if kind == "And" else -1])


def compare(left: Any, link: tuple[str, Block], *others: tuple[str, Block]) -> Any:
    kind, right = link[0], link[1]()
    if kind in ("In", "NotIn"):
        value = _contains(plain(right), plain(left))
        value = value if kind == "In" else operate("Not", value)
    else:
        value = _OPERATORS[kind](left, right) if "Is" in kind else operate(kind, left, right)
    return logical("And", lambda: value, *[lambda: compare(right, *others)] * bool(others))


def _contains(items: Any, x: Any) -> Any:
    if not (values.is_traced(x) or (values.is_numeric(x) and values.is_traced(items))):
        return x in items
    if isinstance(items, range) and items:
        return (x >= min(items)) & (x <= max(items)) & ((x - items.start) % items.step == 0)
    if isinstance(x, tuple):
        return (jnp.asarray(list(items)) == jnp.asarray(x)).all(-1).any()
    return (jnp.asarray(items if values.is_array(items) else list(items)) == x).any()


def operate(kind: str, *operands: Any) -> Any:
    if kind == "Not":
        return not test if isinstance(test := truth(operands[0]), bool) else ~test
    given = [plain(x) if isinstance(x, Array) else x for x in operands]
    if kind in ("Eq", "NotEq") and isinstance(given[0], list | tuple) and values.is_traced(given):
        is_equal = len(given[0]) == len(given[1]) and call(all, map(operator.eq, *plain(given)))
        return is_equal if kind == "Eq" else operate("Not", is_equal)
    if kind in _ARITHMETIC and all(map(values.is_numeric, given)):
        if kind != "Mult" and all(_is_bool(x) for x in given):
            given = [x.astype(np.int32) if values.is_array(x) else x for x in given]
        given = list(map(values.widened, given))
    return _result(_OPERATORS[kind](*given), operands)


def _is_bool(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == np.bool_


def augmented(kind: str, old: Any, other: Any) -> Any:
    if isinstance(old, Array) and old.is_numpy:
        old.write(..., plain(operate(kind, old, other)))
        return old
    if isinstance(old, list | dict | set):
        name = _OPERATORS[kind].__name__.rstrip("_")
        return getattr(operator, f"i{name}")(changing(old), other)
    return operate(kind, old, other)


def _result(value: Any, given: Sequence[Any], *, is_numpy: bool = False) -> Any:
    is_numpy = is_numpy or any(x.is_numpy for x in given if isinstance(x, Array))
    if type(value) is list and not any(value is x for x in given):
        return made(value)
    paths = _current.get(None)
    return value if paths is None else arrays.boxed(value, paths, is_numpy=is_numpy)


def made(container: Any) -> Any:
    if (paths := _current.get(None)) is not None:
        paths.made(container)
    return container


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
            return _result(arrays.item(target, index), [])
        if values.is_traced(index):
            if isinstance(target, list | tuple | range):
                return _result(_picked(plain(list(target)), index), [])
            _needs_constant()
        value = target[index]
        return value if isinstance(target, list | tuple | dict) else _result(value, [])

    def __setitem__(self, index: Any, value: Any) -> None:
        target, index = self.target, plain(index)
        if values.is_traced(index):
            _needs_constant()
        if isinstance(target, Array):
            target.write(index, plain(value))
        elif values.is_array(target):
            raise TypeError(
                "Only an array that this function has made can be written to. Make a copy first, "
                "with `np.copy`."
            )
        elif isinstance(target, list) and values.is_traced(index):
            place = jnp.where(index < 0, index + len(target), index)
            for i, old in enumerate(changing(target)):
                target[i] = values.chosen([place == i], plain([value, old]))
        else:
            (changing(target) if isinstance(target, list | dict) else target)[index] = value

    def __delitem__(self, index: Any) -> None:
        del changing(self.target)[index]


def _needs_constant() -> None:
    if _current.get().is_guessing:
        raise loops.NeedsConstant


def _picked(items: list[Any], index: Any) -> Any:
    if all(map(values.is_numeric, items)):
        return arrays.item(jnp.asarray(items), index)
    place = jnp.where(index < 0, index + len(items), index)
    try:
        return values.chosen([place == i for i in range(len(items))], items)
    except values.Unalike as error:
        raise TypeError(f"A traced index cannot pick {error}. Use `if` and `elif`.") from None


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


def check_global() -> None:
    if not _current.get().is_certain:
        raise TypeError(
            "What lives outside this function cannot be changed under a traced test. Return the "
            "new value."
        )


def call(fun: Any, /, *args: Any, **kwargs: Any) -> Any:
    while True:
        if isinstance(fun, functools.partial):
            fun, args, kwargs = fun.func, (*fun.args, *args), fun.keywords | kwargs
        elif type(fun).__module__.startswith("numba.") and (inner := _from_numba(fun)):
            return call(_translated(inner), *args, **kwargs)
        elif isinstance(fun, types.MethodType) and isinstance(fun.__func__, types.FunctionType):
            if isinstance(fun.__self__, Array):
                return fun(*args, **kwargs)
            fun, args = fun.__func__, (fun.__self__, *args)
        elif isinstance(getattr(type(fun), "__call__", None), types.FunctionType):  # noqa: B004
            if type(fun).__call__.__code__.co_filename.startswith(_NEVER_TRANSLATED):
                break
            fun, args = type(fun).__call__, (fun, *args)
        else:
            break
    if isinstance(fun, types.FunctionType) and not fun.__code__.co_filename.startswith(_INSTALLED):
        fun = _translated(fun)
    if _is_translated(fun):
        return fun(*args, **kwargs)
    try:
        return _call_foreign(fun, args, kwargs)
    except _NEEDS_VALUE:
        # A library's own code is translated only if it has to be, and so is a jitted helper.
        inner = fun if isinstance(fun, types.FunctionType) else getattr(fun, "__wrapped__", None)
        is_jitted = isinstance(fun, jax.stages.Wrapped)
        if not (isinstance(inner, types.FunctionType) and (inner is fun or is_jitted)):
            raise
        if not _is_translated(inner := _translated(inner)):
            raise
    return inner(*args, **kwargs)


def _from_numba(fun: Any) -> Any:
    inner = getattr(getattr(fun, "_dispatcher", fun), "py_func", None)
    return inner if isinstance(inner, types.FunctionType) else None


def _call_foreign(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner, name = getattr(fun, "__self__", None), getattr(fun, "__name__", "")
    if library.is_global_draw(fun):
        raise TypeError(library.RANDOM)
    if isinstance(owner, list | dict | set):
        if name in _CHANGES.split():
            changing(owner)
        if name == "sort" and isinstance(owner, list) and values.is_traced(items := plain(owner)):
            return operator.setitem(owner, slice(None), call(sorted, items, **kwargs))
        return fun(*args, **kwargs)
    if _is_among(fun, _KEEP_ARRAYS):
        if fun is next:
            check_global()
        return _result(fun(*args, **kwargs), args)
    if name == "prange" and fun.__module__.startswith("numba"):
        fun = range
    is_numpy = library.is_numpy(fun)
    if is_numpy and name in arrays.GIVE_VIEWS and args and isinstance(args[0], Array):
        return getattr(args[0], name)(*args[1:], **kwargs)
    if fun is sum:
        return functools.reduce(
            functools.partial(operate, "Add"), args[0], *args[1:] or [kwargs.get("start", 0)]
        )
    listed = [
        list(x) if isinstance(x, Iterator) and _is_among(fun, _CONSUMERS) else x for x in args
    ]
    given, named = plain((listed, kwargs), _for_jax)
    if values.is_traced((given, named)) or "key" in named:
        fun = library.counterpart(fun) or fun
    value = fun(*given, **named)
    return made(value) if _is_among(fun, (dict, set)) else _result(value, args, is_numpy=is_numpy)


def _is_among(fun: Any, functions: Sequence[Any]) -> bool:
    return any(fun is x for x in functions)


def _for_jax(x: Any) -> Any:
    """A function of the user's, for a library to call."""
    is_own = isinstance(x, types.FunctionType) and not x.__code__.co_filename.startswith(
        (*_INSTALLED, *_NEVER_TRANSLATED)
    )
    if not (is_own or (type(x).__module__.startswith("numba.") and _from_numba(x))):
        return x
    return functools.wraps(x, updated=())(lambda *xs, **named: plain(outermost(x, *xs, **named)))


def _is_translated(fun: Any) -> bool:
    return isinstance(fun, types.FunctionType) and translate.RUNTIME in fun.__code__.co_freevars


def _translated(fun: types.FunctionType) -> types.FunctionType:
    """`fun` itself, if it needs no translation or can have none."""
    old = fun.__code__
    if _is_translated(fun) or old.co_filename.startswith(_NEVER_TRANSLATED):
        return fun
    if (code := _translated_code(old, old.co_filename)) is None:
        _unread.get([]).append(old)
        return fun
    cells = dict(zip(old.co_freevars, fun.__closure__ or ()))
    cells[translate.RUNTIME] = types.CellType(sys.modules[__name__])
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, fun.__globals__, fun.__name__, fun.__defaults__, closure)
    new.__kwdefaults__ = fun.__kwdefaults__
    return new


@functools.lru_cache(maxsize=256)
def _translated_code(code: types.CodeType, filename: str) -> types.CodeType | None:
    """Code objects from different files can be equal."""
    if (node := source.definition_of(code)) is None:
        return None
    return source.compiled(translate.translated(node), code, [*code.co_freevars, translate.RUNTIME])
