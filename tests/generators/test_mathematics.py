"""Small matrices, roots and special functions in generated code, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from jax import lax

import jaxstencil
from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from tests.generators.places import in_kernel, in_loop
from tests.reference import noise


def of_matrices(fun, backend):
    return stencil(lambda a: fun(a[0]), channels="last", backend=backend)


def algebra(xp, a):
    definite = a @ a.conj().T + xp.eye(len(a), dtype=a.dtype)
    linalg = xp.linalg
    return linalg.solve(a, a[0]), linalg.inv(a), linalg.det(a), linalg.cholesky(definite)


def assert_like_numpy(a, backend, tolerance):
    expected = zip(*(algebra(np, each) for each in a.astype(np.result_type(a, float))))
    for got, wanted in zip(of_matrices(lambda a: algebra(jnp, a), backend)(a), expected):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_solves_pivot(size, x64):
    a = noise(11, size, size).astype(np.float64)
    a[0] = np.eye(size)[::-1]
    assert_like_numpy(a, "llvm", 1e-10)


def test_small_matrices_on_both_generators(generator):
    assert_like_numpy(noise(11, 2, 2) + 3 * np.eye(2, dtype=np.float32)[::-1], generator, 1e-4)


def test_complex_matrices(x64):
    real, imag = noise(2, 5, 2, 2).astype(np.float64)
    assert_like_numpy(real + 1j * imag, "llvm", 1e-10)


def test_singular_and_indefinite_matrices():
    a = np.stack([np.ones((4, 4)), -np.eye(4)]).astype(np.float32)
    fun = lambda a: (jnp.linalg.det(a), jnp.linalg.cholesky(a))
    jax.tree.map(np.testing.assert_array_equal, of_matrices(fun, "llvm")(a), jax.vmap(fun)(a))
    with pytest.raises(Unsupported, match="the limit is 12 rows"):
        of_matrices(jnp.linalg.inv, "llvm")(noise(3, 13, 13))


def test_every_triangular_solve():
    a = noise(5, 3, 3) + 3 * np.eye(3, dtype=np.float32)
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    options = [dict(zip(names, map(bool, flags))) for flags in np.ndindex(2, 2, 2, 2)]
    solves = lambda a: jnp.stack([lax.linalg.triangular_solve(a, a * a, **x) for x in options])
    np.testing.assert_allclose(of_matrices(solves, "llvm")(a), jax.vmap(solves)(a), atol=1e-4)


def test_the_gradient_of_a_solve():
    a = noise(9, 3, 3) + 4 * np.eye(3, dtype=np.float32)
    fun = lambda a: jnp.linalg.solve(a, a[0] ** 2).sum() + jnp.linalg.slogdet(a)[1]
    got = jax.grad(lambda a: of_matrices(fun, "llvm")(a).sum())(a)
    np.testing.assert_allclose(got, jax.vmap(jax.grad(fun))(a), atol=1e-4)


def cube_root(x):
    """It never ends below zero."""

    def newton(f, y):
        is_far = lambda y: (abs(f(y)) > 1e-5) | (y < 0)
        return lax.while_loop(is_far, lambda y: y - f(y) / (3 * y * y), y)

    return lax.custom_root(lambda y: y**3 - x, x, newton, lambda g, y: y / g(jnp.ones_like(y)))


@pytest.mark.filterwarnings("error")
def test_a_custom_root_is_native_under_vmap_and_masked_in_a_branch():
    x = np.float32([8, -1, 1])
    assert ": llvm" in jaxstencil.explain(jaxstencil.vmap(cube_root), x)
    roots = stencil(lambda a: cube_root(a[0]) if a[0] > 0 else 0.0, backend="llvm")
    np.testing.assert_allclose(roots(x), [2, 0, 1], rtol=1e-5)


@pytest.mark.parametrize("place", [in_kernel, in_loop])
def test_a_custom_root_and_its_slope(place, generator):
    x = np.linspace(1, 9, 21, dtype=np.float32)
    roots, pull = jax.vjp(place(cube_root, generator), x)
    np.testing.assert_allclose(roots, np.cbrt(x), rtol=1e-5)
    np.testing.assert_allclose(pull(np.ones_like(x))[0], np.cbrt(x) / (3 * x), rtol=1e-4)


WIDE = np.r_[np.geomspace(1e-8, 1e8, 300), np.linspace(0.01, 12, 300)]
NEAR_ONE = np.r_[np.linspace(-1, 1, 401), 1 - np.geomspace(1e-16, 0.1, 200), 1e-20, 2, np.nan]
# Each has its points, and the error in ulps that the docs state.
SPECIAL = {
    "erfinv": ([NEAR_ONE], 16),
    "i0e": ([np.r_[WIDE, -WIDE, 0, np.nan]], 16),
    "i1e": ([np.r_[WIDE, -WIDE, 0, np.nan]], 16),
    "zeta": ([1.5 + WIDE[300:], WIDE[:299:-1]], 16),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions(name, dtype, x64):
    points, ulps = SPECIAL[name]
    points = [x.astype(dtype) for x in points]
    got = in_kernel(getattr(jax.scipy.special, name), "llvm")(*points)
    expected = getattr(scipy.special, name)(*(x.astype(float) for x in points))
    np.testing.assert_allclose(got, expected, rtol=ulps * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_digamma(dtype, x64):
    x = np.r_[WIDE, -np.linspace(0.1, 30, 97), 0, np.inf, np.nan].astype(dtype)
    got, tolerance = in_kernel(lax.digamma, "llvm")(x), 16 * np.finfo(dtype).eps
    expected = np.where(x == -30, np.nan, scipy.special.digamma(x.astype(float)))
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def test_the_gamma_family_on_both_generators(generator):
    def family(special, a, x):
        incomplete = special.gammainc(a, x), special.gammaincc(a, x), special.betainc(a, 2.0, x / 9)
        return *incomplete, special.polygamma(2, x), special.i0e(x), special.erfinv(x / 9)

    a, x = np.random.default_rng(0).uniform(0.1, 8, (2, 33)).astype(np.float32)
    got = in_kernel(lambda a, x: family(jax.scipy.special, a, x), generator)(a, x)
    np.testing.assert_allclose(got, family(scipy.special, a, x), rtol=1e-4, atol=1e-7)


@pytest.mark.skipif(not hasattr(lax, "sinpi"), reason="this JAX has no `sinpi`")
def test_sines_of_half_turns_are_exact_at_their_zeros():
    x = np.r_[np.arange(-3, 3, 0.125), 2.0**24 + 2].astype(np.float32)
    got = in_kernel(lambda x: (lax.sinpi(x), lax.cospi(x)), "llvm")(x)
    angles = 180 * x.astype(float)
    np.testing.assert_allclose(
        got, [scipy.special.sindg(angles), scipy.special.cosdg(angles)], 3e-7
    )


def test_a_branch_for_each_platform(generator):
    choose = lambda x: lax.platform_dependent(x, cpu=jnp.negative, default=jnp.square)
    got = in_kernel(choose, generator)(np.float32([3]))
    assert got.tolist() == [-3 if generator == "llvm" else 9]
