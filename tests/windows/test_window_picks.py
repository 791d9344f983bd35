"""Offsets that depend on data, in neighbourhoods too large to unroll."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import stencil
from jaxstencil.lowering.llvm import compiler
from tests.reference import noise

SHAPE = 5, 23


def shifts(half, seed):
    """Some lie past the neighbourhood."""
    return np.random.default_rng(seed).integers(-half - 2, half + 3, SHAPE, "i4")


def warp(half, backend):
    options = {"boundary": "wrap", "neighborhood": [(-half, half)] * 2, "backend": backend}
    return stencil(lambda a, down, right: a[down[0, 0], right[0, 0]], **options)


def sources(half, *offsets):
    cells = np.indices(SHAPE)
    return tuple((i + k.clip(-half, half)) % size for i, k, size in zip(cells, offsets, SHAPE))


@pytest.mark.parametrize("half", [3, 9])
def test_a_cell_keeps_its_bits(half, any_backend):
    x = np.resize(np.float32([-0.0, np.nan, 1.5, np.inf, 0, -np.inf, -3]), SHAPE)
    offsets = shifts(half, 0), shifts(half, 1)
    got = np.asarray(warp(half, any_backend)(x, *offsets))
    np.testing.assert_array_equal(got.view("i4"), x[sources(half, *offsets)].view("i4"))


@pytest.mark.parametrize(
    ("dtype", "backend"), [("?", "llvm"), ("u1", "llvm"), ("u4", "llvm"), ("F", "xla")]
)
def test_other_types(dtype, backend):
    x = (shifts(50, 2) * (1 + 2j if dtype == "F" else 1)).astype(dtype)
    offsets = shifts(9, 0), shifts(9, 1)
    np.testing.assert_array_equal(warp(9, backend)(x, *offsets), x[sources(9, *offsets)])


@pytest.mark.parametrize("half", [3, 9])
def test_the_gradient_goes_to_the_cells_that_were_read(half, backend):
    offsets, weights = (shifts(half, 0), shifts(half, 1)), noise(*SHAPE)
    weights[2, 7] = np.inf
    expected = np.zeros(SHAPE)
    np.add.at(expected, sources(half, *offsets), weights)
    _, back = jax.vjp(lambda x: warp(half, backend)(x, *offsets), noise(*SHAPE, seed=1))
    np.testing.assert_allclose(back(weights)[0], expected, 1e-5)


def test_a_moving_slice_and_its_second_derivative(backend):
    kernel = lambda a, k: (a[-1:1, k[0, 0] + jnp.arange(3)] ** 2).sum()
    ours = stencil(kernel, boundary="wrap", neighborhood=[(-1, 0), (-150, 150)], backend=backend)
    k = shifts(150, 0)

    def plain(x, k):
        cells = [sources(150, np.int32(i), k + j) for i in (-1, 0) for j in range(3)]
        return sum(x[each] ** 2 for each in cells)

    def curvature(f):
        slope = jax.grad(lambda x: (f(x, k) ** 2).sum())
        return jax.jit(lambda x, v: jax.jvp(slope, [x], [v]))(noise(*SHAPE), noise(*SHAPE, seed=1))

    np.testing.assert_allclose(curvature(ours), curvature(plain), 1e-4)


def test_the_code_does_not_grow_with_the_neighbourhood(monkeypatch):
    lengths, register = [], compiler.register
    monkeypatch.setattr(compiler, "register", lambda x: lengths.append(len(str(x))) or register(x))

    def length(half):
        lengths.clear()
        loss = lambda x, k: (warp(half, "llvm")(x, k, k) ** 2).sum()
        jax.jit(jax.grad(loss)).lower(noise(300, 300), np.zeros((300, 300), "i4"))
        return sum(lengths)

    assert 0 < length(56) < 1.5 * length(24)


@pytest.mark.parametrize("dtype", ["i1", "u4", "i4"])
def test_a_slice_of_a_box_is_clamped(dtype, backend):
    x, starts = noise(330), np.resize([-128, -1, 0, 127, 299, 300, 5000], 330).astype(dtype)
    kernel = lambda a, k: lax.dynamic_slice(
        a[0:300], [k[0].astype(dtype)], [1], allow_negative_indices=False
    )[0]
    expected = x[(np.arange(330) + starts.astype(int).clip(0, 299)) % 330]
    np.testing.assert_array_equal(
        stencil(kernel, boundary="wrap", backend=backend)(x, starts), expected
    )
