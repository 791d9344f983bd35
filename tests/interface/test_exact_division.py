"""A quotient that is whole comes out whole, though XLA would multiply by a reciprocal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil as js


def with_a_rule(fun):
    custom = jax.custom_jvp(fun)
    custom.defjvps(lambda tangent, result, x: tangent)
    return custom


MULTIPLES = np.arange(1, 200, dtype=np.float32)
DIVISIONS = {
    "a constant": lambda x, n: x / 41,
    "an argument": lambda x, n: x / n,
    "a quotient": lambda x, n: x * 47 / 47 / n,
    "by a quotient": lambda x, n: x / (n * 47 / 47),
    "a root": lambda x, n: x / jnp.sqrt(x * 0 + n * n),
    "an integer": lambda x, n: x.astype(jnp.int32) / 41,
    "an array": lambda x, n: (x / np.float32([41, 82]))[0],
    "in a branch": lambda x, n: lax.cond(x > 0, lambda: x / 41, lambda: x),
    "in a loop": lambda x, n: lax.fori_loop(0, 1, lambda _, x: x / 41, x),
    "in a custom rule": lambda x, n: with_a_rule(lambda x: x / 41)(x),
}


def test_a_mean_of_ones_is_one(any_backend):
    mean = js.stencil(
        lambda a: a[0:41].mean(), boundary="valid", dtype=np.int32, backend=any_backend
    )
    assert mean(np.ones(42, np.int32)).tolist() == [1, 1]


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_in_stencils_recurrences_and_loops(divide, backend):
    def loop(x, n):
        step = lambda state: (divide(state[0], n), state[1] + 1)
        return js.masked_while(lambda state: state[1] < 1, step, (x, 0), backend=backend)[0]

    x, n = 41 * MULTIPLES, np.float32(41)
    results = [
        js.stencil(lambda a, n: divide(a[0], n), backend=backend)(x, n),
        js.scan_along_axis(lambda s, x, n: (s, divide(x, n)), 0, x[:, None], n, backend=backend)[1],
        jax.vmap(loop, (0, None))(x, n),
        jax.jit(loop)(x[0], n),
    ]
    for result in results:
        assert result.ravel().tolist() == MULTIPLES[: result.size].tolist()


def test_special_values_divide_as_in_numpy(backend):
    x, y = np.meshgrid(*[np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 3])] * 2)
    got = js.stencil(lambda a, b: a[0, 0] / b[0, 0], backend=backend)(x, y)
    with np.errstate(all="ignore"):
        assert repr(got.tolist()) == repr((x / y).tolist())


def test_in_windows():
    ones = np.ones(100, np.int32)
    assert js.rolling.mean(ones, 41)[40:].tolist() == [1] * 60
    assert js.moving_window(ones, 41, jnp.mean).tolist() == [1] * 60
