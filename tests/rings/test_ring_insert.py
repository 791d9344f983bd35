"""What inserts hold afterwards, what they consume, and what they refuse."""

import collections
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import Ring, ring_extend, ring_insert
from jaxstencil._api.rings import counting

Step = collections.namedtuple("Step", "seen action done")
STEP = Step({"image": np.zeros((2, 3), np.float32)}, np.int8(0), False)


def holding(*values, capacity=5):
    ring = Ring.empty(capacity, 0)
    for value in values:
        ring = ring_insert(ring, value)
    return ring


def test_a_batch_crosses_the_end(backend):
    ring = Ring.empty(5, 0)
    for value in 1, 2, 3, 4:
        ring = ring_insert(ring, value, backend=backend)
    ring = ring_extend(ring, [5, 6, 7], backend=backend)
    assert ring.contents().tolist() == [3, 4, 5, 6, 7]
    assert (ring.size, ring.capacity, ring[0], ring[-1]) == (5, 5, 3, 7)
    assert ring[np.array([[0, -1], [-5, 4]])].tolist() == [[3, 7], [3, 7]]


def test_of_a_long_batch_the_newest_are_kept(backend):
    values = np.arange(12)
    ring = ring_extend(holding(1, 2), values, backend=backend)
    assert ring.contents().tolist() == [7, 8, 9, 10, 11]
    ring = ring_extend(ring, values, mask=values % 3 != 2, backend=backend)
    assert ring.contents().tolist() == [4, 6, 7, 9, 10]
    ring = ring_extend(ring, values, mask=values == 3, backend=backend)
    assert ring_insert(ring, 99, mask=False, backend=backend).contents().tolist() == [
        6,
        7,
        9,
        10,
        3,
    ]


def test_items_are_pytrees_of_any_dtype(backend):
    def item(i):
        narrow = jnp.asarray(i, jnp.bfloat16)
        return {"key": jax.random.key(i), "pair": (narrow, i * 1j), "none": np.zeros((0, 2))}

    ring = Ring.empty(2, item(0))
    for i in range(3):
        ring = ring_insert(ring, item(i), backend=backend)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), ring[0], item(1)))


def test_an_eager_insert_consumes_the_ring():
    old = holding(1)
    alias, copied = jax.tree.map(lambda leaf: leaf, old), copy.copy(old)
    ring_insert(old, 2)
    uses = [
        lambda ring: ring_insert(ring, 3),
        lambda ring: ring_extend(ring, [3]),
        lambda ring: ring[0],
        lambda ring: ring.size,
        lambda ring: ring.sample(jax.random.key(0), 1),
        Ring.contents,
    ]
    for ring in old, alias:
        for use in uses:
            with pytest.raises(ValueError, match="donate=False"):
                use(ring)
    with pytest.raises(ValueError, match="donate=False"):
        jax.jit(lambda ring: ring[0])(old)
    assert (repr(old), copied.contents().tolist()) == ("Ring(consumed)", [1])


@pytest.mark.parametrize("items", [[], [2]])
def test_without_donation_the_two_rings_share_nothing(items):
    old = holding(1)
    ring_insert(ring_extend(old, items, donate=False), 3)
    assert old.contents().tolist() == [1]


def test_items_are_neither_taken_over_nor_watched():
    on_device, reused = jnp.ones((4, 1024)), np.zeros(1024, np.float32)
    ring = ring_extend(Ring.empty(4, reused), on_device)
    for value in 2, 3, 4:
        reused[:] = value
        ring = ring_insert(ring, reused)
    reused[:] = -1
    assert np.array_equal(ring.contents(), np.arange(1, 5)[:, None] * on_device)


def test_an_item_is_not_read_after_the_call_returns():
    reused = np.zeros(2**20, np.float32)
    ring = Ring.empty(4, reused)
    for value in range(4):
        reused[:] = value
        ring = ring_insert(ring, reused)
    reused[:] = -1
    assert np.all(np.arange(4) == np.asarray(ring.contents()).T)


BAD_ITEMS = [
    (STEP._replace(seen={}), ValueError, r"item.seen\['image'\] is missing"),
    (STEP._replace(seen={**STEP.seen, "x": 1}), ValueError, r"item.seen\['x'\] is unexpected"),
    (STEP._replace(seen={"image": np.zeros(3, "f4")}), ValueError, r"'image'\] must have shape"),
    (STEP._replace(seen={"image": 0.0}), ValueError, r"'image'\] must have shape \(2, 3\)"),
    (STEP._replace(action=0.5), TypeError, "item.action is float64, but the ring holds int8"),
    (STEP._replace(action=jnp.float32(1)), TypeError, "item.action is float32"),
    (STEP._replace(action=300), ValueError, "item.action holds 300, which does not fit"),
    (STEP._replace(action=np.int64(-129)), ValueError, "item.action holds -129"),
    (STEP._replace(done=2), TypeError, "item.done is int64, but the ring holds bool"),
    (STEP._replace(done="yes"), TypeError, "item.done must be a number"),
    (STEP._replace(done=None), TypeError, "item.done must be a number"),
]


@pytest.mark.parametrize(("item", "error", "message"), BAD_ITEMS)
def test_a_wrong_item_is_named_and_leaves_the_ring_whole(item, error, message):
    ring = Ring.empty(3, STEP)
    # A ring that an insert has returned takes a shorter path than a new one.
    for action in 1, 2:
        with pytest.raises(error, match=message):
            ring_insert(ring, item)
        ring = ring_insert(ring, STEP._replace(action=action))
    assert ring.contents().action.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ring: Ring.empty(0, 1), ValueError, "capacity must be from 1"),
        (lambda ring: Ring.empty(2**31, 1), ValueError, "capacity must be from 1"),
        (lambda ring: Ring.empty(1e6, 1), TypeError, "capacity must be an int"),
        (lambda ring: Ring.empty(3, {}), ValueError, "at least one array"),
        (lambda ring: Ring(3, 1), TypeError, "Ring.empty"),
        (lambda ring: ring_insert([], 1), TypeError, "ring must be a Ring"),
        (lambda ring: ring_insert(ring, [1, 2]), ValueError, "To add several items, extend"),
        (lambda ring: ring_insert(ring, 1, mask=1), TypeError, "mask must be boolean"),
        (lambda ring: ring_insert(ring, 1, backend="c"), ValueError, "backend must be one of"),
        (lambda ring: ring_insert(ring, 1, backend="triton"), ValueError, "runs on cuda"),
        (lambda ring: ring_extend(ring, 1), ValueError, "along a leading axis"),
        (lambda ring: ring_extend(ring, [1], mask=[True] * 2), ValueError, "one bool per item"),
        (lambda ring: ring[2], IndexError, "Index 2 is out of range .* 2 items"),
        (lambda ring: ring[jnp.array([0, -3])], IndexError, "Index -3"),
        (lambda ring: ring[np.array([2**32])], IndexError, "Index 4294967296"),
        (lambda ring: ring[0.0], TypeError, "must be an int"),
        (lambda ring: ring[:1], TypeError, "jnp.arange"),
        (list, TypeError, "contents"),
        (jax.jit(Ring.contents), TypeError, "concrete size"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    ring = holding(1, 2)
    with pytest.raises(error, match=message):
        call(ring)
    assert ring.contents().tolist() == [1, 2]


def test_stacked_leaves_must_be_equally_long():
    with pytest.raises(ValueError, match=r"items\[1\] holds 1 items, but"):
        ring_extend(Ring.empty(3, (0, 0)), ([1, 2], [1]))


def test_a_traced_index_out_of_range_reads_zero():
    read = jax.jit(lambda ring, i: ring[i])
    assert read(holding(7, 8), np.array([1, 2, -2, -3, -(2**31)])).tolist() == [8, 0, 7, 0, 0]
    assert read(holding(7, 8), np.uint32(2**32 - 1)) == 0


@pytest.mark.parametrize("capacity", [1, 3, counting.MAX_CAPACITY])
def test_the_counter_never_overflows(capacity):
    place = jax.jit(lambda count: counting.place(count, capacity, 4, None))
    for inserted in 0, capacity - 1, capacity, 2 * capacity - 1, 10**30 * capacity - 2:
        stored = lambda n: n if n < capacity else capacity + n % capacity
        slots, count = place(np.uint32(stored(inserted)))
        kept = min(capacity, 4)
        assert slots.tolist()[-kept:] == [(inserted + i) % capacity for i in range(4)][-kept:]
        assert int(count) == stored(inserted + 4)
