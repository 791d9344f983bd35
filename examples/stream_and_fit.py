"""Filters a memory-mapped recording in chunks, then recovers the filter by gradient descent.

Needs optax and SciPy.
"""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.signal

from jaxstencil import signal

CHANNELS = 8


def stream(sos, source, target, chunk):
    """Only one chunk is in memory at a time. Time is the first axis, as it is in a recording."""
    state = np.zeros((len(sos), 2, CHANNELS), np.float32)
    for start in range(0, len(source), chunk):
        span = slice(start, start + chunk)
        target[span], state = signal.sosfilt(sos, source[span], axis=0, zi=state)


def coefficients(free):
    """A second-order filter whose poles stay inside the unit circle, whatever `free` holds."""
    first, second = jnp.tanh(free[3:])
    return free[:3], jnp.array([1, first * (1 + second), second])


def fit(x, y, rounds):
    optimizer = optax.adam(0.02)
    loss = lambda free: jnp.mean((signal.lfilter(*coefficients(free), x, axis=0) - y) ** 2)

    @jax.jit
    def improve(free, moments):
        updates, moments = optimizer.update(jax.grad(loss)(free), moments)
        return free + updates, moments

    free = np.zeros(5, np.float32)
    moments = optimizer.init(free)
    for _ in range(rounds):
        free, moments = improve(free, moments)
    return np.concatenate(jax.jit(coefficients)(free))


def main(samples=4_000_000, chunk=100_000, rounds=600):
    """Returns the coefficients that were used, and those that were found."""
    sos = scipy.signal.butter(2, 0.2, output="sos").astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        source, target = (
            np.memmap(pathlib.Path(folder, name), np.float32, "w+", shape=(samples, CHANNELS))
            for name in ("recorded", "filtered")
        )
        np.random.default_rng(0).standard_normal(dtype=np.float32, out=source)
        stream(sos, source, target, chunk)
        found = fit(np.array(source[:2000]), np.array(target[:2000]), rounds)
        del source, target
    print(f"used  {sos[0].round(4)}\nfound {found.round(4)}")
    return sos[0], found


if __name__ == "__main__":
    main()
