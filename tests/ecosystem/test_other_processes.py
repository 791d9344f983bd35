"""Functions, exported programs and compiled programs, used by a process that did not make them."""

import concurrent.futures
import functools
import json
import multiprocessing
import pathlib
import pickle
import subprocess
import sys

import cloudpickle
import dask.array as da
import jax
import numpy as np
import pytest

import jaxstencil
from tests.ecosystem.primitives import EXPECTED, USES, X, shifted, squares_gradient

ROOT = pathlib.Path(__file__).parents[2]


@jaxstencil.stencil(boundary=jaxstencil.Dirichlet(1.0), backend="llvm")
def following(a):
    return a[0, 1]


@jaxstencil.fuse
def pair_sums(x):
    return jaxstencil.sliding_window_view(x, 2, -1).sum(-1)


@jaxstencil.masked
def halved(x):
    return jax.lax.while_loop(lambda x: x.max() > 0.5, lambda x: x / 2, x)


def call_pickled(data):
    return np.asarray(pickle.loads(data)(X))


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def worker():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (following, np.c_[X[:, 1:], 2 - X[:, -1]]),
        (pair_sums, X[:, 1:] + X[:, :-1]),
        (halved, X / 4),
    ],
    ids=["stencil", "fuse", "masked"],
)
def test_decorated_functions_reach_a_worker_by_name(worker, fun, expected):
    assert pickle.loads(pickle.dumps(fun)) is fun
    np.testing.assert_allclose(worker.submit(fun, X).result(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jaxstencil.fuse, jaxstencil.masked], ids=lambda f: f.__name__
)
def test_closures_reach_a_worker_by_value_after_use(worker, wrap):
    scale = jax.numpy.float32(3)
    fun = wrap(jaxstencil.stencil(lambda a: scale * a[0, 1], boundary="constant", cval=scale))
    jax.eval_shape(fun, X)
    got = worker.submit(call_pickled, cloudpickle.dumps(fun)).result()
    np.testing.assert_allclose(got, 3 * np.c_[X[:, 1:], np.full(4, 3)], rtol=1e-6)


@pytest.mark.parametrize("boundary", ["skip", "reflect", "wrap"])
def test_dask_chunks_in_a_worker_match_the_whole(worker, boundary):
    fun = jaxstencil.stencil(lambda a: a[0, -2] - a[0, 1], boundary=boundary)
    depth = {axis: max(-low, high) for axis, (low, high) in enumerate(fun.halo(X))}
    edges = "periodic" if boundary == "wrap" else "none"
    chunks = da.from_array(X, (4, 12)).map_overlap(
        lambda block: np.asarray(fun(block)), depth, edges, meta=X[:0, :0]
    )
    np.testing.assert_array_equal(chunks.compute(scheduler="processes", pool=worker), fun(X))


WITHOUT_JAXSTENCIL = """
import pathlib, sys
sys.modules["jaxstencil"] = sys.modules["llvmlite"] = None
import jax, numpy

folder = pathlib.Path(sys.argv[1])
x, call = numpy.load(folder / "x.npy"), jax.export.deserialize((folder / "all").read_bytes()).call
values, pull = jax.vjp(call, x)
numpy.savez(folder / "results.npz", gradient=pull(values)[0], **values)
"""


def test_an_export_and_its_gradient_run_without_the_package(tmp_path):
    everything = jax.jit(lambda x: {name: use(x, "auto") for name, use in USES.items()})
    exported = jax.export.export(everything, platforms=["cpu", "cuda"])(X)
    (tmp_path / "all").write_bytes(exported.serialize(vjp_order=1))
    np.save(tmp_path / "x.npy", X)
    run_python(WITHOUT_JAXSTENCIL, tmp_path)
    with np.load(tmp_path / "results.npz") as results:
        for name, expected in EXPECTED.items():
            np.testing.assert_allclose(results[name], expected, rtol=1e-6, err_msg=name)
        np.testing.assert_allclose(results["gradient"], squares_gradient(), rtol=1e-5)


def test_native_code_refuses_to_be_exported():
    with pytest.raises(ValueError, match=r"export.*backend='auto' or backend='xla'"):
        jax.export.export(jax.jit(functools.partial(shifted, backend="llvm")))(X)


CACHED = """
import functools, json, sys
import jax, numpy
from tests.ecosystem.primitives import EXPECTED, USES, X, shifted

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, hits = [], {}
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def check(name, use, expected):
    lowered = jax.jit(lambda x: use(x, "llvm")).lower(X)
    assert "custom_call @jaxstencil_" in lowered.as_text(), name
    events.clear()
    numpy.testing.assert_allclose(lowered.compile()(X), expected, rtol=1e-6, err_msg=name)
    hits[name] = "/jax/compilation_cache/cache_hits" in events

names = list(USES)
if sys.argv[2] == "again":
    # Only the native code tells this program from the one that is in the cache.
    check("another kernel", functools.partial(shifted, by=-1), numpy.roll(X, 1, 1))
    names.reverse()
for name in names:
    check(name, USES[name], EXPECTED[name])
print(json.dumps(hits))
"""


def test_a_second_process_finds_native_programs_in_the_persistent_cache(tmp_path):
    assert json.loads(run_python(CACHED, tmp_path, "first")) == dict.fromkeys(USES, False)
    hits = json.loads(run_python(CACHED, tmp_path, "again"))
    assert hits == {"another kernel": False, **dict.fromkeys(USES, True)}
