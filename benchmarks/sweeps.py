"""Ordered sweeps. Run with `python -m benchmarks.sweeps [job ...]`.

The numba loops work in place and in single precision, with what each cell waits for added last.
"""

import math
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np

from benchmarks import harness
from jaxstencil import sweep

SIDE = 2048
F32 = np.float32


def noise(*shape, dtype=F32):
    return np.random.default_rng(0).random(shape, dtype)


def against_numba(report, job, ours, loop, array, tolerance=0):
    """`loop` overwrites a copy of `array`, whose making is not timed."""
    x, work = jnp.asarray(array), array.copy()
    harness.assert_agree(ours(x), loop(work), tolerance)
    seconds = harness.race({"jaxstencil": lambda: ours(x)})

    def from_the_start():
        work[...] = array
        return harness.timed(lambda: loop(work))

    seconds["numba"] = min(from_the_start() for _ in range(30))
    report.times(job, seconds)
    return seconds


@sweep
def relax(u):
    return 0.25 * (u[-1, 0] + u[1, 0] + u[0, 1] + u[0, -1])


@numba.njit
def relax_loop(u):
    quarter = u.dtype.type(0.25)
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = quarter * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + u[i, j - 1])
    return u


def gauss_seidel(report):
    against_numba(report, "Gauss-Seidel, 2048² f32", relax, relax_loop, noise(SIDE, SIDE))
    against_numba(report, "Gauss-Seidel, 300x500 f32", relax, relax_loop, noise(300, 500))
    with jax.enable_x64():
        u = noise(SIDE, SIDE, dtype=np.float64)
        against_numba(report, "Gauss-Seidel, 2048² f64", relax, relax_loop, u)


def kernex_scan(report):
    import kernex

    @jax.jit
    @kernex.kscan(kernel_size=(3, 3), relative=True)
    def scanned(u):
        return 0.25 * (u[-1, 0] + u[1, 0] + u[0, 1] + u[0, -1])

    x = jnp.asarray(noise(SIDE, SIDE))
    harness.assert_agree(relax(x)[1:-1, 1:-1], scanned(x))
    contenders = {"jaxstencil": lambda: relax(x), "kernex": lambda: scanned(x)}
    report.times("Gauss-Seidel, 2048² f32, against `kscan`", harness.race(contenders))


def gauss_seidel_3d(report):
    @sweep
    def ours(u):
        return (u[-1, 0, 0] + u[1, 0, 0] + u[0, -1, 0] + u[0, 1, 0] + u[0, 0, 1] + u[0, 0, -1]) * (
            1 / 6
        )

    @numba.njit
    def loop(u):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    u[i, j, k] = (around + u[i, j, k + 1] + u[i, j, k - 1]) * F32(1 / 6)
        return u

    against_numba(report, "Gauss-Seidel, 160³ f32", ours, loop, noise(160, 160, 160))


def warp(d):
    i, j = d.position
    best = jnp.minimum(jnp.minimum(d[-1, -1], d[-1, 0]), d[0, -1])
    return d[0, 0] + jnp.where((i == 0) & (j == 0), 0, best)


def soft_warp(d):
    i, j = d.position
    best = -jax.nn.logsumexp(-jnp.array([d[-1, -1], d[-1, 0], d[0, -1]]))
    return d[0, 0] + jnp.where((i == 0) & (j == 0), 0, best)


@numba.njit(fastmath=True)
def warp_loop(d):
    for j in range(1, d.shape[1]):
        d[0, j] += d[0, j - 1]
    for i in range(1, d.shape[0]):
        d[i, 0] += d[i - 1, 0]
        for j in range(1, d.shape[1]):
            d[i, j] += min(min(d[i - 1, j - 1], d[i - 1, j]), d[i, j - 1])
    return d


@numba.njit(fastmath=True)
def soft_warp_loop(d):
    for j in range(1, d.shape[1]):
        d[0, j] += d[0, j - 1]
    for i in range(1, d.shape[0]):
        d[i, 0] += d[i - 1, 0]
        for j in range(1, d.shape[1]):
            a, b, c = d[i - 1, j - 1], d[i - 1, j], d[i, j - 1]
            low = min(min(a, b), c)
            d[i, j] += low - math.log(math.exp(low - a) + math.exp(low - b) + math.exp(low - c))
    return d


def time_warping(report):
    cost = noise(SIDE, SIDE)
    for name, kernel, loop in ("", warp, warp_loop), ("soft ", soft_warp, soft_warp_loop):
        ours, x = sweep(kernel, boundary="constant", cval=1e30), jnp.asarray(cost)
        job = f"{name}time warping, 2048² f32"
        against_numba(report, job, ours, loop, cost, 1e-4)
        gradient = jax.jit(jax.grad(lambda x, ours=ours: ours(x)[-1, -1]))
        # Every path leaves the first row, so the alignment has a mass of at least 1 in it.
        assert gradient(x)[0].sum() > 0.9
        contenders = {"forward": lambda f=ours, x=x: f(x), "gradient": lambda f=gradient, x=x: f(x)}
        seconds = harness.race(contenders)
        report.figure(f"{job}: its gradient", seconds["gradient"] / seconds["forward"], "runs")


def many_alignments(report):
    @numba.njit(parallel=True)
    def loop(d):
        for k in numba.prange(len(d)):
            warp_loop(d[k])
        return d

    ours = sweep(warp, boundary="constant", cval=1e30, axes=(1, 2))
    against_numba(report, "time warping, 1000 of 64² f32", ours, loop, noise(1000, 64, 64), 1e-6)


@sweep(boundary="constant")
def diffuse(fields):
    shade, error = fields
    level = shade[0, 0] + error[-1, -1] * (1 / 16) + error[-1, 0] * (5 / 16)
    level = level + error[-1, 1] * (3 / 16) + error[0, -1] * (7 / 16)
    ink = jnp.where(level > 0.5, 1.0, 0.0)
    return ink, level - ink


@numba.njit
def diffuse_loop(shade):
    above, errors = np.zeros(shade.shape[1] + 2, F32), np.zeros(shade.shape[1] + 2, F32)
    for i in range(shade.shape[0]):
        error = F32(0)
        for j in range(shade.shape[1]):
            level = shade[i, j] + above[j] * F32(1 / 16) + above[j + 1] * F32(5 / 16)
            level = level + above[j + 2] * F32(3 / 16) + error * F32(7 / 16)
            shade[i, j] = ink = F32(1) if level > F32(0.5) else F32(0)
            errors[j + 1] = error = level - ink
        above, errors = errors, above
    return shade


def dithering(report):
    ours = jax.jit(lambda shade: diffuse((shade, jnp.zeros_like(shade)))[0])
    against_numba(report, "Floyd-Steinberg, 2048² f32", ours, diffuse_loop, noise(SIDE, SIDE))


JOBS = [gauss_seidel, kernex_scan, gauss_seidel_3d, time_warping, many_alignments, dithering]

if __name__ == "__main__":
    harness.main("sweeps", JOBS, sys.argv[1:])
