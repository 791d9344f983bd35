"""Everything public under JAX's transformations and modes, and on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxstencil as js
from examples import strided_views
from tests import no_gpu

X = np.random.default_rng(0).random((4, 40), "f4")
blur = js.stencil(lambda a: a[-1] + a[1], axes=-1, boundary="edge")


def everything(x):
    """Each part works along the last axis, and keeps the length."""
    rows, padded = len(x), lambda x, n: jnp.pad(x, ((0, 0), (n - 1, 0)))
    x = js.strided_add(x, js.as_strided(x, (rows, 9, 2), (40, 1, 1)), (rows, 9, 2), (40, 1, 1), 3)
    x = js.strided_set(x, 0.5, (rows, 3), (40, 2))
    x = js.rolling.mean(x, 3, min_count=1)
    x = js.moving_window(padded(x, 2), 2, lambda v: 0.5 * v[0] * v[1])
    x = js.moving_window(padded(x, 300), 300, lambda v: v[-1] + v.mean())
    return js.fuse(lambda x: js.sliding_window_view(padded(x, 3), 3, -1).prod(-1) + x)(x)


def by_indexing(x):
    """`everything`, in plain JAX."""
    slide = lambda x, n: jnp.pad(x, ((0, 0), (n - 1, 0)))[:, np.add.outer(range(40), range(n))]
    pairs = np.add.outer(range(9), range(2))
    x = jnp.asarray(x).at[:, pairs + 3].add(x[:, pairs]).at[:, 0:6:2].set(0.5)
    x = slide(x, 3).sum(-1) / np.minimum(np.arange(1, 41), 3)
    x = 0.5 * slide(x, 2).prod(-1)
    x = x + slide(x, 300).mean(-1)
    return slide(x, 3).prod(-1) + x


@pytest.fixture(scope="module")
def expected():
    return jax.jit(lambda x: with_slope(x, by_indexing))(X)


def forward(x):
    return [everything(x)]


def with_slope(x, fun=everything):
    value, pull = jax.vjp(fun, x)
    return value, *pull(value)


def assert_close(got, expected):
    for mine, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-5)


def test_strict_modes_in_scan_vmap_and_checkpoint(expected):
    def nested(x):
        rows = jax.vmap(lambda row: jax.checkpoint(everything)(row[None])[0])
        value, pull = jax.vjp(lambda x: lax.scan(lambda x, _: (rows(x), None), x, length=1)[0], x)
        return value, *pull(value)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        assert_close(jax.jit(nested)(X), expected)


def test_leak_checker():
    with jax.checking_leaks():
        jax.eval_shape(forward, X[:3])


def test_without_jit(expected):
    with jax.disable_jit():
        assert_close(forward(X), expected[:1])


def test_export(expected):
    assert_close(jax.export.export(jax.jit(forward))(X).call(X), expected[:1])


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(expected, how):
    kind = AxisType.Auto if how == "auto" else AxisType.Explicit
    mesh, spec = jax.make_mesh((2,), ("rows",), axis_types=(kind,)), jax.P("rows")
    with jax.set_mesh(mesh):
        x = jax.device_put(X, spec)
        funs = {"auto": forward, "explicit": with_slope}
        fun = funs.get(how) or jax.shard_map(forward, out_specs=spec)
        compiled = jax.jit(fun).lower(x).compile()
        assert "all-gather" not in compiled.as_text()
        results = compiled(x)
    assert all(result.sharding.is_equivalent_to(x.sharding, 2) for result in results)
    assert_close(results, expected[: len(results)])


def test_shared_weights_in_shard_map():
    def loss(w, x):
        func = lambda v: lax.cond(v[0] > 0.5, jax.nn.relu, jnp.sin, v @ w)
        fused = js.fuse(lambda x, w: 2 * blur(blur(js.sliding_window_view(x, 3, -1) @ w) * w[0]))
        return (js.moving_window(x, 3, func) * fused(x, w)).sum(-1)

    mesh, w = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,)), np.float32([1, -2, 3])
    split = jax.shard_map(
        loss, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows")
    )
    got, expected = (jax.jit(jax.grad(lambda w, f=f: f(w, X).sum()))(w) for f in (split, loss))
    np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_the_example():
    strided_views.main(matrices=10, samples=500, height=6, width=10)


@pytest.mark.triton("cuda")
def test_a_donated_write_is_not_copied_on_a_gpu():
    write = lambda x: js.strided_set(x, 1, (10**6, 4), (16, 5), backend="triton")
    x = jax.ShapeDtypeStruct((10**6, 4, 4), "f4")
    assert not no_gpu.copies(
        no_gpu.compiled_for_h100(write, x, donate_argnums=0).as_text(), x.shape
    )


@pytest.mark.triton
def test_triton_says_what_it_cannot_add():
    with pytest.raises(js.extend.Unsupported, match="needs atomics"):
        js.strided_add(np.zeros(3, "u1"), 1, (2, 2), (1, 1), backend="triton_interpreter")
