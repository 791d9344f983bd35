"""Programs with little or nothing to fuse, on which `fuse` must not lose to plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.plain_programs import field, repeated


def _second_difference(u):
    return jnp.roll(u, 1, -1) + jnp.roll(u, -1, -1) - 2 * u


def _spectral(u):
    smooth = jnp.fft.irfft2(jnp.fft.rfft2(u) * 0.99, u.shape)
    return smooth + 0.1 * smooth * _second_difference(smooth)


def _network(x, w):
    def cell(h, x):
        gates = jnp.concatenate([h, x], -1) @ w
        h = jnp.tanh(gates[:, :256]) * jax.nn.sigmoid(gates[:, 256:])
        return h, h.sum()

    return lax.scan(cell, x[0], x)[1].sum()


def _lorenz(s):
    x, y, z = s
    return s + 1e-4 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def _recorded(u):
    def step(k, state):
        u, history = state
        u = u + 0.2 * _second_difference(u)
        return u, history.at[k].set(u)

    return lax.fori_loop(0, 64, step, (u, jnp.zeros((64, *u.shape))))


def _diffused(steps):
    return repeated(lambda u: u + 0.2 * _second_difference(u), steps)


# Each has a function, and the shapes of its arguments.
_PROGRAMS = {
    "one difference, 4M": (jnp.diff, [(1 << 22,)]),
    "one difference, 2048²": (lambda u: u[1:] - u[:-1], [(2048, 2048)]),
    "one difference, 80²": (lambda u: u[1:] - u[:-1], [(80, 80)]),
    "one difference, 256²": (lambda u: 2 * (u[1:] - u[:-1]), [(256, 256)]),
    "a sum of two slices, 3-D": (lambda u: 0.5 * (u[1:] + u[:-1]), [(160, 160, 160)]),
    "thin rows": (lambda u: 0.5 * (u[:, 1:] + u[:, :-1]), [(300_000, 12)]),
    "thin rows, rolled": (_second_difference, [(300_000, 12)]),
    "a padded copy": (lambda u: jnp.pad(2 * u + 1, 1), [(2048, 2048)]),
    "two halves joined": (lambda u: jnp.concatenate([jnp.sin(u), jnp.cos(u)], -1), [(4096, 512)]),
    "a small roll": (_second_difference, [(70, 70)]),
    "error functions, rolled": (lambda u: 2 * lax.erf(_second_difference(u)), [(1024, 1024)]),
    "exponentials, rolled": (lambda u: jnp.exp(jnp.tanh(_second_difference(u))), [(512, 512)]),
    "one row changed, and scaled": (lambda u: 2 * u.at[0].set(u[1]) + 1, [(2048, 2048)]),
    "many rows joined": (
        lambda u: jnp.stack([u[k] * u[k + 1] + 1 for k in range(30)]),
        [(31, 9999)],
    ),
    "a transpose": (lambda u: 0.5 * (u[1:, 1:] + u.T[:-1, :-1]), [(2048, 2048)]),
    "every other cell": (lambda u: 0.5 * (u[::2, ::2] + u[1::2, 1::2]), [(2048, 2048)]),
    "one row changed": (lambda u: u.at[0].set(2 * u[1] + 1), [(2048, 2048)]),
    "a few rows of a large array": (lambda u: 2 * jnp.exp(u)[5:9] + 1, [(2048, 2048)]),
    "sums of columns": (lambda u: jnp.abs(jnp.diff(u)).sum(0), [(2048, 2048)]),
    "powers and angles": (lambda u: jnp.arctan2(u[1:], u[:-1]) * u[1:] ** 0.3, [(1024, 1024)]),
    "error functions": (lambda u: lax.erf(u[1:] - u[:-1]), [(1024, 1024)]),
    "colours mixed": (lambda u, m: jnp.tanh(u @ m), [(1024, 1024, 3), (3, 3)]),
    "a narrow layer": (lambda u, m: jax.nn.relu(u @ m), [(100_000, 16), (16, 16)]),
    "steps with FFTs": (repeated(_spectral, 10), [(512, 512)]),
    "a recurrent network's gradient": (jax.grad(_network, 1), [(50, 64, 256), (512, 512)]),
    "three equations, 20,000 steps": (repeated(_lorenz, 20_000), [(3,)]),
    "a line of 300, 20,000 steps": (_diffused(20_000), [(300,)]),
    "a gradient on a line of 300": (jax.grad(lambda u: (_diffused(2000)(u) ** 2).sum()), [(300,)]),
    "a history kept in the state": (_recorded, [(256, 256)]),
}
PROGRAMS = {
    name: lambda fun=fun, shapes=shapes: (fun, [field(*shape) for shape in shapes])
    for name, (fun, shapes) in _PROGRAMS.items()
}
