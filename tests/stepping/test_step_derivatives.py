"""Derivatives and batches of loops, against finite differences of NumPy loops and `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxstencil
from tests import reference
from tests.stepping.programs import Program, random_schedule

pytestmark = pytest.mark.usefixtures("x64")
noise = functools.partial(reference.noise, dtype=np.float64)


def dot(first, second):
    return sum((x * y).sum() for x, y in zip(jax.tree.leaves(first), jax.tree.leaves(second)))


def assert_same(got, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-11), got, expected
    )


@given(st.integers(0, 2**32), st.integers(1, 12), st.sampled_from([None, 1, 2, 5]))
@settings(max_examples=settings().max_examples // 5)
def test_gradients_match_finite_differences(seed, steps, checkpoints):
    with jax.enable_x64():
        rng = np.random.default_rng(seed)
        program = Program.random(rng, np.float64, rank=1 + seed % 2)
        point, tree = jax.tree.flatten((program.state, program.speed))
        direction = [rng.normal(size=x.shape) for x in point]

        def loss(*leaves):
            state, speed = tree.unflatten(leaves)
            step = program.step("llvm", speed)
            return dot(
                program.state, jaxstencil.iterate(step, state, steps, checkpoints=checkpoints)
            )

        in_numpy = lambda *x: dot(program.state, program.in_numpy(steps, *tree.unflatten(x)))
        with random_schedule(rng):
            gradient = jax.jit(jax.grad(loss, range(len(point))))(*point)
        expected = reference.derivative(in_numpy, point, direction, step=1e-4)
        np.testing.assert_allclose(dot(gradient, direction), expected, rtol=1e-6, atol=1e-8)


def survey(scan, laplacian, speed, wavelet, source=3):
    """The misfit of a wave at some receivers."""

    def step(state, push):
        u, previous = state
        following = (2 * u - previous + speed * laplacian(u) - 0.01 * u**3).at[source, 4].add(push)
        return (following, u), following[1, jnp.array([0, 5, 9])]

    (u, _), traces = scan(step, (jnp.zeros_like(speed),) * 2, wavelet)
    return jnp.sum((traces - 0.1) ** 2) + jnp.sum(u**2)


def sliced(u):
    p = jnp.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def both(backend="llvm", **options):
    laplacian = jaxstencil.stencil(
        lambda a: a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4 * a[0, 0],
        boundary="constant",
        backend=backend,
    )
    ours = functools.partial(survey, functools.partial(jaxstencil.scan, **options), laplacian)
    return ours, functools.partial(survey, lax.scan, sliced)


SPEED, WAVELET = 0.2 * noise(7, 10), noise(17) - 1


@pytest.mark.parametrize(
    "backend, checkpoints", [("xla", None), ("llvm", None), ("llvm", 1), ("llvm", 6), ("llvm", 99)]
)
def test_gradient_in_a_coefficient_and_a_source(backend, checkpoints):
    losses = both(backend, checkpoints=checkpoints)
    assert_same(*(jax.jit(jax.value_and_grad(f, (0, 1)))(SPEED, WAVELET) for f in losses))


SHOTS = np.array([2, 5, 3])
over_shots = lambda f, speed: jax.vmap(lambda shot: f(speed, WAVELET, shot))(SHOTS)
with_wavelet = lambda f: lambda speed: f(speed, WAVELET)
COMPOSITIONS = {
    "jvp": lambda f, s: jax.jvp(f, (s, WAVELET), (s + 1, WAVELET**2)),
    "linearize": lambda f, s: jax.linearize(with_wavelet(f), s)[1](s + 1),
    "vmap": over_shots,
    "grad of vmap": lambda f, s: jax.grad(lambda s: over_shots(f, s).sum())(s),
    "vmap of grad": lambda f, s: over_shots(jax.grad(f), s),
    "forward over reverse": lambda f, s: jax.jvp(jax.grad(with_wavelet(f)), (s,), (s + 1,)),
    "reverse over reverse": lambda f, s: jax.grad(lambda s: dot(jax.grad(f)(s, WAVELET), s))(s),
    "reverse over forward": lambda f, s: jax.grad(
        lambda s: jax.jvp(with_wavelet(f), (s,), (s + 1,))[1]
    )(s),
    "jacfwd": lambda f, s: jax.jacfwd(f, 1)(s, WAVELET),
    "grad of checkpoint in scan": lambda f, s: jax.grad(
        lambda s: lax.map(jax.checkpoint(lambda shot: f(s, WAVELET, shot)), SHOTS).sum()
    )(s),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transformations_compose(name):
    # One segment keeps these quick to compile. The Hessian-vector product covers several.
    losses = both(checkpoints=None if name == "forward over reverse" else 99)
    assert_same(*(jax.jit(functools.partial(COMPOSITIONS[name], f))(SPEED) for f in losses))


def test_a_traced_number_of_steps_has_a_gradient_and_a_batch():
    run = lambda x, n: jaxstencil.iterate(lambda y: y * x, jnp.ones(()), n, checkpoints=4)
    steps = np.array([0, 1, 2, 3, 37, 100])
    gradients = jax.jit(jax.vmap(jax.grad(run), (None, 0)))(1.01, steps)
    assert_same(gradients, steps * 1.01 ** (steps - 1))


def test_a_linear_loop_has_a_transpose():
    shift = jaxstencil.stencil(lambda a: 2 * a[1], boundary="wrap", backend="llvm")
    u = noise(11)
    (got,) = jax.linear_transpose(lambda u: jaxstencil.iterate(shift, u, 5), u)(u)
    assert_same(got, 32 * np.roll(u, 5))


def test_an_unperturbed_infinity_leaves_the_gradient_finite():
    step = lambda state: (state[0] * 2, jnp.sqrt(state[1]), state[2] + 1)
    gradient = jax.grad(lambda x: jaxstencil.iterate(step, (x, jnp.zeros(()), 0), 9)[0])(1.0)
    assert gradient == 512


def test_reverse_mode_keeps_no_more_states_than_it_is_told():
    step = jaxstencil.stencil(lambda a: jnp.sin(a[-1, 0] + a[0, 1]), boundary="keep")
    u = jax.ShapeDtypeStruct((512, 512), np.float32)
    loss = lambda u: jaxstencil.iterate(step, u, 1000, checkpoints=12).sum()
    analysis = jax.jit(jax.grad(loss)).lower(u).compile().memory_analysis()
    assert analysis.temp_size_in_bytes <= 18 * 4 * u.size


@pytest.mark.parametrize("read", ["last", "rows", "neither"])
def test_state_that_the_loss_does_not_need_leaves_the_gradient_finite(read, backend):
    """The norm has no slope at zero, and it reaches the field only through a comparison."""

    def step(state, x):
        u, previous, norm = state
        following = jnp.where(norm > 9, u, (jnp.roll(u, 1) + previous) / 2 * x)
        return (following, u, jnp.sqrt((following[:3] ** 2).sum())), x**2

    def loss(scan, u, xs):
        (last, *_), rows = scan(step, (u, u, u[0]), xs)
        return {"last": last.sum(), "rows": rows.sum(), "neither": xs.sum()}[read]

    point, ours = (jnp.zeros(50).at[20].set(1), jnp.arange(1.0, 5)), jaxstencil.scan
    found, expected = (
        jax.grad(functools.partial(loss, scan), (0, 1))(*point)
        for scan in (functools.partial(ours, backend=backend), lax.scan)
    )
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), 1e-6, equal_nan=False)
