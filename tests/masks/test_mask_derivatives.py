"""Derivatives of loops, against JAX's own on the same trips written out in Python."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from benchmarks.harness import temporary_bytes

STARTS = np.array([0.5, 3.0, 9.0, 20.0])
MODES = {"forward": jax.jacfwd, "reverse": jax.jacrev}


def shrink(w, y):
    return w * y / (1 + y / 32)


def looped(w, y, **options):
    return jaxstencil.masked_while(lambda y: y > 1, functools.partial(shrink, w), y, **options)


def exact_slopes(w, y):
    """The first and second derivatives with respect to `w`, by the chain rule."""
    first = second = 0.0
    while y > 1:
        g, dg, ddg = y / (1 + y / 32), (1 + y / 32) ** -2, -((1 + y / 32) ** -3) / 16
        second = 2 * dg * first + w * (ddg * first**2 + dg * second)
        y, first = w * g, g + w * dg * first
    return first, second


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(MODES, MODES)))
def test_second_order_in_both_orders_with_vmap(outer, inner, backend, x64):
    twice = lambda fun: MODES[outer](MODES[inner](fun))
    lane = functools.partial(looped, backend=backend, max_steps=15)
    wanted = np.array([exact_slopes(0.7, y)[1] for y in STARTS])
    if outer == inner:
        got = jax.jit(twice(lambda w: jax.vmap(lane, (None, 0))(w, STARTS).sum()))(0.7)
        np.testing.assert_allclose(got, wanted.sum(), rtol=1e-12)
    else:
        got = jax.jit(jax.vmap(twice(lane), (None, 0)))(0.7, STARTS)
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_third_order(x64):
    power = lambda w: jaxstencil.masked_while(lambda y: y < 20, lambda y: y * w, 1.0, backend="xla")
    assert jax.jit(jax.grad(jax.grad(jax.grad(power))))(2.0) == 5 * 4 * 3 * 2**2


def test_every_trip_count_up_to_past_a_power_of_two(backend, x64):
    def lane(w, trips):
        step = lambda s: (s[0] + 1, w * s[1] + jnp.cos(s[0] * 1.0))
        return jaxstencil.masked_while(lambda s: s[0] < trips, step, (0, 1.0), backend=backend)[1]

    trips, w, y, wanted = np.arange(131), 0.99, 1.0, [0.0]
    for i in trips[:-1]:
        y, wanted = w * y + np.cos(i), [*wanted, y + w * wanted[-1]]
    got = jax.jit(jax.vmap(jax.grad(lane), (None, 0)))(w, trips)
    np.testing.assert_allclose(got, wanted, rtol=1e-11)


@pytest.mark.parametrize("max_steps", [0, 1, 4])
def test_max_steps_stops_the_loop_and_its_derivative(max_steps):
    fun = lambda w: jaxstencil.masked_while(lambda y: True, lambda y: y * w, 1, max_steps=max_steps)
    value, slope = jax.jit(jax.value_and_grad(fun))(2.0)
    assert (value, slope) == (2**max_steps, max_steps * 2 ** (max_steps - 1))


def test_a_masked_lane_has_the_slope_of_the_identity(backend):
    lane = lambda y, mask: jaxstencil.masked_while(
        lambda y: jnp.log(y) > 1, jnp.sqrt, y, mask=mask, backend=backend
    )
    y = np.float32([-1, 16, 16])
    got = jax.jit(jax.vmap(jax.value_and_grad(lane)))(y, np.array([False, False, True]))
    np.testing.assert_allclose(got, [[-1, 16, 2], [1, 1, 1 / 32]])


def test_a_stencil_repeated_until_it_converges(x64):
    sweep = jaxstencil.stencil(
        lambda u, f: (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1] + f[0, 0]) / 4, boundary="constant"
    )

    def solved(f):
        def step(state):
            new = sweep(state[0], f)
            return new, jnp.linalg.norm(new - state[0])

        return jaxstencil.masked_while(lambda s: s[1] > 1e-11, step, (0 * f, 1.0))[0]

    line = 2 * np.eye(18) - np.eye(18, k=1) - np.eye(18, k=-1)
    laplacian = np.kron(line, np.eye(18)) + np.kron(np.eye(18), line)
    f = np.random.default_rng(0).random((2, 18, 18)) * [[[1]], [[1e-2]]]
    got = jax.jit(jax.grad(lambda f: jax.vmap(solved)(f).sum()))(f)
    wanted = np.linalg.solve(laplacian, np.ones(18 * 18)).reshape(18, 18)
    np.testing.assert_allclose(got, [wanted, wanted], rtol=1e-7)


@pytest.mark.parametrize(("max_steps", "copies"), [(None, 32), (1000, 11)])
def test_reverse_mode_keeps_a_state_for_each_bit_of_the_count(max_steps, copies):
    def total(x):
        test = lambda y: y.sum() > 1
        return jaxstencil.masked_while(test, jnp.sin, x, max_steps=max_steps).sum()

    x = np.ones(1 << 14, np.float32)
    assert temporary_bytes(jax.grad(total), x) <= (copies + 6) * x.nbytes


def test_a_shared_matrix_is_not_copied_for_each_lane():
    def lane(w, x):
        go_on = lambda y: y @ y > 0.1
        settle = lambda: jaxstencil.masked_while(go_on, lambda y: jnp.tanh(w @ y), x, max_steps=3)
        return jaxstencil.cond(x[0] > 0, settle, lambda: x @ w).sum()

    def plain(w, x):
        y = x
        for _ in range(3):
            y = jnp.where(y @ y > 0.1, jnp.tanh(w @ y), y)
        return jnp.where(x[0] > 0, y, x @ w).sum()

    rng = np.random.default_rng(0)
    w, x = rng.normal(0, 0.01, (128, 128)).astype("f4"), rng.normal(0, 1, (64, 128)).astype("f4")
    ours, theirs = (
        jax.jit(jax.grad(lambda w, x, f=f: jax.vmap(f, (None, 0))(w, x).sum()))
        .lower(w, x)
        .compile()
        for f in (lane, plain)
    )
    np.testing.assert_allclose(ours(w, x), theirs(w, x), atol=1e-4)
    assert ours.memory_analysis().temp_size_in_bytes < len(x) * w.nbytes / 4


def test_custom_rules_in_a_body_are_used(backend):
    clipped = jax.custom_vjp(lambda y: y)
    clipped.defvjp(lambda y: (y, None), lambda _, g: (jnp.minimum(g, 5.0),))
    step = lambda y: 3 * jax.nn.relu(clipped(y))
    lane = lambda y: jaxstencil.masked_while(lambda y: y < 20, step, y, backend=backend)
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.grad(lane)))(np.float32([1, 9])), [5, 3])


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_rule_that_computes_values_and_tangents_in_one_loop(wrap):
    def both(x, t):
        halve = lambda x, t: lax.while_loop(
            lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] / 4), (x, t)
        )
        return lax.cond(x > 0, halve, lambda x, t: (x, 3 * t), x, t)

    fun = jax.custom_jvp(lambda x: both(x, x)[0])
    fun.defjvp(lambda xs, ts: both(*xs, *ts))
    total = lambda x: (jaxstencil.vmap(wrap(fun))(x) ** 2).sum()
    got = jax.jit(jax.grad(total))(np.float32([3, -5]))
    np.testing.assert_array_equal(got, [1.5 / 16, -30])


def test_complex_gradient(backend):
    def lane(z):
        step = lambda y: y * z
        return abs(jaxstencil.masked_while(lambda y: abs(y) < 9, step, z, backend=backend))

    z, powers = np.complex64([1 + 2j, -2j, 10]), np.array([3, 4, 1])
    wanted = powers * abs(z) ** (powers - 2.0) * z.conj()
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(lane)))(z), wanted, rtol=1e-5)
