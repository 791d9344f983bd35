"""`signal.ewm` against pandas."""

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from jaxstencil import signal
from tests import reference

pytestmark = pytest.mark.usefixtures("x64")

GAPPED = np.random.default_rng(0).normal(size=(30, 5))
GAPPED[np.random.default_rng(1).random(GAPPED.shape) < 0.3] = np.nan
GAPPED[:4, 0], GAPPED[:, 1], GAPPED[9, 2] = np.nan, np.nan, np.inf


def by_pandas(x, alpha, **options):
    return pd.DataFrame(x).ewm(alpha=float(alpha), **options).mean().to_numpy()


@pytest.mark.parametrize("ignore_na", [False, True])
@pytest.mark.parametrize("adjust", [False, True])
def test_any_chunking_gives_the_values_of_pandas(adjust, ignore_na, backend):
    options = {"adjust": adjust, "ignore_na": ignore_na}
    state, chunks = None, []
    for chunk in np.split(GAPPED, range(2, 30, 2)):
        y, state = signal.ewm(chunk, 0.3, state, axis=0, **options, backend=backend)
        chunks.append(y)
    whole, final = signal.ewm(GAPPED, 0.3, axis=0, **options, backend=backend)
    np.testing.assert_allclose(whole, by_pandas(GAPPED, 0.3, **options), 1e-12)
    np.testing.assert_array_equal([*np.vstack(chunks), *state], [*whole, *final])


@hypothesis.given(
    st.lists(st.floats(1e-9, 1e9) | st.just(np.nan), min_size=12, max_size=12),
    st.floats(1e-6, 0.999) | st.just(1.0),
    st.booleans(),
    st.sampled_from([(np.float64, 1e-9), (np.float32, 2e-4)]),
)
def test_one_lane_with_values_of_any_size(values, alpha, adjust, precision):
    values, alpha = np.array(values, precision[0]), precision[0](alpha)
    got, _ = signal.ewm(values, alpha, adjust=adjust, backend="llvm")
    np.testing.assert_allclose(got, by_pandas(values, alpha, adjust=adjust)[:, 0], precision[1])


def test_gaps_put_no_nan_in_a_gradient(backend):
    x, direction = GAPPED[4:, 2:], np.ones((26, 3))
    loss = lambda x, alpha: jax.numpy.nansum(signal.ewm(x, alpha, axis=0, backend=backend)[0])
    dx, da = jax.grad(loss, (0, 1))(x, 0.3)
    expected = reference.derivative(lambda *xs: np.nansum(by_pandas(*xs)), [x, 0.3], [direction, 1])
    np.testing.assert_allclose(dx.sum() + da, expected, 1e-7)


def test_sixteen_bits_still_count_a_long_history():
    x = np.float16(np.arange(4000) >= 3000)
    y, state = signal.ewm(x, 1e-5)
    assert y.dtype == signal.ewm(x, 1e-5, state)[0].dtype == np.float16
    assert (signal.ewm(x + 1, 1e-8, adjust=False)[0] == 1).all()
    np.testing.assert_allclose(y, by_pandas(x.astype(float), 1e-5)[:, 0], atol=3e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], 0), ValueError, "alpha must be above 0"),
        (([1.0], [0.5, 2]), ValueError, "at most 1"),
        (([1.0], 0.5, 0.0), TypeError, r"the pair \(mean, weight\)"),
        (([1j], 0.5), TypeError, "real values"),
        ((np.ones((2, 3)), 0.5, (np.ones(3), 1)), ValueError, r"state\[0\].*do not broadcast"),
    ],
)
def test_mistakes_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        signal.ewm(*arguments)
