"""`scan_along_axis` under JAX's transformations, against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import scan_along_axis, signal

NUMBERS = np.random.default_rng(0)
# The state, the input, a parameter, and a matrix that the step closes over.
ARGUMENTS = tuple(NUMBERS.uniform(-1, 1, s).astype("f4") for s in [(4, 2), (4, 5), (4,), (2, 2)])


def step_with(matrix):
    def step(state, x, gain):
        vector, count = state
        vector = jnp.sin(matrix @ vector * gain + x)
        return (vector, count + (x > 0)), vector[0] * count + state[0][1] * x

    return step


def ours(init, xs, gain, matrix, backend="auto"):
    (final, _), ys = scan_along_axis(step_with(matrix), (init, 0), xs, gain, backend=backend)
    return final, ys


def theirs(init, xs, gain, matrix):
    def lane(init, xs, gain):
        (final, _), ys = lax.scan(lambda s, x: step_with(matrix)(s, x, gain), (init, 0), xs)
        return final, ys

    return jax.vmap(lane)(init, xs, gain)


def gradient(f):
    return jax.grad(lambda *args: sum((y * y).sum() for y in f(*args)), (0, 1, 2, 3))


def mapped(f, axes):
    stacked = lambda x, axis: x if axis is None else jnp.stack([x, -x, x / 2], axis)
    return lambda *args: jax.vmap(f, axes)(*map(stacked, args, axes))


def repeated(f):
    return lambda init, *rest: lax.scan(lambda s, _: jax.checkpoint(f)(s, *rest), init, length=2)


COMPOSITIONS = {
    "grad of jvp": lambda f: gradient(lambda *args: jax.jvp(f, args, args)[1]),
    "vmap of vmap": lambda f: mapped(mapped(f, (2, None, None, 1)), (None, 2, 1, None)),
    "grad of vmap of scan": lambda f: gradient(mapped(repeated(f), (None, 1, None, 0))),
}


@functools.cache
def expected(name):
    return jax.jit(COMPOSITIONS[name](theirs))(*ARGUMENTS)


@functools.cache
def plain_gradient():
    return jax.jit(gradient(theirs))(*ARGUMENTS)


def assert_close(got, wanted):
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-5 * np.abs(np.asarray(other)).max())


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(name, backend):
    fun = COMPOSITIONS[name](functools.partial(ours, backend=backend))
    assert_close(jax.jit(fun)(*ARGUMENTS), expected(name))


def test_the_transpose_is_the_same_primitive_run_backwards(backend):
    total = lambda x: scan_along_axis(lambda s, x: (s + x,) * 2, 0.0, x, backend=backend)[1]
    transposed = jax.linear_transpose(total, np.zeros(3, "f4"))
    assert transposed(np.array([1, 2, 4], "f4"))[0].tolist() == [7, 6, 4]
    text = str(jax.make_jaxpr(transposed)(np.zeros(3, "f4")))
    assert text.count("recurrence=") == text.count("reverse=True") == 1


def test_a_long_sum_of_gradients_keeps_its_digits():
    step = lambda state, x, gain: (state, gain * x)
    total = lambda gain, x: scan_along_axis(step, 0.0, x, gain)[1].sum()
    assert jax.jit(jax.grad(total))(1.0, np.full(10**6, 0.1, "f4")) == pytest.approx(1e5, rel=1e-4)


def test_branches_and_custom_rules_keep_their_gradients(backend):
    def step(state, x):
        return lax.cond(x > 0, lambda: jnp.sqrt(x) * state, lambda: jax.nn.relu(x) + state), None

    final = lambda x: scan_along_axis(step, 1.0, x, backend=backend)[0]
    assert jax.jit(jax.grad(final))(np.array([4, -1, 0, 16], "f4")).tolist() == [1, 0, 0, 0.25]


def test_reverse_over_reverse(backend):
    # Two steps from zero end at alpha * (1 - alpha) * x[0].
    final = lambda alpha, x: signal.ema(x, alpha, backend=backend)[1]
    assert jax.jit(jax.grad(jax.grad(final)))(0.25, np.array([3, 0], "f4")) == -6


def test_an_empty_chunk_passes_the_gradient_on():
    final = lambda state: signal.ema(np.zeros((3, 0)), 0.5, state)[1].sum()
    assert jax.jit(jax.grad(final))(1.0) == 3


def smooth(alpha, x):
    return (signal.ema(x, alpha)[0] ** 2).sum()


def test_strict_settings_and_export():
    fun, x = jax.value_and_grad(smooth), np.array([2, 0], "i4")
    wanted = 1.25, 4
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
        jax.debug_nans(True),
        jax.disable_jit(),
    ):
        assert_close(fun(0.5, x), wanted)
    assert_close(jax.export.export(jax.jit(fun))(0.5, x).call(0.5, x), wanted)


def test_an_export_takes_any_number_of_lanes_and_steps():
    fun = jax.vmap(jax.value_and_grad(smooth), (0, None))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("lanes, steps"), "f4")
    alphas = np.float32([0.5, 1])
    call = jax.export.export(jax.jit(fun))(alphas, symbolic).call
    assert_close(call(alphas, np.float32([[2, 0]] * 3)), tuple(np.array([[3.75, 12], [12, 24]])))


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharded_lanes_stay_sharded(how):
    kind = jax.sharding.AxisType.Auto if how == "auto" else jax.sharding.AxisType.Explicit
    mesh, fun = jax.make_mesh((2,), ("lanes",), (kind,)), ours
    specs = (*[jax.P("lanes")] * 3, jax.P())
    arguments = [jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(ARGUMENTS, specs)]
    if how == "shard_map":
        fun = jax.shard_map(fun, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient(fun)).lower(*arguments).compile()
        got = compiled(*arguments)
    assert "all-gather" not in compiled.as_text() and not got[1].sharding.is_fully_replicated
    assert_close(got, plain_gradient())
