"""A small use of each primitive that has native code, and its result by NumPy."""

import numpy as np

import jaxstencil

X = np.random.default_rng(0).uniform(1, 2, (4, 24)).astype(np.float32)


def shifted(x, backend, by=1):
    return jaxstencil.stencil(lambda a: a[0, by], boundary="wrap", backend=backend)(x)


def running_total(a):
    return a[0, 0] + a[-1, 0]


def strided(x, backend):
    columns = jaxstencil.as_strided(x, (24, 4), (1, 24), backend=backend)
    x = jaxstencil.strided_set(x, columns, (24, 4), (4, 1), backend=backend)
    return jaxstencil.strided_add(x, 1.0, (2, 96), (0, 1), backend=backend)


def latest(x, backend):
    ring = jaxstencil.ring_extend(jaxstencil.Ring.empty(3, x[0]), x, backend=backend)
    return ring[np.arange(3)]


def doubled(x, backend):
    double = lambda y: jaxstencil.masked_while(lambda y: y < 8, lambda y: 2 * y, y, backend=backend)
    return jaxstencil.vmap(double)(x[0])


USES = {
    "stencil": shifted,
    "iterate": lambda x, backend: jaxstencil.iterate(lambda u: shifted(u, backend), x, 5),
    "sweep": lambda x, backend: jaxstencil.sweep(running_total, backend=backend)(x),
    "as_strided": strided,
    "rolling": lambda x, backend: jaxstencil.rolling.sum(x, 2)[:, 1:],
    "ring_insert": latest,
    "masked_while": doubled,
    "scan_along_axis": lambda x, backend: jaxstencil.signal.ema(x, 0.5, backend=backend)[0],
}


def by_numpy(x):
    """Each is affine in `x`, while every element is from 1 to 2."""
    lags = np.arange(24) - np.arange(24)[:, None]
    return {
        "stencil": np.roll(x, -1, 1),
        "iterate": np.roll(x, -5, 1),
        "sweep": np.cumsum(x, 0),
        "as_strided": x.T.reshape(x.shape) + 2,
        "rolling": x[:, 1:] + x[:, :-1],
        "ring_insert": x[1:],
        "masked_while": 8 * x[0],
        "scan_along_axis": x @ np.triu(0.5 ** (1 + abs(lags))),
    }


def squares_gradient():
    """Of half the sum of the squares of all results. Central differences are exact for it."""
    total = lambda x: sum(np.sum(y**2) for y in by_numpy(x).values()) / 2
    nudges = np.eye(X.size).reshape(-1, *X.shape)
    return np.reshape([(total(X + nudge) - total(X - nudge)) / 2 for nudge in nudges], X.shape)


EXPECTED = by_numpy(X)
