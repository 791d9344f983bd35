"""Traces a function as JAX would, and only if that fails as Python."""

from __future__ import annotations

import contextlib
import functools
import random
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxstencil._api.python import arrays, calls, library, suspects, wrapping
from jaxstencil._base import compat

T = TypeVar("T")
Function = Callable[..., Any]

_FIXES = {
    jax.errors.TracerBoolConversionError: (
        "Python needs to know a traced test here, inside a call that cannot be translated, such as "
        "`list.index`. Write that out as a loop or an `if`, or use `jnp.where`."
    ),
    jax.errors.TracerArrayConversionError: (
        "This hands a traced value to NumPy or to compiled code. Write it with `jnp`."
    ),
    jax.errors.TracerIntegerConversionError: (
        "Python needs an int here, and got a traced value. Pass a Python int (under an outer "
        "`jit`, a static argument)."
    ),
    jax.errors.ConcretizationTypeError: (
        f"This needs a value that is known only when the code runs. {arrays.NO_VARIABLE_SIZE} "
        "For `np.bincount`, use `jnp.bincount` with a `length`."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        f"A traced mask picks a number of elements that is not known. Use `np.where`. "
        f"{arrays.NO_VARIABLE_SIZE}"
    ),
    RecursionError: "A recursion that only a traced test would end goes on for ever. Write a loop.",
}
# These errors have no type of their own.
_FIXES_BY_TEXT = {
    "Shapes must be 1D sequences of concrete values": arrays.NO_VARIABLE_SIZE,
    "unhashable type: '.*Tracer'": (
        "A traced value cannot be a key of a dict or a member of a set. Index a list or an array."
    ),
    r"(?s)while_loop body function carry.*has type u?int(8|16)\[\].*has type int32": (
        "Arithmetic widens a narrow integer in this function, and the state must keep its type. "
        "Start it as int32, or cast it back."
    ),
    "An overflow was encountered|Python int.* (too large|out of bounds) ": (
        "A Python int here does not fit the traced value that it meets, or int32. Give it a type, "
        "as in `np.uint32(x)`, or `np.int64(x)` with `jax_enable_x64`, or use `math.inf`."
    ),
}
_NO_SOURCE = (
    "Python's `if`, `math` and NumPy work on traced values only in a function whose source can be "
    "read. That of `{}` cannot, or has changed since it was loaded. Put it in a file or a notebook "
    "cell with no `%%` magic and load it again, or write `jnp.where`, `lax.while_loop` and `jnp`."
)


class WrongGuess(Exception):
    """The caller of `traced_either_way` should try again. The user's function is not at fault."""


class _Suspect(Exception):
    pass


def _unless_suspect(fun: Function) -> Function:
    if suspects.is_suspect(fun):
        raise _Suspect

    @functools.wraps(fun, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        if any(map(suspects.is_narrow, jax.tree.leaves((args, kwargs)))):
            raise _Suspect
        return fun(*args, **kwargs)

    return checked


def _as_python(fun: Function) -> Function:
    return functools.partial(calls.outermost, fun)


def _as_jax(trace: Callable[[Callable[[Function], Function]], T]) -> tuple[T, bool]:
    """Unless that would lose something which the function does."""
    with contextlib.suppress(_Suspect):
        return trace(_unless_suspect), False
    with suspects.on_trial() as found:
        try:
            result = trace(_as_python)
        except WrongGuess:
            raise
        except Exception:
            found.clear()
    return (result, True) if found else (trace(lambda fun: fun), False)


def traced_either_way(trace: Callable[[Callable[[Function], Function]], T]) -> tuple[T, bool]:
    """`trace(wrap)`, which wraps the user's functions, and whether they had to be translated.

    So whatever JAX can trace keeps the meaning that JAX gives it, and needs no source. `suspects`
    has the exceptions.
    """
    with wrapping.warning_of_wrapped_ints() as found:

        def afresh(wrap: Callable[[Function], Function]) -> T:
            found.clear()
            return trace(wrap)

        return _either_way(afresh)


def _either_way(trace: Callable[[Callable[[Function], Function]], T]) -> tuple[T, bool]:
    draws = _draws()
    try:
        result = _as_jax(trace)
    except WrongGuess:
        raise
    except Exception:
        pass
    else:
        if _draws() != draws:
            warnings.warn(library.RANDOM, stacklevel=2)
        return result
    with calls.noting_unread() as unread:
        try:
            return trace(_as_python), True
        except (TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
            cause = error.__cause__ or error
            kinds = *type(error).__mro__, *type(cause).__mro__
            fixes = [fix for kind, fix in _FIXES.items() if kind in kinds]
            fixes += [fix for text, fix in _FIXES_BY_TEXT.items() if re.match(text, str(cause))]
            if not fixes:
                raise
            frames = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
            fix = next((_NO_SOURCE.format(x.co_name) for x in unread if x in frames), fixes[0])
            raise explained(error, fix) from None


def explained(error: BaseException, fix: str) -> TypeError:
    """An error that says `fix` and shows the user's line, with the traceback of `error`."""
    libraries = sysconfig.get_path("purelib"), compat.OWN_FOLDER, *jax.__path__
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith(libraries)]
    line = f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return TypeError(fix + line).with_traceback(error.__traceback__)


def _draws() -> Any:
    """Changes when a number is drawn from a global generator."""
    return random.getstate(), repr(np.random.get_state(legacy=False)["state"].get("pos"))
