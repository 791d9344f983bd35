"""The error of the vector elementary functions, in units of the last place."""

import jax
import numpy as np
import pytest
from jax import lax

from jaxstencil import stencil

# Each function, the same in NumPy, and the greatest error allowed.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, 1.5),
    "expm1": (lax.expm1, np.expm1, 2),
    "log": (lax.log, np.log, 1.5),
    "log1p": (lax.log1p, np.log1p, 2),
    "sin": (lax.sin, np.sin, 2.5),
    "cos": (lax.cos, np.cos, 2.5),
    "tan": (lax.tan, np.tan, 4),
    "sinh": (lax.sinh, np.sinh, 3),
    "cosh": (lax.cosh, np.cosh, 2),
    "tanh": (lax.tanh, np.tanh, 3),
    "exp2": (lax.exp2, np.exp2, 1.5),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 3),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 1.5),
    "sqrt": (lax.sqrt, np.sqrt, 0.51),
    "atan": (lax.atan, np.arctan, 2),
    "pow": (lambda x: lax.pow(x, x.dtype.type(2.75)), lambda x: x**2.75, 1),
}


def arguments(dtype):
    """Every magnitude, the ranges in which results change, and where reductions change branch."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    magnitudes = 2 ** random.uniform(info.minexp + 2, info.maxexp - 1, 4000)
    ranges = [random.uniform(0, end, 4000) for end in (1, 2, 30, 1.1 * np.log(info.max), 1e4, 2e6)]
    edges = [np.arange(1, 4000) * np.pi / 2, np.arange(1, 300) * np.log(2) / 2, [0, np.inf, np.nan]]
    x = np.concatenate([magnitudes, *ranges, *edges, [1, info.max]]).astype(dtype)
    return np.concatenate([x, -x])


def check_all(dtype):
    x, wider = arguments(dtype), np.float64 if dtype == np.float32 else np.longdouble
    if np.finfo(wider).nmant <= np.finfo(dtype).nmant:
        pytest.skip("needs a long double that is longer than a double")
    kernel = lambda a: {name: fun(a[0]) for name, (fun, _, _) in FUNCTIONS.items()}
    results = jax.device_get(stencil(kernel, backend="llvm")(x))
    errors, tiny = {}, np.finfo(dtype).tiny
    for name, (_, exact, _) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            wanted = exact(x.astype(wider))
            got, rounded = results[name], wanted.astype(dtype)
        # XLA's threads flush subnormal numbers to zero.
        is_normal = np.isfinite(rounded) & (abs(rounded) >= tiny)
        np.testing.assert_allclose(got[~is_normal], rounded[~is_normal], 0, tiny, err_msg=name)
        assert np.array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0])), name
        unit = np.spacing(np.nextafter(abs(rounded[is_normal]), 0))
        errors[name] = float(np.max(abs(got[is_normal] - wanted[is_normal]) / unit))
    assert {name: e for name, e in errors.items() if not e <= FUNCTIONS[name][2]} == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ulps(dtype, x64):
    check_all(dtype)


@pytest.mark.parametrize("vector_bits", [128], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ulps_with_no_fused_multiply(dtype, vector_bits, x64):
    check_all(dtype)


def test_special_powers():
    values = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 2**30])
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    got = np.asarray(stencil(lambda a, b: a[0] ** b[0], backend="llvm")(x, y))
    with np.errstate(all="ignore"):
        wanted = (x.astype(float) ** y.astype(float)).astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=2e-7)
    assert np.array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))
