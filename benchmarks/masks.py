"""Masked loops. Run with `python -m benchmarks.masks [job ...]`."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

import jaxstencil
from benchmarks import harness
from examples import exponential_integrals

SIDE, MOST_TRIPS = 1024, 1000


def escape_time(cr, ci):
    def step(state):
        zr, zi, n = state
        return zr * zr - zi * zi + cr, 2 * zr * zi + ci, n + 1

    inside = lambda s: (s[0] * s[0] + s[1] * s[1] <= 4) & (s[2] < MOST_TRIPS)
    return lax.while_loop(inside, step, (0.0, 0.0, 0))[2]


def complex_escape_time(c):
    inside = lambda s: (abs(s[0]) <= 2) & (s[1] < MOST_TRIPS)
    return lax.while_loop(inside, lambda s: (s[0] * s[0] + c, s[1] + 1), (0j, 0))[1]


def numba_escape_time():
    import numba

    @numba.vectorize(["i4(f4, f4)"], target="parallel", fastmath=True)
    def ufunc(cr, ci):
        zr = zi = np.float32(0)
        n = 0
        while zr * zr + zi * zi <= np.float32(4) and n < MOST_TRIPS:
            zr, zi = zr * zr - zi * zi + cr, np.float32(2) * zr * zi + ci
            n += 1
        return n

    return ufunc


def plane():
    axes = np.linspace(-2, 1, SIDE), np.linspace(-1.5, 1.5, SIDE)
    return [x.ravel().astype(np.float32) for x in np.meshgrid(*axes)]


def race_escape_times(report, job, fun, arrays, peers):
    """`jax.vmap` takes seconds, so it is timed once. Rounding moves a few points of the rim."""
    arrays = list(map(jnp.asarray, arrays))
    ours = functools.partial(jax.jit(jaxstencil.vmap(fun)), *arrays)
    plain = jax.jit(jax.vmap(fun)).lower(*arrays).compile()
    start = time.perf_counter()
    expected = plain(*arrays).block_until_ready()
    once = {"jax.vmap": time.perf_counter() - start}
    contenders = {"jaxstencil": ours, **peers}
    for run in contenders.values():
        assert np.mean(run() != expected) < 0.005
    report.times(job, harness.race(contenders) | once)


def mandelbrot(report):
    peers = {"numba.vectorize, parallel": functools.partial(numba_escape_time(), *plane())}
    race_escape_times(report, "Mandelbrot, 1024², 1,000 trips, f32", escape_time, plane(), peers)


def complex_mandelbrot(report):
    cr, ci = plane()
    job = "Mandelbrot in complex64, tested with abs(z)"
    race_escape_times(report, job, complex_escape_time, [cr + 1j * ci], {})


def hand_masked_ei(x):
    """The example's arithmetic, with each side's mask in its loop's test."""

    def total(mask, step, *start):
        test = lambda state: mask & exponential_integrals.matters(*state[-2:])
        return lax.while_loop(test, lambda state: step(*state), (jnp.ones_like(x), *start))[-1]

    def deepen(k, ratio, change, total):
        pull = k * k * ratio
        ratio = 1 / (1 - x + 2 * k - pull)
        change = change * pull * ratio
        return k + 1, ratio, change, total + change

    def add_power(k, power, total):
        share = 1 / (k + 1)
        power = power * (x * share)
        return k + 1, power, total + power * share

    def add_factorial(k, term, total):
        term = term * (k / x)
        return k + 1, term, total + term

    low, high, first, one = x < -2, x > 40, 1 / (1 - x), jnp.ones_like(x)
    fraction = -jnp.exp(x) * total(low, deepen, first, first, first)
    series = np.euler_gamma + jnp.log(abs(x)) + total(~low & ~high, add_power, x, x)
    asymptotic = jnp.exp(x) * (total(high, add_factorial, one, one) / x)
    return jnp.where(low, fraction, jnp.where(high, asymptotic, series))


def ei(report):
    rng, count = np.random.default_rng(0), 1_000_000
    points = {
        "magnitudes from 1e-8 to 700": rng.choice([-1, 1], count)
        * rng.permutation(np.geomspace(1e-8, 700, count)),
        "uniform from -50 to 50": rng.uniform(-50, 50, count),
    }
    with jax.enable_x64():
        ours = jax.jit(jaxstencil.vmap(exponential_integrals.ei))
        by_hand = jax.jit(jax.vmap(hand_masked_ei))
        for name, x in points.items():
            contenders = {
                "jaxstencil": functools.partial(ours, jnp.asarray(x)),
                "jax.vmap, masked by hand": functools.partial(by_hand, jnp.asarray(x)),
                "SciPy": functools.partial(scipy.special.expi, x),
            }
            for run in contenders.values():
                np.testing.assert_allclose(run(), scipy.special.expi(x), rtol=1e-9)
            seconds = harness.race(contenders, seconds=1, least_rounds=2)
            report.times(f"Ei, 1M shuffled f64 points of both signs, {name}", seconds)


def equal_trips(report):
    rng = np.random.default_rng(0)
    weights = jnp.asarray(rng.normal(size=(64, 64)) / 8, jnp.float32)
    bodies = {
        "256K scalars": ((1 << 18,), lambda y: 0.5 * (y + 2 / y)),
        "1K scalars": ((1 << 10,), lambda y: 0.5 * (y + 2 / y)),
        "1K vectors of 64, through a matrix": ((1 << 10, 64), lambda y: jnp.tanh(weights @ y)),
    }
    for name, (shape, body) in bodies.items():

        def lane(loop, y, trips, body=body):
            return loop(lambda s: s[1] < trips, lambda s: (body(s[0]), s[1] + 1), (y, 0))[0]

        arrays = jnp.asarray(1 + rng.random(shape, np.float32)), jnp.full(shape[0], 100)
        loops = {
            "jaxstencil": functools.partial(jaxstencil.masked_while, backend="xla"),
            "jax.vmap": lax.while_loop,
        }
        contenders = {
            who: functools.partial(jax.jit(jax.vmap(functools.partial(lane, loop))), *arrays)
            for who, loop in loops.items()
        }
        harness.assert_agree(*(run() for run in contenders.values()))
        report.times(f'100 trips in every lane on "xla", {name}', harness.race(contenders))


def gradient(report):
    """JAX has no reverse mode for a while loop, so people scan as far as any lane may go."""

    def newton(x):
        return lambda y: abs(y * y - x) > 1e-6 * x, lambda y: 0.5 * (y + x / y)

    def scanned(x):
        test, step = newton(x)
        return lax.scan(lambda y, _: (jnp.where(test(y), step(y), y), None), x, length=32)[0]

    x = jnp.asarray(np.random.default_rng(0).lognormal(0, 4, 1 << 18), jnp.float32)
    roots = {"jaxstencil": lambda x: jaxstencil.masked_while(*newton(x), x), "lax.scan": scanned}
    contenders = {
        name: functools.partial(jax.jit(jax.vmap(jax.grad(root))), x)
        for name, root in roots.items()
    }
    harness.assert_agree(*(run() for run in contenders.values()), 1e-3)
    report.times("gradients of 256K Newton square roots", harness.race(contenders))


JOBS = [mandelbrot, complex_mandelbrot, ei, equal_trips, gradient]

if __name__ == "__main__":
    harness.main("masks", JOBS, sys.argv[1:])
