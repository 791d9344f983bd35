"""Decides what a call in translated code runs: translated code, JAX, or the function itself."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sysconfig
import types
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.python import declared, library, runtime, source, translate, values
from jaxstencil._api.python.arrays import Array, plain
from jaxstencil._base import compat

_unread: contextvars.ContextVar[list[types.CodeType]] = contextvars.ContextVar("unread")

_NEVER_TRANSLATED = (*jax.__path__, *np.__path__, compat.OWN_FOLDER)
_INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))
_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_KEEP_ARRAYS = (enumerate, iter, len, list, next, reversed, tuple, zip)
_CONSUMERS = (math.fsum, math.prod)
_CHANGES = """add append appendleft clear discard extend extendleft insert pop popitem popleft
    remove reverse rotate setdefault sort update""".split()


@contextlib.contextmanager
def noting_unread() -> Iterator[list[types.CodeType]]:
    """Collects the code whose source was not found."""
    token = _unread.set([])
    try:
        yield _unread.get()
    finally:
        _unread.reset(token)


def outermost(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function for JAX, which gives and takes plain values."""

    def body() -> Any:
        named = {name: runtime.writable(x) for name, x in kwargs.items()}
        return call(fun, *map(runtime.writable, args), **named)

    return runtime.function(body, ())


def call(fun: Any, /, *args: Any, **kwargs: Any) -> Any:
    fun = library.as_dtype(fun)
    while True:
        if isinstance(fun, functools.partial):
            fun, args, kwargs = fun.func, (*fun.args, *args), fun.keywords | kwargs
        elif type(fun).__module__.startswith("numba.") and (inner := _from_numba(fun)):
            if type(fun).__name__ == "DUFunc" and any(map(np.ndim, given := plain(args))):
                each = jnp.vectorize(_for_library(fun))
                return runtime.result(each(*given), args, is_numpy=True)
            return declared.call_as(fun, functools.partial(call, _translated(inner)), args, kwargs)
        elif isinstance(fun, types.MethodType) and isinstance(fun.__func__, types.FunctionType):
            if isinstance(fun.__self__, Array):
                return fun(*map(library.as_dtype, args), **kwargs)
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
    if "key" in kwargs and callable(kwargs["key"]):
        kwargs["key"] = functools.partial(call, kwargs["key"])
    if isinstance(owner, MutableSequence | MutableMapping | set):
        if name in _CHANGES:
            runtime.changing(owner)
        if name == "sort" and isinstance(owner, list):
            return owner.__setitem__(slice(None), library.sorted_(owner, **kwargs))
        value = fun(*args, **kwargs)
        return runtime.made(value) if name == "copy" and isinstance(value, list | dict) else value
    if _is_among(fun, (map, functools.reduce)):
        return fun(functools.partial(call, args[0]), *args[1:], **kwargs)
    if _is_among(fun, _KEEP_ARRAYS):
        if fun is next:
            runtime.check_global()
        return runtime.result(fun(*args, **kwargs), args)
    if own := library.replacement(fun):
        return own(*args, **kwargs)
    if library.is_numpy(fun):
        return _call_numpy(fun, args, kwargs)
    if args and isinstance(args[0], list | dict | set) and library.may_change_first(fun):
        runtime.changing(args[0])
    if _is_among(fun, (all, any)) and args and isinstance(args[0], Iterator):
        args = [runtime.until_decided(args[0], fun is any), *args[1:]]
    if _is_among(fun, _CONSUMERS):
        args = [list(x) if isinstance(x, Iterator) else x for x in args]
    value = _on_values(range if library.is_numba(fun, "prange") else fun, args, kwargs)
    return runtime.made(value) if _is_among(fun, (dict, set)) else runtime.result(value, args)


def _call_numpy(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(fun, np.ufunc) and len(args) == fun.nin + 1:
        *args, kwargs["out"] = args
    if isinstance(kwargs.get("out"), Array) and "where" not in kwargs:
        out = kwargs.pop("out")
        out.write(..., _on_values(fun, args, kwargs))
        return out
    if args and isinstance(args[0], Array):
        if fun is np.ascontiguousarray:
            fun, first = np.asarray, args[0]
            args = [first if first.layout.flags.c_contiguous else first.copy(), *args[1:]]
        if fun is np.fill_diagonal and len(args) == 2 and not kwargs:
            diagonal = np.diag_indices(min(args[0].shape), args[0].ndim)
            return args[0].write(diagonal, plain(args[1]))
        if library.leaves_alone(fun, args[0].dtype, *args[1:], **kwargs):
            return args[0]
        if library.rearranges(fun) and not values.is_traced((args[1:], kwargs)):
            return args[0].rearranged(lambda x: _on_values(fun, (x, *args[1:]), kwargs))
        if fun is np.nan_to_num and not kwargs.pop("copy", True):
            args[0].write(..., _on_values(fun, args, kwargs))
            return args[0]
    value = _on_values(library.without_garbage(fun), args, kwargs)
    return runtime.result(value, args, is_numpy=True)


def _on_values(fun: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given, named = plain((args, kwargs), _for_library)
    if values.is_traced((given, named)):
        if getattr(fun, "__module__", None) == "math":
            runtime.note_unraised()
        return (library.counterpart(fun) or fun)(*given, **named)
    if getattr(fun, "__module__", None) == "math" and not named:
        return runtime.computed(fun, given, library.counterpart(fun) or fun)
    return fun(*given, **named)


def _is_among(fun: Any, functions: Sequence[Any]) -> bool:
    return any(fun is x for x in functions)


def _for_library(x: Any) -> Any:
    """A function of the user's is translated when the library calls it."""
    is_own = isinstance(x, types.FunctionType) and not x.__code__.co_filename.startswith(
        (*_INSTALLED, *_NEVER_TRANSLATED)
    )
    if not (is_own or (type(x).__module__.startswith("numba.") and _from_numba(x))):
        return library.as_dtype(x)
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
    cells |= {translate.RUNTIME: types.CellType(runtime), translate.CALL: types.CellType(call)}
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, fun.__globals__, fun.__name__, fun.__defaults__, closure)
    new.__kwdefaults__ = fun.__kwdefaults__
    return new


@functools.lru_cache(maxsize=256)
def _translated_code(code: types.CodeType, filename: str) -> types.CodeType | None:
    """Code objects from different files can be equal."""
    if (node := source.definition_of(code)) is None:
        return None
    free = [*code.co_freevars, translate.RUNTIME, translate.CALL]
    return source.compiled(translate.translated(node), code, free)
