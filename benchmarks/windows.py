"""Large windows. Run with `python -m benchmarks.windows [job ...]`."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import scipy.signal

import jaxstencil
from benchmarks import harness
from benchmarks.views import series, with_x64
from jaxstencil import ndimage, rolling, stencil

SIDE = 2048
SIDES = 3, 5, 9, 15, 31, 63, 127, 255
LENGTHS = 9, 31, 101, 501, 1001, 5001


@functools.cache
def photograph(dtype="u1", *, colour=False, side=SIDE):
    """NASA's portrait of Eileen Collins, from scikit-image, repeated so that it keeps its grain."""
    import skimage.data

    picture = np.tile(skimage.data.astronaut(), (side // 512, side // 512, 1))
    return np.ascontiguousarray(picture if colour else picture[..., 1]).astype(dtype)


def opencv():
    import cv2

    cv2.setNumThreads(harness.CORES)
    return cv2


def duel(report, job, ours, host, peers, tolerance=1e-5, inner=..., seconds=1):
    """Every contender takes an array of its own kind, and makes a new one."""
    x = jnp.asarray(host)
    contenders = {name: functools.partial(run, host) for name, run in peers.items()}
    for run in contenders.values():
        harness.assert_agree(ours(x)[inner], np.asarray(run())[inner], tolerance)
    # These do not take turns, since a peer's threads go on spinning during the next call.
    times = harness.race({"jaxstencil": lambda: ours(x)}, seconds=seconds)
    for name, run in contenders.items():
        times |= harness.race({name: run}, seconds=seconds, least_rounds=1)
    report.times(job, times)


def median(size):
    return functools.partial(ndimage.median_filter, size=size, mode="nearest", axes=(0, 1))


def minimum(size):
    half = size // 2
    cells = (slice(-half, half + 1),) * 2
    return stencil(lambda a: a[cells].min(), boundary="edge", dtype=jnp.uint8)


def mean(size):
    half = size // 2
    return stencil(lambda a: a[-half : half + 1, -half : half + 1].mean(), boundary="reflect")


def bilateral(a):
    """As OpenCV has it: a disc, with sigmas of 25 in value and 3 in space."""
    squares = np.add.outer(np.arange(-4, 5) ** 2, np.arange(-4, 5) ** 2)
    disc = squares <= 16
    cells = a[-4:5, -4:5][disc]
    weights = jnp.exp((cells - a[0, 0]) ** 2 * (-0.5 / 25**2) - (squares[disc] / 18).astype("f"))
    return (weights * cells).sum() / weights.sum()


def filters(report):
    cv2 = opencv()
    run = lambda job, ours, host, theirs, *more: duel(
        report, job, ours, host, {"OpenCV": theirs}, *more
    )
    blur = lambda size: lambda x: cv2.medianBlur(x, size)
    run("median 3x3, 2048² RGB uint8", median(3), photograph(colour=True), blur(3), 0)
    run("median 5x5, 2048² f32", median(5), photograph("f"), blur(5), 0)
    run("median 15x15, 2048² uint8", median(15), photograph(), blur(15), 0)
    erode = lambda x: cv2.erode(x, np.ones((31, 31), "u1"))
    run("minimum 31x31, 2048² uint8", minimum(31), photograph(), erode, 0)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (31, 31))
    ours = functools.partial(ndimage.minimum_filter, footprint=disc, mode="constant", cval=255)
    run("minimum of a disc of 31, 2048² uint8", ours, photograph(), lambda x: cv2.erode(x, disc), 0)
    run("mean 31x31, 2048² f32", mean(31), photograph("f"), lambda x: cv2.blur(x, (31, 31)))
    run(
        "Gaussian of sigma 2, 2048² RGB f32",
        functools.partial(ndimage.gaussian_filter, sigma=2, mode="mirror", axes=(0, 1)),
        photograph("f", colour=True),
        lambda x: cv2.GaussianBlur(x, (17, 17), 2),
    )
    theirs = lambda x: cv2.bilateralFilter(x, 9, 25, 3)
    run(
        "bilateral 9x9, 2048² f32",
        stencil(bilateral, boundary="reflect"),
        photograph("f"),
        theirs,
        1e-3,
    )


def colours(report):
    cases = {
        "median 3x3, uint8": ("u1", lambda x, axes: ndimage.median_filter(x, 3, axes=axes)),
        "minimum 31x31, uint8": ("u1", lambda x, axes: ndimage.minimum_filter(x, 31, axes=axes)),
        "Gaussian, f32": ("f", lambda x, axes: ndimage.gaussian_filter(x, 2, axes=axes)),
    }
    for name, (dtype, run) in cases.items():
        mixed = jnp.asarray(photograph(dtype, colour=True))
        planes = jnp.moveaxis(mixed, -1, 0)
        harness.assert_agree(jnp.moveaxis(run(mixed, (0, 1)), -1, 0), run(planes, (1, 2)))
        contenders = {
            "jaxstencil": functools.partial(run, mixed, (0, 1)),
            "in planes": functools.partial(run, planes, (1, 2)),
        }
        report.times(f"interleaved RGB, {name}", harness.race(contenders, seconds=1))


def smoothed(at):
    return (at(-1) + 2 * at(0) + at(1)) * (1 / 12)


def slopes(a):
    return smoothed(lambda k: a[k, 1] - a[k, -1]), smoothed(lambda k: a[1, k] - a[-1, k])


def response(x, y):
    x, y = x[-1:2, -1:2], y[-1:2, -1:2]
    xx, yy, xy = (x * x).sum(), (y * y).sum(), (x * y).sum()
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@jaxstencil.fuse
def corners(image):
    return stencil(response, boundary="edge")(*stencil(slopes, boundary="edge")(image))


def halide_corners(rows):
    """Strips in parallel, with the slopes kept in a sliding window of rows."""
    import halide as hl

    image, x, y, strip = hl.ImageParam(hl.Float(32), 2), *map(hl.Var, "xys")
    a, across, down, out = hl.Func(), hl.Func(), hl.Func(), hl.Func()
    a[x, y] = hl.BoundaryConditions.repeat_edge(image)[x, y]
    line = lambda f: (f(-1) + 2 * f(0) + f(1)) * hl.f32(1 / 12)
    across[x, y] = line(lambda k: a[x + 1, y + k] - a[x - 1, y + k])
    down[x, y] = line(lambda k: a[x + k, y + 1] - a[x + k, y - 1])
    near = [(x + i, y + j) for j in (-1, 0, 1) for i in (-1, 0, 1)]
    pairs = (across, across), (down, down), (across, down)
    xx, yy, xy = (sum(f[at] * g[at] for at in near) for f, g in pairs)
    out[x, y] = xx * yy - xy * xy - hl.f32(0.04) * (xx + yy) * (xx + yy)
    lanes = hl.get_host_target().natural_vector_size(hl.Float(32))
    out.split(y, strip, y, rows).parallel(strip).vectorize(x, lanes)
    for stage in a, across, down:
        stage.store_at(out, strip).compute_at(out, y).vectorize(x, lanes)
    across.compute_with(down, x)
    compiled = out.compile_to_callable([image])

    def run(host):
        result = np.empty_like(host)
        compiled(host, result)
        return result

    return run


def harris(report):
    host = photograph("f") / 255
    schedules = {rows: halide_corners(rows) for rows in (16, 32, 64, 128, 256)}
    tried = harness.race({n: functools.partial(run, host) for n, run in schedules.items()})
    peers = {"Halide": schedules[min(tried, key=tried.get)]}
    duel(report, "Harris corners, 2048² f32", corners, host, peers, 1e-4, np.s_[2:-2, 2:-2])


def scipys(report):
    rng = np.random.default_rng(0)
    dense, line = rng.random((5, 5)), rng.random(15)
    calls = {
        **dict.fromkeys(["correlate", "convolve"], (dense,)),
        **dict.fromkeys(["correlate1d", "convolve1d"], (line,)),
        **dict.fromkeys(["gaussian_filter", "gaussian_filter1d"], (2,)),
        **{f"{x}_filter{d}": (15,) for x in ("uniform", "minimum", "maximum") for d in ("", "1d")},
        **dict.fromkeys(["grey_erosion", "grey_dilation"], (15,)),
        "median_filter": (5,),
        "percentile_filter": (20, 7),
        "rank_filter": (30, 11),
        **dict.fromkeys(["sobel", "prewitt", "laplace"], ()),
    }
    for name, arguments in calls.items():
        functions = getattr(ndimage, name), getattr(scipy.ndimage, name)
        ours, theirs = (lambda x, f=f, more=arguments: f(x, *more) for f in functions)
        shown = ", ".join("x".join(map(str, np.shape(x))) or str(x) for x in arguments)
        job = f"{name}({shown}), 2048² f32"
        duel(report, job, ours, photograph("f"), {"SciPy": theirs}, seconds=0.3)
    ours = lambda x: ndimage.generic_filter(x, jnp.ptp, 5)
    peers = {"SciPy": lambda x: scipy.ndimage.generic_filter(x, np.ptp, 5)}
    duel(report, "generic_filter(ptp, 5), 512² f32", ours, photograph("f", side=512), peers)


@with_x64
def signals(report):
    import bottleneck
    import pandas
    import polars

    host = series(1_000_000)
    for n in LENGTHS:
        peers = {
            "bottleneck": functools.partial(bottleneck.move_median, window=n),
            "polars": lambda x, n=n: polars.Series(x).rolling_median(n).to_numpy(),
        }
        ours = functools.partial(rolling.median, window=n)
        duel(report, f"rolling.median, 1M f64, window {n:,}", ours, host, peers, 0, seconds=0.5)
    other = np.roll(host, 1) + host
    ours = functools.partial(rolling.corr, y=jnp.asarray(other), window=100)
    peers = {"pandas": lambda x: pandas.Series(x).rolling(100).corr(pandas.Series(other))}
    duel(report, "rolling.corr, 1M f64, window 100", ours, host, peers, 1e-8)
    taps = scipy.signal.firwin(513, 0.1)
    peers = {"SciPy": functools.partial(scipy.signal.lfilter, taps, 1)}
    ours = functools.partial(jaxstencil.signal.lfilter, taps, 1)
    duel(report, "lfilter, 513 taps, 1M f64", ours, host, peers, 1e-12)


def sizes(report):
    cv2 = opencv()
    for n in SIDES:
        jobs = {
            "minimum": (minimum(n), "u1", lambda x, n=n: cv2.erode(x, np.ones((n, n), "u1"))),
            "mean": (mean(n), "f", lambda x, n=n: cv2.blur(x, (n, n))),
            "median": (median(n), "u1", lambda x, n=n: cv2.medianBlur(x, n)),
        }
        for name, (ours, dtype, theirs) in jobs.items():
            peers = {"OpenCV": theirs}
            duel(report, f"curve: {name}, {n}", ours, photograph(dtype), peers, seconds=0.3)


def gradients(report):
    x = jnp.asarray(photograph("f", side=1024) + np.random.default_rng(0).random((1024,) * 2, "f"))
    for name in "mean", "min", "var", "median":
        for n in 15, 127:
            cells = (slice(-(n // 2), n // 2 + 1),) * 2
            filtered = stencil(lambda a, f=name, at=cells: getattr(jnp, f)(a[at]), boundary="edge")
            gradient = jax.jit(jax.grad(lambda x, f=filtered: (f(x) ** 2).sum()))
            seconds = harness.race({"ours": functools.partial(gradient, x)}, seconds=0.3)["ours"]
            report.figure(f"gradient of a {n}x{n} {name}, 1024² f32", 1e3 * seconds, "ms")


def non_local_means(a):
    def weight(i, j):
        near = jnp.arange(-3, 4)
        return jnp.exp(-((a[i + near[:, None], j + near] - a[-3:4, -3:4]) ** 2).mean() / 100)

    far = jnp.arange(-10, 11)
    weights = jax.vmap(jax.vmap(weight, (None, 0)), (0, None))(far, far)
    return (weights * a[-10:11, -10:11]).sum() / weights.sum()


def first_calls(report):
    x = jnp.asarray(photograph("f", side=512))
    mean(3)(x)
    kernels = {
        "a 128x128 sum": lambda a: a[-64:64, -64:64].sum(),
        "a 1001x1001 variance": lambda a: a[-500:501, -500:501].var(),
        "a 101x101 median": lambda a: jnp.median(a[-50:51, -50:51]),
        "a 101x101 count of greater cells": lambda a: (a[-50:51, -50:51] > a[0, 0]).sum(),
        "non-local means, 21x21 patches of 7x7": non_local_means,
    }
    for name, kernel in kernels.items():
        start = time.perf_counter()
        jax.block_until_ready(stencil(kernel, boundary="reflect")(x))
        report.figure(f"first call of {name}, 512² f32", time.perf_counter() - start, "s")


JOBS = [filters, colours, harris, scipys, signals, sizes, gradients, first_calls]

if __name__ == "__main__":
    harness.main("windows", JOBS, sys.argv[1:])
