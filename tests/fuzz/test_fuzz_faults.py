"""Faults that random programs found, each at its smallest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from jaxstencil.lowering.llvm import host
from tests import reference
from tests.fuzz import expressions
from tests.processors import with_vector_bits
from tests.reference import noise


def test_bools_accumulate_through_an_overlapping_view(backend):
    values = np.array([[False, True], [False, False]])
    added = jaxstencil.strided_add(np.zeros(3, bool), values, (2, 2), (1, 1), backend=backend)
    assert added.tolist() == [False, True, False]


def test_the_derivative_of_a_maximum_finds_the_value_that_it_came_from(backend):
    """XLA computed the values twice, rounded differently, and divided by a count of no matches."""
    excess = lambda w: abs(w - w.mean(-1, keepdims=True) + 0.01).max(-1)
    ours = jaxstencil.stencil(lambda a: excess(a[0:3]), boundary="valid", backend=backend)
    x, direction = noise(300), noise(300, seed=1)
    slopes = jax.jit(lambda x, t: jax.jvp(ours, (x,), (t,))[1])(x, direction)
    in_numpy = lambda x: excess(np.lib.stride_tricks.sliding_window_view(x, 3))
    expected = reference.derivative(in_numpy, [x], [direction.astype(float)], step=1e-7)
    np.testing.assert_allclose(slopes, expected, atol=1e-5)


@pytest.mark.parametrize("primitive", ["masked_while", "scan_along_axis"])
def test_the_derivative_of_a_maximum_in_a_loop(primitive):
    def slopes(backend):
        def step(y, x):
            y = expressions.FLOAT["largest"](jnp, y, x)
            return y, y

        def lane(y, x):
            body = lambda state: (state[0] + x, step(state[1], x)[0])
            return jaxstencil.masked_while(lambda s: s[0] < 2, body, (x, y), backend=backend)[1]

        def fun(y, xs):
            if primitive == "masked_while":
                return jax.vmap(lane)(y, xs[:, 0])
            f = lambda total, x, y: (total + step(y, x)[0], step(x, y)[0])
            return jaxstencil.scan_along_axis(f, 0.0, xs, y, backend=backend)[1]

        return jax.jit(lambda *xs: jax.jvp(fun, xs, xs)[1])(noise(100), noise(100, 3))

    np.testing.assert_allclose(slopes("xla"), slopes("llvm"), atol=1e-5, equal_nan=False)


def centred(w):
    return w - w.mean() + 0.01


NESTED_MAXIMA = {
    "in a branch": lambda w: lax.cond(w[0] > 0, lambda v: abs(centred(v)).max(), jnp.sum, w),
    "of a branch": lambda w: abs(lax.cond(w[0] > 0, centred, jnp.sin, w)).max(),
    "in a loop": lambda w: lax.fori_loop(
        0, 2, lambda _, y: y + abs(centred(w * y + 0.3)).max(), 1.0
    ),
}


@pytest.mark.parametrize("fun", NESTED_MAXIMA.values(), ids=NESTED_MAXIMA)
def test_the_derivative_of_a_maximum_across_control_flow(fun):
    def slopes(backend):
        ours = jaxstencil.stencil(lambda a: fun(a[0:3]), boundary="valid", backend=backend)
        return jax.jit(lambda x, t: jax.jvp(ours, (x,), (t,))[1])(noise(3000), noise(3000, seed=1))

    np.testing.assert_allclose(slopes("xla"), slopes("llvm"), atol=1e-4, equal_nan=False)


def test_a_row_of_fifteen_that_wraps_at_one_end_with_the_widest_vectors():
    """See `tests.processors`."""
    x, options = noise(3, 15), {"boundary": ["edge", ("wrap", "constant")], "backend": "llvm"}
    with host.generating_for(with_vector_bits(512)):
        found = jaxstencil.stencil(lambda a: a[0, -1] + a[0, 1], **options)(x)
    np.testing.assert_array_equal(found, np.roll(x, 1, 1) + np.pad(x[:, 1:], [(0, 0), (0, 1)]))


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_a_constant_that_is_transposed_and_back(dtype, any_backend, x64):
    """XLA folded its cast to bits as if it were still transposed."""
    constant = np.arange(16).reshape(2, 4, 2).astype(dtype)
    double = jaxstencil.stencil(lambda a: 2 * a[0, 0], channels="first", backend=any_backend)
    moved = jax.jit(lambda x: double(jnp.moveaxis(x, -1, 0)))
    np.testing.assert_array_equal(
        jax.jit(lambda: moved(constant))(), np.moveaxis(2 * constant, -1, 0)
    )


def test_the_gradient_of_a_sweep_whose_test_is_an_exact_tie(backend):
    """The second sweep finds the same times again. XLA then took neither side of the `if`."""

    def arrival(time, slowness):
        a, b = min(time[-1, 0], time[1, 0]), min(time[0, -1], time[0, 1])
        h = slowness[0, 0]
        new = min(a, b) + h if abs(a - b) >= h else (a + b + (2 * h * h - (a - b) ** 2) ** 0.5) / 2
        return new if new < time[0, 0] else time[0, 0]

    def total(slowness):
        time = jnp.full(slowness.shape, 100.0).at[0, 0].set(0)
        for back in False, True:
            options = {"boundary": "edge", "reverse": back, "backend": backend}
            time = jaxstencil.sweep(arrival, **options)(time, slowness)
        return time.sum()

    # The times are proportional to the slowness, so Euler's identity gives the gradient's sum.
    evaluate = jax.jit(jax.value_and_grad(total))
    for slowness in 0.1 + np.random.default_rng(0).random((10, 13, 19), np.float32):
        value, gradient = evaluate(slowness)
        np.testing.assert_allclose((gradient * slowness).sum(), value, rtol=1e-5)
