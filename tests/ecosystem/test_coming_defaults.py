"""Flags that JAX means to turn on by default change no result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil as js
from tests.reference import noise


def cubed(x):
    return lax.fori_loop(0, 2, lambda _, y: y * x, x)


def drawn(x, key):
    return js.ring_extend(js.Ring.empty(12, 0.0), x).sample(key, 5, replace=False).items


def programs(backend):
    three = lambda a: lax.fori_loop(-1, 2, lambda k, total: total + a[k] ** 2, 0.0)
    smooth = js.stencil(three, boundary="wrap", backend=backend)
    shrink = lambda x: js.masked_while(
        lambda y: y > 0.4, lambda y: cubed(y) / 4, x, backend=backend
    )
    step = lambda state, x: (cubed(x) + state / 2,) * 2
    return {
        "stencil": smooth,
        "iterate": lambda x: js.iterate(lambda u: jnp.tanh(smooth(cubed(u)) / 4), x, 9),
        "recurrence": lambda x: js.scan_along_axis(step, 0, x, backend=backend)[1],
        "masked_while": jax.vmap(shrink),
        "vmap": js.vmap(lambda x: lax.cond(x > 1, cubed, shrink, x)),
        "moving_window": lambda x: js.moving_window(x, 3, lambda w: cubed(w).sum()),
        "tiles": lambda x: js.moving_window(jnp.tile(x, 40), 300, jnp.median),
        "ring": lambda x: jax.vmap(partial(drawn, x))(jax.random.split(jax.random.key(0))),
    }


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", programs("xla"))
def test_loops_that_keep_their_state_in_references(name, backend):
    def results():
        program = programs(backend)[name]
        return jax.jit(lambda x: (program(x), jax.grad(lambda x: program(x).sum())(x)))(noise(12))

    expected, before = results(), jax.config.jax_scan3
    jax.config.update("jax_scan3", True)
    try:
        got = results()
    finally:
        jax.config.update("jax_scan3", before)
    for x, y in zip(got, expected):
        np.testing.assert_array_equal(x, y)
