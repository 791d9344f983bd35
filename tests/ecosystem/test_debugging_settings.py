"""JAX's debugging settings, for the public functions that their own tests run without them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import jaxstencil
from jaxstencil import rolling, signal

X = np.float32([1.5, 1.5, 4, 0.5, 3, 2])
SOS = scipy.signal.butter(2, 0.3, output="sos").astype(np.float32)
STATISTICS = "sum", "var", "std", "min", "max"

following = jaxstencil.stencil(lambda a: a[1], boundary="wrap")


def scan(x):
    return jaxstencil.scan(lambda u, push: (following(u).at[0].add(push), u[1]), x, x[:2])[1]


def ring(x):
    ring = jaxstencil.ring_extend(jaxstencil.Ring.empty(4, x[0]), x[:2])
    ring = jaxstencil.ring_insert(ring, x[2], mask=x[2] > 0)
    return ring.sample_sequences(jax.random.key(0), 1, 3).items[0] * ring[-1]


def branches(x):
    x = jaxstencil.switch(jnp.int32(x), [jnp.negative, lambda x: jnp.sqrt(2.5 - x), jnp.square], x)
    return jaxstencil.cond(x > 0, jnp.log, jnp.negative, x)


def branches_by_numpy(x):
    return np.array([v if v < 1 else np.log(2.5 - v) / 2 if v < 2 else 2 * np.log(v) for v in x])


def statistics_by_numpy(x):
    windows = [x[max(0, i - 1) : i + 1] for i in range(len(x))]
    return np.array([[getattr(np, name)(window) for window in windows] for name in STATISTICS])


# Ours, and the same in NumPy. What a lane skips would be NaN if it were computed.
CALLS = {
    "scan": (scan, lambda x: x[1:3]),
    "ring": (ring, lambda x: x[:3] * x[2]),
    "cond and switch": (
        lambda x: jax.vmap(branches)(x * 0.9),
        lambda x: branches_by_numpy(x * 0.9),
    ),
    "piecewise": (
        lambda x: jaxstencil.piecewise(x, [x > 1], [lambda x: jnp.log(x - 1), 0]),
        lambda x: np.log(np.where(x > 1, x - 1, 1)),
    ),
    "rolling": (
        lambda x: jnp.stack([getattr(rolling, name)(x, 2, min_count=1) for name in STATISTICS]),
        statistics_by_numpy,
    ),
    "lfilter": (
        lambda x: signal.lfilter([1, 2], [2, 1], x),
        lambda x: scipy.signal.lfilter([1, 2], [2, 1], x),
    ),
    "sosfilt": (lambda x: signal.sosfilt(SOS, x), lambda x: scipy.signal.sosfilt(SOS, x)),
}


@contextlib.contextmanager
def strictly():
    with (
        jax.debug_nans(True),
        jax.checking_leaks(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield


@pytest.mark.parametrize("name", CALLS)
def test_values_without_jit(name):
    ours, theirs = CALLS[name]
    with strictly(), jax.disable_jit():
        np.testing.assert_allclose(ours(jnp.asarray(X)), theirs(X), atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_gradients(name):
    ours, theirs = CALLS[name]
    x, nudges = X + np.arange(6, dtype=np.float32) / 16, 1e-6 * np.eye(6)
    with strictly():
        gradient = jax.jit(jax.grad(lambda x: ours(x).sum()))(x)
    differences = [np.sum(theirs(x + nudge) - theirs(x - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(gradient, differences, atol=1e-4)


@pytest.mark.parametrize("disabled", [False, True])
def test_functions_that_are_never_traced(disabled):
    with strictly(), jax.disable_jit(disabled):
        assert following.halo(X) == ((0, 1),)
        assert "backend: llvm" in following.explain(X)
        assert "per pass" in jaxstencil.explain_steps(following, X)
        assert jaxstencil.from_buffer(X.tobytes(), (2,), (8,), "f4").tolist() == [1.5, 4]
        buffer = jaxstencil.RingBuffer(2)
        buffer.extend(X[:2])
        buffer.append(X[2])
        assert buffer.snapshot().contents().tolist() == [1.5, 4]
        assert buffer[-1] == 4


@pytest.mark.parametrize(
    "call",
    [
        lambda f: jaxstencil.stencil(lambda a: f(a[0]))(X),
        lambda f: jaxstencil.iterate(lambda u: f(following(u)), X, 3),
        lambda f: jaxstencil.moving_window(X, 2, lambda window: f(window[0])),
        lambda f: jaxstencil.masked_while(lambda x: x > 0, f, 0.5),
        lambda f: jaxstencil.masked_while(lambda x: x[0] > 1, lambda x: f(x) * jnp.asarray(X), X),
        lambda f: jaxstencil.cond(True, f, jnp.sin, 0.5),
        lambda f: jaxstencil.scan_along_axis(lambda state, x: (state, f(x)), 0.0, X),
    ],
    ids=[
        "stencil",
        "iterate",
        "moving_window",
        "masked_while",
        "with arrays",
        "cond",
        "scan_along_axis",
    ],
)
def test_a_fault_in_a_kernel_is_reported(call):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        call(lambda x: jnp.sqrt(x - 1))

    kept = []
    with jax.checking_leaks(), pytest.raises(Exception, match="Leaked trace"):
        call(lambda x: kept.append(x) or x - 1)
