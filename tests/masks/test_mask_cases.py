"""Loops that never end on another lane's input. Trips are capped, so that a fault fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxstencil

CAP = 200
X = np.float32([3, -5, 12])


class Loops:
    """The two loops, written with one back end or with `lax`, and a record of any overrun."""

    def __init__(self, backend=None, watch=False):
        self.backend, self.watch, self.overran = backend, watch, False

    def run(self, test, step, y):
        capped = lambda state: test(state[0]) & (state[1] < CAP)
        body = lambda state: (step(state[0]), state[1] + 1)
        if self.backend is None:
            y, trips = lax.while_loop(capped, body, (y, 0))
        else:
            y, trips = jaxstencil.masked_while(capped, body, (y, 0), backend=self.backend)
        if self.watch:
            y = y + self._watched(trips)
        return y

    def halve(self, y):
        return self.run(lambda y: (y <= 0) | (y > 1), lambda y: y / 2, y)

    def quarter(self, y):
        return self.run(lambda y: (y >= 0) | (y < -1), lambda y: y / 4, y)

    def _watched(self, trips):
        """A pure call on the whole batch, which sees the idle lanes too."""

        def record(trips):
            # A JAX operation inside a callback can deadlock.
            self.overran |= bool(np.any(np.asarray(trips) == CAP))
            return np.zeros(trips.shape, np.float32)

        zero = jax.ShapeDtypeStruct((), np.float32)
        return jax.pure_callback(record, zero, trips, vmap_method="expand_dims")


def in_scan(fun):
    return lambda x: lax.scan(lambda y, _: (fun(y), None), x, length=2)[0]


def in_custom_jvp(fun):
    wrapped = jax.custom_jvp(fun)
    wrapped.defjvp(lambda xs, ts: (fun(xs[0]), ts[0] * (fun(xs[0]) / xs[0])))
    return wrapped


def in_custom_vjp(fun):
    wrapped = jax.custom_vjp(fun)
    wrapped.defvjp(lambda x: (fun(x), x), lambda x, g: (g * fun(x) / x,))
    return wrapped


def in_shard_map(fun):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fun, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())


WRAPPERS = [jax.jit, in_scan, jax.checkpoint, in_custom_jvp, in_custom_vjp, in_shard_map]


def either(loops, wrap=lambda fun: fun):
    return lambda x: lax.cond(x > 0, wrap(lambda x: loops.halve(x)), loops.quarter, x)


def untaken_branch(loops, vmap, x=X):
    return vmap(either(loops))(x), [0.75, -0.3125, 0.75]


def idle_row(loops, vmap):
    x = np.float32([[3, -5], [-5, -5], [3, 12]])
    return jax.vmap(vmap(either(loops)))(x), [[0.75, -0.3125], [-0.3125, -0.3125], [0.75, 0.75]]


def finished_outer_lane(loops, vmap):
    def total(n):
        step = lambda s: (s[0] - 1, s[1] + loops.halve(s[0]))
        return lax.while_loop(lambda s: s[0] > 0, step, (n, 0.0))[1]

    return vmap(total)(np.float32([1, 3, 0])), [1, 2.75, 0]


def shared_loop_with_no_live_lane(loops, vmap):
    fun = lambda x, w: lax.cond(x > 0, lambda: loops.halve(w), lambda: x)
    return jax.jit(vmap(fun, (0, None)))(np.float32([-3, -5]), -1.0), [-3, -5]


def loop_in_a_backward_rule(loops, vmap):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (loops.halve(g) * x,))
    fun = vmap(lambda x: lax.cond(x > 0, identity, lambda x: 2 * x, x))
    return jax.grad(lambda x: fun(x).sum())(X), [3, 2, 12]


ROWS = [
    untaken_branch,
    idle_row,
    finished_outer_lane,
    shared_loop_with_no_live_lane,
    loop_in_a_backward_rule,
]


@pytest.mark.parametrize("row", ROWS)
def test_values(row, backend):
    np.testing.assert_array_equal(*row(Loops(backend), jaxstencil.vmap))


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("vmap", [jax.vmap, jaxstencil.vmap], ids=["plain", "masked"])
def test_only_plain_jax_overruns(row, vmap):
    loops = Loops(watch=True)
    np.testing.assert_array_equal(*row(loops, vmap))
    assert loops.overran == (vmap is jax.vmap)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("where", ["around the loop", "around the cond"])
def test_control_flow_inside_other_calls(wrap, where):
    def build(loops):
        return either(loops, wrap) if where == "around the loop" else wrap(either(loops))

    loops = Loops(watch=True)
    fun = jaxstencil.vmap(build(loops))
    both = jax.jit(lambda x: (fun(x), jax.grad(lambda x: fun(x).sum())(x)))
    np.testing.assert_array_equal(both(X), [[0.75, -0.3125, 0.75], [0.25, 0.0625, 0.0625]])
    assert not loops.overran
    if where == "around the loop":
        jax.block_until_ready(jax.jit(jax.vmap(build(loops)))(X))
        assert loops.overran


def test_gradient_in_both_orders(backend):
    fun = jaxstencil.masked(either(Loops(backend)))
    np.testing.assert_array_equal(jax.vmap(jax.grad(fun))(X), [0.25, 0.0625, 0.0625])
    np.testing.assert_array_equal(
        jax.grad(lambda x: jax.vmap(fun)(x).sum())(X), [0.25, 0.0625, 0.0625]
    )


def test_plain_jax_overruns_in_the_one_derivative_that_it_has():
    loops = Loops(watch=True)
    jax.block_until_ready(jax.jit(lambda x: jax.jvp(jax.vmap(either(loops)), [x], [x]))(X))
    assert loops.overran


def test_plain_jax_runs_past_a_finished_lane_to_a_nan_gradient():
    """With no reverse mode for a while loop, plain JAX scans to a cap."""

    def capped(w, y):
        step = lambda y, _: (jnp.where(y > 0, w * jnp.sqrt(y) - 2, y), None)
        return lax.scan(step, y, length=4)[0]

    assert np.isnan(weight_gradient(jax.vmap, capped, 1.0, [1, 16]))


def test_gradient_past_a_finished_lane(backend):
    def total(w, starts):
        one = lambda y: Loops(backend).run(lambda y: y > 0, lambda y: w * jnp.sqrt(y) - 2, y)
        return jax.vmap(one)(starts).sum()

    gradient = jax.jit(jax.grad(total))(1.0, np.float32([1, 16]))
    np.testing.assert_allclose(gradient, 1 + 2 * np.sqrt(2), rtol=1e-6)


def weight_gradient(vmap, fun, w, x):
    return jax.jit(jax.grad(lambda w, x: vmap(lambda x: fun(w, x))(x).sum()))(w, np.float32(x))


def test_shared_weight():
    fun = lambda w, x: lax.cond(x > 0, lambda: jnp.sqrt(w * x), lambda: w * x)
    assert weight_gradient(jaxstencil.vmap, fun, 1.0, [4, -1]) == 0
    assert weight_gradient(jaxstencil.vmap, fun, 0.0, [4, -1]) == np.inf


def test_nan_in_an_idle_lane():
    fun = lambda w, x: lax.cond(jnp.isnan(x), lambda: 0.0, lambda: w * x)
    assert weight_gradient(jaxstencil.vmap, fun, 1.0, [2, np.nan, 5]) == 7
