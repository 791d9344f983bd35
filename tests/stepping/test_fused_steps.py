"""Fusing steps changes no value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstencil
from tests.reference import noise
from tests.stepping.programs import Program, Sweep, random_schedule

SEEDS = st.integers(0, 2**32)
BLUR = Sweep([((-1, 0), 0.2), ((1, 0), 0.3), ((0, -1), 0.1), ((0, 1), 0.35)], "edge", (0, 1))


def assert_close(got, expected, tolerance=1e-5):
    for mine, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert mine.shape == other.shape
        scale = np.nanmax(np.abs(other), initial=1)
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance * scale)


def plain_scan(step, state, xs):
    ys = []
    for i in range(len(jax.tree.leaves(xs)[0])):
        state, y = step(state, jax.tree.map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return state, jax.tree.map(lambda *rows: np.stack(rows), *ys)


@given(SEEDS, st.integers(1, 14))
@settings(max_examples=settings().max_examples * 3 // 2)
def test_any_schedule_gives_the_values_of_a_numpy_loop(seed, steps):
    rng = np.random.default_rng(seed)
    program = Program.random(rng)
    with random_schedule(rng) as layouts:
        got = jaxstencil.iterate(program.step("llvm"), program.state, steps)
    assert layouts
    assert_close(got, program.in_numpy(steps))


@pytest.mark.parametrize("seed", range(4))
def test_the_chosen_schedule_gives_them_in_double_precision(seed, backend, x64):
    program = Program.random(np.random.default_rng(seed), np.float64)
    step = program.step(backend)
    verdict = jaxstencil.explain_steps(step, program.state)
    assert verdict.startswith("fused: no") == (backend == "xla")
    run = jax.jit(lambda state, steps: jaxstencil.iterate(step, state, steps))
    for steps in 0, 1, 2, 71:
        assert_close(run(program.state, steps), program.in_numpy(steps), 1e-12)


def test_a_grid_that_outgrows_the_cache_equals_single_sweeps_bit_for_bit():
    u, step = jnp.asarray(noise(1501, 1703)), BLUR.on("llvm")
    expected = u
    for _ in range(70):
        expected = step(expected)
    np.testing.assert_array_equal(jaxstencil.iterate(step, u, 70), expected)


def test_a_nan_spreads_only_as_far_as_the_stencil_reaches():
    u = noise(40, 70)
    u[3, 68] = np.nan
    expected = u
    for _ in range(6):
        expected = BLUR.in_numpy(expected)
    assert_close(jaxstencil.iterate(BLUR.on("llvm"), u, 6), expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32])
def test_a_glider_comes_home_round_a_torus(dtype):
    @jaxstencil.stencil(boundary="wrap", backend="llvm", dtype=dtype)
    def life(a):
        around = a[-1:2, -1:2].sum() - a[0, 0]
        return (around == 3) | ((around == 2) & (a[0, 0] != 0))

    board = np.zeros((19, 19), dtype)
    board[[0, 1, 2, 2, 2], [1, 2, 0, 1, 2]] = 1
    assert "per pass" in jaxstencil.explain_steps(life, board)
    np.testing.assert_array_equal(jaxstencil.iterate(life, board, 4), np.roll(board, 1, (0, 1)))
    np.testing.assert_array_equal(jaxstencil.iterate(life, board, 4 * 19), board)


def test_positions_are_those_of_the_grid_where_tiles_wrap_round():
    ramp = jaxstencil.stencil(
        lambda a: 0.5 * a[1, -1] + a.position[0] - 2 * a.position[1], boundary="wrap"
    )
    u = expected = noise(21, 45)
    for _ in range(9):
        expected = 0.5 * np.roll(expected, (-1, 1), (0, 1)) + np.arange(21)[:, None]
        expected -= 2 * np.arange(45)
    for seed in range(2):
        with random_schedule(np.random.default_rng(seed)) as layouts:
            assert_close(jaxstencil.iterate(lambda u: ramp(u), u, 9), expected)
        assert layouts


ROWS, COLUMNS = np.array([0, 5, 5, 22, -1, 99]), np.array([0, 7, 7, 36, 3, 1])
SOLVERS = {
    "points, some repeated and one outside": lambda u, x: (
        u.at[ROWS, COLUMNS].add(x),
        u.at[ROWS, COLUMNS].get(mode="fill", fill_value=-7),
    ),
    "a point outside, read as minus zero": lambda u, x: (
        u,
        jnp.signbit(u.at[ROWS, COLUMNS].get(mode="fill", fill_value=-0.0)) * x,
    ),
    "one point and a line": lambda u, x: (u.at[4, 9].add(x[0]), u[2, 1:30:3]),
    "a wall set twice": lambda u, x: (u.at[0].set(x[0]).at[:, -1].set(x[1]), u[-1, -1]),
    "a total": lambda u, x: (u * x[0], (jnp.sum(u**2), u.sum(axis=(0, 1)) * x[1])),
    "every state": lambda u, x: (u + x[0], u),
    "a profile in time": lambda u, x: (u + jnp.sin(x[0]) * jnp.arange(37) / 37, None),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_sources_and_readings_are_fused(name):
    def step(u, x):
        return SOLVERS[name](BLUR.on("llvm")(u), x)

    u, xs = noise(23, 37), noise(9, 6) - 0.4
    with random_schedule(np.random.default_rng(len(name))) as layouts:
        got = jaxstencil.scan(step, u, xs)
    assert layouts
    reference = lambda u, x: SOLVERS[name](jnp.asarray(BLUR.in_numpy(np.asarray(u))), x)
    assert_close(got, plain_scan(reference, u, xs))


def test_a_clock_and_a_running_energy_ride_along_past_one_table_of_steps():
    def step(blur, xp, state):
        u = blur(state["u"]) + 0.01 * xp.sin(state["t"])
        return {"u": u, "t": state["t"] + 0.25, "energy": 0.5 * state["energy"] + xp.sum(u * u)}

    state = expected = {"u": noise(9, 11), "t": np.float32(0), "energy": np.float32(0)}
    ours = lambda state: step(BLUR.on("llvm"), jnp, state)
    assert "per pass" in jaxstencil.explain_steps(ours, state)
    for _ in range(4200):
        expected = step(BLUR.in_numpy, np, expected)
    assert_close(jaxstencil.iterate(ours, state, 4200), expected)


UNFUSED = {
    "a field depends on": lambda blur, xp, u: blur(u) / xp.max(u),
    "not its near neighbours": lambda blur, xp, u: blur(u)[::-1],
    "`.at[...].apply`": lambda blur, xp, u: jnp.asarray(blur(u)).at[3, 4].apply(jnp.cos),
    "`cumsum` runs along 40": lambda blur, xp, u: xp.cumsum(blur(u), 0) / 40,
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_other_steps_run_one_by_one_and_say_why(reason):
    u = expected = noise(40, 40)
    step = lambda u: UNFUSED[reason](BLUR.on("llvm"), jnp, u)
    assert reason in jaxstencil.explain_steps(step, u)
    for _ in range(7):
        expected = UNFUSED[reason](BLUR.in_numpy, np, expected)
    assert_close(jaxstencil.iterate(step, u, 7), expected)
