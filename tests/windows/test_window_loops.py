"""Large windows that have no algorithm, however they are written, become loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import stencil
from jaxstencil.lowering.llvm import compiler
from tests import reference
from tests.programs.compiled import assert_close
from tests.reference import noise


def weight(xp, a, i, j):
    return xp.exp(-((a[i, j] - a[0, 0]) ** 2)) * (1 + i * j / 50)


def by_python(a, xp=jnp, half=4):
    offsets = itertools.product(range(-half, half + 1), repeat=2)
    return sum(weight(xp, a, i, j) for i, j in offsets)


def by_fori_loop(a, half=4):
    row = lambda i, total: lax.fori_loop(
        -half, half + 1, lambda j, total: total + weight(jnp, a, i, j), total
    )
    return lax.fori_loop(-half, half + 1, row, 0.0)


def by_arrays(a, half=4):
    near = np.arange(-half, half + 1)
    return weight(jnp, a, near[:, None], near).sum()


@pytest.mark.parametrize("kernel", [by_python, by_fori_loop, by_arrays])
def test_values(kernel, any_backend):
    x, numpy_kernel = noise(6, 19), lambda a: by_python(a, np)
    expected = reference.stencil(numpy_kernel, x, halo=[(-4, 4)] * 2, boundary="wrap")
    assert_close(stencil(kernel, boundary="wrap", backend=any_backend)(x), expected.astype("f"))


def test_gradient(backend):
    x, direction = noise(6, 19), noise(6, 19, seed=1) - 1
    ours = stencil(by_python, boundary="edge", backend=backend)
    got = np.vdot(jax.jit(jax.grad(lambda x: (ours(x) ** 2).sum()))(x), direction)
    options = {"halo": [(-4, 4)] * 2, "boundary": "edge"}
    loss = lambda x: (reference.stencil(lambda a: by_python(a, np), x, **options) ** 2).sum()
    np.testing.assert_allclose(got, reference.derivative(loss, [x], [direction]), 1e-3)


def test_a_stopped_gradient_stays_stopped():
    def loss(x, w):
        kernel = lambda a: sum(lax.stop_gradient(w)[i] * a[i] for i in range(70))
        return stencil(kernel, boundary="wrap")(x).sum()

    of_x, of_w = jax.grad(loss, (0, 1))(noise(90), jnp.ones(70))
    assert (of_x == 70).all() and not of_w.any()


def test_non_local_means(backend):
    def kernel(xp, a):
        patch = lambda i, j: a[i - 1 : i + 2, j - 1 : j + 2]
        offsets = list(itertools.product(range(-3, 4), repeat=2))
        weights = [xp.exp(-((patch(*at) - patch(0, 0)) ** 2).sum()) for at in offsets]
        return sum(w * a[at] for w, at in zip(weights, offsets)) / sum(weights)

    x = noise(5, 19)
    expected = reference.stencil(lambda a: kernel(np, a), x, halo=[(-4, 4)] * 2, boundary="edge")
    assert_close(stencil(lambda a: kernel(jnp, a), boundary="edge", backend=backend)(x), expected)


@pytest.mark.parametrize("kernel", [by_fori_loop, by_arrays])
def test_code_does_not_grow_with_the_window(kernel, monkeypatch):
    sizes = []
    monkeypatch.setattr(compiler, "register", lambda module: sizes.append(len(str(module))) or "x")
    for half in 24, 88:
        ours = stencil(lambda a, half=half: kernel(a, half), boundary="edge", backend="llvm")
        ours.explain(jax.ShapeDtypeStruct((300, 300), "f"))
    assert sizes[-1] < 1.5 * sizes[0]


def test_a_patch_as_the_result(any_backend):
    x = noise(90)
    patches = stencil(lambda a: a[0:70] - a[0], boundary="valid", backend=any_backend)(x)
    assert np.array_equal(patches, np.lib.stride_tricks.sliding_window_view(x, 70) - x[:21, None])


@pytest.mark.parametrize(
    "backend", ["llvm", pytest.param("triton_interpreter", marks=pytest.mark.triton)]
)
def test_a_histogram_of_each_window(backend):
    x = (noise(100) * 12).astype("u1")
    mode = lambda a: jnp.bincount(a[0:70], length=15).argmax()
    windows = np.lib.stride_tricks.sliding_window_view(x, 70)
    expected = [np.bincount(window)[:15].argmax() for window in windows]
    assert stencil(mode, boundary="valid", backend=backend)(x).tolist() == expected
