"""What the functions of Python, `math`, NumPy and SciPy do when they are given traced values."""

from __future__ import annotations

import builtins
import cmath
import functools
import math
import operator
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from jaxstencil._api.python import runtime, suspects, values
from jaxstencil._api.python.arrays import CUMULATIVE, plain
from jaxstencil._api.python.loops import TracedRange
from jaxstencil._api.python.paths import truth

Function = Callable[..., Any]

RANDOM = (
    "`random` and `np.random` draw once, while the function is traced, so every cell and every "
    "call would get the same number. Pass a key, and draw with `jax.random`, as in "
    "`jax.random.uniform(jax.random.fold_in(key, a.position[0]))`."
)
_TAKE_LISTS = "block column_stack concatenate dstack hstack select stack vstack"
_REARRANGE = """array_split atleast_1d atleast_2d broadcast_to diagonal dsplit expand_dims flip
    fliplr flipud hsplit moveaxis ravel reshape rollaxis rot90 split squeeze swapaxes transpose
    vsplit"""
# NumPy's and SciPy's own ufuncs have no module.
_COUNTERPARTS = {
    "numpy": jnp,
    "numpy.linalg": jnp.linalg,
    "numpy.fft": jnp.fft,
    "scipy.special": special,
}
_MATH_NAMES = {"fabs": "abs", "fmod": "fmod", "pow": "power", "phase": "angle"}


def replacement(fun: Any) -> Function | None:
    """What to call in place of `fun` in any case, with the arrays themselves."""
    return next((ours for theirs, ours in _REPLACEMENTS if fun is theirs), None)


def counterpart(fun: Any) -> Function | None:
    """What to call in place of `fun` when an argument is traced, if it cannot take one itself."""
    name, module = getattr(fun, "__name__", ""), getattr(fun, "__module__", None) or ""
    if getattr(builtins, name, None) is fun:
        return _BUILT_IN.get(name)
    if getattr(math, name, None) is fun or getattr(cmath, name, None) is fun:
        return _from_math(name, complex if module == "cmath" else float)
    if isinstance(fun, type) and issubclass(fun, np.generic):
        return functools.partial(_cast, fun)
    if isinstance(getattr(fun, "__self__", None), np.ufunc):
        if name == "at":
            raise TypeError("`at` cannot take traced values. Write a loop, with `x[i] += y`.")
        return _as_numpy(f"{fun.__self__.__name__}.{name}", jnp)
    if isinstance(array := getattr(fun, "__self__", None), np.ndarray):
        return getattr(jnp.asarray(array), name)
    for theirs, ours in ((sys.modules.get(key), x) for key, x in _COUNTERPARTS.items()):
        for alias in name, {"psi": "digamma"}.get(name, name):
            if getattr(theirs, alias, None) is fun and (hasattr(ours, alias) or name != "psi"):
                return _as_numpy(alias, ours)
    return None


def is_numpy(fun: Any) -> bool:
    return isinstance(fun, np.ufunc) or str(getattr(fun, "__module__", "")).startswith("numpy")


def is_numba(fun: Any, name: str) -> bool:
    return getattr(fun, "__name__", "") == name and fun.__module__.startswith("numba")


def is_global_draw(fun: Any) -> bool:
    generators = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return any(getattr(fun, "__self__", None) is x for x in generators)


def may_change_first(fun: Any) -> bool:
    """As `list.append` and `heapq.heappush` do their first argument."""
    is_method = isinstance(fun, types.MethodDescriptorType)
    return is_method or getattr(fun, "__module__", None) in ("_bisect", "_heapq", "_operator")


def rearranges(fun: Any) -> bool:
    return any(fun is getattr(np, name) for name in _REARRANGE.split())


def leaves_alone(fun: Any, old: Any, dtype: Any = None, *others: Any, **named: Any) -> bool:
    """Whether this call gives back its first argument, whose dtype is `old`."""
    if fun not in (np.asarray, np.asanyarray) or others or named:
        return False
    canonical = jax.dtypes.canonicalize_dtype
    return dtype is None or canonical(as_dtype(dtype)) == canonical(old)


def without_garbage(fun: Any) -> Any:
    """What an empty array holds would become constants of the code, and differ at each trace."""
    return np.zeros if fun is np.empty else np.zeros_like if fun is np.empty_like else fun


def as_dtype(x: Any) -> Any:
    """NumPy's type for one of numba's. Anything else is left as it is."""
    if type(x).__module__ != "numba.core.types.scalars":
        return x
    return np.dtype("bool" if x.name == "boolean" else x.name).type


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
        if name in CUMULATIVE and args:
            args = values.widened(converted(args[0]), any_rank=True), *args[1:]
        if name == "argsort":
            suspects.confirm()
        if name in ("argsort", "sort"):
            kwargs.pop("kind", None)  # JAX's is stable, which every kind allows.
        if name in ("clip", "where") or isinstance(getattr(np, name, None), np.ufunc):
            args = tuple(values.beside_large_ints(values.beside_python_ints(args)))
        return fun(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})

    return call


def _from_math(name: str, kind: type) -> Function:
    if name in _MATH:
        return _MATH[name]
    alias = _MATH_NAMES.get(name, name)
    fun = _OF_SCALARS.get(name) or _as_numpy(alias, special if hasattr(special, alias) else jnp)
    return lambda *args, **kwargs: fun(*(_as_kind(kind, x) for x in args), **kwargs)


def _cast(dtype: Any, x: Any) -> Any:
    return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(dtype))


def _as_kind(kind: type, x: Any) -> Any:
    """A value that is of that kind already keeps its width, unless Python's int is wider."""
    x, wanted = (
        jnp.asarray(x),
        {int: jnp.integer, float: jnp.floating, complex: jnp.complexfloating},
    )
    if jnp.issubdtype(x.dtype, wanted[kind]):
        is_short = kind is int and x.itemsize < jax.dtypes.canonicalize_dtype(int).itemsize
        return _cast(int, x) if is_short and not x.ndim else x
    if jnp.iscomplexobj(x):
        raise TypeError("This needs a real number, and got a complex one. Use `abs` or `cmath`.")
    return (
        lax.complex(x, jnp.zeros_like(x))
        if kind is complex and x.dtype == np.float32
        else _cast(kind, x)
    )


def _whole(rounded: Function, x: Any) -> Any:
    return _as_kind(int, rounded(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)


def _extreme(kind: str, *args: Any, key: Function | None = None, **default: Any) -> Any:
    """As in Python, the first wins a tie, and a NaN neither wins nor loses."""
    items = args if len(args) > 1 else list(*args)
    if not items:
        return max(items, **default)
    best, *others = ((x, key(x)) if key else (x,) for x in items)
    for other in others:
        wins = truth(runtime.operate(kind, other[-1], best[-1]))
        best = (
            runtime.pick([wins], [other, best]) if values.is_traced(wins) else (best, other)[wins]
        )
    return best[0]


def _sum(items: Any, start: Any = 0) -> Any:
    return functools.reduce(functools.partial(runtime.operate, "Add"), iter(items), start)


def _enumerate(array: Any) -> Any:
    return zip(np.ndindex(array.shape), array.ravel())


def _logical(combine: Function, start: bool, items: Any) -> Any:
    return functools.reduce(combine, map(truth, items), start)


def sorted_(items: Any, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
    # Equal items keep their order, even in reverse.
    step = -1 if reverse else 1
    items = list(items)[::step]
    keys = plain(list(map(key, items)) if key else items)
    if not values.is_traced(keys):
        ordered = [items[i] for i in sorted(range(len(items)), key=keys.__getitem__)]
    elif key is None and all(values.is_numeric(x) and not np.ndim(x) for x in keys):
        ordered = list(jnp.sort(jnp.asarray(keys)))
    else:
        columns = zip(*map(jax.tree.leaves, keys), strict=True)
        order = jnp.lexsort([jnp.asarray(column) for column in columns][::-1])
        ordered = [runtime.picked(items, i) for i in order]
    return runtime.made(ordered[::step])


def traced_range(*bounds: Any) -> TracedRange:
    if not all(jnp.issubdtype(jnp.result_type(x), jnp.integer) and not jnp.ndim(x) for x in bounds):
        raise TypeError("`range` takes integers. Convert a traced bound with `int`.")
    is_unsigned = lambda x: jnp.issubdtype(jnp.result_type(x), jnp.unsignedinteger)
    signed = [_cast(int, x) if is_unsigned(x) else values.widened(x) for x in bounds]
    start, stop, step = [*[0] * (len(bounds) == 1), *signed, 1][:3]
    return TracedRange(start, stop, step)


def _log(x: Any, base: Any = None) -> Any:
    return jnp.log(x) if base is None else jnp.log(x) / jnp.log(base)


def _is_close(x: Any, y: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    allowed = jnp.maximum(rel_tol * jnp.maximum(abs(x), abs(y)), abs_tol)
    return (x == y) | ((abs(x - y) <= allowed) & jnp.isfinite(x - y))


_REPLACEMENTS: list[tuple[Any, Function]] = [
    (max, functools.partial(_extreme, "Gt")),
    (min, functools.partial(_extreme, "Lt")),
    (sorted, sorted_),
    (sum, _sum),
    (np.ndenumerate, _enumerate),
]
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
    "range": traced_range,
    "round": lambda x, ndigits=None: _whole(jnp.rint, x) if ndigits is None else x.round(ndigits),
}
_MATH: dict[str, Function] = {
    **{name: functools.partial(_whole, getattr(jnp, name)) for name in ("ceil", "floor", "trunc")},
    "dist": lambda p, q: jnp.linalg.norm(jnp.asarray(p) - jnp.asarray(q)),
    "fsum": lambda items: jnp.asarray(list(items)).sum(),
    "gcd": lambda *xs: functools.reduce(jnp.gcd, xs),
    "lcm": lambda *xs: functools.reduce(jnp.lcm, xs),
    "ldexp": jnp.ldexp,
    "prod": lambda items, start=1: functools.reduce(operator.mul, items, start),
}
# These get their arguments as floats, or as complex numbers in `cmath`.
_OF_SCALARS: dict[str, Function] = {
    "hypot": lambda *xs: functools.reduce(jnp.hypot, xs, *[0] * (len(xs) == 1)),
    "isclose": _is_close,
    "lgamma": special.gammaln,
    "log": _log,
    "modf": lambda x: (x - jnp.trunc(x), jnp.trunc(x)),
    "remainder": lambda x, y: x - y * jnp.rint(x / y),
}
