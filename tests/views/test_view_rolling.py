"""Rolling statistics, against a loop over the windows."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxstencil import rolling
from jaxstencil._api.views.rolling import roll

NAMES = ["sum", "mean", "var", "std", "min", "max"]


@pytest.fixture
def named(backend, monkeypatch):
    monkeypatch.setattr(rolling, "roll", functools.partial(roll, backend=backend))


def looped(name, x, window, axis=-1, min_count=None, center=False, **ddof):
    x = np.moveaxis(np.asarray(x, float), axis, -1)
    result = np.full(x.shape, np.nan)
    for i in range(x.shape[-1]):
        stop = i + 1 + ((window - 1) // 2 if center else 0)
        values = x[..., max(stop - window, 0) : stop]
        with warnings.catch_warnings(action="ignore"):
            value = getattr(np, f"nan{name}")(values, -1, **ddof)
        is_enough = (values == values).sum(-1) >= (min_count or window)
        result[..., i] = np.where(is_enough, value, np.nan)
    return np.moveaxis(result, -1, axis)


def with_gaps(shape, dtype="f8", odd=(np.nan,)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    return np.where(rng.random(shape) < 0.1, rng.choice(odd, shape), x).astype(dtype)


@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_matches_a_loop(named, data):
    shape = data.draw(st.sampled_from([(1,), (131,), (3, 40), (21, 18), (2, 13, 5)]))
    name, window = data.draw(st.sampled_from(NAMES)), data.draw(st.integers(1, 45))
    options = {
        "axis": data.draw(st.integers(-len(shape), len(shape) - 1)),
        "min_count": data.draw(st.integers(1, min(window, 9)) | st.none()),
        "center": data.draw(st.booleans()),
    }
    if name in ("var", "std"):
        options["ddof"] = data.draw(st.integers(0, 2))
    x = with_gaps(shape, "f4", (np.nan, np.nan, np.nan, np.inf, -np.inf))
    got = getattr(rolling, name)(x, window, **options)
    np.testing.assert_allclose(got, looped(name, x, window, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["sum", "std", "min"])
def test_odd_values_touch_only_their_windows(named, x64, name):
    clean = np.random.default_rng(0).normal(size=(5, 60))
    x = clean.copy()
    x[:, 23] = [1e300, -3e15, np.inf, -np.inf, np.nan]
    got, expected = (np.array(getattr(rolling, name)(each, 7)) for each in (x, clean))
    np.testing.assert_allclose(expected, looped(name, clean, 7), rtol=1e-12)
    np.testing.assert_allclose(got[1:], looped(name, x[1:], 7), rtol=1e-9)
    got[:, 23:30] = expected[:, 23:30]
    np.testing.assert_array_equal(got, expected)


def test_a_departed_outlier_and_a_large_mean(named):
    for x in [3e15, 1, 2, 4, 7], 1e7 + np.array([0, 1, 2, 4, 7]):
        np.testing.assert_allclose(rolling.std(x, 3, ddof=1)[-2:], [1.527525, 2.516611], rtol=1e-6)


def test_variance_and_its_gradient_survive_a_large_mean():
    small = np.random.default_rng(0).integers(0, 9, 50).astype("f4")
    both = jax.jit(jax.value_and_grad(lambda x: rolling.var(x, 8)[7:].sum()))
    (value, slope), (_, expected) = both(small + 1e7), both(small)
    np.testing.assert_allclose(value, looped("var", small, 8)[7:].sum(), rtol=1e-5)
    np.testing.assert_allclose(slope, expected, atol=1e-5)
    plain = lambda x: x[np.add.outer(np.arange(43), np.arange(8))].var(1).sum()
    np.testing.assert_allclose(slope, jax.jit(jax.grad(plain))(small), atol=1e-5)


@pytest.mark.parametrize("name, shape, axis", [("std", (12_345,), 0), ("max", (7000, 5), 0)])
def test_long_windows(named, x64, name, shape, axis):
    x, window = with_gaps(shape), 5003
    got = getattr(rolling, name)(x, window, axis=axis, min_count=1)
    for i in [0, 1, 999, 1000, 5001, 5002, 5003, 6001, len(x) - 1]:
        with warnings.catch_warnings(action="ignore"):
            expected = getattr(np, f"nan{name}")(x[max(0, i + 1 - window) : i + 1], 0)
        np.testing.assert_allclose(got[i], expected, rtol=1e-10)


@pytest.mark.parametrize("name", ["mean", "std", "min", "max"])
def test_gradients_match_indexing(x64, name):
    x, weights = with_gaps((23, 2)), np.arange(1.0, 47).reshape(23, 2)

    def plain(x):
        windows = jnp.pad(x, ((2, 2), (0, 0)), constant_values=np.nan)[np.add.outer(*indices)]
        return getattr(jnp, f"nan{name}")(windows, 1)

    indices = np.arange(23), np.arange(5)
    ours = lambda x: getattr(rolling, name)(x, 5, axis=0, min_count=1, center=True)
    slope = lambda f: jax.jit(jax.grad(lambda x: (f(x) * weights).sum()))(x)
    np.testing.assert_allclose(slope(ours), np.nan_to_num(slope(plain)), atol=1e-10)


def test_second_derivatives(x64):
    x = np.random.default_rng(0).normal(size=9)
    plain = lambda x: x[np.add.outer(np.arange(6), np.arange(4))].std(1, ddof=1)
    ours = lambda x: rolling.std(x, 4, ddof=1)[3:]
    got, expected = (jax.jit(jax.hessian(lambda x, f=f: f(x).sum()))(x) for f in (ours, plain))
    np.testing.assert_allclose(got, expected, atol=1e-10)


@pytest.mark.parametrize("name", ["std", "max"])
def test_gradients_stay_local(name):
    x = np.tile(np.float32([1, 4, 2, 2, 2, 7, 0, 5, 3, 9, 6]), (4, 1))
    x[1:, 6] = [1e30, np.inf, np.nan]
    clear = np.array([2, 3, 4, 5, 9, 10])
    slope = jax.jit(jax.grad(lambda x: getattr(rolling, name)(x, 3)[:, clear].sum()))(x)
    assert np.isfinite(slope).all() and slope.any()
    np.testing.assert_allclose(slope, np.tile(slope[0], (4, 1)), atol=1e-6)


def test_types_and_empty_data():
    assert rolling.sum(np.uint8([200, 200]), 2).tolist()[1] == 400
    assert rolling.max(jnp.ones(3, jnp.bfloat16), 2).dtype == jnp.bfloat16
    assert rolling.mean(np.zeros((0, 2)), 3, axis=0).shape == (0, 2)
    assert jax.vmap(lambda x: rolling.sum(x, 3))(np.zeros((0, 5))).shape == (0, 5)
    assert np.isnan(rolling.mean([1.0, 2.0], 10**12)).all()
    assert rolling.mean([1.0, 2.0], 10**12, min_count=1).tolist() == [1, 1.5]


@pytest.mark.parametrize(
    "x, window, options, error, message",
    [
        ([1.0], 0, {}, ValueError, "window must be at least 1"),
        ([1.0], 2.0, {}, TypeError, "window must be an integer"),
        ([1.0], 2, {"min_count": 3}, ValueError, "at most the window"),
        ([1.0], 2, {"axis": 1}, ValueError, "x has 1 axis"),
        ([1.0], 2, {"ddof": -1}, ValueError, "ddof must be"),
        (["a"], 2, {}, TypeError, "array of numbers"),
    ],
)
def test_mistakes(x, window, options, error, message):
    with pytest.raises(error, match=message):
        rolling.std(x, window, **options)
