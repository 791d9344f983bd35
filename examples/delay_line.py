"""Recovers the gain and the fractional delay of an echo, by gradient descent through a `Ring`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil import Ring, ring_insert

LONGEST_DELAY = 256


def echo(gain, delay, dry):
    """y[t] = x[t] + gain * y[t - delay], between two samples where the delay is not whole."""
    whole = jnp.floor(delay).astype(int)
    part = delay - whole

    def step(line, x):
        # Until the line has filled, a traced index beyond its oldest item reads zero.
        newer, older = line[-whole - jnp.arange(2)]
        y = x + gain * ((1 - part) * newer + part * older)
        return ring_insert(line, y), y

    return lax.scan(step, Ring.empty(LONGEST_DELAY, 0.0), dry)[1]


def main(samples=4000, rounds=300):
    """Returns the gain and the delay that it found."""
    noise = np.random.default_rng(0).standard_normal(samples)
    dry = np.convolve(noise, np.hanning(25), "same").astype(np.float32)
    heard = jax.jit(echo)(0.6, 100.4, dry)
    loss = lambda guess: jnp.mean((echo(*guess, dry) - heard) ** 2) / jnp.var(heard)

    @jax.jit
    def improve(guess):
        return guess - np.array([0.1, 5], np.float32) * jax.grad(loss)(guess)

    guess = np.array([0.2, 96], np.float32)
    for _ in range(rounds):
        guess = improve(guess)
    gain, delay = guess.tolist()
    print(f"gain {gain:.3f} (true 0.6), delay {delay:.2f} samples (true 100.4)")
    return gain, delay


if __name__ == "__main__":
    main()
