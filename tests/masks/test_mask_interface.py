"""Arguments, types and back ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxstencil
from examples import exponential_integrals
from jaxstencil import extend
from jaxstencil.lowering.llvm import host

large, halve = lambda y: y > 1, lambda y: y / 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": 1}, TypeError, "mask must be a bool, got int32"),
        ({"mask": None}, TypeError, "Leave it out"),
        ({"mask": [True, False]}, ValueError, "mask must be a scalar.*apply vmap"),
        ({"max_steps": 2.5}, TypeError, "max_steps must be a Python int"),
        ({"max_steps": -1}, ValueError, "max_steps must be from 0"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
        ({"backend": "triton"}, ValueError, "runs on cuda"),
        ({"cond_fun": 3}, TypeError, "cond_fun must be a function"),
        ({"cond_fun": halve}, TypeError, "cond_fun must return a boolean scalar"),
        ({"body_fun": lambda y: (y, y)}, TypeError, "same pytree structure"),
        ({"body_fun": lambda y: y[None]}, TypeError, "must have equal types"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        jaxstencil.masked_while(**{"cond_fun": large, "body_fun": halve, "init_val": 3.0} | options)


def test_mistakes_in_the_other_functions():
    with pytest.raises(TypeError, match="fun must be a function"):
        jaxstencil.vmap(3)
    with pytest.raises(TypeError, match="false_fun must be a function"):
        jaxstencil.cond(True, halve, 0.0, 1.0)
    with pytest.raises(ValueError, match="funclist must have 1 or 2 entries"):
        jaxstencil.piecewise(1.0, [True], [])
    with pytest.raises(ValueError, match="must have the shape of x"):
        jaxstencil.piecewise(np.ones(3), [np.ones(2, bool)], [halve])


def test_a_derivative_does_not_repeat_a_call_with_effects():
    step = lambda y: y * io_callback(lambda: np.float32(0.5), jnp.float32(0))
    with pytest.raises(TypeError, match="side effects"):
        jax.grad(lambda y: jaxstencil.masked_while(large, step, y))(3.0)


@pytest.mark.parametrize(
    ("state", "step", "message"),
    [
        (np.ones(300, "f4"), halve, "state has 300 values"),
        (
            np.ones(2, "f4"),
            lambda y: jnp.resize(y, 2000)[:2] / 2,
            r"shape \(2000,\)|shape \(1000, 2\)",
        ),
        (np.ones(2, "c8"), jnp.arcsin, "`asin` on complex64"),
        (np.ones(2, "f4"), lambda y: jax.debug.print("") or y / 2, "effects"),
    ],
)
def test_native_code_declines_and_auto_goes_on(state, step, message):
    run = functools.partial(jaxstencil.masked_while, lambda y: y[0] == 1, step, state)
    with pytest.raises(extend.Unsupported, match=message):
        run(backend="llvm")
    np.testing.assert_allclose(run(), step(state), rtol=1e-6)


def test_auto_leaves_one_lane_s_vector_to_xla():
    def is_native(backend):
        run = lambda y: jaxstencil.masked_while(lambda y: y[0] > 1, halve, y, backend=backend)
        return "custom_call @jaxstencil_" in jax.jit(run).lower(np.ones(16, "f4")).as_text()

    assert (is_native("auto"), is_native("llvm")) == (False, True)


def test_a_gradient_taken_before_masking_gets_a_hint():
    with pytest.raises(ValueError, match="Apply masked before grad"):
        jaxstencil.vmap(jax.grad(lambda y: lax.while_loop(large, halve, y)))(np.ones(2, "f4"))


def test_plain_loops_become_native_code():
    lanes = jax.jit(jaxstencil.vmap(exponential_integrals.ei))
    text = lanes.lower(np.ones(64, "f4")).as_text()
    assert text.count("custom_call @jaxstencil_") == 1
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("count", [0, 1, 7, 33, 100_003])
def test_any_number_of_lanes(count, backend):
    def lane(n):
        step = lambda s: (s[0] // 2, s[1] + 1)
        return jaxstencil.masked_while(lambda s: s[0] > 0, step, (n, 0), backend=backend)[1]

    n = np.arange(count, dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(jax.vmap(lane))(n), np.frexp(n)[1])


@pytest.mark.parametrize("bits", [128, 512])
def test_a_lane_whose_unread_state_would_pass_the_test_again(bits):
    def lane(phase):
        step = lambda s: (s[0] + 1, jnp.where(s[1] == 9, 0, s[1] + 1))
        return jaxstencil.masked_while(lambda s: s[1] != 9, step, (0, phase), backend="llvm")[0]

    phases, native = np.arange(70, dtype=np.int32) % 10, host.target()
    with host.generating_for(host.Target(native.cpu, native.features, bits)):
        np.testing.assert_array_equal(jax.jit(jax.vmap(lane))(phases), 9 - phases)


def test_complex_arithmetic_matches_xla():
    parts = np.float32([0, -1.5, 3, 1e30, np.inf, np.nan])
    values = np.array([complex(a, b) for a in parts for b in parts], np.complex64)
    x, y = (z.ravel() for z in np.meshgrid(values, values))

    def results(x, y):
        return [x + y, -x.conj(), x / y, abs(x), x == y, x != y, x.astype(bool), x.imag - y]

    def lane(backend, x, y):
        step = lambda state: (False, results(x, y))
        start = True, jax.tree.map(jnp.zeros_like, results(x, y))
        return jaxstencil.masked_while(lambda state: state[0], step, start, backend=backend)[1]

    got = jax.jit(jax.vmap(functools.partial(lane, "llvm")))(x, y)
    wanted = jax.jit(results)(x, y)
    wanted[3] = abs(x)  # Versions of XLA differ on an infinity beside a NaN.
    for ours, theirs in zip(got, wanted):
        for part in np.real, np.imag:
            np.testing.assert_allclose(part(np.array(ours)), part(np.array(theirs)), 1e-6, 1e-35)


def test_types_are_those_of_lax():
    state = {"count": 0, "half": jnp.bfloat16(9), "key": jax.random.key(0), "none": None, "x": 1}

    def step(s):
        key = jax.random.fold_in(s["key"], 1)
        return s | {"count": s["count"] + 1, "half": s["half"] / 2, "key": key, "x": s["x"] * 1.5}

    ours, theirs = (
        loop(lambda s: s["half"] > 1, step, state)
        for loop in (jaxstencil.masked_while, lax.while_loop)
    )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert ours == theirs


def test_each_lane_draws_its_own_random_numbers():
    """`eigvalsh` hides a loop, so an idle lane has to borrow a key."""

    def rejected(key):
        def draw(state):
            key, now = jax.random.split(state[0])
            return key, jnp.linalg.eigvalsh(jax.random.uniform(now, (1, 1)))[0]

        return lax.while_loop(lambda state: state[1] < 0.7, draw, (key, 0.0))[1]

    keys = jax.random.split(jax.random.key(0), 6)
    ours, theirs = (jax.jit(vmap(rejected))(keys) for vmap in (jaxstencil.vmap, jax.vmap))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_switch_clamps_its_index_and_cond_takes_numbers():
    index = np.int8([-3, 0, 1, 2, 9])
    branches = [lambda x: x + 1, lambda x: x * 5, lambda x: -x]
    got = jax.vmap(lambda i: jaxstencil.switch(i, branches, 2))(index)
    np.testing.assert_array_equal(got, [3, 3, 10, -2, -2])
    got = jax.vmap(lambda i: jaxstencil.cond(i, *branches[:2], 2))(index)
    np.testing.assert_array_equal(got, [3, 10, 3, 3, 3])


def test_vmap_takes_jax_s_options():
    lane = lambda x, limit, *, rate: lax.while_loop(lambda y: y[0] > limit, lambda y: y * rate, x)
    x, rate = np.float32([[8, 3, 1], [1, 1, 1]]), np.float32([0.5, 0.25, 0.5])
    ours, theirs = (
        vmap(lane, (1, None), 1)(x, 1, rate=rate) for vmap in (jaxstencil.vmap, jax.vmap)
    )
    np.testing.assert_array_equal(ours, theirs)
    shared = lambda x, w: (x, lax.cond(w > 0, halve, jnp.negative, w))
    assert jaxstencil.vmap(shared, (0, None), (0, None))(rate, jnp.float32(3))[1] == 1.5


def test_masked_passes_other_values_as_they_are():
    fun = jaxstencil.masked(lambda x, name, size: (name, jnp.zeros(size) + x))
    name, y = fun(jnp.float32(2), "a", size=3)
    assert (name, y.tolist()) == ("a", [2, 2, 2])


@pytest.mark.parametrize("default", [[], [7], [lambda x, k: -x]])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_piecewise_matches_numpy(default, dtype):
    x = np.arange(-3, 5, dtype=dtype).reshape(2, 4)
    args = x, [x > 0, x > 2], [lambda x, k: x * k, 1, *default], 3
    np.testing.assert_array_equal(jaxstencil.piecewise(*args), np.piecewise(*args), strict=True)


def test_piecewise_masks_plain_loops_and_gradients():
    root = lambda x: lax.while_loop(lambda y: ~(y < 3), jnp.sqrt, x)
    total = lambda x: jaxstencil.piecewise(x, [x > 0], [root, jnp.square]).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(np.float32([16, -1])), [1 / 32, -2])


def test_exponential_integrals_match_scipy():
    assert max(exponential_integrals.main(2000).values()) < 1e-11
