"""States that stay in memory, against the same steps in a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import explain, scan_along_axis
from tests import reference
from tests.reference import noise

SIZE = 40


def put(line, index, value):
    if isinstance(line, jax.Array):
        return line.at[index].set(value)
    line = line.copy()
    line[index] = value
    return line


def by_index(xp, state, x, gain):
    line, place = state
    y = x + gain * line[place] * line[3]
    line = put(line, place, y / 4)
    return (put(line, 7 * place % SIZE, line[place - 1] / 2), (place + 1) % SIZE), y


def by_shift(xp, state, x, gain):
    line, place = state
    y = x + gain * line[-1] * line[place]
    return (put(xp.roll(line, 1), xp.array([0, 17]), xp.stack([y / 4, x])), (place + 3) % SIZE), y


def in_pairs(xp, state, x, gain):
    pairs, place = state[0].reshape(-1, 2), state[1]
    y = x + gain * pairs[0, 1] * pairs[place % 9, 0]
    return (xp.concatenate([pairs[1:], xp.stack([x, y / 4])[None]]).ravel(), place + 1), y


STEPS = [by_index, by_shift, in_pairs]


def ours(step, backend, line, x, gain, reverse=False):
    f, start = lambda *arguments: step(jnp, *arguments), (line, np.arange(len(x)) % SIZE)
    options = {"state_ndim": (1, 0), "reverse": reverse, "backend": backend}
    (line, _), y = scan_along_axis(f, start, x, gain, **options)
    return line, y


def looped(step, line, x, gain, reverse=False):
    lines, y = [], np.empty_like(x)
    for lane in range(len(x)):
        state = line, lane % SIZE
        for t in range(x.shape[1])[:: -1 if reverse else 1]:
            state, y[lane, t] = step(np, state, x[lane, t], gain)
        lines.append(state[0])
    return np.array(lines), y


@pytest.mark.parametrize("step", STEPS)
def test_values_where_the_last_vector_overlaps(step, any_backend):
    arguments, reverse = (noise(SIZE), noise(11, 47), np.float32(0.5)), step is by_shift
    got = ours(step, any_backend, *arguments, reverse)
    for mine, other in zip(got, looped(step, *arguments, reverse)):
        np.testing.assert_array_equal(mine, other)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("step", STEPS)
def test_gradients(step, backend):
    at, along = ([noise(*s, seed=k, dtype=float) for s in [(SIZE,), (2, 50), ()]] for k in (0, 1))
    total = lambda results: sum((x**2).sum() for x in results)
    gradient = jax.grad(lambda *xs: total(ours(step, backend, *xs)), (0, 1, 2))(*at)
    expected = reference.derivative(lambda *xs: total(looped(step, *xs)), at, along, step=1e-4)
    np.testing.assert_allclose(sum(map(np.vdot, gradient, along)), expected, 1e-7)


@pytest.mark.parametrize("step", STEPS)
def test_a_long_line_and_its_gradient_are_native_and_keep_no_history_of_it(step):
    line, x = np.zeros(20_000, np.float32), np.zeros((1, 5000), np.float32)
    gradient = jax.grad(lambda x, gain: ours(step, "llvm", line, x, gain)[1].sum(), (0, 1))
    compiled = jax.jit(gradient).lower(x, 0.5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * line.nbytes


def test_an_index_out_of_range_writes_nothing_and_reads_the_end(backend):
    def step(counts, index):
        return counts.at[index].add(1), counts[index]

    indices = np.int32([5, 99, -1, -99, 5, 99])
    counts, seen = scan_along_axis(step, np.zeros(50, int), indices, state_ndim=1, backend=backend)
    assert {int(k): counts[k] for k in np.flatnonzero(counts)} == {5: 2, 49: 1}
    assert seen.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("size, lanes, chosen", [(8, 1, "llvm"), (200, 1, "xla"), (40, 16, "llvm")])
def test_auto_leaves_a_long_line_that_is_rewritten_on_one_lane_to_xla(size, lanes, chosen):
    def echo(line, x):
        y = x + line[-1] / 2
        return -jnp.concatenate([y[None], line[:-1]]), y

    run = lambda x: scan_along_axis(echo, jnp.zeros(size), x)[1]
    x = np.zeros((lanes, 2 * size + 1), np.float32)
    x[:, 0] = 1
    assert explain(run, x).splitlines()[0].endswith(chosen)
    np.testing.assert_array_equal(run(x)[:, ::size], [[1, 0.5, 0.25]] * lanes)


def test_a_line_on_a_mesh_with_explicit_axes():
    mesh, arguments = jax.make_mesh((2,), ("x",)), (noise(SIZE), noise(2, 9), np.float32(0.5))
    x = jax.device_put(arguments[1], jax.NamedSharding(mesh, jax.P("x")))
    gradient = jax.grad(lambda x: ours(by_shift, "auto", arguments[0], x, 0.5)[1].sum())
    with jax.set_mesh(mesh):
        got = gradient(x)
    expected = reference.derivative(
        lambda *xs: looped(by_shift, *xs)[1].sum(), arguments, [0, 1, 0]
    )
    np.testing.assert_allclose(np.sum(np.asarray(got)), expected, 1e-5)


def slid(line, x):
    line = line.copy()
    y = x + line[-1] / 2
    line[1:] = line[:-1]
    line[0] = y
    return line, y


def chorus(line, x):
    line = jnp.roll(line, 1).at[0].set(x)
    return line, x * line[(5 * x).astype(int)]


def tally(counts, x):
    counts = counts.copy()
    if x > 1:
        counts[int(100 * x)] += x
    return counts, x


@pytest.mark.parametrize("step", [slid, chorus, tally])
def test_other_spellings_stay_in_memory(step):
    """In registers, "auto" would leave a state this large to XLA."""
    line, x = np.ones(900, np.float32), noise(60)
    run = lambda x: scan_along_axis(step, line, x, state_ndim=1)
    gradient = jax.grad(lambda x: run(x)[1].sum())
    assert ": xla" not in explain(run if step is tally else gradient, x)
    state, ys = line, []
    for each in x:
        state, y = step(state, each)
        ys.append(y)
    for mine, other in zip(run(x), [state, ys]):
        np.testing.assert_allclose(mine, other, 1e-6)
