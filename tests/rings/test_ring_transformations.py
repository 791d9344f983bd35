"""Rings under JAX's transformations, against plain arrays that are shifted along."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import PriorityRing, Ring, ring_extend, ring_insert, ring_prioritize, ring_update
from jaxstencil.primitives.ring_read import read_rows

XS = np.random.default_rng(0).uniform(-1, 1, 9).astype(np.float32)
# This kind compiles in a fraction of the time.
KEY = jax.random.key(0, impl="unsafe_rbg")


def held(ring):
    return ring[np.arange(ring.capacity)]


def echo(gain, xs, backend="auto"):
    def step(ring, x):
        y = jnp.sin(x + gain * ring[-3])
        return ring_insert(ring, y, mask=x > -0.9, backend=backend), y

    return lax.scan(step, Ring.empty(4, 0.0), xs)[1].sum()


def shifted_echo(gain, xs):
    def step(last, x):
        y = jnp.sin(x + gain * last[0])
        return jnp.where(x > -0.9, jnp.append(last[1:], y), last), y

    return lax.scan(step, jnp.zeros(3), xs)[1].sum()


COMPOSITIONS = {
    "jvp of grad": lambda f: lambda *args: jax.jvp(jax.value_and_grad(f), args, args),
    "grad of checkpoint of vmap": lambda f: jax.grad(
        lambda gain, xs: jax.checkpoint(jax.vmap(f, (None, 0)))(gain, jnp.stack([xs, -xs])).sum(),
        (0, 1),
    ),
}


@functools.cache
def expected(name):
    return jax.jit(COMPOSITIONS[name](shifted_echo))(0.7, XS)


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_a_delay_line(name, backend):
    got = jax.jit(COMPOSITIONS[name](functools.partial(echo, backend=backend)))(0.7, XS)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, expected(name))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0)])
def test_a_batch_of_rings_or_items_or_masks(axes, backend):
    old, new = np.array([[1, 2], [3, 4]]), np.array([[5, 8], [6, 9], [7, 10]])
    masks = np.array([[True, False, True], [False, False, True]])
    rings = jax.device_get(jax.vmap(lambda old: ring_extend(Ring.empty(3, 0), old))(old))
    first = jax.tree.map(lambda leaf: leaf[0], rings), new[:, 0], masks[0]
    given = [one if a is None else many for a, one, many in zip(axes, first, (rings, new, masks))]
    extend = lambda ring, items, mask: held(ring_extend(ring, items, mask=mask, backend=backend))
    for lane, got in enumerate(jax.jit(jax.vmap(extend, axes))(*given).tolist()):
        i, j, k = (0 if axis is None else lane for axis in axes)
        assert got == [*old[i], *new[masks[k], j]][-3:]


def test_an_old_ring_can_be_read_after_its_successors():
    def run(x):
        old = ring_extend(Ring.empty(2, 0.0), x[:2])
        first, second = ring_insert(old, x[2]), ring_insert(old, x[3])
        third = ring_insert(second, old[0])
        return jnp.hstack([held(ring) for ring in (old, first, second, third)])

    with jax.checking_leaks():
        assert jax.jit(run)(np.arange(1.0, 5)).tolist() == [1, 2, 2, 3, 2, 4, 4, 1]


def test_an_overwritten_item_has_no_gradient(backend):
    def total(old, new):
        ring = ring_extend(ring_extend(Ring.empty(3, 0.0), old), new, backend=backend)
        return held(ring) @ jnp.array([1.0, 2.0, 3.0])

    old, new = jax.jit(jax.grad(total, (0, 1)))(XS[:4], XS[:2])
    assert (old.tolist(), new.tolist()) == ([0, 0, 0, 1], [2, 3])


def with_custom_rule(f):
    wrapped = jax.custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: (f(x), None), lambda _, cotangent: (f(cotangent),))
    return wrapped


@pytest.mark.parametrize(
    "call",
    [
        lambda f: jax.vmap(f)(XS),
        lambda f: jax.grad(f)(1.0),
        lambda f: jax.grad(with_custom_rule(f))(1.0),
        lambda f: jax.jit(f)(1.0),
        lambda f: jax.disable_jit()(jax.jit(f))(1.0),
        lambda f: jax.debug_nans(True)(f)(1.0),
    ],
)
def test_no_transformation_consumes(call):
    ring = ring_insert(Ring.empty(3, 0.0), 5.0)
    # The first insert involves no traced value at all.
    call(lambda x: ring_insert(ring, 1.0)[-1] + ring_insert(ring, x)[-1])
    assert ring.contents().tolist() == [5]


def everything(xs):
    ring = ring_insert(ring_extend(Ring.empty(4, {"x": xs[0]}), {"x": xs}), {"x": xs[1]}, mask=True)
    runs = ring.sample_sequences(KEY, 2, 2, ends=lambda item: item["x"] > 0.8)
    return held(ring)["x"], ring.sample(KEY, 3, replace=False).items["x"], runs.items["x"]


def ranked(xs, capacity=4):
    """Only the cell that holds `xs[7]` can be drawn in the end, and that is updated to `xs[0]`."""
    rows = xs[:8].reshape(4, 2)
    ring = ring_extend(PriorityRing.empty(capacity, rows[0], streams=True), rows, abs(rows))
    ring = ring_prioritize(ring, jnp.arange(7), 0)
    ring = ring_update(ring, ring.sample(KEY, 2).ids, xs[0], by_id=True)
    drawn = ring.sample_windows(KEY, 2, before=1, ends=lambda x: x > 1)
    return drawn.items, drawn.probabilities, ring_update(ring, 0, rows[1])[0]


@pytest.mark.parametrize("capacity", [4, 2**18], ids=["xla", "native"])
def test_priorities_in_a_batch_and_on_a_mesh(capacity):
    one = functools.partial(ranked, capacity=capacity)
    mesh, xs = on_two_devices(jax.sharding.AxisType.Explicit)
    local = jax.shard_map(lambda xs: [x[None] for x in one(xs[0])], out_specs=jax.P("lanes"))
    with jax.set_mesh(mesh):
        assert all(x.sharding.spec[0] == "lanes" for x in jax.eval_shape(jax.vmap(one), xs))
        on_mesh = jax.jit(local)(xs)
    for items, probabilities, first in on_mesh, jax.jit(jax.vmap(one))(np.asarray(xs)):
        assert np.array_equal(items, np.asarray(xs)[:, [[5, 0], [5, 0]]])
        assert np.all(np.asarray(probabilities) == 1)
        assert np.array_equal(first, np.asarray(xs)[:, 2:4])


def test_export_with_priorities():
    ring = ring_insert(PriorityRing.empty(2000, np.zeros(2), streams=True), [3, 4], [0, 1])
    exported = jax.export.export(jax.jit(lambda ring: (ring, ring.sample(KEY, 2))))(ring)
    ring, drawn = jax.export.deserialize(exported.serialize()).call(ring)
    assert drawn.items.tolist() == [4, 4] and ring.priorities().shape == (2000, 2)


def test_strict_settings(x64):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        traced = jax.jit(lambda xs: everything(xs) + ranked(xs) + ranked(xs, 2000)).trace(XS)
        traced.lower()
    assert [x.dtype for x in traced.out_info] == [np.float32] * 9


def test_export():
    ring, add = Ring.empty(3, 0.0), lambda ring: (ring_insert(ring, 2.0), ring.sample(KEY, 1))
    exported = jax.export.export(jax.jit(add))(ring)
    ring, drawn = exported.call(ring)
    assert (ring.contents().tolist(), drawn.valid.tolist()) == ([2], [False])


def on_two_devices(kind):
    mesh = jax.make_mesh((2,), ("lanes",), (kind,))
    return mesh, jax.device_put(np.stack([XS, -XS]), jax.NamedSharding(mesh, jax.P("lanes")))


def test_a_sharded_batch_of_rings_stays_sharded():
    _, xs = on_two_devices(jax.sharding.AxisType.Auto)
    compiled = jax.jit(jax.vmap(everything)).lower(xs).compile()
    got = compiled(xs)
    assert "all-gather" not in compiled.as_text()
    assert not any(x.sharding.is_fully_replicated for x in got)
    for sign, kept, drawn, runs in zip([1, -1], *(x.tolist() for x in jax.device_get(got))):
        assert kept == (sign * XS[[6, 7, 8, 1]]).tolist()
        assert len(set(drawn) & set(kept)) == 3
        assert set(map(tuple, runs)) <= set(itertools.pairwise(kept))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_streams_that_are_split_between_devices(kind):
    mesh, _ = on_two_devices(kind)
    ring = ring_extend(Ring.empty(600, np.zeros(2)), XS[:8].reshape(4, 2))
    draw = lambda ring: ring.sample_windows(KEY, 4, after=1, ends=lambda x: x > 0, streams=True)
    place = lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None, "lanes"][: x.ndim])))
    split, expected = jax.tree.map(place, ring), draw(ring)
    with jax.set_mesh(mesh):
        compiled = jax.jit(draw).lower(split).compile()
        jax.tree.map(np.testing.assert_array_equal, compiled(split), expected)
    assert "all-gather" not in compiled.as_text()


def test_explicit_and_manual_axes():
    mesh, xs = on_two_devices(jax.sharding.AxisType.Explicit)
    fun, spec = jax.vmap(everything), jax.P("lanes")
    with jax.set_mesh(mesh):
        for each in fun, jax.shard_map(fun, in_specs=spec, out_specs=spec):
            assert [x.sharding.spec[0] for x in jax.eval_shape(each, xs)] == ["lanes"] * 3


def test_a_native_read_has_a_transpose():
    leaf, places = np.zeros((9, 3), np.float32), np.int32([4, 1, 4])
    read = lambda leaf: read_rows([leaf], [places], masked=False, backend="llvm")
    (found,) = jax.linear_transpose(read, leaf)([np.ones((3, 3), np.float32)])
    assert found[:, 0].tolist() == [0, 1, 0, 0, 2, 0, 0, 0, 0]
