"""Generated code at each vector width, on arrays that end where an inaccessible page begins."""

import ctypes
import functools
import math
import mmap
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxstencil import Neumann, fuse, iterate, scan_along_axis, stencil, sweep
from jaxstencil.lowering.llvm import compiler, host, native
from jaxstencil.primitives import priority_tree, ring_read
from tests import reference
from tests.programs import test_idioms
from tests.programs.compiled import assert_close
from tests.reference import noise
from tests.stepping.programs import Program, random_schedule


def guarded(values, side):
    """A copy that lies against a page which cannot be read or written, below it or above."""
    values, page = np.asarray(values), mmap.PAGESIZE
    inner = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in 0, page + inner:
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "below" else page + inner - values.nbytes
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def call_on_guarded_arrays(
    emit_task, operands, results, *, tasks, scratch_bytes=0, aliases=(), **_
):
    """Stands in for `native.call`, since XLA would move the arrays to memory of its own."""
    task = native.define_task(emit_task, operands, results, tasks)
    task.linkage = "external"
    name = f"guarded_{id(task)}_{hash(str(task.module))}"
    address = compiler.load(str(task.module), host.target(), task.name, name)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)

    def run(*arrays):
        for side in "below", "above":
            unwritten = [np.full(x.shape, 77, x.dtype) for x in results]
            for operand, result in dict(aliases).items():
                unwritten[result] = arrays[operand]
            buffers = [guarded(x, side) for x in (*arrays, *unwritten)]
            scratch = guarded(np.full(-(-scratch_bytes // 64) * 64, 255, np.uint8), side)
            table = np.array([x.ctypes.data for x in buffers], np.uintp)
            for index in range(tasks):
                signature(address)(table.ctypes.data, index, scratch.ctypes.data)
        return buffers[len(arrays) :]

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    return jax.pure_callback(run, shapes, *operands)


@pytest.fixture
def guard_pages(monkeypatch):
    stand_in = mock.Mock(wraps=call_on_guarded_arrays)
    monkeypatch.setattr(native, "call", stand_in)
    yield
    assert stand_in.called, "no native code was generated, so nothing was guarded"


def lopsided(a):
    return a[-1, 0] + 2 * a[0, -2] - 3 * a[1, 1]


LOPSIDED = [(-1, 1), (-2, 1)]
# A kernel, its halo, the array, and options.
CASES = {
    "skip": (lopsided, LOPSIDED, noise(4, 53), {}),
    "valid": (lopsided, LOPSIDED, noise(4, 35), {"boundary": "valid"}),
    "wrap": (lopsided, LOPSIDED, noise(3, 49), {"boundary": "wrap"}),
    "mixed": (lopsided, LOPSIDED, noise(3, 47), {"boundary": ["edge", ("reflect", Neumann(2))]}),
    "stride": (lopsided, LOPSIDED, noise(5, 103), {"boundary": "symmetric", "stride": (2, 3)}),
    "channels": (lopsided, LOPSIDED, noise(3, 19, 3), {"boundary": "edge", "axes": (0, 1)}),
    "columns": (lopsided, LOPSIDED, noise(37, 1), {"boundary": "constant", "cval": 5}),
    "bytes": (lambda a: a[-1] > a[2], [(-1, 2)], np.uint8(noise(67) * 99), {"boundary": "edge"}),
    "patches": (lambda a: a[-1:2], [(-1, 1)], noise(41), {"boundary": "constant"}),
    "merged": (lambda a: a[-20:21].sum(), [(-20, 20)], noise(91), {"boundary": "reflect"}),
    "loop": (lambda a: abs(a[-9:90] - a[0]).max(), [(-9, 89)], noise(45), {"boundary": "wrap"}),
}


@functools.cache
def expected(name):
    kernel, halo, array, options = CASES[name]
    return reference.stencil(kernel, array, halo=halo, **options)


@pytest.mark.parametrize("name", CASES)
def test_stays_inside_its_arrays(name, vector_bits, guard_pages):
    kernel, _, array, options = CASES[name]
    ours = stencil(kernel, **options, backend="llvm")
    assert f"{vector_bits // (8 * array.itemsize)} lanes" in ours.explain(array)
    np.testing.assert_allclose(ours(array), expected(name), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_sweeps(reverse, vector_bits, guard_pages):
    def kernel(fields):
        a, passed = fields
        return lopsided(a) / 8 + passed[-1, -1] / 2, passed[1, 1] / 2 + a[0, 0] / 4

    x, options = noise(21, 45), {"boundary": ["constant", "reflect"], "reverse": reverse}
    ours = jax.jit(lambda x: sweep(kernel, **options, backend="llvm")((x, x))[0])
    assert np.array_equal(ours(x), reference.sweep(kernel, (x, x), halo=LOPSIDED, **options)[0])


def test_a_state_in_memory(vector_bits, guard_pages):
    step = lambda counts, index: (counts.at[index].add(1), counts[index + 1])
    indices, start = np.int32(60 * noise(19, 30) - 30), np.zeros(50, np.int32)
    counts, _ = scan_along_axis(step, start, indices, state_ndim=1, backend="llvm")
    assert np.array_equal(counts, [np.bincount(row, minlength=60)[:50] for row in indices])


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_order_statistics(dtype, vector_bits, guard_pages):
    x = (noise(12, 150) * 99).astype(dtype)
    ours = stencil(lambda a: jnp.median(a[-5:6, -5:6]), boundary="edge", backend="llvm")
    assert np.array_equal(ours(x), ndimage.median_filter(x, 11, mode="nearest"))


def test_sizes_from_zero_through_odd_tails(vector_bits, guard_pages):
    lanes = vector_bits // 32
    arrays = [noise(size) for size in (0, 1, 2, lanes - 1, lanes, lanes + 1, 3 * lanes - 1)]
    difference = stencil(lambda a: a[1] - 2 * a[-1], boundary="wrap", backend="llvm")
    for array, result in zip(arrays, jax.jit(lambda: list(map(difference, arrays)))()):
        np.testing.assert_allclose(result, np.roll(array, -1) - 2 * np.roll(array, 1), atol=1e-6)


def test_pullback_with_a_summed_weight(vector_bits, guard_pages):
    ours = stencil(lambda a, w: w * a[0, 1] * a[-1, 0], boundary="wrap", backend="llvm")
    rolled = lambda a, w: w * jnp.roll(a, -1, 1) * jnp.roll(a, 1, 0)
    pullback = lambda f: jax.jit(lambda: jax.vjp(f, noise(3, 37), 1.5)[1](noise(3, 37, seed=1)))()
    for x, y in zip(pullback(ours), pullback(rolled)):
        np.testing.assert_allclose(x, y, rtol=1e-5)


def test_f64_through_xla(vector_bits, x64):
    array = noise(5, 29, dtype=float)
    ours = stencil(lopsided, boundary="reflect", backend="llvm")
    assert f"{vector_bits // 64} lanes" in ours.explain(array)
    wanted = reference.stencil(lopsided, array, halo=LOPSIDED, boundary="reflect")
    np.testing.assert_allclose(ours(array), wanted, rtol=0, atol=1e-14)


def test_indices_have_64_bits(monkeypatch):
    """Runs only the last task of a sweep over 2**31 bytes, whose other pages are never touched."""
    shape, ran = (2**16 + 1, 2**15), {}

    def keep_task(emit_task, operands, results, *, tasks, scratch_bytes):
        task = native.define_task(emit_task, operands, results, tasks)
        task.linkage = "external"
        ran.update(text=str(task.module), tasks=tasks, scratch=scratch_bytes)
        return [jnp.zeros(x.shape, x.dtype) for x in results]

    monkeypatch.setattr(native, "call", keep_task)
    ours = stencil(lambda a: a[-1, 0] + a[0, 1], boundary="edge", dtype="u1", backend="llvm")
    ours.explain(jax.ShapeDtypeStruct(shape, np.uint8))
    address = compiler.load(ran["text"], host.target(), "task", "wide_indices")
    lazily = lambda: mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    source, result = (np.frombuffer(lazily(), np.uint8).reshape(shape) for _ in range(2))
    source[-2:, -2:] = [[1, 2], [4, 8]]
    table, scratch = np.uintp([source.ctypes.data, result.ctypes.data]), noise(ran["scratch"] + 1)
    last = -pow(native._spread(ran["tasks"]), -1, ran["tasks"]) % ran["tasks"]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    signature(address)(table.ctypes.data, last, scratch.ctypes.data)
    assert result[-1, -3:].tolist() == [4, 9, 10]


@pytest.mark.parametrize("name", ["roll", "reflect", "einsum", *test_idioms.RESHAPING])
def test_lifted_programs(name, guard_pages):
    fun, shape = test_idioms.RESHAPING.get(name), (21, 37)
    if fun is None:
        step, shape = test_idioms.CASES[name]
        fun = lambda u: jax.lax.scan(lambda u, _: (step(u), u[1:]), u, length=4)
    with random_schedule(np.random.default_rng(len(name))):
        assert_close(fuse(fun, backend="llvm")(noise(*shape)), jax.jit(fun)(noise(*shape)))


@pytest.mark.parametrize("seed", range(8))
def test_each_kind_of_schedule(seed, guard_pages):
    rng = np.random.default_rng(seed)
    program = Program.random(rng, shape=(7, 9, 21))
    with random_schedule(rng, family=seed % 4):
        got = iterate(program.step("llvm"), program.state, 5)
    assert_close(got, jax.tree.map(np.float32, program.in_numpy(5)))


def test_reads_of_a_ring(guard_pages):
    leaves = [noise(5, 3, 21), np.arange(15, dtype=np.uint8).reshape(5, 3)]
    slots, streams = np.int32([4, 0, -1, 5, 2, 2**31 - 1]), np.int32([2, 0, 1, 0, 3, 2])
    read = functools.partial(ring_read.read_rows, masked=True, backend="llvm")
    for got, leaf in zip(jax.jit(read)(leaves, [slots, streams]), leaves, strict=True):
        assert np.array_equal(got[:2], leaf[slots[:2], streams[:2]]) and not got[2:].any()


def test_a_tree_of_priorities(vector_bits, guard_pages):
    options = {"starts": priority_tree.level_starts(300), "backend": "llvm"}
    cells, values = np.int32([299, -1, 0, 304, 2**31 - 1]), np.float32([3, 9, 1, 9, 9])
    write = jax.jit(functools.partial(priority_tree.set_priorities, repeats=True, **options))
    draw = jax.jit(functools.partial(priority_tree.descend, **options))
    (nodes,) = write(np.zeros((22, 16), np.float32), cells, values)
    fractions = np.float32([[0.2, 0.3, 1]] * 3)
    assert [x.tolist() for x in draw(nodes, fractions)] == [[0, 299, 299], [0.25, 0.75, 0.75]]
    # No ring has such nodes, unless a `tree.map` made them.
    assert draw(nodes + 1, fractions)[0].max() < 304
