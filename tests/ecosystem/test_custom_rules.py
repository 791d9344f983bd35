"""A custom rule gives a function's value too, and so is applied only once, as in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil
from tests.reference import noise


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


@jax.custom_jvp
def half_as_steep(x):
    return 2 * x


sine.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, cotangent: (cotangent * slope,))
half_as_steep.defjvp(lambda primals, tangents: (2 * primals[0], tangents[0]))

# Each applies `f` twice to every element.
TWICE = {
    "stencil": lambda f, u, **on: jaxstencil.stencil(lambda a: f(f(a[0])), **on)(u),
    "sweep": lambda f, u, **on: jaxstencil.sweep(
        lambda a: f(f(a[0] + 0 * a[-1])), boundary="constant", **on
    )(u),
    "fuse": lambda f, u, **on: jaxstencil.fuse(lambda u: f(f(u)), **on)(u),
    "iterate": lambda f, u, **on: jaxstencil.iterate(f, u, 2, checkpoints=1, **on),
    "masked_while": lambda f, u, **on: jaxstencil.masked_while(
        lambda state: state[1] < 2, lambda state: (f(state[0]), state[1] + 1), (u, 0), **on
    )[0],
    "recurrence": lambda f, u, **on: jaxstencil.scan_along_axis(
        lambda state, _: (f(state), state), u, jnp.zeros((len(u), 2)), **on
    )[0],
}


@pytest.mark.parametrize("rule", [sine, half_as_steep], ids=["custom_vjp", "custom_jvp"])
@pytest.mark.parametrize("name", TWICE)
def test_a_hessian(name, rule):
    u = jnp.asarray(noise(40 if name in ("fuse", "iterate") else 3))
    curvature = lambda twice: jax.jit(jax.hessian(lambda a: (twice(a * u) ** 2).sum()))(0.7)
    found = curvature(lambda u: TWICE[name](rule, u, backend="llvm"))
    np.testing.assert_allclose(found, curvature(lambda u: rule(rule(u))), 1e-4)
