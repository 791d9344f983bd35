"""Arguments, errors, effects and the compiled program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil
from tests.reference import noise


def shift(a):
    return a[1, 0] + 0 * a[0, 1]


SHIFT = jaxstencil.stencil(shift, boundary="wrap")
U = noise(40, 40)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jaxstencil.iterate(U, SHIFT, 3), TypeError, "step must be a function"),
        (lambda: jaxstencil.iterate(SHIFT, U, -1), ValueError, "steps must be from 0"),
        (lambda: jaxstencil.iterate(SHIFT, U, 2**31), ValueError, "steps must be from 0"),
        (lambda: jaxstencil.iterate(SHIFT, U, 2.0), TypeError, "steps must be an integer"),
        (lambda: jax.jit(lambda n: jaxstencil.iterate(SHIFT, U, n))(2.0), TypeError, "one integer"),
        (lambda: jaxstencil.iterate(SHIFT, U, 2, checkpoints=0), ValueError, "checkpoints"),
        (lambda: jaxstencil.iterate(lambda s: s, {"name": "x"}, 2), TypeError, r"state\['name'\]"),
        (lambda: jaxstencil.iterate(lambda s: [s], U, 2), TypeError, "same structure"),
        (
            lambda: jaxstencil.iterate(lambda s: {"u": s["u"][1:]}, {"u": U}, 0),
            TypeError,
            r"state\['u'\] is float32\[40, 40\], but the step makes it float32\[39, 40\]",
        ),
        (
            lambda: jaxstencil.iterate(lambda s: (s[0], s[1] / 2), (U, np.arange(3)), 2),
            TypeError,
            r"state\[1\] is int32\[3\], but the step makes it float32",
        ),
        (lambda: jaxstencil.scan(lambda u, x: u, U, length=2), TypeError, "must return a pair"),
        (lambda: jaxstencil.scan(lambda u, x: (u, x), U), ValueError, "needs xs or length"),
        (lambda: jaxstencil.scan(lambda u, x: (u, x), U, U, 3), ValueError, "disagree"),
        (lambda: jaxstencil.scan(lambda u, x: (u, x), U, 3), ValueError, "leading axis"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_steps_give_the_state_and_empty_outputs():
    u, ys = jaxstencil.scan(lambda u, _: (SHIFT(u), u[0]), U, length=0)
    np.testing.assert_array_equal(u, U)
    assert ys.shape == (0, 40)
    np.testing.assert_array_equal(jax.jit(lambda n: jaxstencil.iterate(SHIFT, U, n))(-3), U)


def test_python_numbers_take_the_type_that_the_step_gives():
    total, ys = jaxstencil.scan(lambda t, x: (t + x, t), 0, np.array([0.5, 0.25], np.float32))
    assert total == 0.75
    np.testing.assert_array_equal(ys, [0, 0.5])


def test_random_keys_are_carried():
    def step(state):
        key, draw = jax.random.split(state[1])
        return SHIFT(state[0]) + jax.random.uniform(draw, U.shape), key

    state = expected = U, jax.random.key(0)
    for _ in range(5):
        expected = step(expected)
    np.testing.assert_allclose(jaxstencil.iterate(step, state, 5)[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("steps", [1, 20, 1003])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_progress_reaches_the_end_and_changes_nothing(steps, transform, capsys):
    step = lambda u, x: (SHIFT(u), u[0, 0] + x)
    xs = np.arange(steps, dtype=np.float32)
    u, ys = jax.block_until_ready(
        transform(lambda u: jaxstencil.scan(step, u, xs, progress=True))(U)
    )
    jax.effects_barrier()
    assert f"{steps}/{steps}" in capsys.readouterr().err
    np.testing.assert_array_equal(u, np.roll(U, -steps, 0))
    np.testing.assert_array_equal(ys, U[np.arange(steps) % 40, 0] + xs)


def test_progress_works_under_grad_and_vmap(capsys):
    loss = lambda u: jnp.sum(U * jaxstencil.iterate(SHIFT, u, 30, progress=True))
    gradients = jax.vmap(jax.grad(loss))(np.stack([U, U]))
    np.testing.assert_array_equal(gradients[1], np.roll(U, 30, 0))
    assert "gradient" in capsys.readouterr().err


def test_callbacks_run_once_a_step_and_in_order():
    seen = []

    def step(u, x):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
        return SHIFT(u), None

    jaxstencil.scan(step, U, np.arange(7))
    jax.effects_barrier()
    assert seen == list(range(7))


def test_a_ref_can_be_changed():
    total = jax.new_ref(jnp.zeros(()))

    def step(x):
        total[...] += x
        return x + 1

    assert jaxstencil.iterate(step, 1.0, 4) == 5
    assert total[...] == 10


@pytest.mark.parametrize(
    "mode",
    [jax.disable_jit, jax.checking_leaks, lambda: jax.numpy_dtype_promotion("strict")],
    ids=["disable_jit", "leaks", "strict"],
)
def test_debugging_modes(mode):
    with mode(), jax.debug_nans(True):
        loss = lambda u: jnp.sum(U * jaxstencil.iterate(lambda u: SHIFT(u), u, 9) ** 2)
        gradient = jax.grad(loss)(U)
    np.testing.assert_allclose(gradient, 2 * U * np.roll(U, 9, 0), rtol=1e-6)


def test_export_round_trips():
    exported = jax.export.export(jax.jit(lambda u: jaxstencil.iterate(SHIFT, u, 5)))(U)
    np.testing.assert_array_equal(exported.call(U), np.roll(U, -5, 0))


def test_eager_calls_compile_once_for_any_number_of_steps(caplog):
    jaxstencil.iterate(SHIFT, U, 3)
    with jax.log_compiles():
        np.testing.assert_array_equal(jaxstencil.iterate(SHIFT, U, 4), np.roll(U, -4, 0))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("levels", [1, 2])
def test_a_step_that_is_not_fused_copies_no_field(levels, backend):
    sweep = jaxstencil.stencil(shift, boundary="wrap", backend=backend)
    step = lambda state: (sweep(state[0]) / state[0].max() - state[-1], *state[:-1])
    run = jax.jit(lambda state: jaxstencil.iterate(step, state, 60))
    program = run.lower((U,) * levels).compile().as_text()
    bodies = [
        block for name in re.findall(r"body=(%[\w.]+)", program) for block in program.split("\n\n")
        if block.startswith(name + " ")
    ]  # fmt: skip
    assert bodies
    assert not re.findall(r"f32\[40,40\]\S* copy\(", "".join(bodies))


def test_a_long_loop_needs_one_spare_field():
    run = jax.jit(
        lambda u, xs: jaxstencil.scan(lambda u, x: (SHIFT(u).at[3, 4].add(x), u[5, 6]), u, xs)
    )
    u = jax.ShapeDtypeStruct((1000, 1000), np.float32)
    analysis = run.lower(u, np.zeros(500, np.float32)).compile().memory_analysis()
    assert analysis.temp_size_in_bytes < 1.1 * 4 * u.size


@pytest.mark.parametrize(
    "step, cause",
    [
        (
            jaxstencil.stencil(lambda f: f[0, 1] * jnp.ones(9), axes=(0, 1)),
            "adds its axes at the end",
        ),
        (
            jaxstencil.stencil(lambda f: f[0, 1], axes=(0, 1), boundary="valid"),
            "'valid' and stride",
        ),
        (lambda f: f + jnp.ones((2, 1, 1, 1)), "broadcasts it"),
    ],
)
def test_a_change_of_shape_is_blamed_on_its_cause(step, cause):
    with pytest.raises(TypeError, match=cause):
        jaxstencil.iterate(step, np.ones((8, 8, 9)), 2)
