"""Operations that JAX expands late, and another library's loops, inside our primitives."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil

KNOTS = np.float32([0, 1, 2, 4])
X = np.float32([0.5, 1.5, 3])


def scaled(x):
    """Doubles each of `X`, by a search."""
    return x * (jnp.searchsorted(KNOTS, x) > 0) * 2


def stepped(x, backend):
    step = jaxstencil.stencil(lambda a: a[0], backend=backend)
    return jaxstencil.iterate(lambda u: scaled(step(u)), x, 2) / 2


def looped(x, backend):
    body = lambda state: (scaled(state[0]), state[1] + 1)
    loop = lambda y: jaxstencil.masked_while(lambda s: s[1] < 1, body, (y, 0), backend=backend)[0]
    return jaxstencil.vmap(loop)(x)


HOLDERS = {
    "stencil": lambda x, backend: jaxstencil.stencil(lambda a: scaled(a[0]), backend=backend)(x),
    "iterate": stepped,
    "masked_while": looped,
    "scan_along_axis": lambda x, backend: jaxstencil.scan_along_axis(
        lambda state, x: (state, scaled(x)), 0.0, x, backend=backend
    )[1],
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_search_and_its_derivatives(name, backend):
    def everything(x):
        fun = lambda x: HOLDERS[name](x, backend)
        return *jax.jvp(fun, (x,), (x,)), jax.vjp(fun, x)[1](x)[0]

    np.testing.assert_array_equal(jax.jit(everything)(X), [2 * X] * 3)


def test_an_adaptive_solver_and_its_gradient_under_a_masked_vmap():
    def decayed(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        steps = diffrax.PIDController(rtol=1e-5, atol=1e-7)
        solved = diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1, 0.1, 1.0, rate, stepsize_controller=steps, max_steps=256
        )
        return solved.ys[0]

    values, slopes = jax.jit(jaxstencil.vmap(jax.value_and_grad(decayed)))(X)
    np.testing.assert_allclose([values, -slopes], [np.exp(-X)] * 2, rtol=1e-3)
