"""Programs that each need a process of their own. They print what the tests check.

At full size: `python -m tests.robustness.scenarios calls 10000`, and `... kernels 1000`.
Several share one process if `then` joins them.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import itertools
import json
import mmap
import os
import pathlib
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxstencil
from jaxstencil.lowering.llvm import compiler, native


def usage():
    """Linux allows a process 65,530 mappings by default, so they count as well as bytes."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return {
        "arrays": len(jax.live_arrays()),
        "bytes": int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "mappings": len(pathlib.Path("/proc/self/maps").read_text().splitlines()),
    }


def growth(work, count, warm=8):
    """For each call of `work`: what is held at the end, and what outlasts JAX's caches."""
    for i in range(warm):
        work(i)
    before = usage()
    for i in range(warm, warm + count):
        work(i)
    each = lambda: {name: (value - before[name]) / count for name, value in usage().items()}
    held = each()
    jax.clear_caches()
    return {"held": held, "for ever": each()}


def every_primitive(shape):
    """A function that calls each primitive eagerly, on an array full of `k`, and checks it."""
    shift = jaxstencil.stencil(lambda a: a[1, 0] + 1, boundary="wrap", backend="llvm")
    add_up = lambda total, x: (total + x, total + x)
    count_to = lambda limit: jaxstencil.masked_while(
        lambda n: n < limit, lambda n: n + 1, 0.0, backend="llvm"
    )
    count_each = jax.jit(jax.vmap(jax.vmap(count_to)))

    def call(k):
        x, (rows, columns) = np.full(shape, k, np.float32), shape
        ring = jaxstencil.ring_insert(jaxstencil.Ring.empty(2, x), x, backend="llvm")
        for found, expected in [
            (shift(x), k + 1),
            (jaxstencil.iterate(shift, x, 3), k + 3),
            (jaxstencil.as_strided(x, (rows * columns - 1, 2), (1, 1), backend="llvm"), k),
            (ring[0], k),
            (count_each(x), k),
            (jaxstencil.scan_along_axis(add_up, 0.0, x, backend="llvm")[0], k * columns),
        ]:
            assert (np.asarray(found) == expected).all()

    return call


def calls(count):
    call = every_primitive((32, 64))
    return growth(lambda i: call(i % 7), int(count), warm=50)


def kernels(count):
    x = jnp.ones((16, 40))

    def work(i):
        weights = jnp.full(3, i)
        kernel = lambda a: a[0, -1:2] @ weights + a[1, 0] * (i + 0.5)
        ours = jaxstencil.stencil(kernel, boundary="edge", backend="llvm")
        assert np.asarray(ours(x))[0, 0] == 4 * i + 0.5

    return growth(work, int(count))


def modules(count):
    """The compiler alone, on the least code that XLA accepts."""

    def work(i):
        return native.call(lambda task: None, [], [np.zeros(1, "f")], tasks=1, scratch_bytes=i)

    return growth(lambda i: jax.eval_shape(lambda: work(i)), int(count))


def threads(count, rounds):
    """Every thread traces, compiles and runs at once, on arrays that make several tasks."""
    call, start = every_primitive((600, 500)), threading.Barrier(int(count))

    def work(k):
        start.wait()
        for i in range(int(rounds)):
            call((k + i) % 7)

    with concurrent.futures.ThreadPoolExecutor(int(count)) as pool:
        return len(list(pool.map(work, range(int(count)))))


@functools.cache
def long_loop(name):
    """`start(seconds)` gives a count of steps, and an array that will hold it after that long."""
    if name == "iterate":
        step = jaxstencil.stencil(lambda a: a[1, 0] + 1, boundary="wrap")
        loop = lambda x, n: jaxstencil.iterate(step, x, n)
    else:
        lane = lambda x, n: jaxstencil.masked_while(lambda x: x < n, lambda x: x + 1, x)
        loop = jax.vmap(jax.vmap(lane, (0, None)), (0, None))
    x = jnp.zeros((512, 512))
    compiled = jax.jit(loop).lower(x, 1).compile()
    assert "jaxstencil_" in compiled.as_text()

    began = time.process_time(), time.monotonic()
    compiled(x, 1000).block_until_ready()
    rate = 1000 / min(time.process_time() - began[0], time.monotonic() - began[1])
    return lambda seconds: (steps := int(rate * seconds), compiled(x, steps))


def interrupted(*names):
    """For each loop: whether Ctrl-C came through while it ran, and whether it then ended well."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    for name in names:
        steps, result = long_loop(name)(0.8)
        try:
            print("waiting", flush=True)
            result.block_until_ready()
            time.sleep(600)
        except KeyboardInterrupt:
            found.append([not result.is_ready(), bool((np.asarray(result) == steps).all())])
    return found


def interrupted_compiling():
    """Interrupts the compiler at each of its calls and returns in turn, and then calls again.

    A timer would land in JAX too, whose own caches do not all survive an interrupt.
    """
    x = jnp.ones((16, 40))
    for i in itertools.count():
        ours = jaxstencil.stencil(lambda a, i=i: a[1, 0] + i, boundary="edge", backend="llvm")
        events = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt_at(i, events))
            ours(x)
        sys.setprofile(None)
        assert (np.asarray(ours(x)) == i + 1).all()
        if next(events) <= i:
            return i


def interrupt_at(count, events):
    def hook(frame, event, _):
        is_compilers = frame.f_back and frame.f_back.f_globals is vars(compiler)
        if is_compilers and event in ("call", "return") and next(events) == count:
            raise KeyboardInterrupt

    return hook


def leaving(*names):
    """Returns while loops run."""
    starts = [long_loop(name) for name in names]
    results = [start(0.3)[1] for start in starts]
    return [result.is_ready() for result in results]


def on_one_core(*arguments):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return threads(*arguments)


if __name__ == "__main__":
    for name, *arguments in map(str.split, " ".join(sys.argv[1:]).split(" then ")):
        print(json.dumps(globals()[name](*arguments)), flush=True)
