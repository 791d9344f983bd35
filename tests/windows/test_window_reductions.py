"""Reductions of large windows, by their algorithms, against NumPy and plain JAX."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import ndimage

from jaxstencil import fuse, moving_window, sliding_window_view, stencil
from tests.programs.compiled import assert_close, run_noted
from tests.reference import noise
from tests.stencils.test_stencil_properties import examples
from tests.windows.problems import DIFFERENTIABLE, REDUCTIONS, Problem, problems, with_ties

SQUARE = Problem((13, 21), (0, 1), (range(-5, 6), range(-4, 6)))


def check_values(problem, names, x, backend):
    results, notes = run_noted(problem.ours(names, backend), x)
    for name, result in zip(names, results):
        np.testing.assert_allclose(result, problem.expected(name, x), 1e-4, 1e-3, err_msg=name)
    return "\n".join(notes)


def check_gradient(problem, name, backend):
    x = np.random.default_rng(0).permutation(np.prod(problem.shape)).reshape(problem.shape)
    x = (x / x.size + 2.5).astype("f")
    ours = lambda x: problem.ours([name], backend)(x)[0]
    one = functools.partial(REDUCTIONS[name][0], jnp)
    plain = lambda x: jnp.apply_along_axis(one, -1, problem.windows(jnp, x))
    weights = noise(*jax.eval_shape(plain, x).shape)
    gradient = lambda f: jax.jit(jax.grad(lambda x: (f(x) * weights).sum()))(x)
    assert_close(gradient(ours), gradient(plain), 1e-4)


@pytest.mark.parametrize(
    "names",
    [
        ["sum", "nanmean", "var", "nanvar", "min", "nanmax", "any", "argmax"],
        ["median", "third least", "dot", "greater"],
    ],
    ids=["merged", "others"],
)
def test_each_algorithm(names, any_backend):
    x = with_ties(SQUARE.shape, "f", [np.nan, np.inf])
    notes = check_values(SQUARE, names, x, any_backend)
    assert all(REDUCTIONS[name][1] in notes for name in names)


@examples(0.2)
@hypothesis.given(
    problem=problems(),
    name=st.sampled_from(list(REDUCTIONS)),
    dtype=st.sampled_from(["f4", "u1", "i1", "i2", "u2", "i4"]),
    odd=st.sampled_from([(), (np.nan,), (np.nan, -0.0)]),
)
def test_random_windows(problem, name, dtype, odd, backend):
    check_values(problem, [name], with_ties(problem.shape, dtype, odd), backend)


@examples(0.1)
@hypothesis.given(problem=problems(), name=st.sampled_from(DIFFERENTIABLE))
def test_random_gradients(problem, name, backend):
    check_gradient(problem, name, backend)


@pytest.mark.parametrize("name", ["nanvar", "min", "median"])
def test_gradients(name):
    check_gradient(SQUARE, name, "llvm")


def test_equal_extremes_share_the_gradient(backend):
    least = stencil(lambda a: a[0:80].min(), boundary="valid", backend=backend)
    x = jnp.ones(80).at[::20].set(0)
    assert np.array_equal(jax.grad(lambda x: least(x).sum())(x), (x == 0) / 4)


@pytest.mark.parametrize(
    "dtype, side, method", [("u1", 3, "network"), ("i1", 11, "histograms"), ("u2", 11, "places")]
)
def test_medians_across_tiles(dtype, side, method):
    limits, half = np.iinfo(dtype), side // 2
    x = np.random.default_rng(0).integers(limits.min, limits.max + 1, (150, 131, 3), dtype)
    median = lambda a: jnp.median(a[-half : half + 1, -half : half + 1])
    ours = stencil(median, axes=(0, 1), boundary="edge", dtype=dtype, backend="llvm")
    result, notes = run_noted(ours, x)
    assert method in "".join(notes)
    assert np.array_equal(result, ndimage.median_filter(x, (side, side, 1), mode="nearest"))


def test_narrow_lanes_change_no_value():
    def kernel(a):
        box = a[-1:2, -1:2]
        return box.sum() * 30 - 9, (a[0, 1] - a[0, 0]) // 3, box.max() << 7, abs(a[1, 0] - 200) >> 1

    x = np.random.default_rng(0).choice(np.uint8([0, 1, 127, 128, 254, 255]), (9, 70))
    run = lambda backend, x: stencil(kernel, boundary="edge", backend=backend)(x)
    for got, expected in zip(run("llvm", x), run("xla", x.astype("i4"))):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_departed_outlier_leaves_no_trace(backend):
    x = 1e4 + with_ties((30, 60), "f")
    x[0, 0] = 1e30
    ours = stencil(lambda a: (a[0:9, 0:9].mean(), a[0:9, 0:9].var()), backend=backend)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (9, 9))[1:]
    for got, expected in zip(ours(x), [windows.mean((2, 3)), windows.var((2, 3))]):
        np.testing.assert_allclose(got[1:-8, :-8], expected, rtol=1e-5)


def test_separable_weights_and_their_gradient(backend):
    x, line = noise(20, 37), noise(11)
    blur = lambda a, *, w: (a[-5:6, -5:6] * jnp.outer(w, w)).sum()
    ours = lambda w: stencil(blur, boundary="wrap", backend=backend)(x, w=w)
    result, notes = run_noted(ours, line)
    assert "an axis at a time" in "".join(notes)
    np.testing.assert_allclose(
        result, ndimage.correlate(x, np.outer(line, line), mode="wrap"), 1e-5
    )
    slopes = jax.jit(jax.grad(lambda w: ours(w).sum()))(line)
    np.testing.assert_allclose(slopes, np.full(11, 2 * line.sum() * x.sum()), 1e-5)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: moving_window(x, 300, jnp.max),
        fuse(lambda x: jax.nn.relu(sliding_window_view(x, 300)).max(-1)),
        fuse(lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (300,), (1,), "VALID")),
    ],
    ids=["moving_window", "view", "reduce_window"],
)
def test_other_ways_to_write_a_window(fun):
    x = noise(2000)
    result, notes = run_noted(fun, x)
    assert "maximum of 300, by merging" in notes
    assert np.array_equal(result, np.lib.stride_tricks.sliding_window_view(x, 300).max(-1))


@pytest.mark.parametrize("start, operation", [(0.0, jax.lax.add), (np.inf, jax.lax.min)])
def test_pooling_and_its_gradient(start, operation):
    pool = lambda x: jax.lax.reduce_window(x, start, operation, (1, 9, 12), (1, 1, 2), "SAME")
    both = lambda f: jax.jit(jax.value_and_grad(lambda x: (f(x) * noise(2, 14, 15)).sum()))
    x = with_ties((2, 14, 30), "f")
    assert_close(both(fuse(pool, backend="llvm"))(x), both(pool)(x))


def test_under_vmap(backend):
    x, ours = with_ties((2, *SQUARE.shape), "f"), SQUARE.ours(["median", "min"], backend)
    for name, results in zip(["median", "min"], jax.vmap(ours)(x)):
        assert np.array_equal(results, [SQUARE.expected(name, each) for each in x])


@pytest.mark.parametrize(
    "shape, options", [((301, 2100), {}), ((41, 30, 150), {"stride": (2, 1, 1), "axes": (1, 0, 2)})]
)
def test_passes_across_tiles(shape, options):
    def kernel(a):
        cells = a[(slice(-4, 7), slice(-2, 3), 0)[: len(shape)]]
        return cells.sum() + a.position[0], (cells > a[(0,) * len(shape)]).sum() + cells.max()

    x = with_ties(shape, "i4")
    ours, notes = run_noted(stencil(kernel, cval=7, **options, backend="llvm"), x)
    assert "passes over tiles" in notes[-1] and not notes[-1].endswith(" 1 task")
    assert_close(ours, stencil(kernel, cval=7, **options, backend="xla")(x), 0)


def test_a_disc_of_many_runs():
    disc = Problem((9, 12), (0, 1), (range(-34, 35),) * 2, "wrap", holes=0)
    notes = check_values(disc, ["sum", "min"], noise(9, 12), "llvm")
    assert "sum of 3" in notes and "minimum of 3" in notes


def test_a_window_in_the_next_channel():
    problem = Problem((90, 3), (0, 1), (range(-15, 16), range(1, 2)), "wrap")
    assert "by merging" in check_values(problem, ["sum"], noise(90, 3), "llvm")
