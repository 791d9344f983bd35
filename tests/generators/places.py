"""Runs one function of scalars in each kind of generated code."""

import jax
import jax.numpy as jnp

import jaxstencil
from jaxstencil import stencil


def in_kernel(fun, backend):
    return stencil(lambda *windows: fun(*(window[0] for window in windows)), backend=backend)


def in_loop(fun, backend):
    def lane(*xs):
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fun, *xs))
        trip = lambda state: (state[0] + 1, fun(*xs))
        return jaxstencil.masked_while(lambda s: s[0] < 1, trip, (0, zeros), backend=backend)[1]

    return jax.jit(jax.vmap(lane))


def in_recurrence(fun, backend):
    step = lambda count, xs: (count + 1, fun(*xs))
    return lambda *xs: jaxstencil.scan_along_axis(step, 0, xs, backend=backend)[1]


def in_program(fun, backend):
    return jaxstencil.fuse(in_kernel(fun, "auto"), backend=backend)


PLACES = [in_kernel, in_loop, in_recurrence, in_program]
