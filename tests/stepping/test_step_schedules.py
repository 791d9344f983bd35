"""Each kind of schedule gives the values of a plain loop, and stays inside its arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstencil
from jaxstencil.lowering.llvm import host
from tests.programs.compiled import assert_close, run_noted
from tests.reference import noise
from tests.stepping.programs import Program, Sweep, random_schedule, three_levels

CROSS = [((-1, 0, 0), 0.2), ((0, 2, 0), 0.3), ((0, -1, 1), 0.1), ((1, 0, -2), 0.35)]


@pytest.mark.parametrize("seed", range(4))
def test_time_levels_take_turns_in_arrays_for_any_number_of_steps(seed):
    rng = np.random.default_rng(seed)
    program = Program.random(rng, shape=(9, 11, 21))
    program.form, program.state = three_levels, tuple(noise(9, 11, 21, seed=k) for k in range(3))
    with random_schedule(rng, family=0) as plans:
        run = jax.jit(functools.partial(jaxstencil.iterate, program.step("llvm")))
        for steps in range(7):
            assert_close(
                run(program.state, steps), jax.tree.map(np.float32, program.in_numpy(steps))
            )
    assert plans[0].chains == [[0, 1, 2]]


@pytest.mark.parametrize("boundary", ["edge", "wrap"])
@pytest.mark.parametrize("family", range(4))
def test_a_shot_in_three_dimensions(family, boundary):
    spread = Sweep(CROSS, boundary, (0, 1, 2))
    cells = np.array([0, 3, 3, 6]), np.array([0, 5, 5, 9]), np.array([0, 7, 7, 18])

    def step(spread, state, x):
        following = jnp.asarray(spread(state[0]) - 0.5 * state[1]).at[cells].add(x)
        return (following, state[0]), (following[cells], state[1], following.sum(1))

    state = expected = noise(7, 10, 19), noise(7, 10, 19, seed=1)
    with random_schedule(np.random.default_rng(family), family) as plans:
        got = jaxstencil.scan(functools.partial(step, spread.on("llvm")), state, noise(5, 4))
    ys = []
    for x in noise(5, 4):
        expected, y = step(lambda u: spread.in_numpy(np.asarray(u)), expected, x)
        ys.append(y)
    assert_close(got, (expected, [np.stack(rows) for rows in zip(*ys)]))
    assert family or plans[0].is_in_place([0, 1])


@pytest.mark.parametrize("family", range(2))
def test_interleaved_channels_that_are_read_at_different_offsets_are_stored_whole(family):
    def step(u, _):
        moved = [jnp.roll(u[..., k], (k - 1, 1 - k), (0, 1)) for k in range(3)]
        return 0.9 * jnp.stack(moved, -1), u

    u = noise(9, 12, 20, 3)
    with random_schedule(np.random.default_rng(family), family) as plans:
        got = jaxstencil.scan(step, u, length=3, backend="llvm")
    assert plans
    assert_close(got, jax.lax.scan(step, u, length=3))


OPERATIONS = [
    lambda xp, x, y: x + y,
    lambda xp, x, y: x - y,
    lambda xp, x, y: x * y,
    lambda xp, x, y: xp.maximum(x, -y),
    lambda xp, x, y: xp.minimum(abs(x), y),
    lambda xp, x, y: (x & y) ^ (x | 3),
    lambda xp, x, y: xp.where(x > y, x, y - 100),
    lambda xp, x, y: xp.roll(x, 1, 0) + xp.roll(x, -1, 1),
    lambda xp, x, y: x * 127 + (y == 1).astype("i4"),
    lambda xp, x, y: x.astype("i1").astype("i4") - y.astype("u1").astype("i4"),
    lambda xp, x, y: x.astype("u4").astype("u2").astype("i4") + (y >> 1),
]
PICKS = st.tuples(st.sampled_from(range(len(OPERATIONS))), st.integers(0, 9), st.integers(0, 9))


@given(st.sampled_from(["?", "i1", "u1", "i2"]), st.lists(PICKS, min_size=1, max_size=6))
@settings(max_examples=settings().max_examples // 2)
def test_narrow_integers_give_the_values_of_wide_ones(dtype, picks):
    def step(xp, u):
        values = [u.astype("i4"), xp.roll(u, 1, 1).astype("i4")]
        for operation, i, j in picks:
            values.append(
                OPERATIONS[operation](xp, values[~(i % len(values))], values[j % len(values)])
            )
        return xp.where(values[-1] > values[-2], values[-1], values[1]).astype(u.dtype)

    extremes = [0, 1] if dtype == "?" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 77]
    u = np.random.default_rng(0).choice(np.array(extremes, dtype), (9, 83))
    got = jaxstencil.iterate(functools.partial(step, jnp), u, 2, backend="llvm")
    np.testing.assert_array_equal(got, step(np, step(np, u)))


@pytest.mark.parametrize("dtype, bits", [("?", 8), ("u1", 16), ("i4", 32)])
def test_life_fills_its_vectors_with_the_narrowest_type_that_can_count(dtype, bits):
    def life(xp, board):
        columns = sum(xp.roll(board.astype("i4"), k, 0) for k in (-1, 0, 1))
        count = sum(xp.roll(columns, k, 1) for k in (-1, 0, 1))
        return ((count == 3) | ((count == 4) & (board != 0))).astype(dtype)

    board = expected = (noise(37, 150) < 0.8).astype(dtype)
    for _ in range(9):
        expected = life(np, expected)
    if dtype == "?":
        board = (board.view("u1") * np.uint8(6)).view("?")  # NumPy takes any byte but 0 for true.
    run = lambda board: jaxstencil.iterate(functools.partial(life, jnp), board, 9, backend="llvm")
    got, (note,) = run_noted(run, board)
    np.testing.assert_array_equal(got, expected)
    assert expected.any()
    assert note.endswith(f" {host.target().vector_bits // bits} lanes")
