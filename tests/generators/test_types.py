"""Complex numbers, f16 and bf16 in generated code. NumPy is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from tests.generators.places import PLACES, in_kernel
from tests.reference import noise

HALVES = [np.float16, jnp.bfloat16]
FUNCTIONS = "abs conj cos cosh exp expm1 log log1p sin sinh sqrt square tan tanh".split()


def complex_noise(*shape):
    real, imag = noise(2, *shape)
    return (real + 1j * imag).astype(np.complex64)


def laplacian(xp, u):
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


@pytest.mark.parametrize("place", PLACES)
def test_complex_arithmetic(place, generator):
    fun = lambda x, y: (x * y - 2j * x / y + x**3, abs(x) + y.imag, x == y)
    x, y = complex_noise(2, 37)
    y[3] = x[3]
    for got, expected in zip(place(fun, generator)(x, y), fun(x, y)):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype, x64):
    z = np.r_[complex_noise(40) * 3, 1e-6 + 2e-6j, -4, complex(-4, -0.0), 30 + 1j, 2j].astype(dtype)
    every = lambda xp, z: [
        *(getattr(xp, name)(z) for name in FUNCTIONS),
        z ** (0.5 + 1j),
        xp.sign(z),
    ]
    wide = z.astype(np.clongdouble)
    for got, expected in zip(in_kernel(lambda z: every(jnp, z), "llvm")(z), every(np, wide)):
        tolerance = 20 * np.finfo(dtype).eps
        np.testing.assert_allclose(got, expected.astype(got.dtype), rtol=tolerance, atol=1e-13)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_float_is_rounded_after_each_operation(dtype, generator):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)[:: 1 if generator == "llvm" else 61]
    y = x[::-1].copy() if dtype == np.float16 else np.roll(x, 300)
    fun = lambda x, y: ((x + y) * x - y, (x.astype("f4") * 1.001).astype(dtype), x < y)
    # XLA's threads flush f32's subnormal numbers, which are bf16's too.
    with np.errstate(all="ignore"):
        is_plain = ~(abs(x.astype("f4")) < 1e-15) & ~(abs(y.astype("f4")) < 1e-15) | (
            dtype == np.float16
        )
        expected = fun(x, y)
    for got, wanted in zip(in_kernel(fun, generator)(x, y), expected):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(*(np.asarray(z, "f4")[is_plain] for z in (got, wanted)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("place", PLACES[1:])
def test_16_bit_floats_elsewhere(place, dtype):
    x, y = noise(2, 37).astype(dtype)
    got = place(lambda x, y: jnp.maximum(x * y + x, y), "llvm")(x, y)
    np.testing.assert_array_equal(got, np.maximum(x * y + x, y), strict=True)


@pytest.mark.parametrize("dtype", [*HALVES, np.complex64])
def test_windows_rims_and_gradients(dtype, generator):
    x = (complex_noise(14, 21) if dtype == np.complex64 else noise(14, 21)).astype(dtype)
    weights = x[:3, :3]
    kernel = lambda a, *, w: (a[-1:2, -1:2] * w).sum() + a[-4:5, -4:5].mean()
    ours = lambda x, w: stencil(kernel, boundary="wrap", backend=generator)(x, w=w)

    def plain(x, w):
        wide = jnp.result_type(x.dtype, np.float32)
        i, j, down, right = np.ix_(range(14), range(21), range(-4, 5), range(-4, 5))
        windows = x.astype(wide)[(i + down) % 14, (j + right) % 21]
        return (windows[..., 3:6, 3:6] * w.astype(wide)).sum((2, 3)) + windows.mean((2, 3))

    def with_gradients(f):
        slopes = jax.grad(lambda *xs: (f(*xs).real * x.real).sum(), (0, 1))
        return jax.jit(lambda *xs: (f(*xs), *slopes(*xs)))(x, weights)

    for got, expected in zip(with_gradients(ours), with_gradients(plain)):
        assert got.dtype == dtype
        got, expected = (np.asarray(z).astype(np.complex64) for z in (got, expected))
        assert abs(got - expected).max() < 8 * jnp.finfo(dtype).eps * abs(expected).max()


@pytest.mark.parametrize("dtype", [*HALVES, np.complex64])
def test_time_steps_are_fused(dtype, generator):
    u = (complex_noise(24, 40) if dtype == np.complex64 else noise(24, 40)).astype(dtype)
    rate = np.asarray(0.125 + 0.05j if dtype == np.complex64 else 0.125, dtype)
    step = lambda u, xp=jnp: u + rate * laplacian(xp, u).astype(dtype)
    run = lambda u: jaxstencil.iterate(step, u, 3, backend=generator)
    assert "no, since" not in jaxstencil.explain(run, u)
    got, expected = run(u), step(step(step(u, np), np), np)
    assert got.dtype == dtype
    np.testing.assert_allclose(*(np.asarray(z).astype("c8") for z in (got, expected)), atol=1e-6)


def test_a_complex_program_with_a_transform_in_it():
    def step(u, _):
        u = u + (0.1 + 0.2j) * laplacian(jnp, u) - 0.1j * abs(u) ** 2 * u
        return jnp.fft.ifft(0.9 * jnp.fft.fft(u)), (u * u.conj()).sum()

    def loss(u):
        last, sums = lax.scan(step, u, length=3)
        return (abs(laplacian(jnp, last)) ** 2).sum() + sums.real.sum()

    u = complex_noise(24, 40) / 3
    got, expected = (
        jax.value_and_grad(f)(u) for f in (jaxstencil.fuse(loss, backend="llvm"), loss)
    )
    jax.tree.map(lambda *xs: np.testing.assert_allclose(*xs, rtol=1e-4, atol=1e-4), got, expected)


def test_native_code_takes_complex_arrays_without_a_copy():
    kernel = stencil(lambda a: a[1] * a[-1], backend="llvm")
    for fun in kernel, jaxstencil.fuse(lambda u: jnp.roll(u, 1) * u, backend="llvm"):
        text = jax.jit(fun).lower(complex_noise(64)).as_text()
        assert (
            "custom_call" in text
            and "stablehlo.real" not in text
            and "stablehlo.complex" not in text
        )


def test_an_operation_with_no_rule_is_named():
    with pytest.raises(Unsupported, match="no rule for `asin` on complex64"):
        in_kernel(jnp.arcsin, "llvm")(complex_noise(9))
