"""Stencils: each rank and boundary rule, then what a kernel can hold, then transformations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.conformance.case import Case
from jaxstencil._api.stencils.boundary import Dirichlet, Neumann
from jaxstencil._api.stencils.stencil import stencil
from jaxstencil.primitives.stencil import stencil_p

_RULES = ["skip", "keep", "valid", "constant", "edge", "reflect", "symmetric", "wrap"]
# Large enough for interior tiles and vectors, and a multiple of neither.
_PLANE = (35, 139)
_SMALL = (9, 21)


def _case(
    name: str,
    kernel: Callable[..., Any],
    *inputs: Any,
    through: Callable[..., Any] = lambda fun: fun,
    x64: bool = False,
    **options: Any,
) -> Case:
    """An input is an array, or the shape of a random one. `through` transforms the stencil."""

    def arguments() -> list[Any]:
        random, dtype = np.random.default_rng(0), np.float64 if x64 else np.float32
        return [random.normal(size=x).astype(dtype) if isinstance(x, tuple) else x for x in inputs]

    def fun(backend: str, *arrays: Any) -> Any:
        return through(stencil(kernel, backend=backend, **options))(*arrays)

    return Case(name, stencil_p, fun, arguments, 1e-13 if x64 else 1e-5, x64)


def _lopsided(a: Any) -> Any:
    return a[0, 0] + 2 * a[-1, 0] - 3 * a[2, 1] + a[0, -2] / 4


def _solid(a: Any) -> Any:
    return a[0, 0, 0] + 2 * a[-1, 0, 0] - 3 * a[0, 1, 0] + 5 * a[1, -1, 1] + a[0, 0, -1]


def _nonlinear(a: Any, rate: Any) -> Any:
    return a[0, 0] + rate * jnp.tanh(a[-1, 0] * a[0, 1])


def _coupled(u: Any, v: Any) -> Any:
    return {"u": u[0, 0] * v[1, 0], "v": (v[0, -1] - u[-1, 1], u[0, 0] > v[0, 0])}


def _pixels(a: Any) -> Any:
    return a[1] - a[-1], a[0] // (a[1] % 5 - 2), (a[0] << 3 ^ a[-1]).astype(np.uint8)


def _each(names: str, *operands: Any) -> list[Any]:
    return [getattr(lax, name)(*operands) for name in names.split()]


def _on_floats(a: Any) -> Any:
    x, y = a[0, 0], a[1, 0]
    casts = [x.astype(dtype) for dtype in (np.int8, np.uint32, bool)]
    return _each("eq ne lt le gt ge min max rem div", x, y), _each("abs neg floor", x), casts


def _on_integers(a: Any) -> Any:
    names = """div rem min max lt bitwise_or bitwise_xor shift_left shift_right_arithmetic
        shift_right_logical"""
    signed = a[0, 0], a[1, 0]
    unsigned = [x.astype(np.uint32) for x in signed]
    return _each(names, *signed), _each(names, *unsigned), _each("abs bitwise_not", a[0, 0])


def _functions(a: Any) -> Any:
    x, whole = lax.tanh(a[0]), (a[0] * 99).astype(np.int32)
    names = "acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp expm1 sin sinh tan"
    positive = _each("acosh lgamma log log1p sqrt", x + 2) + _each("atan2 nextafter pow", x + 2, x)
    return _each(names, 0.9 * x), positive, _each("clz population_count", whole)


def _pairs(dtype: Any, *values: Any) -> np.ndarray:
    """Each column is one of the ordered pairs."""
    return np.reshape(np.meshgrid(*[np.array(values, dtype)] * 2), (2, -1))


def _halvings(a: Any) -> Any:
    halve = lambda state: (state[0] / 2, state[1] + 1)
    count = lambda x: lax.while_loop(lambda state: abs(state[0]) > 0.1, halve, (x, 0))[1]
    return lax.cond(a[-1] > 0, count, lambda x: -1, a[1])


def _weighted(a: Any, weights: Any) -> Any:
    return (a[-3:4, -3:4] * weights).sum()


def _graded(a: Any, curve: Any) -> Any:
    """An index from data, into a table that is too large to unroll."""
    return curve[(a[1] * 200).astype(int)] * a[-1].astype(np.float16)


def _noisy(a: Any) -> Any:
    return a[1] * 1j + jax.random.uniform(jax.random.fold_in(jax.random.key(0), *a.position))


def _pullback(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The last argument is the cotangent."""
    return lambda *arrays: jax.vjp(fun, *arrays[:-1])[1](arrays[-1])


def _tangent(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, rate, da, drate: jax.jvp(fun, (a, rate), (da, drate))[1]


_WALLS = [(Dirichlet(1.5), Neumann(np.linspace(0, 1, _PLANE[1], dtype="f"))), ("edge", "constant")]
_WEIGHTED: dict[str, Any] = {"boundary": "reflect", "standard_indexing": "weights"}
_BYTES = (np.arange(300) * 97 % 256).astype(np.uint8)
_FLOATS = _pairs(np.float32, np.nan, -np.inf, -2.5, 0, 1, 300, np.inf)
_INTEGERS = _pairs(np.int32, -(2**31), -7, -1, 0, 3, 31, 32)
_WITH_NAN = np.array([np.nan, 3, 6, 9, 12, np.inf, 15, 18], np.float32)

CASES = [
    *(_case(rule, _lopsided, _PLANE, boundary=rule, cval=-2) for rule in _RULES),
    _case("walls", _lopsided, _PLANE, boundary=_WALLS),
    _case("rank 1", lambda a: a[-1] - 2 * a[3], (3100,), boundary="wrap"),
    _case("rank 3", _solid, (9, 10, 35), boundary=["wrap", "reflect", "constant"]),
    _case("batch axes", _lopsided, (2, 7, 9, 3), axes=(2, 1), boundary="edge"),
    _case("wider than the array", lambda a: a[-5:2].sum(), (3,), boundary="reflect"),
    _case("stride", lambda a: a[-1:2, 0:2].max(), _PLANE, stride=(2, 3), boundary="symmetric"),
    _case("patches", lambda a: a[-1:1, -1:2], _SMALL, boundary="wrap"),
    _case("several fields", _coupled, _SMALL, (11, 22), boundary="edge"),
    _case("position", lambda a: a[1, 0] * a.position[0] - a.position[1], _SMALL),
    _case("integers", _pixels, _BYTES, boundary="wrap"),
    _case("operations on floats", _on_floats, _FLOATS, boundary="valid"),
    _case("operations on integers", _on_integers, _INTEGERS, boundary="valid"),
    _case("functions", _functions, (40,)),
    _case("NaN stays local", lambda a: a[-1:2].mean(), _WITH_NAN, boundary="edge"),
    _case("median", lambda a: jnp.nanmedian(a[-1:2]), _WITH_NAN, boundary="edge"),
    _case("loop in a branch", _halvings, (300,), boundary="constant"),
    _case("table and f16", _graded, (70,), (300,), standard_indexing="curve"),
    _case("keys and complex", _noisy, (70,), boundary="wrap"),
    _case("f64", _nonlinear, _SMALL, (), boundary="constant", cval=0.1, x64=True),
    _case("vmap", _nonlinear, _SMALL, (3,), through=lambda f: jax.vmap(f, (None, 0))),
    _case("tangent", _nonlinear, _SMALL, (), _SMALL, (), through=_tangent, boundary="reflect"),
    _case("linear adjoint", _lopsided, _PLANE, _PLANE, through=_pullback, boundary="symmetric"),
    _case("adjoint", _nonlinear, _PLANE, (), _PLANE, through=_pullback),
    _case("large window", _weighted, _SMALL, (7, 7), **_WEIGHTED),
    _case("large adjoint", _weighted, _SMALL, (7, 7), _SMALL, through=_pullback, **_WEIGHTED),
    _case("strided adjoint", _lopsided, _SMALL, (5, 11), through=_pullback, stride=2),
]
