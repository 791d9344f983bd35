"""The exponential integrals Ei and En, written for one number and run on millions.

Each takes a series on one side and a continued fraction on the other. The fraction never converges
for a negative argument, so under `jax.vmap`, which runs both sides on every lane, this code needs a
mask threaded through each loop. Under `jaxstencil.vmap` it needs none, and it has derivatives.

Run with `python examples/exponential_integrals.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

import jaxstencil


def matters(term, total):
    return abs(term) > jnp.finfo(total.dtype).eps / 2 * abs(total)


def ei_series(x):
    """gamma + log|x| + the sum of x^k / (k k!)."""

    def add_term(state):
        k, power, total = state
        share = 1 / (k + 1)
        power = power * (x * share)
        return k + 1, power, total + power * share

    start = jnp.ones_like(x), x, x
    total = lax.while_loop(lambda state: matters(state[1], state[2]), add_term, start)[2]
    return np.euler_gamma + jnp.log(abs(x)) + total


def ei_asymptotic(x):
    """e^x / x times the sum of k! / x^k, whose terms get small enough only if x > 40."""

    def add_term(state):
        k, term, total = state
        term = term * (k / x)
        return k + 1, term, total + term

    one = jnp.ones_like(x)
    total = lax.while_loop(lambda state: matters(state[1], state[2]), add_term, (one, one, one))[2]
    return jnp.exp(x) * (total / x)


def en_fraction(n, x):
    """e^-x / (x + n - 1 n / (x + n + 2 - 2 (n + 1) / ...)), as a sum of changes (Steed's way)."""

    def deepen(state):
        k, ratio, change, total = state
        pull = k * (n - 1 + k) * ratio
        ratio = 1 / (x + n + 2 * k - pull)
        change = change * pull * ratio
        return k + 1, ratio, change, total + change

    first = 1 / (x + n)
    start = jnp.ones_like(x), first, first, first
    total = lax.while_loop(lambda state: matters(state[2], state[3]), deepen, start)[3]
    return jnp.exp(-x) * total


def en_series(n, x):
    """The sum of (-x)^k / k! times 1 / (n - 1 - k), or times digamma(n) - log x at that pole."""
    harmonic = lax.fori_loop(1, n, lambda k, total: total + 1 / k.astype(x.dtype), 0 * x)
    at_pole = harmonic - np.euler_gamma - jnp.log(x)

    def add_term(state):
        k, power, total = state
        weight = lax.cond(k == n - 1, lambda: at_pole, lambda: 1 / (n - 1 - k))
        return k + 1, power * (-x / (k + 1)), total + power * weight

    # Two more terms than the value needs keep the derivatives accurate near zero.
    go_on = lambda state: (state[0] < 4) | matters(state[1] * at_pole, state[2])
    return lax.while_loop(go_on, add_term, (0 * x, jnp.ones_like(x), 0 * x))[2]


def ei(x):
    """Ei(x), for one finite x."""
    sides = [lambda x: -en_fraction(1, -x), ei_series, ei_asymptotic]
    return lax.switch(jnp.int32(x >= -2) + jnp.int32(x > 40), sides, x)


def en(n, x):
    """En(x), for one integer n >= 1 and one finite x > 0."""
    return lax.cond(x > 1, en_fraction, en_series, n, x)


def main(count=500_000):
    """Prints and returns the largest relative errors, from 1e-8 to 700 in magnitude."""
    positive = np.geomspace(1e-8, 700, count)
    x, n = np.concatenate([-positive, positive]), 1 + np.arange(count) % 10
    with jax.enable_x64():
        both = jax.value_and_grad(jaxstencil.masked(ei))
        ei_values, ei_slopes = jax.jit(jax.vmap(both))(x)
        both = jax.value_and_grad(jaxstencil.masked(en), argnums=1)
        en_values, en_slopes = jax.jit(jax.vmap(both))(n, positive)

    # Ei crosses zero at 0.37, where only an absolute error makes sense.
    exact = scipy.special.expi(x)
    scale = np.where(x > 0, np.maximum(abs(exact), 1), abs(exact))
    # Near 700 a slope has terms below the smallest normal number, which JAX takes as zero.
    tiny = 2 * np.finfo(float).tiny
    relative = lambda ours, exact: ((abs(np.asarray(ours) - exact) - tiny) / abs(exact)).max()
    errors = {
        "Ei": (abs(np.asarray(ei_values) - exact) / scale).max(),
        "dEi/dx": relative(ei_slopes, np.exp(x) / x),
        "En": relative(en_values, scipy.special.expn(n, positive)),
        "dEn/dx": relative(en_slopes, -scipy.special.expn(n - 1, positive)),
    }
    for name, error in errors.items():
        print(f"{name:7} differs from SciPy by at most {error:.1e}")
    return errors


if __name__ == "__main__":
    main()
