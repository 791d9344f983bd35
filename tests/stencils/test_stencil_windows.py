"""Kinds of argument, index and dtype, and large windows."""

import array
import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import ndimage

from jaxstencil import stencil
from tests import reference
from tests.reference import noise


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "i8", "f2", "bfloat16", "f8", "c8"])
def test_dtypes(dtype, x64):
    values = np.array([1, 0, 100, 120, 7]).astype(jnp.dtype(dtype))
    result = stencil(lambda a: a[-1] + a[1], boundary="wrap")(values)
    wide = values.astype("i4") if dtype in ("?", "i1", "u2") else values
    np.testing.assert_array_equal(result, np.roll(wide, 1) + np.roll(wide, -1), strict=True)


def test_complex_gradients():
    z = (noise(6) + 1j * noise(6, seed=1)).astype("c8")
    ours = stencil(lambda a: a[1] * jnp.conj(a[0]) * 1j, boundary="wrap")
    rolled = lambda a: jnp.roll(a, -1) * jnp.conj(a) * 1j
    pullback = lambda f: jax.jit(lambda: jax.vjp(f, z)[1](z[::-1])[0])()
    np.testing.assert_allclose(pullback(ours), pullback(rolled), rtol=1e-5)


def test_whatever_jnp_asarray_takes():
    difference, grid = stencil(lambda a: a[1] - a[0], boundary="valid", axes=-1), noise(3, 6)
    for each in np.asfortranarray(grid), grid[::-1, ::-1], grid.tolist(), memoryview(grid):
        np.testing.assert_array_equal(difference(each), np.diff(np.float32(each)))
    for each in (1, 4, 9), array.array("i", [1, 4, 9]):
        assert difference(each).tolist() == [3, 5]


def test_rank_five(backend):
    kernel, field = lambda a: a[1, 0, -1, 0, 1] - a[0, 1, 0, -1, 0], noise(2, 3, 2, 3, 4)
    expected = reference.stencil(kernel, field, halo=[(-1, 1)] * 5, boundary="reflect")
    assert np.array_equal(stencil(kernel, boundary="reflect", backend=backend)(field), expected)


def test_pytrees_in_and_out(backend):
    Pair = collections.namedtuple("Pair", "u v")
    swap = lambda s, k, *, table: Pair(s.v[k] + table[1], s.u[-k])
    state = Pair(np.arange(4), np.arange(4) * 10)
    result = stencil(swap, boundary="keep", backend=backend)(state, 1, table=np.array([0, 5]))
    assert (result.u.tolist(), result.v.tolist()) == ([0, 25, 35, 3], [0, 0, 1, 30])


def test_windows_pass_into_jit_and_control_flow(backend):
    @stencil(boundary="wrap", backend=backend)
    def kernel(a):
        looped = lax.fori_loop(-2, 3, lambda k, total: total + k * a[k], 0.0)
        mapped = jax.vmap(lambda k: a[k])(jnp.array([3, -1])).sum()
        chosen = lax.cond(a[0] > 1, lambda w: w[1], jax.checkpoint(lambda w: w[-1]), a)
        return jax.jit(lambda w: w[2])(a) + looped + mapped + chosen

    x = noise(9)
    at = lambda k: np.roll(x, -k)
    looped = sum(k * at(k) for k in range(-2, 3))
    assert kernel.halo(x) == ((-2, 3),)
    expected = at(2) + looped + at(3) + at(-1) + np.where(x > 1, at(1), at(-1))
    np.testing.assert_allclose(kernel(x), expected, rtol=1e-5)


def test_offsets_that_depend_on_data_are_clamped(backend):
    pick = stencil(lambda a, k: a[k[0]], boundary="edge", neighborhood=[(-1, 2)], backend=backend)
    x, k = noise(6), np.array([1, -9, 9, 0, 2, -1])
    sources = np.clip(np.arange(6) + np.clip(k, -1, 2), 0, 5)
    assert np.array_equal(pick(x, k), x[sources])
    assert np.array_equal(jax.grad(lambda x: pick(x, k).sum())(x), np.bincount(sources))


def test_unused_reads_widen_the_halo():
    assert stencil(lambda a: (a[3, -2], a[1, 1])[1]).halo(noise(5, 5)) == ((0, 3), (-2, 1))


def test_explain():
    text = stencil(lambda a, b: a[-1:2, 0].sum() * b[0, 2]).explain(noise(8, 9), noise(8, 9))
    assert "taps: a[-1:2, 0], b[0, 2]\nhalo: ((-1, 1), (0, 2))" in text
    assert "backend: llvm, on cpu" in text


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1)])
def test_arrays_with_no_computed_cells(shape, backend):
    for rule, size in ("skip", shape), ("wrap", shape), ("valid", np.maximum(0, np.add(shape, -1))):
        ours = stencil(lambda a: a[1, 0] * a[0, -1], boundary=rule, backend=backend)
        x = noise(*shape)
        value, gradient = jax.jit(lambda x, f=ours: (f(x), jax.grad(lambda x: f(x).sum())(x)))(x)
        assert (value.shape, gradient.shape) == (tuple(size), shape)
        # A lone cell that wraps is its own neighbour.
        np.testing.assert_allclose(gradient, 2 * x * (rule == "wrap"), rtol=1e-6)
    assert not stencil(lambda a: a[1, 0], backend=backend)(noise(*shape)).any()


def weighted(window, backend):
    cells = tuple(slice(-(size // 2), size // 2 + 1) for size in window)
    return stencil(lambda a, *, w: (a[cells] * w).sum(), boundary="reflect", backend=backend)


@pytest.mark.parametrize("window, shape", [((31, 31), (40, 70)), ((7, 7, 7), (8, 9, 40))])
def test_large_windows(window, shape, backend):
    x, w = noise(*shape), noise(*window) - 1
    expected = ndimage.correlate(x, w, mode="mirror")
    np.testing.assert_allclose(weighted(window, backend)(x, w=w), expected, atol=1e-4)


def test_a_large_window_and_its_gradients_never_exist_whole(backend):
    x, w = (jax.ShapeDtypeStruct(shape, "f") for shape in [(2048, 2048), (13, 13)])
    loss = lambda x, w: jnp.square(weighted(w.shape, backend)(x, w=w)).sum()
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * x.size


def test_gradients_of_a_large_window(backend):
    x, w, dx, dw, weights = (
        noise(*shape, seed=i, dtype=float) - 1
        for i, shape in enumerate([(20, 37), (13, 13), (20, 37), (13, 13), (20, 37)])
    )
    ours = lambda x, w: weighted((13, 13), backend)(x, w=w)
    got_x, got_w = jax.jit(lambda: jax.vjp(ours, x, w)[1](jnp.asarray(weights)))()
    for got, direction, moved in (got_x, dx, (dx, w)), (got_w, dw, (x, dw)):
        slope = np.vdot(ndimage.correlate(*moved, mode="mirror"), weights)
        np.testing.assert_allclose(np.vdot(got, direction), slope, atol=1e-3)
