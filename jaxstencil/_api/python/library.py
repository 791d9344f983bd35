"""What the functions of Python, `math`, NumPy and SciPy do when they are given traced values."""

from __future__ import annotations

import builtins
import cmath
import functools
import math
import operator
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.scipy import special

from jaxstencil._api.python import values
from jaxstencil._api.python.loops import TracedRange
from jaxstencil._api.python.paths import truth

Function = Callable[..., Any]

RANDOM = (
    "`random` and `np.random` draw once, while the function is traced, so every cell and every "
    "call would get the same number. Pass a key, and draw with `jax.random`, as in "
    "`jax.random.uniform(jax.random.fold_in(key, a.position[0]))`."
)
_TAKE_LISTS = "block column_stack concatenate dstack hstack select stack vstack"
# NumPy's and SciPy's own ufuncs have no module.
_COUNTERPARTS = [(np, jnp), (np.linalg, jnp.linalg), (np.fft, jnp.fft), (scipy.special, special)]
_MATH_NAMES = {"fabs": "abs", "fmod": "fmod", "pow": "power", "phase": "angle"}


def counterpart(fun: Any) -> Function | None:
    """What to call in place of `fun` when an argument is traced, if it cannot take one itself."""
    name, module = getattr(fun, "__name__", ""), getattr(fun, "__module__", None) or ""
    if getattr(builtins, name, None) is fun:
        return _BUILT_IN.get(name)
    if getattr(math, name, None) is fun or getattr(cmath, name, None) is fun:
        return _from_math(name, complex if module == "cmath" else float)
    if isinstance(fun, type) and issubclass(fun, np.generic):
        return functools.partial(_cast, fun)
    if type(fun).__module__.startswith("numba.core.types"):
        return functools.partial(_cast, "bool" if fun.name == "boolean" else fun.name)
    if isinstance(getattr(fun, "__self__", None), np.ufunc):
        return _as_numpy(f"{fun.__self__.__name__}.{name}", jnp)
    if isinstance(array := getattr(fun, "__self__", None), np.ndarray):
        return getattr(jnp.asarray(array), name)
    for theirs, ours in _COUNTERPARTS:
        for alias in name, {"psi": "digamma"}.get(name, name):
            if getattr(theirs, alias, None) is fun and (hasattr(ours, alias) or name != "psi"):
                return _as_numpy(alias, ours)
    return None


def is_numpy(fun: Any) -> bool:
    return isinstance(fun, np.ufunc) or str(getattr(fun, "__module__", "")).startswith("numpy")


def is_global_draw(fun: Any) -> bool:
    owner = getattr(fun, "__self__", None)
    return owner is not None and owner in (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


def _as_numpy(name: str, module: Any) -> Function:
    def converted(x: Any) -> Any:
        if isinstance(x, type) and issubclass(x, np.generic):
            return jax.dtypes.canonicalize_dtype(x)
        is_data = isinstance(x, list | tuple) and (isinstance(x, list) or values.is_traced(x))
        return jnp.asarray(x) if is_data and name not in _TAKE_LISTS.split() else x

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            fun = operator.attrgetter(name)(module)
        except AttributeError:
            raise TypeError(
                f"`{name}` has no counterpart in `{module.__name__}`, so it cannot take a traced "
                "value. Write it with functions that have one."
            ) from None
        return fun(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})

    return call


def _from_math(name: str, kind: type) -> Function:
    if name in _MATH:
        return _MATH[name]
    name = _MATH_NAMES.get(name, name)
    fun = _as_numpy(name, special if hasattr(special, name) else jnp)
    return lambda *args, **kwargs: fun(*(_as_kind(kind, x) for x in args), **kwargs)


def _cast(dtype: Any, x: Any) -> Any:
    return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(dtype))


def _as_kind(kind: type, x: Any) -> Any:
    """A value that is of that kind already keeps its width."""
    x, wanted = (
        jnp.asarray(x),
        {int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating},
    )
    if jnp.issubdtype(x.dtype, wanted[kind]):
        return values.widened(x)
    if jnp.iscomplexobj(x):
        raise TypeError("This needs a real number, and got a complex one. Use `abs` or `cmath`.")
    return (
        lax.complex(x, jnp.zeros_like(x))
        if kind is complex and x.dtype == np.float32
        else _cast(kind, x)
    )


def _whole(rounded: Function, x: Any) -> Any:
    return _as_kind(int, rounded(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)


def _extreme(beats: Function, *args: Any, key: Function = lambda x: x, **default: Any) -> Any:
    """As in Python, the first wins a tie, and a NaN neither wins nor loses."""
    best, *others = args if len(args) > 1 else list(args[0]) or [default["default"]]
    score = key(best)
    for other in others:
        wins = truth(beats(other_score := key(other), score))
        pairs = (other, other_score), (best, score)
        best, score = values.chosen([wins], pairs) if values.is_traced(wins) else pairs[not wins]
    return best


def _logical(combine: Function, start: bool, items: Any) -> Any:
    return functools.reduce(combine, map(truth, items), start)


def _sorted(items: Any, *, reverse: bool = False) -> list[Any]:
    array = jnp.asarray(list(items))
    if array.ndim != 1:
        raise TypeError("`sorted` takes traced numbers only. Use `np.argsort` for records.")
    return list(jnp.sort(array, descending=reverse))


def traced_range(*bounds: Any) -> TracedRange:
    if not all(jnp.issubdtype(jnp.result_type(x), jnp.integer) and not jnp.ndim(x) for x in bounds):
        raise TypeError("`range` takes integers. Convert a traced bound with `int`.")
    start, stop, step = [*[0] * (len(bounds) == 1), *map(values.widened, bounds), 1][:3]
    return TracedRange(start, stop, step)


def _log(x: Any, base: Any = None) -> Any:
    return jnp.log(x) if base is None else jnp.log(x) / jnp.log(base)


def _is_close(x: Any, y: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    allowed = jnp.maximum(rel_tol * jnp.maximum(abs(x), abs(y)), abs_tol)
    return (x == y) | ((abs(x - y) <= allowed) & jnp.isfinite(x - y))


_BUILT_IN: dict[str, Function] = {
    "all": functools.partial(_logical, operator.and_, True),
    "any": functools.partial(_logical, operator.or_, False),
    "bool": truth,
    "complex": lambda real, imag=0: (
        real + 1j * imag
        if jnp.iscomplexobj(real)
        else lax.complex(*jnp.asarray([_as_kind(float, real), imag]))
    ),
    "float": functools.partial(_as_kind, float),
    "int": functools.partial(_as_kind, int),
    "max": functools.partial(_extreme, operator.gt),
    "min": functools.partial(_extreme, operator.lt),
    "range": traced_range,
    "round": lambda x, ndigits=None: _whole(jnp.rint, x) if ndigits is None else x.round(ndigits),
    "sorted": _sorted,
}
_MATH: dict[str, Function] = {
    **{name: functools.partial(_whole, getattr(jnp, name)) for name in ("ceil", "floor", "trunc")},
    "dist": lambda p, q: jnp.linalg.norm(jnp.asarray(p) - jnp.asarray(q)),
    "fsum": lambda items: jnp.asarray(list(items)).sum(),
    "gcd": lambda *xs: functools.reduce(jnp.gcd, xs),
    "hypot": lambda *xs: functools.reduce(jnp.hypot, xs, *[0] * (len(xs) == 1)),
    "isclose": _is_close,
    "lcm": lambda *xs: functools.reduce(jnp.lcm, xs),
    "ldexp": jnp.ldexp,
    "lgamma": special.gammaln,
    "log": _log,
    "modf": lambda x: (x - jnp.trunc(x), jnp.trunc(x)),
    "prod": lambda items, start=1: functools.reduce(operator.mul, items, start),
    "remainder": lambda x, y: x - y * jnp.rint(x / y),
}
