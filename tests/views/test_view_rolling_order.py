"""Rolling order statistics and correlations, against bottleneck and pandas."""

import bottleneck
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from jaxstencil import rolling
from tests.stencils.test_stencil_properties import examples
from tests.views.test_view_rolling import with_gaps

NAMES = ["median", "rank", "argmin", "argmax", "quantile", "cov", "corr"]


def expected(name, x, y, window, axis, min_count, center, q=None, ddof=None):
    """The peers get trailing windows, on lines that are padded with NaN to hold any of them."""
    after = (window - 1) // 2 * center
    lines = lambda x: np.moveaxis(x.astype(float), axis, 0).reshape(x.shape[axis], -1)
    x_lines, y_lines = (
        np.pad(lines(each), [(window, after), (0, 0)], constant_values=np.nan) for each in (x, y)
    )
    windows = pd.DataFrame(x_lines).rolling(window, min_count)
    if name == "quantile":
        result = windows.quantile(q).to_numpy()
    elif name == "cov":
        result = windows.cov(pd.DataFrame(y_lines), ddof=ddof).to_numpy()
    elif name == "corr":
        result = windows.corr(pd.DataFrame(y_lines)).to_numpy()
    else:
        result = getattr(bottleneck, f"move_{name}")(x_lines, window, min_count, axis=0)
    # pandas divides rounding errors by zero where there is no spread, or no degree of freedom.
    result = np.where(np.isinf(result), np.nan, result)[window + after :]
    return np.moveaxis(result.reshape(np.moveaxis(x, axis, 0).shape), 0, axis)


@pytest.mark.parametrize("name", NAMES)
@examples(0.1)
@hypothesis.given(st.data())
def test_random_arguments(name, x64, data):
    shape = data.draw(st.sampled_from([(131,), (3, 40), (1,), (2, 13, 5)]))
    window = data.draw(st.sampled_from([37, 1, 2, 5, 10, 64, 150]))
    options = {
        "axis": data.draw(st.sampled_from([-1, 0])),
        "min_count": data.draw(st.integers(1, min(window, 9)) | st.none()),
        "center": data.draw(st.booleans()),
    }
    if name == "quantile":
        options["q"] = data.draw(st.sampled_from([0.3, 0, 0.5, 0.99, 1]))
    if name == "cov":
        options["ddof"] = data.draw(st.integers(0, 2))
    x, dtype = with_gaps(shape), data.draw(st.sampled_from(["f8", "f4", "i2"]))
    x, y = (x, x[..., ::-1] ** 2) if name == "corr" else (np.round(3 * x), x[..., ::-1])
    x = (np.nan_to_num(x) * 999 if dtype == "i2" else x).astype(dtype)
    hypothesis.assume(not (name == "corr" and dtype == "i2"))
    got = getattr(rolling, name)(*[x, y][: 1 + name.startswith("co")], window, **options)
    np.testing.assert_allclose(got, expected(name, x, y, window, **options), 1e-5, 1e-5)


def test_a_long_median_and_its_gradient():
    x = np.random.default_rng(0).permutation(30_000).astype("f")
    medians, pull = jax.vjp(lambda x: rolling.median(x, 5001), x)
    np.testing.assert_array_equal(medians, bottleneck.move_median(x, 5001))
    chosen = np.bincount(np.int32(medians[5000:]), minlength=len(x))[np.int32(x)]
    assert np.array_equal(pull(1.0 - jnp.isnan(medians))[0], chosen)


def test_correlation_survives_a_large_mean():
    x, y = (1000 + np.random.default_rng(0).normal(size=(2, 3000)) * 0.1).astype("f")
    y[500:700] = 1000.1
    windows = np.lib.stride_tricks.sliding_window_view(np.float64([x, y]), 50, 1)
    centred = windows - windows.mean(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        wanted = centred.prod(0).sum(-1) / np.sqrt((centred**2).sum(-1).prod(0))
    np.testing.assert_allclose(rolling.corr(x, y, 50)[49:], wanted, atol=1e-5)


def test_the_gradient_of_a_correlation_skips_gaps(x64):
    x, y = with_gaps((2, 90))
    ours = lambda x: jnp.nansum(rolling.corr(x, y, 70, min_count=5))
    theirs = lambda x: pd.Series(x).rolling(70, 5).corr(pd.Series(y)).sum()
    direction = np.random.default_rng(1).normal(size=90) * 1e-6
    slope = (theirs(x + direction) - theirs(x - direction)) / 2
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(x) @ direction, slope, 1e-6)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: rolling.median(x, 0), "window must be at least 1"),
        (lambda x: rolling.rank(x, -3), "window must be at least 1"),
        (lambda x: rolling.quantile(x, 3, 1.5), "q must be from 0 to 1"),
        (lambda x: rolling.quantile(x, 3, np.nan), "q must be from 0 to 1"),
        (lambda x: rolling.corr(x, x[1:], 3), "must have one shape"),
        (lambda x: rolling.argmax(x * 1j, 3), "must be real"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.arange(9.0))
