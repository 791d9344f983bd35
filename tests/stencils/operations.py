"""Kernels that between them use each operation that the code generators have.

Each takes a vector of five values. The oracle is JAX itself, mapped over explicit windows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil import stencil

_SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1.5, np.inf, -np.inf, np.nan, 3e9, -3e9, 2**31, 1, 1]
_random = np.random.default_rng(0)
FLOATS = np.float32([*_random.normal(size=20) * 3, *_random.choice(_SPECIAL, 150)])
INTEGERS = _random.choice(np.int32([0, 1, -1, 2, 3, -7, 31, 32, 100, 2**31 - 1, -(2**31)]), 170)
TAME = np.float32(_random.uniform(0.1, 0.9, 37))
MATRIX = np.float32(_random.normal(size=(5, 3)))


def _arithmetic(v):
    x, y = v[:2]
    return [
        *(f(x, y) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)),
        *(f(x, y) for f in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)),
        *(f(x) for f in (lax.neg, jnp.abs, lax.sign, jnp.square)),
        lax.clamp(x, y, v[2]),
        x**3,
        x // y,
        x % y,
    ]


def _rounding(v):
    x = v[0]
    return [
        *(f(x) for f in (lax.floor, lax.ceil, lax.round, jnp.round, jnp.trunc, jnp.isfinite)),
        *(f(x) for f in (jnp.isnan, jnp.signbit, jnp.nan_to_num, jax.nn.relu)),
        jnp.copysign(x, v[1]),
    ]


def _casts(v):
    kinds = [bool, "i1", "u1", "i2", "u2", "i4", "u4", "f4"]
    return [v[0].astype(kind) for kind in kinds] + [(v[0] > 0).astype("f4")]


def _bits(v):
    shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
    return [
        result
        for x, y in (v[:2], v[:2].astype("u4"), v[:2].astype("i1"))
        for result in (
            *(f(x, y) for f in (*shifts, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)),
            *(f(x, y) for f in (lax.div, lax.rem, lax.lt, lax.max)),
            *(f(x) for f in (lax.bitwise_not, lax.clz, lax.population_count)),
        )
    ]


def _logic(v):
    b = v > 0
    return [b[0] ^ b[1], ~b[0] | b[1], b[0] < b[1], b.any(), b.all(), b.sum(), b.max(), b.argmax()]


def _reductions(v):
    reductions = jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.nanmax
    return [f(v) for f in reductions] + [lax.cummax(v, reverse=True), jnp.cumsum(v > 1)]


def _sorts(v):
    return [jnp.sort(v), jnp.argsort(v), jnp.sort(v, descending=True)[1], jnp.median(v)]


def _ranks(v):
    return [
        *lax.top_k(v, 2),
        jnp.nanpercentile(v.clip(-9, 9), 30),
        jnp.searchsorted(jnp.sort(MATRIX[:, 0]), v[0]),
    ]


def _indexing(v):
    i = v[0] % 9 - 2
    return [
        v[i],
        v.at[i].get(mode="fill", fill_value=-5),
        v.at[i].set(9),
        jnp.zeros(4, v.dtype).at[v % 4].add(1),
        lax.dynamic_slice(v, [i], [2]),
        lax.dynamic_update_slice(v, v[:2], [i]),
        jnp.asarray(MATRIX)[i, 1],
        jnp.pad(v, 1)[::-2],
        jnp.roll(v, 2),
    ]


def _products(v):
    square = v[:4].reshape(2, 2)
    return [
        v @ MATRIX,
        jnp.einsum("ij,kj->ik", square, square),
        jnp.linalg.det(square),
        jnp.linalg.norm(v),
        jnp.trace(square),
        v.std(),
        jnp.polyval(v, v[0]),
    ]


def _transcendental(v):
    x, y = v[:2]
    functions = [jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.log2, jnp.log10, jnp.sin, jnp.cos]
    functions += [jnp.tan, jnp.tanh, jnp.sinh, jnp.cosh, jnp.arcsin, jnp.arccos, jnp.arctan]
    functions += [jnp.arcsinh, jnp.arctanh, jnp.cbrt, jnp.sqrt, lax.rsqrt, lax.erf, lax.erfc]
    functions += [lax.lgamma, jax.nn.sigmoid, jax.nn.gelu, jax.nn.softplus, jnp.exp2]
    pairs = [jnp.power, jnp.arctan2, jnp.hypot, jnp.logaddexp]
    return [f(x) for f in functions] + [f(x, y) for f in pairs] + [jax.nn.logsumexp(v)]


def _control_flow(v):
    doubled = lax.while_loop(lambda s: s[0] < 5, lambda s: (2 * s[0], s[1] + 1), (v[0], 0))
    return [
        *doubled,
        lax.switch((v[0] * 5).astype(int) - 1, [jnp.sum, jnp.min, jnp.max], v),
        *lax.scan(lambda total, x: (total / 2 + x, total), 0.0, v, reverse=True),
        lax.fori_loop(0, 300, lambda i, x: x * 0.5 + v[i % 5], 0.0),
        jax.grad(lambda x: jnp.tanh(x * v[1]))(v[0]),
    ]


OPERATIONS = {
    "float arithmetic": (_arithmetic, FLOATS),
    "integer arithmetic": (_arithmetic, INTEGERS),
    "rounding": (_rounding, FLOATS),
    "float casts": (_casts, FLOATS),
    "integer casts": (_casts, INTEGERS),
    "bits": (_bits, INTEGERS),
    "logic": (_logic, INTEGERS),
    "float reductions": (
        _reductions,
        np.where(abs(FLOATS) > 1e9, np.copysign(np.inf, FLOATS), FLOATS),
    ),
    "integer reductions": (_reductions, INTEGERS),
    "float sorts": (_sorts, FLOATS),
    "integer sorts": (_sorts, INTEGERS),
    "ranks": (_ranks, FLOATS),
    "indexing": (_indexing, INTEGERS),
    "products": (_products, TAME),
    "transcendental": (_transcendental, TAME),
    "control flow": (_control_flow, TAME),
}


def as_stencil(name, backend):
    fun, _ = OPERATIONS[name]
    return stencil(lambda a: fun(a[0:5]), boundary="valid", backend=backend)


def check(name, backend):
    fun, array = OPERATIONS[name]
    windows = np.lib.stride_tricks.sliding_window_view(array, 5)
    results = as_stencil(name, backend)(array)
    for i, (got, wanted) in enumerate(zip(results, jax.jit(jax.vmap(fun))(windows), strict=True)):
        got, wanted, options = np.asarray(got), np.asarray(wanted), {"err_msg": f"result {i}"}
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True, **options)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True, **options)
