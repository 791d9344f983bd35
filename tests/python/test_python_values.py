"""Python in kernels gives what numba gives, or what Python itself does."""

import cmath
import contextlib
import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest

import jaxstencil
from jaxstencil import stencil
from tests import reference
from tests.generators.places import PLACES
from tests.python import kernels
from tests.python.idioms import IDIOMS
from tests.python.kernels import KERNELS
from tests.reference import noise

GRID, LINE = noise(9, 21).astype(np.float64), noise(37).astype(np.float64)
HALO = ((-2, 2), (-2, 2))


@functools.cache
def under_numba(name):
    numba.njit(lambda: 0)()  # A stencil alone does not load numba's NumPy functions.
    return numba.stencil(func_or_mode=KERNELS[name], neighborhood=HALO)(GRID)


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_agree_with_numba(name, x64):
    got = stencil(func_or_mode=KERNELS[name], neighborhood=HALO, backend="llvm")(GRID)
    np.testing.assert_allclose(got, under_numba(name), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "backend", ["xla", pytest.param("triton_interpreter", marks=pytest.mark.triton)]
)
@pytest.mark.parametrize("name", ["life", "collatz", "doublings", "packed"])
def test_the_other_back_ends_in_f32(name, backend):
    got = stencil(KERNELS[name], neighborhood=HALO, backend=backend)(GRID)
    np.testing.assert_allclose(got, under_numba(name), atol=1e-5)


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms_agree_with_python(name, x64):
    got = stencil(IDIOMS[name], neighborhood=HALO[:1], backend="llvm")(LINE)
    expected = reference.stencil(lambda a: float(IDIOMS[name](a)), LINE, halo=HALO[:1])
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_branches_leak_no_tracer_and_need_no_loose_promotion():
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        got = stencil(kernels.doublings, neighborhood=HALO)(GRID)
    np.testing.assert_allclose(got, under_numba("doublings"), 1e-6)


def test_an_untaken_side_puts_no_nan_in_any_derivative(any_backend):
    def kernel(a, *, scale):
        if a[0] > 0:
            return np.sqrt(a[0] * scale)
        return math.log(-a[0]) if a[0] else 0.0

    x = np.array([4.0, 0, -2], np.float32)
    total = lambda x, scale: stencil(kernel, backend=any_backend)(x, scale=scale).sum()
    slopes, of_scale = jax.grad(total, (0, 1))(x, 1.0)
    np.testing.assert_allclose([*slopes, of_scale], [0.25, 0, -0.5, 1], rtol=1e-6)
    curvatures = jax.grad(lambda x: jax.grad(total)(x, 1.0).sum())(x)
    np.testing.assert_allclose(curvatures, [-1 / 32, 0, -0.25], rtol=1e-6)


def test_an_untaken_loop_does_not_run(any_backend):
    def kernel(a):
        x = a[0]
        if x > 0:
            while x < 8:
                x *= 2
        return x

    x = np.array([3.0, 0, -1], np.float32)
    values, pull = jax.vjp(stencil(kernel, backend=any_backend), x)
    assert (values.tolist(), pull(np.ones_like(x))[0].tolist()) == ([12, 0, -1], [4, 1, 1])


def test_code_grows_with_the_loop_and_not_with_its_paths():
    lowered = jax.jit(stencil(kernels.twenty_four, backend="xla")).lower(GRID).as_text()
    assert len(lowered.splitlines()) < 60 * 24


def test_the_step_of_a_recurrence(any_backend):
    def step(level, x):
        while level > 1:
            level /= 2
        level = level + math.exp(x) if x > 0 else max(level - 0.25, 0.0)
        return level, round(4 * level)

    level, expected = 0.0, []
    for x in LINE:
        level, whole = step(level, x)
        expected.append(whole)
    last, got = jaxstencil.scan_along_axis(step, 0.0, LINE, backend=any_backend)
    assert got.tolist() == expected and np.isclose(last, level)


def test_both_functions_of_a_masked_loop(any_backend):
    def step(state):
        n, count = state
        return (3 * n + 1 if n % 2 else n // 2), count + 1

    def in_python(test, body, state, **_):
        while test(state):
            state = body(state)
        return state

    def length(loop, n):
        return loop(lambda s: s[0] != 1 and s[1] < 20, step, (n, 0), backend=any_backend)[1]

    got = jax.vmap(lambda n: length(jaxstencil.masked_while, n))(jnp.arange(1, 40))
    assert got.tolist() == [length(in_python, n) for n in range(1, 40)]


@pytest.mark.parametrize("place", PLACES[:3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_that_changes_after_it_is_used_in_code_that_jax_can_trace(place, dtype):
    def fun(x):
        weights = np.ones(3, dtype)
        before = (weights * x).sum() + jnp.asarray(weights)[0] + jax.nn.relu(weights)[1]
        weights *= 2
        return before + (x * weights).sum()

    assert place(fun, "llvm")(np.float32([1, 2])).tolist() == [11, 20]


def test_the_signature_of_a_helper_casts_its_arguments_and_its_result():
    squares = numba.njit("f4(f4, f4)")(lambda x, y: x * x + y * y)
    halved = numba.njit(["i4(i4)", "i4(f4)"])(lambda x: x / 2)
    doubled = numba.vectorize(["f4(f4)"])(lambda x: x * x)
    kernel = lambda a: squares(a[0], a[1]) / doubled(a[0]) + halved(np.float32(a[1] % 8))
    x = np.array([50_000, 50_003, 60_001], np.uint16)
    np.testing.assert_allclose(stencil(kernel)(x), numba.stencil(kernel)(x), rtol=1e-6)


def test_an_update_that_nothing_else_sees_keeps_the_meaning_that_jax_gives_it():
    def kernel(a):
        total = np.zeros(2, np.int32)
        total += a[0:2]  # NumPy would refuse, or drop the fractions.
        return total[1]

    assert stencil(kernel)(np.float32([0, 1.5])).tolist() == [1.5, 0]


def test_a_long_loop_keeps_pythons_integers_in_64_bits_too(x64):
    def series(a):
        total, factorial = 0.0, 1
        for k in range(1, 71):
            factorial *= k
            total += math.fabs(a[0]) * 2**-k + math.fabs(a[0]) / factorial
        return total

    np.testing.assert_allclose(stencil(series)(np.ones(1)), math.e)


def test_an_update_that_another_name_would_miss_is_warned_of():
    def kernel(a):
        row = first = a[0:2] * math.fabs(a[0])
        row += 1
        return first[0]

    with pytest.warns(UserWarning, match="has another name") as caught:
        stencil(kernel)(noise(3))
    assert caught[0].filename == __file__


def test_any_refuses_an_effect_that_it_could_not_skip():
    def first_positive(a):
        return hit if any((hit := a[k]) > 0 for k in range(3)) else 0.0

    with pytest.raises(TypeError, match="cannot stop at a traced item"):
        stencil(first_positive)(noise(5))


BYTES = np.uint8([0, 10, 200, 250, 90])
BESIDE_PYTHON_INTS = {
    "or": lambda x: x | 0x100 if x else 0,
    "xor": lambda x: 0xA001 ^ x if x else 0,
    "remainder": lambda x: x % 300 + 1000 // x if x else 0,
    "above": lambda x: 1 if x > 300 else 2,
    "below": lambda x: 1 if -1 < x < 256 else 2,
    "equal": lambda x: 1 if x == 266 else 2,
    "min": lambda x: min(x, 300),
    "ufunc": lambda x: np.minimum(x, 300) + np.clip(x, -5, 300) + np.where(x > 99, x, -1),
}


@pytest.mark.parametrize("fun", BESIDE_PYTHON_INTS.values(), ids=BESIDE_PYTHON_INTS)
def test_a_python_int_is_not_cut_to_a_byte(fun):
    expected = [fun(x) for x in BYTES.tolist()]
    looked_up = stencil(lambda a, *, table: fun(table[a[0]]))(np.arange(5), table=BYTES)
    _, stepped = jaxstencil.scan_along_axis(lambda state, x: (state, fun(x)), 0, BYTES)
    assert looked_up.tolist() == stepped.tolist() == expected


def test_a_checksum_of_bytes():
    def modbus(crc, byte):
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ 0xA001 if crc & 1 else crc >> 1
        return crc, crc

    assert (
        jaxstencil.scan_along_axis(modbus, 0xFFFF, np.frombuffer(b"123456789", "u1"))[0] == 0x4B37
    )


def test_a_sort_of_any_kind():
    kernel = stencil(lambda a: np.argsort(np.array([a[-1], a[0], a[1]]), kind="stable")[0])
    assert kernel(np.array([2, 1, 1, 0])).tolist() == [0, 1, 2, 0]


def halfway(mean, x):
    mean += 0.5 * (x - mean)


def halfway_by_items(mean, x):
    mean[...] += 0.5 * (x - mean)


def running_mean(step, start=None, ranks=(1, 0)):
    start = start or (np.zeros(2), 0)
    return jaxstencil.scan_along_axis(step, start, np.full(3, 4.0), state_ndim=ranks)[1].tolist()


@pytest.mark.filterwarnings("error")
def test_a_helper_changes_a_part_of_the_state():
    def on_a_copy(state, x):
        mean = state[0].copy()
        halfway(mean, x)
        return (mean, state[1]), mean[0]

    def in_place(state, x):
        halfway_by_items(state["mean"], x)
        return state, state["mean"][0]

    def as_in_jax(state, x):
        mean, count = state
        mean += 0.5 * (math.fabs(x) - mean)
        return (mean, count), mean[0]

    assert running_mean(on_a_copy) == running_mean(as_in_jax) == [2, 3, 3.5]
    assert running_mean(in_place, {"mean": np.zeros(2)}, 1) == [2, 3, 3.5]


def test_a_helper_whose_update_is_lost_is_warned_of():
    def step(state, x):
        halfway(state[0], x)
        return state, state[0][0]

    with pytest.warns(UserWarning, match="has another name"):
        running_mean(step)


@pytest.mark.parametrize("zeros", [np.zeros, jnp.zeros])
def test_a_helper_changes_a_copy_of_an_outside_array_and_not_the_array(zeros):
    outside = zeros(2)

    def on_a_copy(a):
        mean = outside.copy()
        halfway(mean, a[0])
        return mean[0]

    assert stencil(on_a_copy)(np.full(1, 4.0)).tolist() == [2]
    with pytest.raises(TypeError, match="Only an array that this function has made"):
        stencil(lambda a: halfway_by_items(outside, a[0]) or outside[0])(np.ones(1))


def test_running_sums_of_bytes_widen():
    def kernel(a):
        row = np.full(3, 200, np.uint8)
        row[0] = a[0]
        return np.cumsum(row)[-1] + row.cumprod()[1]

    assert stencil(kernel)(BYTES).tolist() == [201 * x + 400 for x in BYTES.tolist()]


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_the_inverse_of_true_is_false():
    kernel = stencil(lambda a, *, flip: a[0] if ~flip else -a[0])
    assert kernel(np.ones(1), flip=True) == jax.jit(kernel)(np.ones(1), flip=True) == -1


def test_narrow_samples_that_wrap_before_a_float_are_warned_of():
    with pytest.warns(UserWarning, match="wraps in int16"):
        jaxstencil.scan_along_axis(lambda e, x: (0.9 * e + x * x, e), 0.0, np.int16([9000]))


def test_a_float_that_a_state_of_ints_cuts_is_warned_of():
    def mean(sums, x):
        sums[0] += x
        sums[1] += 1
        return sums, sums[0] / sums[1]

    with pytest.warns(UserWarning, match="A float is cut to the int32"):
        jaxstencil.scan_along_axis(mean, [0, 0], [0.5, 1.0])
    assert jaxstencil.scan_along_axis(mean, [0.0, 0], [0.5, 1.0])[1].tolist() == [0.5, 0.75]


@pytest.mark.parametrize("term", [lambda x: x - 128, lambda x: x << 4])
def test_narrow_samples_that_wrap_before_a_wider_sum_are_warned_of(term):
    with pytest.warns(UserWarning, match="wraps in uint8"):
        jaxstencil.scan_along_axis(lambda total, x: (total + term(x), x), np.int32(0), BYTES)


def test_a_start_that_the_state_cannot_hold_is_warned_of():
    changes = lambda last, x: (x, x != last)
    samples = np.uint8([255, 255, 10])
    with pytest.warns(UserWarning, match="starts from -1, which wraps in the uint8"):
        jaxstencil.scan_along_axis(changes, -1, samples)
    with pytest.warns(UserWarning, match="starts from 300, which wraps in the uint8"):
        jaxstencil.masked_while(lambda x: x > 50, lambda x: samples[2], 300)
    assert jaxstencil.scan_along_axis(changes, np.int32(-1), samples)[1].tolist() == [1, 0, 1]


def test_a_narrow_state_that_arithmetic_widens_is_explained():
    with pytest.raises(TypeError, match="Start it as int32"):
        jaxstencil.masked_while(lambda x: x > 1, lambda x: x - 2 if x % 2 else x - 1, np.uint8(7))


def test_integers_are_divided_as_floats_are(x64, backend):
    def variance(a):
        mean = (a[-1] + a[0] + a[1]) / 3
        return (float(a[-1]) ** 2 + float(a[0]) ** 2 + float(a[1]) ** 2) / 3 - mean * mean

    found = stencil(variance, backend=backend)(np.uint16([60000, 60001, 60002]))[1]
    assert found == pytest.approx(2 / 3, abs=1e-5)


def test_a_signature_casts_the_items_of_tuples():
    @numba.njit("UniTuple(i4, 2)(Tuple((f4, i4)))")
    def whole(pair):
        return pair[0], pair[0] * pair[1]

    kernel = stencil(lambda a: sum(whole((math.fabs(a[0]), 2.5))))
    assert kernel(np.float32([1.3, 2.7])).tolist() == [3, 7]


def test_entries_of_a_numpy_mask_count():
    mask = np.ones(3, bool)
    mean = stencil(lambda a: (a[-1] + a[0] + a[1]) / (mask[0] + mask[1] + mask[2]))
    assert mean(np.float32([3, 6, 9]))[1] == 6


def test_argsort_of_numpy(backend):
    least = stencil(lambda a: np.argsort(a[-1:2])[0], backend=backend)
    assert least(np.float32([3, 1, 2, 0])).tolist() == [0, 1, 2, 0]


LARGE = [
    lambda x: x < 3_000_000_000,
    lambda x: x % 2**31,
    lambda x: x // 2**32,
    lambda x: x + 2**40,
]


@pytest.mark.parametrize("fun", LARGE)
def test_a_large_int_widens_a_cell_or_is_warned_of(fun, x64):
    with pytest.warns(UserWarning, match=r"The Python int \d+ wraps to the int32"):
        stencil(lambda a: fun(a[0]))(BYTES)
    with warnings.catch_warnings(action="error"):
        translated = stencil(lambda a: fun(a[0]) if a[0] >= 0 else 0)(BYTES)
    assert translated.tolist() == list(map(fun, BYTES.tolist()))


def test_an_int_that_wraps_to_a_sample_is_warned_of_unless_its_bits_are_kept():
    with pytest.warns(UserWarning, match="The Python int 300 wraps to the uint8"):
        jaxstencil.scan_along_axis(lambda state, x: (state, x < 300), 0, BYTES)
    with warnings.catch_warnings(action="error"):
        _, high = jaxstencil.scan_along_axis(lambda state, x: (state, x & ~15), 0, BYTES)
    assert high.tolist() == (BYTES & 240).tolist()


def test_int_has_64_bits_with_x64(x64, backend):
    squares = stencil(lambda a: int(a[0]) ** 2, backend=backend)
    assert squares(np.uint16([60000, 7])).tolist() == [3_600_000_000, 49]


def test_a_narrow_scalar_widens_or_is_warned_of():
    outside = np.uint8([200])
    kernel = stencil(lambda a, t: a[0] + t**2 + (t << 1))
    assert kernel(np.uint8([1]), np.uint8(200)).tolist() == [40401]
    assert stencil(lambda a: a[0] + outside[0] ** 2)(np.uint8([1])).tolist() == [40001]
    with pytest.warns(UserWarning, match="an argument or an entry of a table wraps in uint8"):
        kernel(np.uint8([1]), jnp.uint8(200))


def test_narrow_scalars_that_do_not_wrap_keep_their_type():
    kernel = stencil(lambda a, t: jnp.where(a[0] > t, t + 1, t - 1))
    assert kernel(BYTES, np.uint8(100)).dtype == np.uint8


def test_a_vectorized_helper_takes_each_element(backend):
    @numba.vectorize
    def ramp(x, knee):
        return x - knee if x > knee else 0.0

    kernel = lambda a: ramp(a[-1:2], a[0]).sum()
    expected = ramp(np.lib.stride_tricks.sliding_window_view(LINE, 3), LINE[1:-1, None]).sum(1)
    found = stencil(kernel, boundary="valid", backend=backend)(LINE)
    np.testing.assert_allclose(found, expected, atol=1e-5)


# Without those that JAX lacks.
UNARY = [
    getattr(module, name)
    for module in (math, cmath)
    for name in sorted(set(dir(module)) - {"factorial", "isqrt", "perm", "polar", "ulp"})
    if not name.startswith("_")
]


@pytest.mark.parametrize("x", [-0.5, 0.75, np.int32(3)])
def test_math_and_cmath_give_what_python_does(x, x64):
    expected = {}
    for fun in UNARY:
        with contextlib.suppress(TypeError, ValueError):
            expected[fun] = fun(x)
    found = stencil(lambda a: [fun(a[0]) for fun in expected], backend="xla")(np.array([x]))
    for (fun, value), ours in zip(expected.items(), found):
        np.testing.assert_allclose(np.ravel(ours), np.ravel(value), 1e-12, err_msg=repr(fun))


@numba.njit
def _copies_and_views(x):
    grid = np.full((2, 2), x)
    np.fill_diagonal(grid, 2 * x)
    column, row, diagonal = (
        np.ascontiguousarray(grid[:, 0]),
        np.ascontiguousarray(grid[1]),
        np.diag(grid),
    )
    column += 1
    row += 10
    diagonal += 100
    return grid.sum() + column.sum() + diagonal.sum()


@numba.vectorize(["f4(f4, f4)", "i2(i2, i2)"])
def _ratio(x, y):
    return x / y


@pytest.mark.parametrize(
    "fun",
    [
        _copies_and_views,
        numba.njit(lambda x: _ratio(np.int16(x), np.int16(8))),
        numba.njit(lambda x: 1 if (x > 2) is (x > 4) else 0),
    ],
)
def test_copies_signatures_and_identity_are_as_in_numba(fun, backend):
    values = np.float32([1, 3, 5])
    assert stencil(lambda a: fun(a[0]), backend=backend)(values).tolist() == list(map(fun, values))
