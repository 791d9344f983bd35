"""Recurrences and filters. Run with `python -m benchmarks.recurrences [job ...]`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import lax

import jaxstencil
from benchmarks import harness
from jaxstencil import signal

CUBE = 512, 512, 128
ALPHA = 0.01


def in_double_precision(job):
    @functools.wraps(job)
    def run(report):
        with jax.enable_x64():
            job(report)

    return run


def noise(*shape, dtype=np.float64):
    return jnp.asarray(np.random.default_rng(0).random(shape, dtype) - 0.5)


def scanned_ema(x, alpha, axis):
    step = lambda state, x: (state + alpha * (x - state),) * 2
    x = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(lax.scan(step, jnp.zeros_like(x[0]), x)[1], 0, axis)


def ema_gufunc():
    import numba

    @numba.guvectorize("f8[:], f8, f8, f8[:], f8[:]", "(n),(),()->(n),()", target="parallel")
    def ema(x, alpha, state, y, final):
        for i in range(len(x)):
            state += alpha * (x[i] - state)
            y[i] = state
        final[0] = state

    return lambda x, axis: ema(x, ALPHA, 0.0, axis=axis)


@in_double_precision
def ema(report):
    x, gufunc = noise(*CUBE), ema_gufunc()
    host, add_one = np.array(x), jax.jit(lambda a: a + 1)
    scanned = jax.jit(scanned_ema, static_argnums=2)
    ours = {}
    for axis, name in (2, "last"), (1, "middle"), (0, "first"):
        contenders = {
            "jaxstencil": lambda axis=axis: signal.ema(x, ALPHA, axis=axis),
            "guvectorize": lambda axis=axis: gufunc(host, axis),
            "lax.scan": lambda axis=axis: scanned(x, ALPHA, axis),
            "a + 1": lambda: add_one(x),
        }
        y, state = contenders["jaxstencil"]()
        expected = [y[::31], state[::31]]
        harness.assert_agree(expected, [each[::31] for each in gufunc(host, axis)], 1e-12)
        harness.assert_agree(expected[0], scanned(x, ALPHA, axis)[::31], 1e-12)
        del y
        seconds = harness.race(contenders)
        report.times(f"EMA, 512x512x128 f64, {name} axis", seconds)
        ours[axis] = seconds["jaxstencil"]
    ratio = max(ours.values()) / min(ours.values())
    report.figure("EMA, 512x512x128 f64: slowest axis over fastest", ratio, "times")


@in_double_precision
def ema_gradient(report):
    x = noise(*CUBE)
    cotangent = x + 1
    forward = lambda x, alpha: signal.ema(x, alpha)[0]
    scanned = jax.jit(jax.grad(lambda x, alpha, w: jnp.vdot(scanned_ema(x, alpha, -1), w), (0, 1)))
    of_loss = jax.jit(jax.grad(lambda x, alpha, w: jnp.vdot(forward(x, alpha), w), (0, 1)))
    samples = [(dx[::31], da) for dx, da in (f(x, ALPHA, cotangent) for f in (scanned, of_loss))]
    harness.assert_agree(*samples, 1e-9)
    contenders = {
        "jaxstencil": lambda: of_loss(x, ALPHA, cotangent),
        "the forward pass": lambda: forward(x, ALPHA),
    }
    seconds = harness.race(contenders)
    # Raced apart, since the gigabytes that it frees slow down whatever runs next.
    seconds |= harness.race({"lax.scan": lambda: scanned(x, ALPHA, cotangent)}, seconds=0)
    job = "gradient of the EMA in x and alpha, 512x512x128 f64"
    report.times(job, seconds)
    report.figure(f"{job}: cost", seconds["jaxstencil"] / seconds["the forward pass"], "passes")


@in_double_precision
def sosfilt(report):
    for dtype, name, tolerance in (np.float64, "f64", 1e-12), (np.float32, "f32", 1e-4):
        sos = scipy.signal.butter(8, 0.2, output="sos").astype(dtype)
        x = noise(256, 100_000, dtype=dtype)
        host = np.array(x)
        contenders = {
            "jaxstencil": lambda sos=sos, x=x: signal.sosfilt(sos, x),
            "SciPy": lambda sos=sos, host=host: scipy.signal.sosfilt(sos, host),
        }
        harness.assert_agree(*(run()[::15] for run in contenders.values()), tolerance)
        report.times(f"sosfilt, 4 sections, 256x100,000 {name}", harness.race(contenders))


@in_double_precision
def lfilter(report):
    (b, a), x = scipy.signal.butter(4, 0.2), noise(10_000_000)
    host = np.array(x)
    contenders = {
        "jaxstencil": lambda: signal.lfilter(b, a, x),
        "SciPy": lambda: scipy.signal.lfilter(b, a, host),
    }
    harness.assert_agree(*(run() for run in contenders.values()), 1e-12)
    report.times("lfilter, order 4, one channel of 10M f64", harness.race(contenders))


def kalman_step(state, z):
    move = np.array([[1, 1], [0, 1]], np.float32)
    mean, cov = move @ state[0], move @ state[1] @ move.T + 0.01 * jnp.eye(2)
    gain = cov[:, 0] / (cov[0, 0] + 1)
    mean = mean + gain * (z - mean[0])
    return (mean, cov - jnp.outer(gain, cov[0])), mean[0]


def kalman(report):
    z, start = noise(1024, 4096, dtype=np.float32), (jnp.zeros(2), jnp.eye(2))
    scanned = jax.jit(jax.vmap(lambda z: lax.scan(kalman_step, start, z)))
    contenders = {
        "jaxstencil": lambda: jaxstencil.scan_along_axis(kalman_step, start, z),
        "lax.scan": lambda: scanned(z),
    }
    harness.assert_agree(*(run() for run in contenders.values()), 1e-4)
    report.times("Kalman filter, 2 states, 1024x4096 f32", harness.race(contenders))


@in_double_precision
def small_chunk(report):
    sos = scipy.signal.butter(8, 0.2, output="sos")
    for name, shape in ("256", (256,)), ("8x512", (8, 512)):
        x, zi = np.array(noise(*shape)), np.zeros((4, *shape[:-1], 2))
        for state, options in ("", {}), (", with its state", {"zi": zi}):
            contenders = {
                "jaxstencil": functools.partial(signal.sosfilt, sos, x, **options),
                "SciPy": functools.partial(scipy.signal.sosfilt, sos, x, **options),
            }
            harness.assert_agree(*(run() for run in contenders.values()), 1e-12)
            job = f"an eager sosfilt on a NumPy chunk{state}, 4 sections, {name} f64"
            report.times(job, harness.race(contenders, seconds=1, calls=200))


def comb_by_index(state, x):
    line, place = state
    y = x + 0.7 * line[place]
    return (line.at[place].set(y), (place + 1) % len(line)), y


def comb_by_shift(line, x):
    y = x + 0.7 * line[-1]
    return jnp.concatenate([y[None], line[:-1]]), y


def comb(report):
    line = jnp.zeros(1500)
    forms = ("an index", comb_by_index, (line, 0), (1, 0)), ("a shift", comb_by_shift, line, 1)
    for name, step, start, ranks in forms:
        for shape in (48_000,), (64, 48_000):
            x, scanned = noise(*shape, dtype=np.float32), functools.partial(lax.scan, step, start)
            options = {"state_ndim": ranks}
            contenders = {
                "jaxstencil": functools.partial(
                    jaxstencil.scan_along_axis, step, start, x, **options
                ),
                "lax.scan": functools.partial(
                    jax.jit(jax.vmap(scanned) if x.ndim > 1 else scanned), x
                ),
            }
            first = harness.timed(contenders["jaxstencil"])
            harness.assert_agree(*(run() for run in contenders.values()))
            job = (
                f"comb filter by {name}, a line of 1,500, {'x'.join(map('{:,}'.format, shape))} f32"
            )
            report.times(job, harness.race(contenders, seconds=1))
            if x.ndim == 1:
                report.figure(f"{job}: the first call", first, "s")


@in_double_precision
def ewm(report):
    import pandas as pd
    import polars as pl

    for shape in (1_000_000,), (64, 100_000):
        host = np.where(np.random.default_rng(1).random(shape) < 0.1, np.nan, noise(*shape))
        x, frame = jnp.asarray(host), pd.DataFrame(host.T)
        columns = pl.DataFrame(list(np.atleast_2d(host))).fill_nan(None)
        contenders = {
            "jaxstencil": lambda x=x: signal.ewm(x, 0.05)[0],
            "pandas": lambda frame=frame: frame.ewm(alpha=0.05).mean(),
            "polars": lambda columns=columns: columns.select(pl.all().ewm_mean(alpha=0.05)),
        }
        ours, *others = (np.atleast_2d(run()) for run in contenders.values())
        # polars leaves a gap empty, where pandas repeats the last mean.
        is_given = np.atleast_2d(~np.isnan(host))
        harness.assert_agree([ours, ours[is_given]], [others[0].T, others[1].T[is_given]], 1e-12)
        job = f"ewm with 10% gaps, {'x'.join(map('{:,}'.format, shape))} f64"
        report.times(job, harness.race(contenders))


JOBS = [ema, ema_gradient, ewm, sosfilt, lfilter, kalman, comb, small_chunk]

if __name__ == "__main__":
    harness.main("recurrences", JOBS, sys.argv[1:])
