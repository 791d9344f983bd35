"""Any chunking equals the whole run, bit for bit, on each back end."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from hypothesis import strategies as st

from jaxstencil import scan_along_axis, signal
from tests import no_gpu

SOS = scipy.signal.butter(4, 0.2, output="sos")
B, A = scipy.signal.butter(3, 0.2)


def gated(state, x):
    y = jnp.tanh(0.9 * state[0] + x * state[1]) * 1.1 + 0.3 * x * x
    return (y, state[1] * 0.7 + y / 3), y


# Each takes a chunk with time on its last axis and a state, and comes with a first state.
FILTERS = {
    "ema on axis 0": (lambda x, state, **on: transposed(x, 0.1, state, **on), 0),
    "lfilter": (lambda x, zi, **on: signal.lfilter(B, A, x, zi=zi, **on), np.zeros((1, 3))),
    "sosfilt": (lambda x, zi, **on: signal.sosfilt(SOS, x, zi=zi, **on), np.zeros((2, 1, 2))),
    "gated": (lambda x, state, **on: scan_along_axis(gated, state, x, **on)[::-1], (0, 0.5)),
}


def transposed(x, alpha, state, backend):
    y, state = signal.ema(x.T, alpha, state, axis=0, backend=backend)
    return np.asarray(y).T, state


def assert_chunks_make_the_whole(name, x, lengths, backend):
    run, state = FILTERS[name]
    run = functools.partial(run, backend=backend)
    whole, parts = run(x, state), []
    for chunk in np.split(x, np.cumsum(lengths), axis=1):
        y, state = run(chunk, state)
        parts.append(y)
    assert np.isfinite(whole[0]).all() and np.any(whole[0])
    bits = lambda tree: [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]
    assert bits((np.concatenate(parts, axis=1), state)) == bits(whole)


@pytest.mark.parametrize("name", ["ema on axis 0", "lfilter", "gated"])
@hypothesis.given(lengths=st.permutations([0, 0, 1, 1, 1, 21, 21]), seed=st.integers(0, 2**32))
def test_any_chunking(name, backend, lengths, seed):
    """Each length is compiled, and so is the first chunk, whose state is not yet broadcast."""
    x = np.random.default_rng(seed).standard_normal((11, 87), np.float32)
    assert_chunks_make_the_whole(name, x, [21, *lengths], backend)


@pytest.mark.parametrize(("name", "lanes"), [("gated", 1), ("sosfilt", 9)])
def test_a_long_run_and_tiny_chunks(name, lanes, backend, x64):
    """XLA compiles small loops in another way than large ones, and native code uses threads."""
    x = np.random.default_rng(0).standard_normal((lanes, 20_000))
    assert_chunks_make_the_whole(name, x, [2] * 5, backend)


def test_half_precision():
    x = np.random.default_rng(0).standard_normal((3, 300)).astype(jnp.bfloat16)
    assert_chunks_make_the_whole("ema on axis 0", x, [1, 3], "auto")
    expected = scipy.signal.lfilter([0.1], [1, -0.9], x.astype(float))
    np.testing.assert_allclose(np.asarray(signal.ema(x, 0.1)[0], float), expected, atol=0.03)


@pytest.mark.triton
def test_triton():
    x = np.random.default_rng(0).standard_normal((3, 19), np.float32)
    assert_chunks_make_the_whole("lfilter", x, [0, 9, 1], "triton_interpreter")


@pytest.mark.triton("cuda")
def test_a_gpu_rounds_each_product():
    run = functools.partial(signal.ema, alpha=0.1, backend="triton")
    (kernel,) = no_gpu.machine_code(no_gpu.lowered_for_cuda(run, np.ones((3, 19), np.float32)))
    assert "mul.rn" in kernel.ptx and "fma" not in kernel.ptx


def test_a_known_state_in_any_memory_layout(backend, x64):
    x = np.random.RandomState(1337).randn(12)
    assert signal.ema(x[:6], 0.01, backend=backend)[1].item() == -0.04978762936563727
    rows = np.tile(x[:6], (3, 1))
    for laid_out in rows, np.asfortranarray(rows), np.repeat(rows[:, ::-1], 2, 1)[:, ::-2]:
        assert signal.ema(laid_out, 0.01, backend=backend)[1].tolist() == [-0.04978762936563727] * 3
