"""Masked control flow under JAX's other transformations, and inside this package's."""

import contextlib
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstencil
from tests.masks.test_mask_cases import Loops, X, either

VALUES, SLOPES = np.float32([0.75, -0.3125, 0.75]), np.float32([0.25, 0.0625, 0.0625])
ROW = np.resize(X, 12)
COLLECTS = re.compile("all-gather|all-to-all|collective-permute")

pytestmark = pytest.mark.filterwarnings("error:.*mask")


def weighted(w, x):
    """`either`, except that the positive side multiplies by `w`, which is a half."""
    loops = Loops()
    scale = lambda x: loops.run(lambda y: (y <= 0) | (y > 1), lambda y: y * w, x)
    return lax.cond(x > 0, scale, loops.quarter, x)


def total(w, x):
    return jaxstencil.vmap(weighted, (None, 0))(w, x).sum()


def assert_slopes(slopes, repeats=1):
    np.testing.assert_allclose(slopes[0], 9 * repeats)
    np.testing.assert_allclose(slopes[1], np.tile(SLOPES, repeats))


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        jax.checking_leaks,
        lambda: jax.debug_nans(True),
        lambda: jax.enable_checks(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["disable_jit", "leaks", "debug_nans", "checks", "strict dtypes", "strict ranks"],
)
def test_settings(setting):
    with setting():
        assert_slopes(jax.grad(total, (0, 1))(0.5, X))


def test_export_with_any_number_of_lanes():
    lanes = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(total, (0, 1))))(0.5, lanes)
    assert "custom_call @jaxstencil_" not in exported.mlir_module()
    assert_slopes(exported.call(0.5, ROW), 4)


@pytest.mark.parametrize(
    ("kind", "is_set"),
    [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)],
)
def test_a_sharded_batch_stays_sharded(kind, is_set):
    mesh = jax.make_mesh((4,), ("i",), (kind,))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        x = jax.device_put(ROW, NamedSharding(mesh, P("i")))
        compiled = jax.jit(jax.grad(total, (0, 1))).lower(0.5, x).compile()
        slopes = compiled(0.5, x)
    assert_slopes(slopes, 4)
    assert slopes[1].sharding.is_equivalent_to(x.sharding, 1)
    assert not COLLECTS.search(compiled.as_text())


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("per_device", [1, 3])
def test_devices_that_go_different_ways_in_shard_map(check_vma, per_device):
    mesh = jax.make_mesh((3,), ("i",), (AxisType.Auto,))
    local = jaxstencil.vmap(weighted, (None, 0))
    if per_device == 1:
        local = jaxstencil.masked(lambda w, x: weighted(w, x[0])[None])
    fun = jax.shard_map(
        local, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"), check_vma=check_vma
    )
    slopes = jax.jit(jax.grad(lambda *args: fun(*args).sum(), (0, 1)))(0.5, np.tile(X, per_device))
    assert_slopes(slopes, per_device)


def test_axis_index_in_a_branch():
    lane = lambda x: lax.cond(x > 0, lambda: jax.jit(lambda: lax.axis_index("i"))(), lambda: -1)
    np.testing.assert_array_equal(jaxstencil.vmap(lane, axis_name="i")(X), [0, -1, 2])


def test_a_collective_in_a_loop_that_all_lanes_leave_together():
    def lane(x):
        test = lambda y: lax.pmax(lax.stop_gradient(y), "i") > 1
        return lax.while_loop(test, lambda y: y / 2, x)

    lanes = jaxstencil.vmap(lane, axis_name="i")
    np.testing.assert_array_equal(lanes(X), X / 16)
    np.testing.assert_array_equal(jax.grad(lambda x: lanes(x).sum())(X), 1 / 16)


def test_a_collective_that_lanes_disagree_about_warns():
    step = lambda y: y - lax.psum(y * 0 + 1, "i")
    lane = lambda x: lax.cond(x > 0, lambda: lax.while_loop(lambda y: y > 0, step, x), lambda: x)
    with pytest.warns(UserWarning, match="collective over the vmap axis 'i'"):
        np.testing.assert_array_equal(jaxstencil.vmap(lane, axis_name="i")(X), [0, -5, 0])


@pytest.mark.parametrize("call", ["debug", "io", "ordered", "pure"])
def test_idle_lanes_make_no_calls(call):
    seen = []

    def record(y):
        seen.append(float(y))
        return y

    tell = {
        "debug": lambda y: jax.debug.callback(record, y) or y,
        "io": lambda y: io_callback(record, y, y),
        "ordered": lambda y: io_callback(record, y, y, ordered=True),
        "pure": lambda y: jax.pure_callback(record, y, y, vmap_method="sequential"),
    }[call]
    loop = lambda x: lax.while_loop(lambda y: abs(y) > 2, lambda y: tell(y) / 2, x)
    lanes = jaxstencil.vmap(lambda x: lax.cond(x > 0, loop, lambda x: x, x))
    if call == "debug":
        jax.block_until_ready(jax.jit(jax.grad(lambda x: lanes(x).sum()))(X))
    else:
        jax.block_until_ready(lanes(X))
    jax.effects_barrier()
    assert sorted(seen) == [3, 3, 6, 12]


def test_idle_lanes_print_nothing(capsys):
    lane = lambda x: lax.cond(x > 0, lambda: jax.debug.print("{}", x), lambda: None)
    jax.jit(jaxstencil.vmap(lane))(X)
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.split()) == ["12.0", "3.0"]


def test_a_branch_that_no_lane_takes_is_skipped():
    calls = []
    spy = lambda x: jax.pure_callback(
        lambda x: calls.append(1) or x, x, x, vmap_method="expand_dims"
    )
    lanes = jax.jit(jaxstencil.vmap(lambda x: lax.cond(x > 0, spy, jnp.negative, x)))
    np.testing.assert_array_equal(lanes(-abs(X)), abs(X))
    assert not calls
    np.testing.assert_array_equal(lanes(X), abs(X))
    assert calls == [1]


def test_checks_fire_only_in_live_lanes():
    def root(x):
        checkify.check(x > 0, "negative")
        return jnp.sqrt(x)

    lane = checkify.checkify(lambda x: lax.cond(x > 0, root, jnp.negative, x))
    assert jaxstencil.vmap(lane)(X)[0].get() is None
    lane = checkify.checkify(lambda x: lax.cond(x < 5, root, jnp.negative, x))
    assert "at mapped index 1: negative" in jaxstencil.vmap(lane)(X)[0].get()


def in_stencil(fun):
    return jaxstencil.masked(jaxstencil.stencil(lambda a: fun(a[0]), backend="xla"))


def in_recurrence(fun):
    step = lambda state, x: (state, fun(x))
    scan = lambda x: jaxstencil.scan_along_axis(step, 0.0, x[:, None], backend="xla")[1][:, 0]
    return jaxstencil.masked(scan)


def in_sweep(fun):
    kernel = lambda a: fun(a[0]) + 0 * a[-1]
    return jaxstencil.masked(jaxstencil.sweep(kernel, boundary="constant", backend="xla"))


def in_iterate(fun):
    step = lambda state: (state[0] + fun(state[1]) / 2, state[1])
    return jaxstencil.vmap(lambda x: jaxstencil.iterate(step, (0 * x, x), 2)[0])


@pytest.mark.parametrize("inside", [in_stencil, in_sweep, in_recurrence, in_iterate])
def test_control_flow_in_this_package_s_primitives(inside):
    """Only a masked loop has a reverse-mode derivative."""
    fun = inside(either(Loops()))
    value, slopes = jax.jit(jax.value_and_grad(lambda x: fun(x).sum()))(X)
    assert value == VALUES.sum()
    np.testing.assert_array_equal(slopes, SLOPES)


def test_control_flow_that_cannot_be_rewritten_is_named():
    hidden = jax.custom_batching.sequential_vmap(either(Loops()))
    with pytest.warns(UserWarning, match="control flow inside custom_vmap_call"):
        np.testing.assert_array_equal(jaxstencil.vmap(hidden)(X), VALUES)


def test_a_reference_in_a_branch_is_named():
    def shared(x):
        cell = jax.new_ref(x)
        lax.cond(x > 0, lambda: jax.ref.set(cell, (), 2 * x), lambda: None)
        return cell[...]

    private = lambda x: lax.cond(x > 0, lambda: jax.new_ref(2 * x)[...], lambda: x)
    for lane in shared, private:
        with pytest.warns(UserWarning, match="cond that uses a Ref"):
            assert jax.jit(jaxstencil.masked(lane))(3.0) == 6


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="this JAX has no such flag")
def test_an_opaque_checkpoint_is_named():
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        with pytest.warns(UserWarning, match="control flow inside Remat"):
            jax.eval_shape(jaxstencil.vmap(jax.checkpoint(either(Loops()))), X)
    finally:
        jax.config.update("jax_remat3", before)


def test_a_loop_that_was_batched_first_gets_a_live_lane_s_input():
    loops = Loops(watch=True)
    pair = lambda x: jax.vmap(loops.halve)(jnp.stack([x, 2 * x])).sum()
    lanes = jaxstencil.vmap(lambda x: lax.cond(x > 0, pair, loops.quarter, x))
    np.testing.assert_array_equal(lanes(X), [1.5, -0.3125, 1.5])
    assert not loops.overran


def test_masking_nested_loops_after_vmap_warns():
    outer = lambda n: lax.while_loop(lambda n: n > 0, lambda n: n - Loops().halve(n), n)
    with pytest.warns(UserWarning, match="already batched"):
        jax.eval_shape(jaxstencil.masked(jax.vmap(outer)), X)


def test_jax_s_own_exponential_integral(x64):
    x = np.array([-30, -3, -0.5, 0.5, 3, 30])
    got = jax.jit(jaxstencil.vmap(jax.scipy.special.expi))(x)
    np.testing.assert_allclose(got, scipy.special.expi(x), rtol=1e-12)


def test_eager_calls_compile_once():
    compiled = []
    listener = lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))
    call = lambda x: jaxstencil.vmap(either(Loops()))(x)
    call(X)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        np.testing.assert_array_equal(call(X[::-1]), VALUES[::-1])
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compiled)


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit], ids=["plain", "jit"])
def test_closed_over_arrays_are_neither_confused_nor_kept(wrap):
    def run(rate):
        rates = jnp.full(2, rate)
        step = wrap(lambda y: y * rates.sum())
        return jaxstencil.masked_while(lambda y: y > 1, step, 2.0), weakref.ref(rates)

    results, kept = zip(*map(run, [0.25, 0.125]))
    assert results == (1, 0.5)
    gc.collect()
    # JAX's own caches keep what a jitted function closes over.
    assert wrap is jax.jit or [ref() for ref in kept] == [None, None]
