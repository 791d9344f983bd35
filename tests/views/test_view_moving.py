"""`moving_window` and the stencil's `stride`, against windows that are really built."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxstencil as js


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def built(x, size, func, step=1):
    starts = np.arange(0, len(x) - size + 1, step)
    return jax.vmap(func)(x[np.add.outer(starts, np.arange(size))])


def value_and_slopes(fun, *args):
    def both(*args):
        value, pull = jax.vjp(fun, *args)
        return value, pull(jnp.cos(jnp.arange(value.size, dtype="f4")).reshape(value.shape))

    return jax.tree.leaves(jax.jit(both)(*args))


def assert_same_with_slopes(ours, plain, *args):
    for got, expected in zip(*(value_and_slopes(f, *args) for f in (ours, plain)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_matches_numpy(data):
    shape = data.draw(st.sampled_from([(700,), (5, 90), (45, 3), (12, 4, 11)]))
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, 2))]
    sizes = [min(shape[a], data.draw(st.sampled_from([1, 3, 40, 300]))) for a in axes]
    step = data.draw(st.sampled_from([1, 1, 2, 5]))
    func = data.draw(
        st.sampled_from(
            [lambda w: w.sum(), lambda w: w.max(), lambda w: w[-1], lambda w: w.argmin()]
        )
    )
    x = numbers(*shape)
    x.flat[17] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(x, sizes, axes)
    windows = windows[tuple(slice(None, None, step if a in axes else 1) for a in range(x.ndim))]
    expected = np.array([func(windows[i]) for i in np.ndindex(windows.shape[: x.ndim])])
    got = js.moving_window(x, sizes, func, axis=axes, step=step)
    expected = expected.reshape(windows.shape[: x.ndim] + expected.shape[1:])
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=1e-4)


FUNCS = {
    "weighted": (9, 2, lambda v, w: v @ w),
    "rolled": (40, 3, lambda v, w: jnp.where(v > 0, v * w[0], 0).mean()),
    "tiled": (300, 2, lambda v, w: jnp.stack([v.std(), jax.nn.relu(v) @ w])),
    "tied": (73, 1, lambda v, w: (v - lax.stop_gradient(v - jnp.round(v))).max()),
}


@pytest.mark.parametrize("size, step, func", FUNCS.values(), ids=FUNCS)
def test_gradients(size, step, func):
    ours = lambda x, w: js.moving_window(x, size, lambda v: func(v, w), step=step)
    plain = lambda x, w: built(x, size, lambda v: func(v, w), step)
    assert_same_with_slopes(ours, plain, numbers(800), numbers(size))


def test_second_derivatives_of_batches():
    func, x = lambda v: jnp.tanh(v).prod(), numbers(2, 6)
    hessians = lambda f: jax.jit(jax.vmap(jax.hessian(lambda x: f(x, 3, func).sum())))(x)
    np.testing.assert_allclose(hessians(js.moving_window), hessians(built), atol=1e-5)


def test_loops_keys_and_pytrees():
    key = jax.random.key(0)

    def func(v):
        halved = lax.while_loop(lambda y: y > 0.3, lambda y: y / 2, abs(v).sum())
        return {"halved": halved, "drawn": v[jax.random.randint(key, (), 0, 4)], "one": 1.0}

    x = jnp.asarray(numbers(30))
    both = lambda f: jax.jit(lambda x: jax.jvp(lambda x: f(x, 4, func), (x,), (x,)))(x)
    for got, expected in zip(*map(jax.tree.leaves, map(both, (js.moving_window, built)))):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_effects_happen_once_for_each_window():
    seen = []
    func = lambda v: jax.debug.callback(lambda first: seen.append(int(first)), v[0]) or v[1]
    assert js.moving_window(np.arange(5), 2, func).tolist() == [1, 2, 3, 4]
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 3]


def test_a_window_that_is_broadcast_is_summed_in_full():
    func = lambda w: (w * jnp.ones((5, 40))).sum()
    assert js.moving_window(np.ones((1, 41)), (1, 40), func, axis=(0, 1)).tolist() == [[200, 200]]


def test_no_whole_window():
    assert js.moving_window(np.ones((2, 3)), 4, jnp.sort).shape == (2, 0, 4)


@pytest.mark.parametrize(
    "size, func, for_gradient",
    [(1024, jnp.mean, 8), (1024, jnp.median, 8), (50_000, jnp.std, 2.5 * np.log2(50_000))],
)
def test_memory_is_in_proportion_to_the_input(size, func, for_gradient):
    x = jax.ShapeDtypeStruct((100_000,), "f4")
    fun = lambda x: js.moving_window(x, size, func)
    for each, most in (fun, 4), (jax.grad(lambda x: (fun(x) ** 2).sum()), for_gradient):
        used = jax.jit(each).lower(x).compile().memory_analysis().temp_size_in_bytes
        assert used <= most * x.size * 4


def test_an_adjoint_does_not_store_the_windows():
    x = jax.ShapeDtypeStruct((100_000,), "f4")
    slope = jax.grad(lambda x: js.moving_window(x, 12, lambda v: jnp.cumprod(v).sum()).sum())
    assert jax.jit(slope).lower(x).compile().memory_analysis().temp_size_in_bytes < 8 * x.size * 4


@pytest.mark.parametrize(
    "size, func, options, error, message",
    [
        (0, jnp.sum, {}, ValueError, "size must be at least 1"),
        (2, "sum", {}, TypeError, "func must be a function"),
        (2, jnp.sum, {"step": 0}, ValueError, "step must be at least 1"),
        ((2, 2), jnp.sum, {}, ValueError, "Name the axes"),
        ((2, 2), jnp.sum, {"axis": (0, -2)}, ValueError, "different axes"),
        (2, lambda v: "a", {}, TypeError, "result of func must be a number"),
    ],
)
def test_mistakes(size, func, options, error, message):
    with pytest.raises(error, match=message):
        js.moving_window(np.ones((3, 3)), size, func, **options)


def test_stride_pools(backend):
    size, stride = 3, (2, 3)
    options = {"boundary": "valid", "axes": (1, 2), "stride": stride, "backend": backend}
    pool = js.stencil(lambda a: a[0:size, 0:size].max() + a[0:size, 0:size].mean(), **options)
    window = (1, size, size), (1, *stride), "VALID"
    plain = lambda x: (
        lax.reduce_window(x, -np.inf, lax.max, *window)
        + lax.reduce_window(x, 0.0, lax.add, *window) / size**2
    )
    assert_same_with_slopes(pool, plain, numbers(2, 9, 23))


def test_stride_gives_patches(backend):
    ours = js.stencil(lambda a: a[-1:2], boundary="reflect", stride=2, backend=backend)
    plain = lambda x: built(jnp.pad(x, 1, "reflect"), 3, lambda v: v, 2)
    assert_same_with_slopes(ours, plain, numbers(37))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_bytes_wrap_before_a_large_reduction(dtype, backend):
    x = np.random.default_rng(0).integers(0, 256, (130, 140)).astype(dtype)
    wrapping = lambda w: [w * w, w + w, 3 - w, -w, abs(w), w**3, w.astype("i1")]
    means = lambda w: tuple(each.mean(-1) for each in wrapping(w))
    expected = means(np.lib.stride_tricks.sliding_window_view(x, 3, -1))
    # A stencil cannot return an empty array, so these windows are built by tiles.
    tiled = js.moving_window(x, 3, lambda w: (*means(w), jnp.zeros(0)))[:-1]
    kernel = js.stencil(lambda a: means(a[0, 0:3].astype(dtype)), boundary="valid", backend=backend)
    np.testing.assert_allclose([tiled, kernel(x)], [expected] * 2, atol=1e-4)


def test_bytes_wrap_in_a_loop_that_runs_on_xla():
    a, b = np.random.default_rng(0).integers(0, 256, (2, 3, 128, 128), dtype=np.uint8)
    difference = lambda i: (jnp.asarray(a)[i] - jnp.asarray(b)[i]).mean()

    def once(i):
        body = lambda state: (False, difference(i))
        return js.masked_while(lambda state: state[0], body, (True, 0.0), backend="xla")[1]

    def step(trips, i):
        return trips, lax.fori_loop(0, trips, lambda _, total: total + difference(i), 0.0)

    images = np.arange(3)
    found = [jax.jit(jax.vmap(once))(images), js.scan_along_axis(step, 1, images, backend="xla")[1]]
    np.testing.assert_allclose(found, [(a - b).mean((1, 2))] * 2, atol=1e-3)
