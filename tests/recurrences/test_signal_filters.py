"""`jaxstencil.signal` against SciPy."""

import functools

import jax
import numpy as np
import pytest
import scipy.signal

from jaxstencil import signal

pytestmark = pytest.mark.usefixtures("x64")

SOS = scipy.signal.ellip(5, 1, 40, 0.3, output="sos")
B, A = scipy.signal.butter(4, 0.2)


def noise(*shape, dtype=float):
    real, imag = np.random.default_rng(len(shape)).uniform(-9, 9, (2, *shape))
    return real + 1j * imag if dtype is complex else real.astype(dtype)


def assert_close(got, wanted):
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.asarray(mine), other, atol=1e-11, rtol=1e-11, strict=True)


LFILTERS = {
    "no state": (B, A, noise(30), -1, None),
    "a middle axis and a shared state": (B, A, noise(3, 30, 5), 1, noise(1, 4, 5)),
    "integers": ([1, 2], [4.0, 1, 1], noise(30, 2, dtype=np.int16), 0, np.ones((2, 2), int)),
    "no feedback": ([1, 2, 3], 2, noise(2, 2), -1, noise(2, 2)),
    "many taps": (noise(40), 2, noise(90, 3), 0, noise(39, 1)),
    "more taps than samples": (noise(48), 1, noise(2, 9), -1, None),
    "a gain": (3, 2, noise(5), 0, None),
    "complex input": (B, A, noise(2, 30, dtype=complex), -1, noise(2, 4)),
    "complex coefficients": ([1j, 2], [2 + 1j, 0.5j], noise(30), -1, noise(1)),
}


@pytest.mark.parametrize("name", LFILTERS)
def test_lfilter(name, backend):
    arguments = LFILTERS[name]
    assert_close(signal.lfilter(*arguments, backend=backend), scipy.signal.lfilter(*arguments))


def test_many_taps_give_the_same_bits_in_chunks():
    b, x, state, pieces = noise(100), noise(400), 0, []
    for chunk in np.split(x, [30, 60]):
        y, state = signal.lfilter(b, 1, chunk, zi=state)
        pieces.append(y)
    assert np.array_equal(np.concatenate(pieces), signal.lfilter(b, 1, x))


def test_a_thousand_taps_keep_a_nan_local():
    arguments = scipy.signal.firwin(1001, 0.1), 1, np.r_[np.nan, noise(1500)], -1, noise(1000)
    assert_close(signal.lfilter(*arguments), scipy.signal.lfilter(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        (SOS[0], noise(30, dtype=np.int8)),
        (SOS, noise(30, 5), 0, noise(3, 2, 5)),
        (SOS[:1] * [1, 1j, 1, 1, 1j, 1], noise(2, 30, dtype=complex), -1, np.ones((1, 2, 2), int)),
    ],
)
def test_sosfilt(arguments, backend):
    assert_close(signal.sosfilt(*arguments, backend=backend), scipy.signal.sosfilt(*arguments))


@pytest.mark.parametrize("dtype", [np.uint8, complex])
def test_ema_with_a_rate_for_each_row(dtype, backend):
    x, alphas = abs(noise(30)).astype(dtype) * (1 + (dtype is complex and 1j)), [0.1, 0.5]
    y = np.array([scipy.signal.lfilter([a], [1, a - 1], x, zi=[3 - 3 * a])[0] for a in alphas])
    assert_close(signal.ema(x, alphas, 3, backend=backend), (y, y[:, -1]))


def test_single_precision_stays_single():
    x, half = noise(4, dtype=np.float32), np.float32(0.5)
    results = jax.eval_shape(
        lambda: (
            signal.ema(x, 0.5),
            signal.lfilter(half, half, x),
            signal.sosfilt(SOS.astype("f4"), x),
        )
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype("f4")}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lfilter", ([0.3, 0.2], [1.5, -0.4, 0.1], noise(2, 20), noise(2, 2))),
        ("sosfilt", (SOS[:2], noise(20), noise(2, 2))),
    ],
)
def test_gradients_against_differences_of_scipy(name, arguments, backend):
    def loss(run, *arguments):
        return sum((y * y).sum() for y in run(*arguments[:-1], zi=arguments[-1]))

    arguments = list(map(np.array, arguments))
    ours = functools.partial(loss, functools.partial(getattr(signal, name), backend=backend))
    gradients = jax.jit(jax.grad(lambda each: ours(*each)))(arguments)
    for i, gradient in enumerate(gradients):
        along = noise(*gradient.shape) * 1e-7
        if along.shape == (2, 6):
            along[:, 3] = 0
        moved = ([*arguments[:i], arguments[i] + d, *arguments[i + 1 :]] for d in (along, -along))
        up, down = (loss(getattr(scipy.signal, name), *each) for each in moved)
        assert np.vdot(gradient, along) == pytest.approx((up - down) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: signal.ema(x, noise(3)), ValueError, "alpha, of shape"),
        (lambda x: signal.ema(x, 0.5, noise(3)), ValueError, "state, of shape"),
        (lambda x: signal.ema(x, 0.5, axis=2), ValueError, "axis 2 is out of range for x"),
        (lambda x: signal.ema(x, None), TypeError, "alpha must be a number"),
        (lambda x: signal.lfilter([], 1, x), ValueError, "b must be a 1-D array"),
        (lambda x: signal.lfilter(1, [0, 1], x), ValueError, r"a\[0\] must not be 0"),
        (lambda x: signal.lfilter(B, A, x, zi=noise(3)), ValueError, r"must have shape \(2, 4\)"),
        (lambda x: signal.sosfilt(B, x), ValueError, r"shape \(sections, 6\)"),
        (lambda x: signal.sosfilt(2 * SOS, x), ValueError, "all ones"),
        (lambda x: signal.sosfilt(SOS, x, zi=noise(2, 2)), ValueError, r"shape \(3, 2, 2\)"),
        (lambda x: signal.sosfilt(np.ones((300, 6)), x), ValueError, "the limit is"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(noise(2, 3))


@pytest.mark.parametrize("x", [np.array([2**40, 0]), [2**40, 0], np.array([2**40, 0], ">f8")])
def test_wide_integers_and_swapped_bytes_keep_their_values(x):
    with jax.enable_x64(False):
        assert signal.ema(x, 0.5, 2**41)[0].tolist() == [3 * 2**39, 3 * 2**38]


def test_a_gain_that_would_underflow_is_warned_of():
    sos = scipy.signal.butter(16, 0.001, output="sos")
    with jax.enable_x64(False):
        with pytest.warns(UserWarning, match="gain of 3e-45.*Share the gain"):
            jax.eval_shape(lambda: signal.sosfilt(sos, noise(4)))
        with pytest.warns(UserWarning, match="gain of 1e-40.*Use sosfilt"):
            jax.eval_shape(lambda: signal.lfilter([1e-40, 0], [1, 0.5], noise(4)))


def test_a_complex_numerator_under_strict_promotion():
    arguments = [1j, 2], [2.0, 0.5], noise(9)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(signal.lfilter(*arguments), scipy.signal.lfilter(*arguments))
