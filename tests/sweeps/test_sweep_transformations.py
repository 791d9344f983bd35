"""Sweeps under derivatives, batches, loops and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from jaxstencil import sweep
from tests import reference
from tests.reference import noise
from tests.sharding.meshes import make_mesh, put

HALO = [(-1, 1), (-1, 1)]
OPTIONS = {"boundary": ["reflect", ("keep", "wrap")], "reverse": (False, True)}


def coupled(rate, fields, speed):
    u, v = fields
    pull = rate * u[-1, 0] * v[0, 1] / (1 + u[0, -1] ** 2)
    return 0.5 * pull + 0.3 * u[0, 0] * speed[1, 0], 0.2 * (v[-1, -1] + v[1, 0] + pull)


def ours(backend, u, v, speed, rate):
    kernel = lambda *windows: coupled(rate, *windows)
    return sweep(kernel, **OPTIONS, backend=backend)((u, v), speed)[0]


def looped(u, v, speed, rate):
    kernel = lambda *windows: coupled(rate, *windows)
    return reference.sweep(kernel, (u, v), speed, halo=HALO, **OPTIONS)[0]


def point(seed):
    return [
        noise(*shape, seed=seed + k, dtype=float) for k, shape in enumerate([(5, 6)] * 3 + [()])
    ]


def dot(first, second):
    return sum(np.vdot(x, y) for x, y in zip(first, second))


@pytest.mark.usefixtures("x64")
def test_first_and_second_derivatives(backend):
    at, first, second, weights = point(0), point(10), point(20), noise(5, 6, dtype=float)
    loss = lambda *xs: jnp.vdot(ours(backend, *xs), weights)
    exact = lambda *xs: np.vdot(looped(*xs), weights)
    both = jax.jit(lambda at, along: jax.jvp(jax.grad(loss, (0, 1, 2, 3)), at, along))
    gradient, curvature = both(at, second)
    np.testing.assert_allclose(dot(gradient, first), reference.derivative(exact, at, first), 1e-8)
    expected = reference.derivative(exact, at, first, second)
    np.testing.assert_allclose(dot(curvature, first), expected, 1e-6)


def test_the_transpose_of_a_linear_sweep_beside_a_field_that_is_not(backend):
    def kernel(fields):
        y, gain = fields
        return y[0] + gain[-1] * y[-1] + y[1], gain[0] * gain[-1]

    gain, run = noise(7), sweep(kernel, boundary="wrap", backend=backend)
    (got,) = jax.linear_transpose(lambda y: run((y, gain))[0], gain)(weights := noise(7, seed=1))
    columns = [
        reference.sweep(kernel, (y, gain), halo=[(-1, 1)], boundary="wrap")[0] for y in np.eye(7)
    ]
    np.testing.assert_allclose(got, np.array(columns) @ weights, 1e-5)


def test_a_rim_that_would_divide_by_zero_leaves_the_gradient_finite(backend):
    run = sweep(lambda a: a[0] / a[-1], backend=backend)
    gradient = jax.grad(lambda a: run(a)[-1])(jnp.array([2.0, 4, 6]))
    np.testing.assert_allclose(gradient, [1.5, -0.75, 0.5])


def test_a_batch_of_some_arguments(backend):
    u, v, _, _ = map(np.float32, point(0))
    speeds, rates = noise(5, 9, 6), noise(9)
    got = jax.vmap(lambda speed, rate: ours(backend, u, v, speed, rate), (1, 0))(speeds, rates)
    np.testing.assert_allclose(got, [looped(u, v, speeds[:, k], rates[k]) for k in range(9)], 1e-5)


def relax(u):
    return 0.25 * (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1])


def relaxed(u, count):
    return relaxed(reference.sweep(relax, u, halo=HALO), count - 1) if count else u


def test_in_loops_with_gradients(backend):
    step, u, direction = sweep(relax, backend=backend), noise(6, 7), noise(6, 7, seed=1)
    limits = np.int32([0, 3])

    def until(limit, u):
        trip = lambda state: (state[0] + 1, step(state[1]))
        return jaxstencil.masked_while(lambda s: s[0] < limit, trip, (0, u), max_steps=4)[1]

    def run(u):
        fused = jaxstencil.fuse(lambda u: lax.fori_loop(0, 3, lambda _, u: step(u), u))
        return [jaxstencil.iterate(step, u, 3), fused(u), *jax.vmap(until, (0, None))(limits, u)]

    got, pull = jax.vjp(jax.jit(run), u)
    np.testing.assert_allclose(got, [relaxed(u, n) for n in (3, 3, 0, 3)], 1e-6)
    expected = 3 * np.vdot(relaxed(direction, 3), u) + np.vdot(direction, u)
    np.testing.assert_allclose(np.vdot(pull([u] * 4)[0], direction), expected, 1e-5)


@pytest.mark.parametrize("way", ["automatic", "explicit", "shard_map"])
def test_on_a_mesh(way):
    mesh, spec, u = make_mesh((2,), way), jax.P("x"), noise(4, 6, 5)
    run, direction = jax.vmap(sweep(relax)), noise(4, 6, 5, seed=1)
    if way == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        got, gradient = jax.jit(lambda u: (run(u), jax.vjp(run, u)[1](u)[0]))(put(u, mesh, spec))
    np.testing.assert_allclose(got, [relaxed(each, 1) for each in u], 1e-6)
    expected = np.vdot([relaxed(each, 1) for each in direction], u)
    np.testing.assert_allclose(np.vdot(gradient, direction), expected, 1e-5)


def test_the_adjoint_keeps_no_array_for_what_cells_hand_on():
    soft = lambda d: d[0, 0] + jax.nn.logsumexp(jnp.array([d[-1, -1], d[-1, 0], d[0, -1]]))
    run, cost = sweep(soft, boundary="constant", backend="llvm"), np.zeros((512, 512), np.float32)
    compiled = jax.jit(jax.grad(lambda cost: run(cost)[-1, -1])).lower(cost).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * cost.nbytes
