"""`scan_along_axis` against a Python loop over each lane, and what it refuses."""

import gc
import weakref

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxstencil import scan_along_axis
from jaxstencil.lowering.llvm import host
from tests import no_gpu

MOVE = np.array([[1, 1], [0, 1]], np.float32)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).uniform(-1, 1, shape).astype(dtype)


def exact(state, x, gain):
    """On small whole numbers every back end is exact, and the order of the steps shows."""
    return x - state * gain, state


def looped(init, xs, gain, axis, reverse):
    xs = np.moveaxis(xs, axis, 0)
    state, ys = np.broadcast_to(init, xs.shape[1:]), np.empty_like(xs)
    for t in range(len(xs))[:: -1 if reverse else 1]:
        state, ys[t] = exact(state, xs[t], gain)
    return state, np.moveaxis(ys, 0, axis)


def assert_like_the_loop(shape, axis, reverse, dtype, backend, seed=0):
    numbers = np.random.default_rng(seed)
    lanes = np.delete(shape, axis)
    shared = lambda: np.where(numbers.random(len(lanes)) < 0.5, 1, lanes)[numbers.integers(2) :]
    init, xs = (numbers.integers(-9, 9, each).astype(dtype) for each in (shared(), shape))
    gain = numbers.choice([-1, 1], shared()).astype(dtype)
    got = scan_along_axis(exact, init, xs, gain, axis=axis, reverse=reverse, backend=backend)
    for mine, expected in zip(got, looped(init, xs, gain, axis, reverse)):
        np.testing.assert_array_equal(np.asarray(mine), expected, strict=True)


@hypothesis.settings(max_examples=hypothesis.settings.default.max_examples * 3 // 4)
@hypothesis.given(
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 8, 19, 37]), min_size=1, max_size=3),
    axis=st.integers(-3, 2),
    reverse=st.booleans(),
    dtype=st.sampled_from([np.float32, np.int32, np.int8]),
    seed=st.integers(0, 99),
)
def test_any_axis_and_any_broadcasting(backend, shape, axis, reverse, dtype, seed):
    hypothesis.assume(-len(shape) <= axis < len(shape))
    assert_like_the_loop(shape, axis, reverse, dtype, backend, seed)


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [
        ((301, 1003), 1, False),
        ((301, 1003), 1, True),
        ((1003, 301), 0, True),
        ((9, 999, 35), 1, False),
    ],
)
def test_several_tiles_and_threads(shape, axis, reverse, x64):
    assert_like_the_loop(shape, axis, reverse, np.float64, "llvm")


@pytest.mark.parametrize("bits", [128, 512])
def test_other_vector_widths(bits):
    here = host.target()
    with host.generating_for(host.Target(here.cpu, here.features, bits)):
        assert_like_the_loop((35, 70 + bits), 1, True, np.float32, "llvm")


def kalman(state, z, noise=1.0):
    mean, cov = MOVE @ state[0], MOVE @ state[1] @ MOVE.T + np.eye(2, dtype=np.float32) / 100
    gain = cov[:, 0] / (cov[0, 0] + noise)
    mean = mean + gain * (z - mean[0])
    return (mean, cov - gain[:, None] * cov[0]), {"mean": mean}


def test_a_kalman_filter_in_two_chunks(backend):
    # Two lanes and two components, so the shape of the state alone does not tell them apart.
    z, start = noise(2, 12), (np.zeros(2), np.eye(2))
    state, first = scan_along_axis(kalman, start, z[:, :6], backend=backend)
    state, second = scan_along_axis(kalman, state, z[:, 6:], backend=backend)
    means = np.concatenate([first["mean"], second["mean"]], axis=1)
    for lane in range(2):
        expected = start
        for t in range(12):
            expected, y = kalman(expected, z[lane, t])
            np.testing.assert_allclose(means[lane, t], y["mean"], atol=1e-5)
        np.testing.assert_allclose(np.asarray(state[1])[lane], expected[1], atol=1e-5)


def test_state_ndim_settles_what_a_lane_is(backend):
    step = lambda state, x: (state + x, state.sum())
    _, apart = scan_along_axis(step, [1, 2], np.ones((2, 2), int), backend=backend)
    _, shared = scan_along_axis(step, [1, 2], np.ones((2, 2), int), state_ndim=1, backend=backend)
    assert (apart.tolist(), shared.tolist()) == ([[1, 2], [2, 3]], [[3, 5], [3, 5]])


def test_pytrees_tables_and_control_flow(backend):
    table = jnp.arange(100) ** 2

    def step(state, x):
        total = jax.lax.cond(x["reset"], lambda: 0, lambda: state["total"] + table[x["value"]])
        return {"total": total}, None

    xs = {"value": [[1, 2, 3, 4], [5, 6, 7, 99]], "reset": np.arange(4) == 1}
    state, ys = scan_along_axis(step, {"total": 0}, xs, backend=backend)
    assert (state["total"].tolist(), ys) == ([25, 49 + 99**2], None)


def test_an_integer_state_is_promoted(backend):
    step = lambda state, x: (state + x,) * 2
    state, ys = scan_along_axis(step, np.array([1]), [0.25, 0.25], backend=backend)
    assert (state.tolist(), ys.tolist()) == ([1.5], [[1.25, 1.5]])


def test_a_named_back_end_never_falls_back():
    step = lambda state, x: (jnp.fft.fft(state + x).real, x)
    state, _ = scan_along_axis(step, np.ones(2), [1.0, 2.0, 3.0], state_ndim=1)
    assert state.tolist() == [18, 4]
    with pytest.raises(ValueError, match="backend='llvm' cannot run"):
        scan_along_axis(step, np.ones(2), noise(3), state_ndim=1, backend="llvm")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_native_code_makes_no_temporary_array(axis):
    run = jax.jit(lambda x: scan_along_axis(exact, 0.0, x, 0.5, axis=axis, backend="llvm"))
    compiled = run.lower(jax.ShapeDtypeStruct((2048, 2048, 1024), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def test_nothing_keeps_a_closed_over_array():
    def run():
        table = jnp.arange(1000.0)
        scan_along_axis(lambda state, x: (state + table[x], None), 0.0, [1, 2])
        return weakref.ref(table)

    table = run()
    gc.collect()
    assert table() is None


def add(state, x):
    return state + x, x


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((0, add, [1]), {}, TypeError, "f must be a function"),
        ((add, 0, 1.0), {}, ValueError, "out of range for xs.*Pass an array"),
        ((add, 0, [1]), {"axis": 1}, ValueError, "Choose from -1 to 0"),
        ((add, 0, [1]), {"axis": (0,)}, TypeError, "axis must be an integer"),
        ((add, 0, [1]), {"reverse": "yes"}, TypeError, "reverse must be"),
        ((add, 0, [1]), {"backend": "c"}, ValueError, "backend must be one of"),
        ((add, 0, [1]), {"state_ndim": 1}, ValueError, "state_ndim must be an int from 0 to 0"),
        ((add, 0, None), {}, ValueError, "xs must hold an array"),
        ((add, 0, np.zeros(2, "M8[s]")), {}, TypeError, "the dtype datetime64.*Convert it"),
        ((add, 0, [1]), {"xs_ndim": 1}, ValueError, "without the last 1 axes"),
        ((add, 0, [1]), {"xs_ndim": 2}, ValueError, "xs_ndim must be an int from 0 to 1"),
        ((add, "0", [1]), {}, TypeError, "init must be a number"),
        ((add, 0, {"a": [1], "b": [1, 2]}), {}, ValueError, "equally long"),
        ((add, noise(3), noise(2, 3)), {}, ValueError, r"init, of shape \(3,\).*state_ndim"),
        ((exact, 0, noise(2, 3), noise(3)), {}, ValueError, r"params\[0\].*do not broadcast"),
        ((lambda state, x: x, 0, [1]), {}, TypeError, "must return a pair"),
        ((lambda state, x: ((x, x), x), 0, [1]), {}, TypeError, "structure of init"),
        ((lambda state, x: (x * jnp.ones(2), x), 0, [1]), {}, TypeError, r"of shape \(2,\)"),
        ((lambda state, x: (x, jax.debug.print("")), 0, [1]), {}, TypeError, "must be pure"),
    ],
)
def test_mistakes_are_explained(arguments, options, error, message):
    with pytest.raises(error, match=message):
        scan_along_axis(*arguments, **options)


def test_a_range_is_an_array():
    assert scan_along_axis(add, 0, range(4))[0] == 6


@pytest.mark.triton
@pytest.mark.parametrize(("shape", "axis", "reverse"), [((35, 11), 1, True), ((1, 3, 2), 0, False)])
def test_triton(shape, axis, reverse):
    assert_like_the_loop(shape, axis, reverse, np.int32, "triton_interpreter")


@pytest.mark.triton("cuda")
def test_triton_keeps_a_kalman_filter_in_registers():
    run = lambda z: scan_along_axis(kalman, (np.zeros(2), np.eye(2)), z, backend="triton")
    lowered = no_gpu.lowered_for_cuda(run, jax.ShapeDtypeStruct((2**16, 2**16), np.float32))
    assert [kernel.spilled_bytes for kernel in no_gpu.machine_code(lowered)] == [0]


@pytest.mark.parametrize(
    ("shapes", "axis", "xs_ndim"),
    [
        (((4, 9), (4, 9, 3)), -1, None),
        (((4, 9), (9, 3)), -1, None),
        (((9, 4), (9, 4, 3)), 0, (0, 1)),
        (((3,), (3, 3)), 0, None),
    ],
)
def test_a_vector_for_each_step(shapes, axis, xs_ndim, backend):
    def step(state, sample):
        x, weights = sample
        return weights[0] * state + weights[1:].sum() * x, state

    x, weights = (np.int32(3 * noise(*shape)) for shape in shapes)
    final, ys = scan_along_axis(step, 1, (x, weights), axis=axis, xs_ndim=xs_ndim, backend=backend)
    state, time = np.int32(1), axis if axis >= 0 else -2
    for y, x_now, now in zip(
        np.moveaxis(ys, axis, 0), np.moveaxis(x, axis, 0), np.moveaxis(weights, time, 0)
    ):
        assert (y == state).all()
        state = now[..., 0] * state + now[..., 1:].sum(-1) * x_now
    np.testing.assert_array_equal(final, state)
