"""`fuse` changes no value, builds no view that is reduced, and merges stencils."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxstencil as js
from jaxstencil._api.views import tiles, windows
from jaxstencil._ir import jaxprs
from tests.programs.compiled import assert_one_pass
from tests.views.test_view_moving import assert_same_with_slopes, numbers
from tests.views.test_view_strides import views

slide = js.sliding_window_view
W = numbers(6, 3)


def equations(fun, *args):
    return list(jaxprs.equations([jax.make_jaxpr(fun)(*args)]))


def largest(fun, *args):
    """The size of the largest array that is made, however deep inside other equations."""
    return max(var.aval.size for eqn in equations(fun, *args) for var in eqn.outvars)


def in_a_loop(x):
    step = jax.checkpoint(lambda x, _: (slide(jnp.pad(x, (5, 0)), 6).mean(-1), None))
    return lax.scan(step, x, length=2)[0]


REDUCED = {
    "std": lambda x: slide(x, 6).std(-1),
    "matmul": lambda x: jax.nn.relu(slide(x, 6) @ W).max(1),
    "softmax": lambda x: (jax.nn.softmax(v := slide(x, 6)) * v).sum(-1),
    "median": lambda x: jnp.median(slide(x, 6), -1),
    "nanmedian": lambda x: jnp.nanmedian(slide(x, 6), -1, keepdims=True),
    "picked": lambda x: slide(x, 6)[jnp.arange(115), abs(slide(x, 6)).argmax(1)],
    "whole": lambda x: slide(x, 6).var(),
    "across": lambda x: slide(x, 6).max(0),
    "sliced": lambda x: (slide(x, 9)[::-2, 1:].T ** 2).sum(0),
    "lagged": lambda x: jnp.einsum("ij,ij,j->i", slide(x, 6)[1:], slide(x, 6)[:-1], W[:, 0]),
    "diff": lambda x: abs(jnp.diff(slide(x, 6))).cumsum(1)[:, -1],
    "fft": lambda x: abs(jnp.fft.rfft(slide(x, 8))).sum(-1),
    "top": lambda x: lax.top_k(slide(x, 6), 2)[0].mean(-1),
    "vmapped": lambda x: jax.vmap(lambda v: jnp.append(v, 1).dot(jnp.arange(7.0)))(slide(x, 6)),
    "image": lambda x: slide(x.reshape(12, 10), (3, 4)).reshape(10, 7, 12).min(-1),
    "twice": lambda x: slide(slide(x.reshape(12, 10), 3, 1), 4, 0).prod((2, 3)),
    "channels": lambda x: slide(x.reshape(2, 20, 3), 6, 1).mean((2, 3)),
    "flat image": lambda x: js.as_strided(x, (10, 8, 3, 3), (10, 1, 10, 1)).sum((2, 3)),
    "offset": lambda x: js.as_strided(x, (99, 6), (1, -2), x.argmax()).max(1),
    "in a loop": in_a_loop,
    "gradient": jax.grad(lambda x: slide(x, 6).max(-1).sum()),
}
DIFFERENTIATED = ["matmul", "sliced", "offset"]


@pytest.mark.parametrize("name", REDUCED)
def test_reduced_views_are_not_built(name):
    fun, x = REDUCED[name], numbers(120)
    fused = js.fuse(fun)
    assert largest(fused, x) <= 1.1 * x.size < largest(fun, x)
    if name in DIFFERENTIATED:
        assert_same_with_slopes(fused, fun, x)
    else:
        np.testing.assert_allclose(fused(x), jax.jit(fun)(x), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["median", "image", *DIFFERENTIATED])
def test_windows_too_wide_for_a_stencil_are_built_a_tile_at_a_time(name, monkeypatch):
    # Left alone, windows this narrow go to a stencil, and one tile would hold them all.
    monkeypatch.setattr(windows._Map, "suits_stencil", lambda *_: False)
    monkeypatch.setattr(tiles, "_LEAST_TILE", 64)
    fun, x = REDUCED[name], numbers(120)
    fused = js.fuse(fun)
    assert not kernels(fused, x)
    assert largest(fused, x) <= 1.1 * x.size
    assert largest(jax.grad(lambda x: fused(x).sum()), x) <= 1.1 * x.size
    np.testing.assert_allclose(fused(x), jax.jit(fun)(x), rtol=1e-4, atol=1e-5, strict=True)


@settings(max_examples=settings().max_examples // 2)
@given(views(least=2), st.data())
def test_any_view_and_any_axes(view, data):
    x, shape, strides, offset = view
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    weights = np.arange(shape[-1] if shape else 1, dtype="f4")
    read = lambda x: js.as_strided(x, shape, strides, offset)
    x = x.real.astype("f4")
    got = js.fuse(lambda x: (read(x) * weights).sum(axes))(x)
    index = np.tensordot(strides, np.indices(shape), 1).astype(int) + offset
    np.testing.assert_allclose(got, (x.ravel()[index] * weights).sum(axes), rtol=1e-5)


@pytest.mark.parametrize("name", ["max", "std", "mean"])
def test_memory_at_full_size(name):
    x = jax.ShapeDtypeStruct((100_000,), "f4")
    fused = js.fuse(lambda x: getattr(slide(x, 1024), name)(-1))
    assert jax.jit(fused).lower(x).compile().memory_analysis().temp_size_in_bytes <= 4 * x.size * 4


def test_what_cannot_be_followed_is_built():
    fun = lambda x: (slide(x, 16).cumsum(0).sort(1).sum(1), slide(x, 3))
    for got, expected in zip(js.fuse(fun)(numbers(40)), jax.jit(fun)(numbers(40))):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    with pytest.warns(UserWarning, match="has to build windows of shape"):
        jax.eval_shape(js.fuse(fun), jax.ShapeDtypeStruct((10**6,), "f4"))


def test_arguments_effects_and_references():
    seen = []

    @js.fuse
    def fun(pair, size, *, how):
        """Kept."""
        total = jax.new_ref(jnp.zeros(()))
        total[...] += pair["y"]
        jax.debug.callback(seen.append, total[...])
        return {"z": getattr(slide(pair["x"], size), how)(-1) + total[...]}

    assert fun({"x": np.arange(5.0), "y": 1.0}, 3, how="sum")["z"].tolist() == [4, 7, 10]
    jax.effects_barrier()
    assert seen == [1] and fun.__doc__ == "Kept."
    with pytest.raises(TypeError, match="fun must be a function"):
        js.fuse(3)


def kernels(fun, *args):
    return [
        eqn.params["backend"] for eqn in equations(fun, *args) if eqn.primitive.name == "stencil"
    ]


RULES = ["skip", "keep", "valid", "constant", "edge", "reflect", "symmetric", "wrap"]


@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_chains_keep_their_values(backend, data):
    def drawn(kernel):
        rules = [
            data.draw(st.sampled_from([*RULES, js.Dirichlet(1.0), js.Neumann(0.5)])) for _ in "yx"
        ]
        stride = data.draw(st.sampled_from([1, 1, (2, 1), 2]))
        return js.stencil(kernel, boundary=rules, stride=stride, cval=2, backend=backend)

    first = drawn(lambda a: a[-1, 0] * a[0, 1] + a.position[1])
    second = drawn(lambda a: a[0, -2] - 2 * a[1, 1])
    chain, x = (
        lambda x: second(first(x) * 0.5),
        numbers(*data.draw(st.sampled_from([(9, 21), (4, 7)]))),
    )
    np.testing.assert_allclose(
        js.fuse(chain, backend=backend)(x), jax.jit(chain)(x), atol=1e-4, strict=True
    )


@pytest.mark.parametrize("rule", ["skip", "reflect", "wrap"])
def test_a_chain_is_one_pass(rule):
    options = {"boundary": rule, "backend": "llvm"}
    logs = js.stencil(lambda a, p: jnp.log(a[-1] * a[1]) * p, **options)
    curve = js.stencil(lambda a: a[-1:2] @ np.float32([1, -2, 1]), **options)

    def chain(x, p):
        y = logs(x**2 + 1, p)
        return jnp.where(y > 0, y, 0) + p * curve(y)

    assert_one_pass(chain, js.fuse(chain), numbers(5000), 0.5)
    if rule == "skip":
        assert_same_with_slopes(js.fuse(chain, backend="llvm"), chain, numbers(19), 0.5)


def test_a_stencil_keeps_the_back_end_that_it_names():
    small = lambda backend: js.stencil(lambda a: a[-1] + a[1], backend=backend)
    chain = lambda x: 2 * small("xla")(small("llvm")(small("auto")(x)))
    text = js.explain(js.fuse(chain), numbers(5000))
    assert "left to XLA: a stencil asks for backend='xla'" in text and "a pass, of" in text
