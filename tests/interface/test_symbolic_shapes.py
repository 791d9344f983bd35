"""`jax.export` with a size left open, against the same call on the shapes that it then gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil as js
from tests.reference import noise

mix = js.stencil(lambda a: 0.5 * a[-1] * a[1], boundary="edge", axes=1)

PROGRAMS = {
    "iterate": lambda u: js.iterate(lambda u: jnp.tanh(mix(u) + 1), u, 12),
    "iterate, by the open size": lambda u: js.iterate(mix, u, u.shape[0]),
    "scan": lambda u: js.scan(lambda u, x: (mix(u) + x, u.sum(1)), u, jnp.ones(3))[1],
    "scan, along the open axis": lambda u: js.scan(lambda c, x: (c * x, c), u[0], u, None, True)[1],
    "scan, by size": lambda u: js.scan(lambda c, _: (c * c, c), u[0], None, u.shape[0])[1],
    "windows": lambda u: js.sliding_window_view(u, 3, axis=1),
    "windows with steps": lambda u: js.sliding_window_view(u, (2, 3, 2), (1, 1, 0), step=(2, 1, 2)),
    "fuse": js.fuse(lambda u: js.sliding_window_view(mix(2 * mix(u)), 3, axis=1).sum(-1)),
    "as_strided": jax.vmap(lambda row: js.as_strided(row, (4, 3), (1, 2))),
    "strided_set": jax.vmap(lambda row: js.strided_set(row, 1.0, (4,), (2,))),
    "moving_window": lambda u: js.moving_window(u, 3, jnp.median),
    "rolling": lambda u: (
        js.rolling.std(u, 3, min_count=1)
        + js.rolling.var((u * 2**30).astype(int), 2, min_count=1) / 2.0**60
    ),
    "sweep": js.sweep(lambda a: a[0] + a[-1] * a[1] / 4, boundary="wrap", axes=1),
    "ring": lambda u: js.ring_insert(js.Ring.empty(4, u), u)[0],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    program = PROGRAMS[name]
    both = jax.jit(lambda u: (program(u), jax.grad(lambda u: jnp.sum(program(u) ** 2))(u)))
    shape = jax.export.symbolic_shape("b, 16", constraints=["b >= 2"] * ("with steps" in name))
    exported, u = jax.export.export(both)(jax.ShapeDtypeStruct(shape, np.float32)), noise(5, 16)
    for got, expected in zip(exported.call(u), both(u)):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)
