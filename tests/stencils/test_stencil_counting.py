"""In a kernel, `+` and `-` count bools, as in Python and numba."""

import functools
import operator

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax import lax

from jaxstencil import iterate, stencil

pytestmark = pytest.mark.filterwarnings("error:The `\\+`")

FLAGS = np.array([1, 1, 1, 0, 1, 0], bool)
ALL_TRUE = jnp.ones(3, bool)
COUNTS = [0, 3, 2, 2, 1, 0]


def three(a):
    return a[-1] + a[0] + a[1]


def positives(a):
    return (a[-1] > 0) + (a[0] > 0) + (a[1] > 0)


def in_place(a):
    count = a[-1]
    for k in 0, 1:
        count += a[k]
    return count


PLAIN = {
    "reads": three,
    "comparisons": positives,
    "in place": in_place,
    "difference": lambda a: a[-1] - a[1],
    "negative": lambda a: -a[1] + a[-1],
    "constants": lambda a: (True - a[1]) * 2 + (a[-1] + True),
    "compared": lambda a: (a[-1] + a[0] + a[1] == 2) | (a[-1] + a[1] > True),
    "scaled": lambda a: 0.5 * (a[-1] + a[1]),
    "logic": lambda a: (a[-1] | a[1]) & ~a[0] ^ a[1],
    "logic, counted": lambda a: (a[-1] | a[1]) + (a[0] & a[1]),
}


@pytest.mark.parametrize("kernel", PLAIN.values(), ids=PLAIN)
def test_like_numba(kernel, any_backend):
    got, expected = stencil(kernel, backend=any_backend)(FLAGS), by_numba(kernel)
    assert got.tolist() == expected.tolist() and got.dtype.kind == expected.dtype.kind


@functools.cache
def by_numba(kernel):
    return numba.stencil(kernel, neighborhood=((-1, 1),))(FLAGS)


def with_a_rule(fun):
    custom = jax.custom_jvp(fun)
    custom.defjvps(lambda tangent, result, x: tangent)
    return custom


def closing_over_a_value(a):
    here = a[0] * 1.0
    return with_a_rule(lambda x: x + here)(a[1] * 1.0) + (jnp.isfinite(here) + a[-1]) - 1


THREES = {
    "functions of JAX": lambda a: jnp.any(a[-1:0]) + (jnp.abs(a[0] * 1.0) > 0) + jnp.copy(a[1]),
    "Python's sum": lambda a: sum((a[0], a[1]), a[-1]),
    "slices": lambda a: (a[-1:1] + a[0:2]).sum() - a[0],
    "NumPy on the left": lambda a: np.True_ + a[-1] + (np.array([False]) + a[0] + a[1])[0] - 1,
    "a custom rule": closing_over_a_value,
    "jit": jax.jit(three),
    "jit, of values": lambda a: jax.jit(lambda x, y, z: x + y + z)(a[-1], a[0], a[1]),
    "jit, subtracting": lambda a: jax.jit(lambda a: a[-1] - -a[0])(a) + a[1],
    "checkpoint": lambda a: jax.checkpoint(lambda: positives(a))(),
    "cond": lambda a: lax.cond(a[0], lambda: positives(a), lambda: a[-1] + a[1]),
    "fori_loop": lambda a: lax.fori_loop(0, 1, lambda k, n: n + (a[-1] + a[1]), 1 * a[0]),
    "cond, beside an int": lambda a: lax.cond(a[0] | True, lambda: three(a), lambda: 0),
    "JAX's array on the left": lambda a: (ALL_TRUE + a[-1:2]).sum() - 3,
    "vmap": lambda a: jax.vmap(lambda x: x + a[0])(a[-1:2:2]).sum() - a[0],
    "vmap, of two ranks": lambda a: jax.vmap(lambda x: x + a[-1:2])(a[0:1]).sum() - 3 * a[0],
    "a tree": lambda a: jax.tree.reduce(operator.add, [a[-1], a[0], a[1]]),
    "while_loop": lambda a: lax.while_loop(lambda n: n < three(a), lambda n: n + 1, 0),
}


@pytest.mark.parametrize("kernel", THREES.values(), ids=THREES)
def test_other_ways_to_count_three_cells(kernel, backend):
    assert stencil(kernel, backend=backend)(FLAGS).tolist() == COUNTS


def test_whole_arguments_count(backend):
    extra = stencil(lambda a, *, mask: (mask + a[0:2])[1], backend=backend)
    assert extra(FLAGS, mask=np.array([False, True])).tolist() == [2, 2, 1, 2, 1, 0]


def test_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert stencil(three)(FLAGS).tolist() == COUNTS


def test_a_window_in_a_jitted_helper_leaks_nothing():
    with jax.checking_leaks():
        assert stencil(lambda a: jax.jit(three)(a))(FLAGS).tolist() == COUNTS


def test_a_sum_out_of_reach_changes_nothing_else(backend):
    def others_in_range(a):
        in_range = lambda k: jnp.where((a[k] < 0) + (a[k] > 4), 0, a[k])
        return lax.fori_loop(-1, 2, lambda k, total: total + ~(k == 0) * in_range(k), 0.0)

    with pytest.warns(UserWarning, match="adds bools"):
        got = stencil(others_in_range, backend=backend)(np.float32([1, 2, 3, -4, 5, -6]))
    assert got.tolist() == [0, 4, 2, 3, 0, 0]


def test_jax_is_unchanged_by_name_and_outside_a_kernel():
    either = jax.jit(lambda x, y: x + y)
    assert stencil(lambda a: either(a[0], a[1]))(FLAGS).tolist() == [2, 2, 1, 1, 1, 0]
    assert either(FLAGS[0], FLAGS[1]).dtype == bool
    assert stencil(lambda a: jnp.add(a[0], a[1]))(FLAGS).dtype == bool


def test_a_glider_glides(backend):
    @stencil(boundary="wrap", backend=backend)
    def life(a):
        around = a[-1, -1] + a[-1, 0] + a[-1, 1] + a[0, -1] + a[0, 1] + a[1, -1] + a[1, 0] + a[1, 1]
        return (around == 3) | (a[0, 0] & (around == 2))

    board = np.pad(np.array([[0, 1, 0], [0, 0, 1], [1, 1, 1]], bool), (0, 6))
    np.testing.assert_array_equal(iterate(life, board, 28), np.roll(board, (7, 7), (0, 1)))


def test_what_is_out_of_reach_is_never_silent():
    branching = lambda f: stencil(lambda a: lax.cond(a[0], f, f, a[-1], a[1]))
    with pytest.warns(UserWarning, match=r"`\+` at .*test_stencil_counting.py:\d+ adds bools"):
        branching(lambda x, y: x + y)(FLAGS)
    with pytest.raises(TypeError, match=r"cannot subtract bools here.*astype"):
        branching(operator.sub)(FLAGS)
    expected = FLAGS[:-2].astype(int) - FLAGS[2:]
    np.testing.assert_array_equal(branching(lambda x, y: x - y)(FLAGS)[1:-1], expected)


def test_a_window_is_still_kept_out_of_a_custom_rule():
    with pytest.raises(TypeError, match="indexed inside custom_jvp"):
        stencil(lambda a: with_a_rule(lambda x: x * positives(a))(a[0]))(np.ones(4))
