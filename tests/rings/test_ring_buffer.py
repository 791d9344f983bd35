"""`RingBuffer`, and both kinds of ring against `collections.deque`."""

import collections
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from jaxstencil import Ring, RingBuffer, ring_extend, ring_insert

# This kind compiles in a fraction of the time.
KEY = jax.random.key(0, impl="unsafe_rbg")


class AgainstDeque(stateful.RuleBasedStateMachine):
    """Shapes come from short lists, since each new one is compiled."""

    @stateful.initialize(
        capacity=st.sampled_from([1, 7]), backend=st.sampled_from(["auto", "llvm"])
    )
    def start(self, capacity, backend):
        self.deque, self.backend, self.made = collections.deque(maxlen=capacity), backend, 0
        self.ring, self.buffer = Ring.empty(capacity, 0), RingBuffer(capacity, 0)
        self.snapshots = []

    def fresh(self, n):
        self.made += n
        return np.arange(self.made - n, self.made) + 1

    @stateful.rule(wanted=st.booleans())
    def append(self, wanted):
        (item,) = self.fresh(1)
        self.ring = ring_insert(self.ring, item, mask=wanted, backend=self.backend)
        if wanted:
            self.deque.append(item), self.buffer.append(item)

    @stateful.rule(mask=st.lists(st.booleans(), min_size=9, max_size=9).map(np.array))
    def extend_some(self, mask):
        items = self.fresh(9)
        self.ring = ring_extend(self.ring, items, mask=mask, backend=self.backend)
        self.deque.extend(items[mask]), self.buffer.extend(items[mask])

    @stateful.rule()
    def append_more_than_a_stage_holds(self):
        items = self.fresh(300)
        self.ring = ring_extend(self.ring, items, backend=self.backend)
        for item in items:
            self.deque.append(item), self.buffer.append(item)

    @stateful.rule(index=st.integers(-8, 7))
    def read(self, index):
        for held in self.ring, self.buffer:
            if -len(self.deque) <= index < len(self.deque):
                assert int(held[index]) == self.deque[index]
            else:
                with pytest.raises(IndexError):
                    held[index]

    @stateful.precondition(lambda self: self.deque)
    @stateful.rule()
    def sample(self):
        for held in self.ring, self.buffer:
            items, indices, _ = held.sample(KEY, 5)
            assert items.tolist() == [self.deque[i] for i in indices.tolist()]

    @stateful.rule()
    def snapshot(self):
        self.snapshots.append((self.buffer.snapshot(), list(self.deque)))

    @stateful.rule()
    def reload(self):
        self.ring, self.buffer = pickle.loads(pickle.dumps((self.ring, self.buffer)))

    @stateful.invariant()
    def the_ring_agrees(self):
        assert self.ring.contents().tolist() == list(self.deque)
        assert int(self.ring.size) == len(self.buffer) == len(self.deque)

    def teardown(self):
        assert list(self.buffer) == list(self.deque)
        assert all(ring.contents().tolist() == held for ring, held in self.snapshots)


TestAgainstDeque = AgainstDeque.TestCase
TestAgainstDeque.settings = hypothesis.settings(stateful_step_count=25)


def test_items_are_copied_as_they_arrive():
    def reusing(array):
        for value in range(600):
            array[:] = value
            yield {"seen": array}

    one_by_one, at_once = RingBuffer(1000), RingBuffer(1000)
    for item in reusing(np.zeros(64, np.float32)):
        one_by_one.append(item)
    at_once.extend(reusing(np.zeros(64)))
    for buffer in one_by_one, at_once:
        assert np.array_equal(buffer[np.arange(600)]["seen"][:, -1], np.arange(600))


def test_no_length_of_batch_compiles_again(caplog):
    buffer = RingBuffer(100, 0.0)
    buffer.append(1), buffer[-1], buffer.sample(KEY, 4)
    with jax.log_compiles():
        for n in 1, 2, 3, 50, 255, 256, 257, 1000:
            buffer.extend(np.arange(n))
            assert float(buffer[-1]) == n - 1
            buffer.sample(KEY, 4)
    assert "Compiling" not in caplog.text


def test_one_thread_appends_while_another_samples():
    buffer = RingBuffer(500, (0, np.zeros(8)))
    buffer.append((0, np.zeros(8)))

    def produce():
        for i in range(1, 8000):
            buffer.append((i, np.full(8, i)))

    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        while not producing.done():
            (numbers, rows), indices, _ = jax.device_get(buffer.sample(KEY, 16))
            assert np.all(rows == numbers[:, None]) and np.ptp(numbers - indices) == 0
        producing.result()
    assert [number for number, _ in buffer] == list(range(7500, 8000))


def test_a_thread_without_x64_does_not_narrow_the_buffer(x64):
    buffer = RingBuffer(300, 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [buffer.append(2**40 + i) for i in range(300)]).result()
    assert list(buffer) == [2**40 + i for i in range(300)]


def test_wide_values_are_drawn_where_x64_is_off():
    with jax.enable_x64():
        buffer = RingBuffer(2000)
        buffer.append(2**40 + 1)
    for held in buffer, buffer.snapshot():
        assert held.sample(KEY, 2).items.tolist() == [2**40 + 1] * 2


def test_a_draw_that_is_made_again_trips_no_check():
    """The first try may read an item that has been dropped, and both use the key."""
    buffer, keys = RingBuffer(10, 0.0), [jax.random.key(seed) for seed in range(40)]
    for key, check in zip(keys, [jax.debug_nans, jax.debug_key_reuse] * 20):
        buffer.extend([np.nan] + [1] * 9), buffer[0], buffer.append(1)
        with check(True):
            assert buffer.sample(key, 4).items.tolist() == [1] * 4


def test_one_buffer_s_mesh_does_not_reach_another():
    def drawn():
        buffer = RingBuffer(9)
        buffer.append(1.0)
        return buffer.sample(KEY, 2).items

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        drawn()
    assert len(drawn().devices()) == 1


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"a": 1.0}, ValueError, r"\['b'\] is missing"),
        ({"a": np.ones(1), "b": 1}, ValueError, r"\['a'\] must have shape \(\)"),
        ({"a": 1.0, "b": 1.5}, TypeError, r"\['b'\] is float64"),
        ({"a": 1.0, "b": jnp.float32(1.5)}, TypeError, r"\['b'\] is float32"),
        ({"a": 1j, "b": 1}, TypeError, r"\['a'\] is complex128"),
        ({"a": 1.0, "b": np.int64(2**40)}, ValueError, "does not fit"),
    ],
)
def test_a_wrong_item_adds_nothing(wrong, error, message):
    buffer, good = RingBuffer(3), {"a": jnp.float32(2), "b": 3}
    buffer.append(good)
    for add in buffer.append, lambda item: buffer.extend([good, item]):
        with pytest.raises(error, match=message):
            add(wrong)
    assert list(buffer) == [good]


def test_lists_of_numbers_are_stacked_leaves():
    buffer = RingBuffer(3)
    buffer.extend({"a": [1, 2], "b": [3, 4]})
    assert list(buffer) == [{"a": 1, "b": 3}, {"a": 2, "b": 4}]


def test_a_buffer_that_has_seen_nothing():
    buffer = copy.deepcopy(RingBuffer(3))
    assert (len(buffer), list(buffer), bool(buffer)) == (0, [], False)
    with pytest.raises(IndexError):
        buffer[0]
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(KEY, 1)
    with pytest.raises(ValueError, match="no shapes yet"):
        buffer.snapshot()


def test_a_buffer_refuses_to_be_traced():
    buffer = RingBuffer(3)
    buffer.append(KEY)
    with pytest.raises(TypeError, match="use a Ring"):
        jax.jit(buffer.append)(KEY)
    with pytest.raises(TypeError, match="snapshot"):
        jax.jit(lambda: buffer[0])()
    assert buffer[0] == KEY and len(buffer) == 1


def test_a_buffer_can_be_read_by_what_is_being_added_to_it():
    def work():
        buffer.extend(buffer)
        pairs.extend(pairs)
        buffer.append(Newest())

    class Newest:
        def __array__(self, dtype=None, copy=None):
            return np.asarray(buffer[-1] + 10)

    buffer, pairs = RingBuffer(8, 0), RingBuffer(3)
    buffer.extend([0, 1, 2])
    pairs.extend([{"a": 1, "b": 2.0}, {"a": 3, "b": 4.0}])
    # A deadlock must fail the test, and not hang it.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(120)
    assert not thread.is_alive()
    assert list(buffer) == [0, 1, 2, 0, 1, 2, 12]
    assert [item["a"] for item in pairs] == [3, 1, 3]
