"""`jaxstencil.ndimage` against SciPy."""

import inspect

import hypothesis
import jax
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st

from jaxstencil import ndimage
from tests import reference
from tests.reference import noise
from tests.stencils.test_stencil_properties import examples

MODES = "reflect mirror nearest wrap constant grid-mirror grid-wrap grid-constant".split()
DTYPES = ["f4", "f8", "u1", "i1", "u2", "i2", "i4", "u4", "i8"]
ORDERED = [name for name in ndimage.__all__ if name.startswith(("m", "rank", "perc", "grey"))]


def parameters(function):
    return inspect.signature(function).parameters


@st.composite
def calls(draw, name):
    """An array, and keyword arguments."""
    rng, accepted = (
        np.random.default_rng(draw(st.integers(0, 99))),
        parameters(getattr(ndimage, name)),
    )
    shape = draw(st.sampled_from([(7, 19), (40,), (4, 5, 3), (1, 6)]))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    x = (rng.random(shape) * 40 - 20 * (dtype.kind != "u")).astype(dtype)
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape)))]
    # With some axes out of order, SciPy pairs each origin with another axis's size.
    axes = axes if len(axes) == len(shape) else sorted(axes)
    axes = axes if "axes" in accepted else axes[:1]
    sizes = [draw(st.integers(1, [50, 12, 5][len(axes) - 1])) for _ in axes]
    each = (lambda values: values) if "axes" in accepted else (lambda values: values[0])
    weights = rng.normal(size=sizes)
    footprint = rng.random(sizes) < draw(st.sampled_from([0.5, 0.97]))
    footprint.flat[0] = True
    options = {
        "axes": axes,
        "axis": axes[0],
        "mode": draw(st.sampled_from(MODES)),
        "cval": draw(st.sampled_from([0, 3, 2.5])),
        "origin": each([draw(st.integers(-(n // 2), (n - 1) // 2)) for n in sizes]),
        "output": draw(st.sampled_from([None, None, "f8"])),
        "weights": draw(st.sampled_from([weights, weights.round(), footprint * 0.5])),
        "sigma": each([n / 5 for n in sizes]),
        "order": each([draw(st.integers(0, 2)) for _ in axes]),
        "percentile": draw(st.integers(-100, 100)),
        "function": lambda values: values.max() - values[0],
    }
    if "footprint" in accepted and draw(st.booleans()):
        options["footprint"] = footprint
        # SciPy compares unsigned values after they have wrapped.
        if dtype.kind != "u" and draw(st.booleans()):
            options["structure"] = (2 * weights).round()
    else:
        options["size"] = each(sizes)
    count = footprint.sum() if "footprint" in options else np.prod(sizes)
    options["rank"] = draw(st.integers(-count, count - 1))
    return x, {key: value for key, value in options.items() if key in accepted}


def scipys(name, x, options):
    """On a padded array, since SciPy reflects wrongly where a window is much the wider."""
    # In 1-D its rank filters ignore the holes of a footprint, and garble a wider output.
    if x.ndim == 1 and "axes" in options:
        return scipys(name, x[None], options | {"axes": [1]})[0]
    modes = {"reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect"}
    if options["mode"] not in modes or name.startswith(("gauss", "sobel", "prewitt", "laplace")):
        return getattr(scipy.ndimage, name)(x, **options)
    axes = options.get("axes", [options.get("axis")])
    far = [[50, 12, 5][len(axes) - 1] * (axis in axes) for axis in range(x.ndim)]
    padded = np.pad(x, [(n, n) for n in far], modes[options["mode"]])
    inner = tuple(slice(n, n + size) for n, size in zip(far, x.shape))
    return getattr(scipy.ndimage, name)(padded, **options)[inner]


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys(name):
    ours, theirs = (parameters(getattr(module, name)) for module in (ndimage, scipy.ndimage))
    described = lambda each: [(x.name, x.kind, x.default) for x in each.values()]
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("name", ndimage.__all__)
@examples(0.15)
@hypothesis.given(data=st.data())
def test_random_arguments(name, data, x64):
    x, options = data.draw(calls(name))
    got, expected = np.asarray(getattr(ndimage, name)(x, **options)), scipys(name, x, options)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, atol=1e-5 * max(40, abs(expected).max()))
    else:
        is_exact = name in ORDERED or not name.startswith(("co", "gauss", "uniform"))
        differences = (got - expected).view(f"i{got.itemsize}")
        assert abs(differences.astype(float)).max() <= 1 - is_exact


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "?"])
@pytest.mark.parametrize("name, sign", [("minimum_filter", 1), ("maximum_filter", -1)])
def test_a_cval_beyond_the_type_hides_the_border(name, sign, dtype):
    x = (np.arange(12).reshape(3, 4) * 5 % 7 + 100 + 2**24 * (dtype == "i4")).astype(dtype)
    ours = lambda cval: getattr(ndimage, name)(x, 3, mode="constant", cval=cval)
    expected = getattr(scipy.ndimage, name)(x, 3, mode="nearest")
    for found in ours(sign * np.inf), ours(sign * 2**30), jax.jit(ours)(sign * np.inf):
        np.testing.assert_array_equal(found, expected, strict=True)


RAMP = np.arange(60).reshape(3, 4, 5) ** 2 % 23
AS_SCIPY = {
    "a cval that wins": lambda m: m.minimum_filter(np.uint8(RAMP), 2, None, "f", "constant", -1.5),
    "a cast after each axis": lambda m: m.maximum_filter(np.float32(RAMP + 240), 3, output="u1"),
    "weights on axes out of order": lambda m: m.convolve(np.int32(RAMP), [[1, 2, 3]], axes=(2, 0)),
    "origins on those": lambda m: m.median_filter(np.int32(RAMP), 3, origin=(1, 0), axes=(2, 0)),
    "a box on those": lambda m: m.maximum_filter(np.int32(RAMP), (1, 3), axes=(2, 0)),
    "large integers": lambda m: m.correlate(np.int32([16_000_001, -8_000_001]), [0, 1, 1e-30]),
    "bools": lambda m: m.correlate1d(np.ones(4, bool), [0.25, 0.5, 0.25]),
    "Python": lambda m: m.generic_filter(np.float32(RAMP), lambda v: v[0] if v[1] > 9 else v[2], 2),
}


@pytest.mark.parametrize("call", AS_SCIPY.values(), ids=AS_SCIPY)
def test_corners_of_scipys_behaviour(call):
    np.testing.assert_array_equal(call(ndimage), call(scipy.ndimage), strict=True)


def test_a_traced_cval_keeps_integers_exact():
    x = np.int32([20_000_001, 20_000_002, 20_000_005])
    steps = jax.jit(lambda cval: ndimage.correlate(x, [-1, 1], mode="constant", cval=cval))(0)
    assert steps.tolist() == [20_000_001, 1, 3]


def test_cval_has_the_range_of_a_wider_output():
    options = {"mode": "constant", "cval": 1e5, "output": "f4"}
    assert ndimage.correlate1d(np.ones(2, "f2"), [0.25, 0.5, 0], **options)[0] == 25000.5
    assert ndimage.maximum_filter1d(np.ones(2, "f2"), 3, **options)[0] == 1e5


def test_a_traced_sigma_of_zero_does_nothing():
    blur = lambda sigma: ndimage.gaussian_filter(noise(5), sigma, order=1, radius=2)
    np.testing.assert_array_equal(jax.jit(blur)(0.0), noise(5))


def test_flat_integers_stay_flat():
    x = np.full((9, 40), 255, "u1")
    assert np.array_equal(ndimage.gaussian_filter(x, 1.7), x)
    assert np.array_equal(ndimage.uniform_filter(x, 7), x)


def test_nan_stays_in_its_windows():
    x = noise(20, 30)
    x[10, 10] = np.nan
    near = scipy.ndimage.maximum_filter(np.isnan(x), 7)
    for name in "uniform_filter", "minimum_filter":
        assert np.array_equal(np.isnan(getattr(ndimage, name)(x, 7)), near)
    highest = np.nan_to_num(x, nan=9)
    assert np.array_equal(ndimage.median_filter(x, 7), scipy.ndimage.median_filter(highest, 7))


def test_derivatives_of_sigma_and_cval(x64):
    x, options = noise(9, 14, dtype=float), {"mode": "constant", "radius": 4}
    loss = lambda module, x, sigma, cval: (
        module.gaussian_filter(x, sigma, cval=cval, **options) ** 2
    ).sum()
    point, direction = (x, 1.5, 0.3), (noise(9, 14, seed=1, dtype=float), 0.7, -2.0)
    slopes = jax.jit(jax.grad(lambda *point: loss(ndimage, *point), (0, 1, 2)))(*point)
    expected = reference.derivative(lambda *point: loss(scipy.ndimage, *point), point, direction)
    np.testing.assert_allclose(sum(map(np.vdot, slopes, direction)), expected, 1e-8)


def test_arrays_as_users_have_them():
    x = (noise(12, 20) * 999).astype(">u2")[::-1, ::2]
    assert np.array_equal(ndimage.median_filter(x, 3), scipy.ndimage.median_filter(x, 3))
    mask = x > 1300
    np.testing.assert_array_equal(
        ndimage.maximum_filter(mask, 6), scipy.ndimage.maximum_filter(mask, 6), strict=True
    )
    assert ndimage.uniform_filter(np.zeros((0, 4)), 3).shape == (0, 4)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ndimage.uniform_filter(x, 0), "size must be at least 1"),
        (lambda x: ndimage.median_filter(x, (3, -1)), "size must be at least 1"),
        (lambda x: ndimage.median_filter(x), "a size or a footprint"),
        (lambda x: ndimage.median_filter(x, (3, 3, 1)), "one for each of the 2 axes"),
        (lambda x: ndimage.sobel(x, mode="edge"), "mode must be one of .*'nearest'"),
        (lambda x: ndimage.percentile_filter(x, 101, 3), "from -100 to 100"),
        (lambda x: ndimage.rank_filter(x, 9, 3), "rank must be"),
        (lambda x: ndimage.minimum_filter(x, 4, origin=2), "origin must be from -2 to 1"),
        (lambda x: ndimage.gaussian_filter(x, -1), "sigma must be"),
        (lambda x: ndimage.laplace(x, output=x), "output must be a dtype"),
        (lambda x: ndimage.median_filter(x, 3000), "at most 4,194,304 cells"),
        (lambda x: jax.jit(ndimage.gaussian_filter)(x, 2.0), "Give `radius` too"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(noise(5, 6))
