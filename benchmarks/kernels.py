"""What kernels and loops really hold. Run with `python -m benchmarks.kernels [job ...]`."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import jaxstencil
from benchmarks import harness

LANES, SIDE, STEPS = 1 << 18, 1024, 20


def race(report, job, functions, *arrays, tolerance=1e-5, outliers=0.0, **peers):
    """Rounding may send a share of `outliers` down another path."""
    arrays = jax.tree.map(jnp.asarray, arrays)
    contenders = {name: functools.partial(jax.jit(f), *arrays) for name, f in functions.items()}
    ours, *others = (np.asarray(run()) for run in (contenders | peers).values())
    for other in others:
        assert np.mean(~np.isclose(ours, other, tolerance, tolerance)) <= outliers, job
    # Peers race apart, since spinning threads and freed memory would slow whatever came next.
    report.times(job, harness.race(contenders) | (harness.race(peers) if peers else {}))


def race_lanes(report, job, fun, *arrays, in_axes=0, **options):
    mapped = {"jaxstencil": jaxstencil.vmap(fun, in_axes), "jax.vmap": jax.vmap(fun, in_axes)}
    race(report, job, mapped, *arrays, outliers=1e-3, **options)


def race_steps(report, job, step, state, **options):
    def run(state):
        last = lax.scan(lambda state, _: (step(state), None), state, length=STEPS)[0]
        return jax.tree.leaves(last)[0]

    functions = {"jaxstencil": jaxstencil.fuse(run), "lax.scan": run}
    race(report, f"{job}, {SIDE}², {STEPS} steps", functions, state, **options)


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def rejection(report):
    def in_ball(key):
        def draw(state):
            key, own = random.split(state[0])
            return key, random.uniform(own, (3,), minval=-1)

        return lax.while_loop(lambda s: s[1] @ s[1] > 1, draw, (key, jnp.ones(3)))[1]

    keys = random.split(random.key(0), LANES)
    race_lanes(report, "256K points in a ball, by rejection", in_ball, keys)


def gamma(report):
    keys, shapes = random.split(random.key(0), LANES), 0.2 + 5 * uniform(LANES)
    race_lanes(report, "`jax.random.gamma`, 256K keys", random.gamma, keys, shapes, tolerance=1e-4)


def newton(report):
    def solve(target):
        miss = lambda x: x + 0.5 * x**3 + 0.2 * jnp.roll(x, 1) * jnp.roll(x, 2) - target
        step = lambda s: (s[0] - jnp.linalg.solve(jax.jacfwd(miss)(s[0]), miss(s[0])), s[1] + 1)
        is_far = lambda s: (abs(miss(s[0])).max() > 1e-4) & (s[1] < 50)
        return lax.while_loop(is_far, step, (target, 0))[0]

    # With 64K of them, `jax.vmap` can hang on two cores.
    job = "16K Newton solves in 3-D, with `linalg.solve`"
    race_lanes(report, job, solve, 10 * uniform(LANES // 16, 3), tolerance=1e-3)


def voxels(report):
    def march(solid, point, direction):
        def is_free(state):
            i, j, k = state[0].astype(int)
            return ((state[0] >= 0) & (state[0] < 128)).all() & ~solid[i, j, k]

        return lax.while_loop(is_free, lambda s: (s[0] + direction, s[1] + 1), (point, 0))[1]

    directions = np.random.default_rng(1).normal(size=(LANES, 3)).astype(np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    arrays = uniform(128, 128, 128) < 0.01, 128 * uniform(LANES, 3), directions
    race_lanes(report, "256K rays through 128³ voxels", march, *arrays, in_axes=(None, 0, 0))


def neighbours(u):
    return jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)


def noisy_heat(report):
    def step(state):
        u, (key, own) = state[0], random.split(state[1])
        return u + 0.2 * (neighbours(u) - 4 * u) + 0.01 * random.normal(own, u.shape), key

    race_steps(report, "heat with noise", step, (uniform(SIDE, SIDE), random.key(0)))


def ising(report):
    def step(state):
        spins, key = state
        for colour in 0, 1:
            key, own = random.split(key)
            accepts = random.uniform(own, spins.shape) < jnp.exp(-0.88 * spins * neighbours(spins))
            is_due = jnp.indices(spins.shape).sum(0) % 2 == colour
            spins = jnp.where(accepts & is_due, -spins, spins)
        return spins, key

    spins = np.sign(uniform(SIDE, SIDE) - 0.5)
    race_steps(report, "the Ising model", step, (spins, random.key(0)), outliers=1e-3)


def ginzburg_landau(report):
    def step(a):
        return a + 0.05 * (a + (1 + 1.5j) * (neighbours(a) - 4 * a) - (1 - 1j) * abs(a) ** 2 * a)

    real, imag = uniform(2, SIDE, SIDE) - 0.5
    race_steps(report, "complex Ginzburg-Landau", step, real + 1j * imag, tolerance=1e-4)


def half_precision(report):
    for dtype in np.float16, jnp.bfloat16:
        step, u = lambda u: u + 0.2 * (neighbours(u) - 4 * u), uniform(SIDE, SIDE).astype(dtype)
        race_steps(report, f"heat in {u.dtype}", step, u, tolerance=0.03)


def _minmod(x, y):
    if x * y <= 0:
        return np.float32(0)
    return x if abs(x) < abs(y) else y


def _minmod_by_where(x, y):
    return jnp.where(x * y <= 0, 0, jnp.where(abs(x) < abs(y), x, y))


def _limited_slope(minmod):
    def kernel(a):
        down = minmod(a[1, 0] - a[0, 0], a[0, 0] - a[-1, 0])
        return down + minmod(a[0, 1] - a[0, 0], a[0, 0] - a[0, -1])

    return kernel


def _sigma_filter(a):
    total, count = a[0, 0], np.float32(1)
    for i in range(-2, 3):
        for j in range(-2, 3):
            if (i != 0 or j != 0) and abs(a[i, j] - a[0, 0]) < 0.25:
                total += a[i, j]
                count += np.float32(1)
    return total / count


def _sigma_filter_by_where(a):
    total, count = a[0, 0], 1.0
    for i, j in np.ndindex(5, 5):
        if (i, j) != (2, 2):
            is_near = abs(a[i - 2, j - 2] - a[0, 0]) < 0.25
            total = jnp.where(is_near, total + a[i - 2, j - 2], total)
            count = jnp.where(is_near, count + 1, count)
    return total / count


def branches(report):
    import numba

    def under_numba(kernel, radius):
        swept = numba.stencil(kernel, neighborhood=((-radius, radius),) * 2)
        return functools.partial(numba.njit(lambda a: swept(a), parallel=True), image)

    image = uniform(2 * SIDE, 2 * SIDE)
    start = time.perf_counter()
    jax.jit(jaxstencil.stencil(_sigma_filter)).lower(image).compile()
    report.figure("compiling a loop over 24 neighbours", time.perf_counter() - start, "s")
    for job, kernel, by_where, peer in [
        (
            "a minmod slope",
            _limited_slope(_minmod),
            _limited_slope(_minmod_by_where),
            under_numba(_limited_slope(numba.njit(_minmod)), 1),
        ),
        ("24 neighbours", _sigma_filter, _sigma_filter_by_where, under_numba(_sigma_filter, 2)),
    ]:
        functions = {"jaxstencil": kernel, "its `jnp.where` form": by_where}
        functions = {name: jaxstencil.stencil(fun) for name, fun in functions.items()}
        race(report, f"{job}, with `if`, 2048²", functions, image, numba=peer)


def channels(report):
    def edges(at, axis):
        squares = (at(0, 1) - at(0, -1)) ** 2 + (at(1, 0) - at(-1, 0)) ** 2
        return jnp.sqrt(sum(jnp.unstack(squares, axis=axis)))  # XLA is slower at `sum(axis)`.

    for end, axis in ("first", 0), ("last", -1):
        kernel = lambda a: a[0, 0] * edges(lambda *k: a[k], 0)
        axes = (1, 2) if end == "first" else (0, 1)

        def plain(x, axis=axis, axes=axes):
            at = lambda i, j: jnp.roll(x, (-i, -j), axes)  # Slices of a pad are no faster.
            return x * jnp.expand_dims(edges(at, axis), axis)

        ours = jaxstencil.stencil(kernel, channels=end, boundary="wrap")
        image = np.moveaxis(uniform(3, SIDE, SIDE), 0, axis)
        job = f"colour edges, 1024², channels {end}"
        peers = {"plain JAX": functools.partial(jax.jit(plain), jnp.asarray(image))}
        race(report, job, {"jaxstencil": ours}, image, **peers)


JOBS = [
    *(branches, channels, rejection, gamma, newton, voxels),
    *(noisy_heat, ising, ginzburg_landau, half_precision),
]

if __name__ == "__main__":
    harness.main("kernels", JOBS, sys.argv[1:])
