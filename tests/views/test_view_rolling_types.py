"""Rolling statistics of integers that no float holds, and of complex numbers."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstencil import rolling
from jaxstencil._api.views.rolling import roll

EXACT = {"sum": sum, "mean": statistics.mean, "var": statistics.pvariance, "std": statistics.pstdev}


@pytest.fixture(autouse=True)
def _on_each_back_end(backend, monkeypatch):
    monkeypatch.setattr(rolling, "roll", functools.partial(roll, backend=backend))


def test_large_integers_keep_their_differences():
    x = np.int32([1700000001, 1700000007, 1700000003, 1700000005])
    assert rolling.std(x, 2)[1:].tolist() == [3, 2, 1]
    assert rolling.sum(x * np.int32([1, -1, 1, -1]), 2)[1:].tolist() == [-6, -4, -2]
    with jax.enable_x64():
        assert rolling.std(x.astype(np.int64) + 2**62, 2)[1:].tolist() == [3, 2, 1]


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_integers_against_exact_arithmetic(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    near = lambda x: st.integers(max(x - 9, low), min(x + 9, high))
    values = st.one_of(near(high), near(high), near(low), near(0), st.integers(low, high))

    @given(st.lists(values, min_size=22, max_size=22), st.sampled_from([(3, False), (4, True)]))
    def check(numbers, window):
        (size, center), x = window, np.array(numbers, dtype).reshape(11, 2)
        stops = [i + 1 + (size - 1) // 2 * center for i in range(11)]
        for name, exact in EXACT.items():
            with jax.enable_x64(dtype == np.uint64):
                got = getattr(rolling, name)(x, size, axis=0, min_count=1, center=center)
            expected = [[exact(c) for c in x[max(i - size, 0) : i].T.tolist()] for i in stops]
            np.testing.assert_allclose(got, np.float64(expected), rtol=20 * np.finfo(got.dtype).eps)

    check()


def test_complex_numbers():
    assert rolling.mean([2 + 1j, 4 - 3j, 6j, 8], 2)[1:].tolist() == [3 - 1j, 2 + 1.5j, 4 + 3j]
    x = np.array([2 + 1j, 4 - 3j, complex(1, np.nan), 6j, 8, 8, 8], np.complex64)
    windows = np.lib.stride_tricks.sliding_window_view(x, 3)
    for name in EXACT:
        got = getattr(rolling, name)(x, 3, min_count=1)[2:]
        expected = getattr(np, f"nan{name}")(windows, axis=1)
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)
    with pytest.raises(TypeError, match="must be real to have a least or greatest"):
        rolling.max(x, 2)


def test_the_gradient_of_a_complex_spread():
    x = jnp.array([2 + 1j, 4 - 3j, 6j, 6j])
    got = jax.grad(lambda x: jnp.nansum(rolling.std(x, 2)))(x)
    np.testing.assert_allclose(got, jax.grad(lambda x: x[:2].std() + x[1:3].std())(x), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, ">i4"])
@pytest.mark.parametrize("shape, window", [((9000,), 5000), ((40, 19), 3)])
def test_integers_in_long_windows_and_many_lines(dtype, shape, window):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape).astype(dtype)
    totals = np.cumsum(x, 0, np.int64)
    totals[window:] -= totals[:-window].copy()
    got = rolling.sum(x, window, axis=0, min_count=1)
    np.testing.assert_allclose(got, totals, rtol=1e-6)
    assert (rolling.max(x, window, axis=0)[-1] == np.float32(x[-window:].max(0))).all()


def test_a_trend_against_times_that_a_float_would_round():
    seconds = np.int32([0, 1, 2, 4, 5, 9])
    times, y = seconds + 1_700_000_000, np.float32(2 * seconds)
    np.testing.assert_allclose(rolling.cov(times, y, 4)[3:], [4.375, 5, 13], 1e-6)
    np.testing.assert_allclose(rolling.corr(y, times, 4)[3:], 1, 1e-6)
