"""Inserts update in place, as buffer addresses and compiled programs show."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstencil import PriorityRing, Ring, ring_extend, ring_insert, ring_prioritize, ring_update
from tests import no_gpu

ITEM = np.ones((7, 13), np.float32)
ITEMS = np.ones((6, 7, 13), np.float32)
SHAPE = 1000, 7, 13
# This kind compiles in a fraction of the time.
KEY = jax.random.key(0, impl="unsafe_rbg")


def address(ring):
    return jax.tree.leaves(ring)[0].unsafe_buffer_pointer()


def one_masked(ring, items, backend):
    return ring_insert(ring, items[0], mask=items[0, 0, 0] > 0, backend=backend)


def in_scan(ring, items, backend):
    return lax.scan(lambda ring, x: (ring_insert(ring, x, backend=backend), None), ring, items)[0]


def masked_in_while(ring, items, backend):
    body = lambda i, ring: one_masked(ring, items + i, backend)
    return lax.fori_loop(0, items[0, 0, 0].astype(int), body, ring)


def read_the_old_ring(ring, items, backend):
    def step(ring, x):
        return ring_insert(ring, x, backend=backend), ring[0]

    return lax.scan(step, ring, items)


def sample_then_extend(ring, items, backend):
    def step(ring, key):
        drawn = ring.sample(key, 4).items
        return ring_extend(ring, items, mask=items[:, 0, 0] > 0, backend=backend), drawn.sum()

    return lax.scan(step, ring, jax.random.split(KEY, 3))


PROGRAMS = [one_masked, in_scan, masked_in_while, read_the_old_ring, sample_then_extend]


def assert_no_copy(compiled, shape=SHAPE):
    assert no_gpu.copies(compiled.as_text(), shape) == []
    memory, size = compiled.memory_analysis(), 4 * np.prod(shape)
    assert memory.temp_size_in_bytes < size / 4 < size <= memory.alias_size_in_bytes


def test_eagerly(backend):
    ring = Ring.empty(SHAPE[0], ITEM)
    before = address(ring)
    for mask in True, True, np.True_, False:
        ring = ring_insert(ring, ITEM, mask=mask, backend=backend)
    assert address(ring_extend(ring, ITEMS, backend=backend)) == before


@pytest.mark.parametrize("use", [lambda ring: ring[0], Ring.contents, pickle.dumps, repr])
def test_after_a_read(use):
    ring = pickle.loads(pickle.dumps(ring_insert(Ring.empty(SHAPE[0], ITEM), ITEM)))
    before, _kept = address(ring), use(ring)
    assert address(ring_insert(ring_insert(ring, ITEM), ITEM)) == before


@pytest.mark.parametrize("program", PROGRAMS)
def test_in_a_donated_jit(program, backend):
    ring = Ring.empty(SHAPE[0], ITEM)
    fun = jax.jit(functools.partial(program, backend=backend), donate_argnums=0)
    compiled, before = fun.lower(ring, ITEMS).compile(), address(ring)
    assert_no_copy(compiled)
    assert address(compiled(ring, ITEMS)) == before


def test_a_batch_of_rings(backend):
    rings = jax.eval_shape(jax.vmap(lambda _: Ring.empty(SHAPE[0], ITEM)), np.zeros(3))
    fun = jax.vmap(functools.partial(read_the_old_ring, backend=backend), (0, None))
    assert_no_copy(jax.jit(fun, donate_argnums=0).lower(rings, ITEMS).compile(), (3, *SHAPE))


def agent(ring, keys):
    """Reads before and after each kind of write, and returns all that it read."""

    def step(ring, key):
        first = ring.sample(key, 128)
        ring = ring_insert(ring, jnp.ones((64, 40)))
        drawn = ring.sample_windows(key, 16, before=1, after=1, ends=lambda x: x[0] > 1)
        ring = ring_prioritize(ring, drawn.ids, jnp.ones(16))
        return ring_update(ring, first.ids, jnp.ones(40), by_id=True), (first, drawn)

    return lax.scan(step, ring, keys)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["one", "a batch"])
@pytest.mark.parametrize("native", "01")
def test_an_agent_copies_neither_items_nor_priorities(batch, native, monkeypatch):
    monkeypatch.setenv("JAXSTENCIL_NATIVE", native)
    one = jax.eval_shape(lambda: PriorityRing.empty(2**15, np.ones((64, 40)), streams=True))
    ring = jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch + x.shape, x.dtype), one)
    fun = jax.jit(
        jax.vmap(agent, (0, None)) if batch else functools.partial(agent), donate_argnums=0
    )
    compiled = fun.lower(ring, jax.random.split(KEY, 3)).compile()
    assert ("jaxstencil_" in compiled.as_text()) == (native == "1")
    storage, _, nodes, *_ = jax.tree.leaves(ring)
    assert_no_copy(compiled, storage.shape), assert_no_copy(compiled, nodes.shape)


@pytest.mark.triton("cuda")
def test_an_agent_on_an_h100():
    ring = jax.eval_shape(lambda: PriorityRing.empty(2**15, np.ones((64, 40)), streams=True))
    compiled = no_gpu.compiled_for_h100(agent, ring, jax.random.split(KEY, 3), donate_argnums=0)
    storage, _, nodes, *_ = jax.tree.leaves(ring)
    assert_no_copy(compiled, storage.shape), assert_no_copy(compiled, nodes.shape)


def test_the_gradient_of_a_delay_line_keeps_no_ring_for_each_step():
    def total(gain, xs):
        step = lambda ring, x: (ring_insert(ring, x + gain * ring[-900]), ring[-1])
        return lax.scan(step, Ring.empty(1000, 0.0), xs)[1].sum()

    compiled = jax.jit(jax.grad(total)).lower(0.5, np.ones(5000, np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 5000


def test_storage_past_two_to_the_31(backend):
    row = jnp.zeros(4096, np.uint8)
    ring = jax.eval_shape(lambda: Ring.empty(2**20, row))

    def step(ring, key):
        return ring_insert(ring, row, backend=backend), ring.sample(key, 64).items

    compiled = jax.jit(step, donate_argnums=0).lower(ring, KEY).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 2**22 < 2**32 <= memory.alias_size_in_bytes


@pytest.mark.triton("cuda")
@pytest.mark.parametrize("backend", ["xla", "triton"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_on_an_h100(program, backend):
    fun, ring = functools.partial(program, backend=backend), Ring.empty(SHAPE[0], ITEM)
    assert_no_copy(no_gpu.compiled_for_h100(fun, ring, ITEMS, donate_argnums=0))


@pytest.mark.triton
def test_triton_aliases_the_storage_and_widens_its_indices(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTENCIL_DUMP_TO", str(tmp_path))
    row = jnp.zeros(4096, np.uint8)
    ring = jax.eval_shape(lambda: Ring.empty(2**20, row))
    lowered = no_gpu.lowered_for_cuda(functools.partial(ring_insert, backend="triton"), ring, row)
    assert "output_operand_alias" in lowered.as_text()
    (source,) = tmp_path.glob("*.py")
    assert "tl.int64" in source.read_text()


@pytest.mark.triton
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_triton_moves_narrow_dtypes(dtype):
    items = (np.arange(14).reshape(7, 2) % 3).astype(dtype)
    ring = ring_extend(Ring.empty(5, items[0]), items, backend="triton_interpreter")
    assert np.array_equal(ring.contents(), items[2:])
