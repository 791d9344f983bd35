"""Rolling statistics, windows and views. Run with `python -m benchmarks.views [job ...]`."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from benchmarks import harness

LENGTH, WINDOW = 4_000_000, 1024
STATISTICS = "max", "std", "mean"


def with_x64(job):
    @functools.wraps(job)
    def wide(report):
        with jax.enable_x64():
            job(report)

    return wide


def series(length=LENGTH):
    return np.random.default_rng(0).random(length)


@with_x64
def rolling(report):
    import bottleneck
    import numbagg
    import pandas

    host = series()
    x, frame = jnp.asarray(host), pandas.Series(host).rolling(WINDOW)
    for name in STATISTICS:
        # numbagg has no other divisor, and no rolling maximum.
        ddof = {"ddof": 1} if name == "std" else {}
        ours, theirs = getattr(jaxstencil.rolling, name), getattr(bottleneck, f"move_{name}")
        contenders = {
            "jaxstencil": functools.partial(ours, x, WINDOW, **ddof),
            "bottleneck": functools.partial(theirs, host, WINDOW, **ddof),
            "pandas": lambda name=name: getattr(frame, name)().to_numpy(),
        }
        for run in contenders.values():
            harness.assert_agree(contenders["jaxstencil"](), run(), 1e-8)
        seconds = harness.race(contenders, seconds=1)
        # numbagg goes apart, since its threads go on spinning during whichever call comes next.
        if other := getattr(numbagg, f"move_{name}", None):
            run = functools.partial(other, host, window=WINDOW)
            harness.assert_agree(contenders["jaxstencil"](), run(), 1e-8)
            seconds |= harness.race({"numbagg": run}, seconds=0.5)
        report.times(f"rolling.{name}, 4M f64, window 1,024", seconds)


@with_x64
def memory(report):
    x = jnp.asarray(series())
    for name in STATISTICS:
        func = getattr(jnp, name)
        ways = {
            "moving_window": lambda x, f=func: jaxstencil.moving_window(x, WINDOW, f),
            "fuse": jaxstencil.fuse(
                lambda x, f=func: f(jaxstencil.sliding_window_view(x, WINDOW), axis=-1)
            ),
        }
        expected = getattr(jaxstencil.rolling, name)(x, WINDOW)[WINDOW - 1 :]
        for way, fun in ways.items():
            compiled = jax.jit(fun).lower(x).compile()
            harness.assert_agree(compiled(x), expected, 1e-10)
            job, used = f"{way} {name}, 4M f64, window 1,024", compiled.memory_analysis()
            report.figure(f"{job}, temporary memory", used.temp_size_in_bytes / x.nbytes, "inputs")
            seconds = harness.race({"jaxstencil": functools.partial(compiled, x)}, seconds=0.2)
            report.figure(f"{job}, time", 1e3 * seconds["jaxstencil"], "ms")


@with_x64
def weighted_sum(report):
    x, weights = jnp.asarray(series(1_000_000)), jnp.asarray(series(64))
    ours = jax.jit(lambda x, w: jaxstencil.moving_window(x, 64, lambda window: window @ w))

    @jax.jit
    def sliced(x, w):
        return jax.vmap(lambda i: lax.dynamic_slice(x, [i], [64]) @ w)(jnp.arange(len(x) - 63))

    harness.assert_agree(ours(x, weights), sliced(x, weights), 1e-12)
    # These do not take turns, since XLA frees the peer's windows during whichever call comes next.
    seconds = harness.race({"jaxstencil": lambda: ours(x, weights)}, seconds=0.5)
    seconds |= harness.race({"vmap of dynamic_slice": lambda: sliced(x, weights)}, seconds=1)
    report.times("weighted sum, 1M f64, window 64", seconds)


@with_x64
def diagonals(report):
    count, where = 1_000_000, ((1_000_000, 4), (16, 5))
    for dtype in np.float32, np.float64:
        host, values = (
            np.zeros((count, 4, 4), dtype),
            series(4 * count).reshape(-1, 4).astype(dtype),
        )
        view = np.lib.stride_tricks.as_strided(host, where[0], np.multiply(where[1], host.itemsize))
        for kind, new in ("array", values), ("scalar", dtype(1)):
            ours = in_place(lambda x, new: jaxstencil.strided_set(x, new, *where), host, new)
            indexed = in_place(
                lambda x, new: x.at[:, np.arange(4), np.arange(4)].set(new), host, new
            )
            write = functools.partial(view.__setitem__, ..., new)
            write()
            harness.assert_agree((ours().copy(), indexed().copy()), (host, host), 0)
            contenders = {"jaxstencil": ours, "NumPy": write, ".at[].set": indexed}
            job = f"diagonals of 1M 4x4 {np.dtype(dtype)}, donated, {kind}"
            report.times(job, harness.race(contenders, seconds=0.5))


def in_place(update, start, new):
    state, new = [jnp.zeros_like(start)], jnp.asarray(new)
    donating = jax.jit(update, donate_argnums=0)

    def run():
        state[0] = donating(state[0], new)
        return state[0]

    return run


def chains(report):
    x = jnp.asarray(series(4096 * 4096).reshape(4096, 4096), np.float32)
    five_point = lambda a: 0.2 * (a[0, 0] + a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1])
    blur = jaxstencil.stencil(five_point, boundary="edge")
    slopes = jaxstencil.stencil(lambda a: (a[1, 0] - a[-1, 0], a[0, 1] - a[0, -1]), boundary="edge")

    def edges(x):
        down, across = slopes(blur(x))
        return jnp.sqrt(down**2 + across**2)

    for name, fun in ("blur twice", lambda x: blur(blur(x))), ("blur, slopes, norm", edges):
        ours, apart = jaxstencil.fuse(fun), jax.jit(fun)
        harness.assert_agree(ours(x), apart(x))
        seconds = harness.race({"jaxstencil": functools.partial(ours, x)}, seconds=0.5)
        seconds |= harness.race({"without fuse": functools.partial(apart, x)}, seconds=0.5)
        report.times(f"fuse: {name}, 4096x4096 f32", seconds)


JOBS = [rolling, memory, weighted_sum, diagonals, chains]

if __name__ == "__main__":
    harness.main("views", JOBS, sys.argv[1:])
