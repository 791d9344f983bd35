"""Each idiom of ordinary JAX is compiled, with nothing left to XLA, and keeps its values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.signal import convolve2d

import jaxstencil
from benchmarks import plain_programs
from tests.programs.compiled import assert_close, assert_one_pass, passes, run_noted
from tests.reference import noise
from tests.stepping.programs import random_schedule

MIX, ORDER = noise(3, 3, seed=5), np.array([2, 0, 1])
across = jaxstencil.stencil(lambda a: a[0, 1] - a[-1, 0], boundary="reflect")


def padded(mode):
    return lambda u: (p := jnp.pad(u, 2, mode))[:-4, 1:-3] - 0.5 * p[3:-1, 4:]


def depthwise(f):
    spec = "NHWC", "HWIO", "NHWC"
    weights = noise(3, 3, 1, 3) / 9
    return lax.conv_general_dilated(f[None], weights, (1, 1), "SAME", None, None, spec, 3)[0]


@jax.custom_vjp
def clipped(u):
    return u - jnp.roll(u, 1)


clipped.defvjp(lambda u: (clipped(u), None), lambda _, g: (jnp.clip(g - jnp.roll(g, -1), -1, 1),))

# Each keeps the shape of a field of (21, 37), and reads only near neighbours.
ON_A_FIELD = {
    "roll": lambda u: jnp.roll(u, (1, -2), (0, 1)) - 0.5 * u,
    "roll by an array": lambda u: jnp.roll(u, jnp.array([[1, -2]])[0], (0, 1)) - 0.5 * u,
    **{mode: padded(mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")},
    "gradient": lambda u: sum(jnp.gradient(u)) / 2,
    "diff": lambda u: jnp.diff(jnp.diff(u, axis=0, prepend=0.0), axis=1, append=u[:, -2:-1]) / 4,
    "walls": lambda u: (u * 0.9).at[0].set(u[1]).at[:, -1].add(0.1 * u[:, 1]).at[0, 0].max(u[1, 1]),
    "red and black": lambda u: u.at[1:-1:2, 1::2].set((u[:-2:2, 1::2] + u[2::2, :-1:2]) / 2),
    "periodic indices": lambda u: u[(jnp.arange(21) + 1) % 21] * 0.9,
    "convolve2d": lambda u: convolve2d(u, MIX / 9, "same"),
    "reduce_window": lambda u: lax.reduce_window(u, -np.inf, lax.max, (3, 2), (1, 1), "SAME") / 2,
    "a stencil and a roll": lambda u: across(jnp.roll(u, 1, 0)) / 2,
    "calls": lambda u: jax.nn.relu(jax.checkpoint(jax.jit(lambda u: u - jnp.roll(u, 1, 1)))(u)),
    "a short table": lambda u: jnp.asarray(MIX[0])[(jnp.roll(u, 1, 0) > 0.5) + (u > 0.2) * 1],
}
ON_COLOURS = {
    "einsum": lambda f: jnp.einsum("xyc,cd->xyd", jnp.roll(f, 1, 0), MIX) / 3,
    "sums": lambda f: f / (1 + jnp.roll(f.sum(-1, keepdims=True), 1, 1) + f.max(-1)[..., None]),
    "order": lambda f: jnp.stack([jnp.roll(f[..., ORDER][..., c], c, 0) for c in range(3)], -1),
    "vmapped roll": lambda f: jax.vmap(lambda u, k: jnp.roll(u, k, 1), (2, 0), 2)(f, ORDER) * 0.9,
    "one channel": lambda f: f.at[..., 1].add(0.1 * jnp.roll(f[..., 0], 1, 0)),
    "depthwise": depthwise,
}
CASES = {name: (fun, (21, 37)) for name, fun in ON_A_FIELD.items()}
CASES |= {name: (fun, (21, 37, 3)) for name, fun in ON_COLOURS.items()}
CASES["channels first"] = lambda f: jnp.tensordot(MIX, jnp.roll(f, 1, 2), 1) / 3, (3, 21, 37)


@pytest.mark.parametrize("name", CASES)
def test_steps_of_an_idiom_run_many_to_a_pass(name):
    fun, shape = CASES[name]
    looped = lambda u: lax.fori_loop(0, 5, lambda _, u: fun(u), u)
    with random_schedule(np.random.default_rng(len(name))):
        note = assert_one_pass(looped, jaxstencil.fuse(looped, backend="llvm"), noise(*shape))
    assert "per pass" in note


RESHAPING = {
    "restriction": lambda u: (u[:-1, 1:] + u[1:, :-1])[::2, 1::3],
    "prolongation": lambda u: jnp.zeros((41, 74)).at[::2, 1::2].add(u) + jnp.repeat(u, 2, 1)[0],
    "pooling": lambda u: u[1:, 1:].reshape(10, 2, 12, 3).mean((1, 3)),
    "repeat": lambda u: jnp.repeat(jnp.repeat(u, 3, 0), 2, 1) * 2,
    "flip": lambda u: u[::-1] * u[:, ::-1],
    "concatenation": lambda u: jnp.concatenate([u * 2, u[3:] - 1]),
    "sums": lambda u: [(d := jnp.diff(u)).sum(), d.max(0), d.sum(1), (d > 0).any(0), d.min()],
    "a custom rule": lambda u: clipped(u[3]) * 2,
}


@pytest.mark.parametrize("name", RESHAPING)
def test_an_idiom_that_changes_the_shape_is_one_pass(name):
    fun = RESHAPING[name]
    assert_one_pass(fun, jaxstencil.fuse(fun, backend="llvm"), noise(21, 37))


@pytest.mark.triton
@pytest.mark.parametrize("name", ["reflect", "walls", "order", "restriction", "repeat", "sums"])
def test_triton_takes_the_same_programs(name):
    fun, shape = (RESHAPING[name], (21, 37)) if name in RESHAPING else CASES[name]
    fused = jaxstencil.fuse(fun, backend="triton_interpreter")
    assert "launch" in assert_one_pass(fun, fused, noise(*shape))


@pytest.mark.parametrize("make", plain_programs.PROGRAMS.values(), ids=lambda make: make.__name__)
def test_auto_compiles_each_benchmark(make):
    fun, arguments = make(5 if make.__name__ in ("total_variation", "chambolle") else 16)
    got, notes = run_noted(jaxstencil.fuse(fun), *arguments)
    assert passes(notes) and not [note for note in notes if "left to XLA" in note]
    is_stepwise = any(note.startswith("no, since") for note in notes)
    assert is_stepwise == (make is plain_programs.conjugate_gradients)
    assert_close(got, jax.jit(fun)(*arguments), 1e-4)


def test_a_long_sum_of_singles_does_not_drift():
    total = jaxstencil.fuse(lambda u: jnp.sum(u[1:] + u[:-1]), backend="llvm")
    assert total(jnp.full(4_000_001, 0.05)) == pytest.approx(400_000, rel=1e-6)
    assert total(jnp.ones(100).at[7].set(np.inf)) == np.inf


def test_the_gradient_of_a_maximum_finds_its_cell_where_the_field_is_computed_twice():
    peak = lambda u: jnp.max(jnp.exp(1.1 * u[1:] + 0.3 * u[:-1]) * jnp.tanh(u[1:]))
    u = noise(70, 90)
    for backend in "auto", "llvm":
        assert_close(jaxstencil.fuse(jax.grad(peak), backend=backend)(u), jax.grad(peak)(u))


def test_a_channel_can_be_picked_as_the_program_runs():
    def picked(f, level):
        return f.at[1:, :, level].add((f[..., level] * 2 - jnp.roll(f[..., 0], 1, 0))[1:])

    fused, f = jaxstencil.fuse(picked, backend="llvm"), noise(9, 20, 3)
    assert_one_pass(picked, fused, f, jnp.int32(1))
    for level in 0, 2, 3, -1, -4:
        assert_close(fused(f, jnp.int32(level)), picked(jnp.asarray(f), jnp.int32(level)))


def test_a_long_program_is_cut_into_passes_and_planned_in_linear_time():
    def fun(u):
        for _ in range(30):
            u = u.at[1:-1].set(0.5 * (u[2:] + u[:-2])).at[0].set(u[1])
        return u

    got, notes = run_noted(jaxstencil.fuse(fun, backend="llvm"), noise(90))
    assert 2 <= passes(notes) == len(notes) <= 6
    assert_close(got, jax.jit(fun)(noise(90)))


def test_a_rule_that_declines_declines_again():
    """A gather at traced indices is tried where it is used, and then on a grid of its own."""
    fun = lambda u, rows: 2 * (u * u)[rows[:, None], rows[::-1]] + 1
    u, rows = noise(40, 40), np.arange(40) * 7 % 40
    assert_close(jaxstencil.fuse(fun, backend="llvm")(u, rows), fun(u, rows))


def test_operations_that_only_look_elementwise_stay_whole():
    def fun(u):
        halves = lax.bitcast_convert_type(u[0, 0], np.uint16)
        return lax.top_k(2 * u, 37)[0] + jnp.roll(u, 1, 0), halves + 1

    assert_close(jaxstencil.fuse(fun, backend="llvm")(noise(9, 37)), fun(jnp.asarray(noise(9, 37))))


def test_an_update_whose_window_is_one_cell_on_the_axis_that_it_steps_along():
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    fun = lambda u: lax.scatter_add(u, np.arange(0, 9, 2)[:, None], 2 * u[:5, None], numbers)
    assert_one_pass(fun, jaxstencil.fuse(fun, backend="llvm"), noise(9, 37))


@pytest.mark.triton
@pytest.mark.parametrize("name", ["walls", "one channel"])
def test_triton_takes_several_steps_in_a_launch(name):
    fun, shape = CASES[name]
    looped = lambda u: lax.fori_loop(0, 5, lambda _, u: fun(u), u)
    fused = jaxstencil.fuse(looped, backend="triton_interpreter")
    assert "per pass" in assert_one_pass(looped, fused, noise(70, 75, *shape[2:]))
