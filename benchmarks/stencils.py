"""Single sweeps. Run with `python -m benchmarks.stencils [job ...]`."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np

import jaxstencil
from benchmarks import harness

RULES = ["skip", "keep", "valid", "constant", "edge", "reflect", "symmetric", "wrap"]


def field(*shape):
    return jnp.asarray(np.random.default_rng(0).random(shape, np.float32))


def five_point(a):
    return np.float32(0.2) * (a[0, 0] + a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1])


class Shifted:
    """Gives a kernel slices of a padded array, as one would write it in plain JAX."""

    def __init__(self, array, mode):
        self.padded, self.shape = jnp.pad(array, 1, mode), array.shape

    def __getitem__(self, offsets):
        return self.padded[tuple(slice(1 + k, 1 + k + n) for k, n in zip(offsets, self.shape))]


def boundaries(report):
    add_one = jax.jit(lambda a: a + 1)
    for shape in (4096, 4096), (4099, 4093):
        x = field(*shape)
        expected = five_point(Shifted(x, "edge"))[1:-1, 1:-1]
        for rule in [*RULES, jaxstencil.Dirichlet(1.0), jaxstencil.Neumann(0.5)]:
            sweep = jax.jit(jaxstencil.stencil(five_point, boundary=rule))
            harness.assert_agree(sweep(x) if rule == "valid" else sweep(x)[1:-1, 1:-1], expected)
            contenders = {"jaxstencil": lambda f=sweep, x=x: f(x), "a + 1": lambda x=x: add_one(x)}
            name = rule if isinstance(rule, str) else type(rule).__name__
            job = f"5-point, {shape[0]}x{shape[1]}, {name}"
            report.times(job, harness.race(contenders, seconds=0.6))


def peers(report):
    import kernex
    import numba

    x = field(4096, 4096)
    host = np.asarray(x).copy()
    ours = jax.jit(jaxstencil.stencil(five_point))
    numba_kernel = numba.stencil(five_point)
    with_numba = numba.njit(lambda a: numba_kernel(a), parallel=True)
    with_kernex = jax.jit(
        kernex.kmap(kernel_size=(3, 3), relative=True, padding="same")(five_point)
    )
    sliced = jax.jit(lambda a: five_point(Shifted(a, "constant")))
    harness.assert_agree(ours(x), with_numba(host))
    for other in with_kernex, sliced:
        harness.assert_agree(ours(x)[1:-1, 1:-1], other(x)[1:-1, 1:-1])
    contenders = {
        "jaxstencil": lambda: ours(x),
        "numba": lambda: with_numba(host),
        "padded slices": lambda: sliced(x),
        "kernex": lambda: with_kernex(x),
    }
    report.times("5-point, 4096x4096", harness.race(contenders))


def nonlinear(a):
    gradients = [a[offset] - a[0, 0] for offset in [(-1, 0), (1, 0), (0, -1), (0, 1)]]
    return a[0, 0] + 0.2 * sum(g / (1 + g * g) for g in gradients)


def pullback(report):
    x, cotangent = field(4096, 4096), field(4096, 4096) - 0.5
    for rule in "constant", "edge":
        ours, sliced = (
            jax.jit(lambda x, c, f=f: jax.vjp(f, x)[1](c)[0])
            for f in (
                jaxstencil.stencil(nonlinear, boundary=rule),
                lambda a, rule=rule: nonlinear(Shifted(a, rule)),
            )
        )
        harness.assert_agree(ours(x, cotangent), sliced(x, cotangent))
        contenders = {
            "jaxstencil": lambda f=ours: f(x, cotangent),
            "padded slices": lambda f=sliced: f(x, cotangent),
        }
        job = f"pullback of a nonlinear 5-point, 4096x4096, {rule}"
        report.times(job, harness.race(contenders))
        fields = harness.temporary_bytes(ours, x, cotangent) / x.nbytes
        report.figure(f"{job}: temporary memory", fields, "fields")


def median(report):
    from scipy import ndimage

    x = field(2048, 2048)
    host = np.asarray(x)
    ours = jaxstencil.stencil(lambda a: jnp.median(a[-1:2, -1:2]), boundary="symmetric")
    harness.assert_agree(ours(x), ndimage.median_filter(host, 3), 0)
    contenders = {"jaxstencil": lambda: ours(x), "SciPy": lambda: ndimage.median_filter(host, 3)}
    report.times("3x3 median, 2048x2048", harness.race(contenders))


def large_window(report):
    from scipy import ndimage

    x, weights = field(1024, 1024), field(31, 31)
    ours = jaxstencil.stencil(lambda a, w: jnp.vdot(a[-15:16, -15:16], w), boundary="constant")
    convolve = jax.jit(
        lambda x, w: jax.lax.conv(x[None, None], w[None, None], (1, 1), "SAME")[0, 0]
    )
    correlate = lambda: ndimage.correlate(np.asarray(x), np.asarray(weights), mode="constant")
    harness.assert_agree([ours(x, w=weights), convolve(x, weights)], [correlate()] * 2)
    contenders = {
        "jaxstencil": lambda: ours(x, w=weights),
        "lax.conv": lambda: convolve(x, weights),
        "SciPy": correlate,
    }
    report.times("31x31 weighted sum, 1024x1024", harness.race(contenders))


_FIRST_CALL = """
    import time, numpy as np, {package}
    x = np.ones((4096, 4096), np.float32)
    kernel = {package}.stencil(lambda a: (a[0, 0] + a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1]) / 5)
    start = time.perf_counter()
    np.asarray(kernel(x))
    print(time.perf_counter() - start)
"""


def first_call(report):
    def seconds(package):
        script = textwrap.dedent(_FIRST_CALL).format(package=package)
        return float(subprocess.check_output([sys.executable, "-c", script]))

    best = {name: min(seconds(name) for _ in range(3)) for name in ("jaxstencil", "numba")}
    report.times("first call in a new process, 4096x4096", best)


def eager_call(report):
    x, eager = field(64, 64), jaxstencil.stencil(five_point)
    jitted = jax.jit(eager)
    contenders = {"jaxstencil": lambda: eager(x), "under jit": lambda: jitted(x)}
    report.times("a repeated eager call, 64x64", harness.race(contenders, calls=1000))


JOBS = [boundaries, peers, pullback, median, large_window, first_call, eager_call]

if __name__ == "__main__":
    harness.main("stencils", JOBS, sys.argv[1:])
