"""Finds functions that JAX can trace, but might silently give another meaning than Python does.

JAX drops the effect of `values.sort()`, and of `+=` on an array that has another name too, and no
traced value `is True`. To Python, `~True` is true. To NumPy, `+` of two bools is `or`, and narrow
constants wrap. `np.argsort` of a traced array makes a sort that XLA refuses. Bytecode can only
raise the suspicion. A translated run then settles it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import re
import sysconfig
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from jaxstencil._base import compat

_LIBRARIES = (*map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), compat.OWN_FOLDER)
_SORTS = re.compile(r"LOAD_\w+ 'sort'\n(.*\n){0,4}CALL.*\nPOP_TOP")
_ARGSORTS = re.compile(r"LOAD_\w+ 'argsort'")
_COMPUTES = re.compile(r"BINARY_OP [-+*<]|UNARY_NEGATIVE")
_IS_BOOL = re.compile(r"(?<!LOAD_CONST None)\nIS_OP")
_TESTS_INVERSE = re.compile(r"UNARY_INVERT.*\n(TO_BOOL.*\n)?POP_JUMP")
_RETURNS_VALUE = re.compile(r"(?<!LOAD_CONST None)\nRETURN_VALUE|RETURN_CONST (?!None)")
_COPIES = re.compile(r"LOAD_\w+ '(copy|flatten)'")
_UPDATES = re.compile(r"BINARY_OP \S+=$", re.MULTILINE)

_found: contextvars.ContextVar[list[bool]] = contextvars.ContextVar("found")


def is_suspect(fun: Any) -> bool:
    """It looks at the user's helpers too."""
    pending, seen, listings, has_numpy, has_narrow = [fun], set(), [], False, False
    while pending:
        has_numpy |= (each := pending.pop()) is np
        has_narrow |= is_narrow(each)
        while isinstance(each, functools.partial) or hasattr(type(each), "__func__"):
            each = each.func if isinstance(each, functools.partial) else each.__func__
        if not isinstance(each, FunctionType) or each in seen:
            continue
        seen.add(each)
        if not each.__code__.co_filename.startswith(_LIBRARIES):
            listing, names = _read(each.__code__)
            listings.append(listing)
            pending += [each.__globals__.get(name) for name in names]
            for cell in each.__closure__ or ():
                with contextlib.suppress(ValueError):
                    pending.append(cell.cell_contents)
    text = "\n".join(listings)
    may_update = (has_numpy or _COPIES.search(text)) and _UPDATES.search(text)
    is_for_effect = any(_UPDATES.search(x) and not _RETURNS_VALUE.search(x) for x in listings)
    others = _SORTS, _IS_BOOL, _TESTS_INVERSE, *[_ARGSORTS] * has_numpy, *[_COMPUTES] * has_narrow
    return bool(may_update or is_for_effect or any(x.search(text) for x in others))


def is_narrow(x: Any) -> bool:
    """Whether NumPy's own arithmetic on it differs from numba's."""
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biu" and x.itemsize < 4


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> tuple[str, frozenset[str]]:
    """A line for each instruction, and the names, of it and of the functions defined in it."""
    argument = lambda x: x.argrepr if x.opname == "BINARY_OP" else repr(x.argval)[:20]
    lines = [f"{x.opname} {argument(x)}" for x in dis.get_instructions(code)]
    inner = [_read(x) for x in code.co_consts if isinstance(x, CodeType)]
    names = frozenset(code.co_names).union(*(names for _, names in inner))
    return "\n".join([*lines, *(listing for listing, _ in inner)]), names


@contextlib.contextmanager
def on_trial() -> Iterator[list[bool]]:
    """The list is empty unless the code that runs does one of those things."""
    token = _found.set([])
    try:
        yield _found.get()
    finally:
        _found.reset(token)


def confirm() -> None:
    _found.get([]).append(True)


def warn_of_lost_update(*, is_for_effect: bool) -> None:
    """A function on trial may be plain JAX, which means just this if it returns something."""
    if is_for_effect or _found.get(None) is None:
        warnings.warn(
            "This array has another name, or is a view, but `+=` and the like make a new one, as "
            "in JAX. To change it in place write `x[...] += y`, and otherwise `x = x + y`.",
            stacklevel=3,
        )
