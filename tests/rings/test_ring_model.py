"""Random use of a `PriorityRing`, and of a `RingBuffer` with priorities, against a plain model."""

import pickle

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from jaxstencil import (
    PriorityRing,
    RingBuffer,
    ring_extend,
    ring_insert,
    ring_prioritize,
    ring_update,
)
from tests.rings.model import Model

STREAMS, DRAWS = 3, 6
PRIORITIES = st.sampled_from([0.0, 0.25, 1.0, 3.0, 1000.0])
several = lambda elements, n: st.lists(elements, min_size=n, max_size=n)


def machine(capacity, burst):
    class AgainstModel(stateful.RuleBasedStateMachine):
        """Shapes are fixed, since each new one is compiled."""

        def __init__(self):
            super().__init__()
            example, self.model, self.made = np.zeros(STREAMS, np.int32), Model(capacity), 0
            self.ring = PriorityRing.empty(capacity, example, streams=True)
            self.buffer = RingBuffer(capacity, example, prioritized=True, streams=True)
            self.drawn, self.seed = [], 0

        def fresh(self, n):
            values = np.arange(self.made, self.made + n * STREAMS, dtype=np.int32) + 1
            self.made += n * STREAMS
            return np.where(values % 7 % 5, values, -values).reshape(n, STREAMS)

        @stateful.rule(priority=st.none() | several(PRIORITIES, STREAMS))
        def insert(self, priority):
            (item,) = self.fresh(1)
            self.ring = ring_insert(self.ring, item, priority)
            self.buffer.append(item, priority), self.model.insert(item, priority)

        @stateful.rule(priority=st.none() | PRIORITIES, share=st.sampled_from([0, 0.3, 1]))
        def extend(self, priority, share):
            items = self.fresh(burst)
            mask = np.random.default_rng(self.made).random(burst) < share
            each = None if priority is None else priority * (1 + np.arange(burst) % 3)
            self.ring = ring_extend(self.ring, items, each, mask=mask)
            self.buffer.extend(items, each, mask=mask)
            for i in np.flatnonzero(mask):
                self.model.insert(items[i], None if each is None else [each[i]] * STREAMS)

        @stateful.precondition(lambda self: self.model.items)
        @stateful.rule()
        def draw(self):
            self.seed += 1
            key, total = np.uint32([0, self.seed]), np.sum(self.model.table("priority"))
            options = {"before": 2, "after": 1, "ends": lambda value: value < 0}
            draw = lambda held: jax.device_get(held.sample_windows(key, DRAWS, **options))
            if not total:
                for held in self.ring, self.buffer:
                    with pytest.raises(ValueError, match="priority 0"):
                        draw(held)
                return
            batch, cells = draw(self.ring), []
            jax.tree.map(np.testing.assert_array_equal, batch, draw(self.buffer))
            for items, (times, streams), valid, probability, _ in by_draw(batch):
                cells.append(self.model.items[times[2]][streams[2]])
                assert (times, valid) == self.model.window(times[2], streams[2], 2, 1)
                assert items == [self.model.items[t][streams[2]].value for t in times]
                assert 0 < probability == pytest.approx(cells[-1].priority / total, 1e-5)
            self.drawn.append((batch.ids, cells))

        @stateful.precondition(lambda self: self.drawn)
        @stateful.rule(data=st.data(), priorities=several(PRIORITIES, DRAWS))
        def prioritize(self, data, priorities):
            ids, cells = self.drawn[data.draw(st.integers(0, len(self.drawn) - 1))]
            self.ring = ring_prioritize(self.ring, ids, priorities)
            self.buffer.prioritize(ids, priorities)
            for pair in zip(cells, priorities):
                self.model.prioritize(*pair)

        @stateful.precondition(lambda self: self.drawn)
        @stateful.rule()
        def update(self):
            (ids, cells), values = self.drawn[0], self.fresh(DRAWS // STREAMS).ravel()
            self.ring = ring_update(self.ring, ids, values, by_id=True)
            self.buffer.update(ids, values, by_id=True)
            for cell, value in zip(cells, values):
                cell.value = value

        @stateful.rule()
        def reload(self):
            self.ring, self.buffer = pickle.loads(pickle.dumps((self.ring, self.buffer)))

        @stateful.invariant()
        def the_ring_agrees(self):
            self.check(self.ring)

        def teardown(self):
            """Only now, since a look at the buffer sends whatever waits in it."""
            self.check(self.buffer)

        def check(self, held):
            size, priorities = len(self.model.items), np.asarray(held.priorities())
            assert int(held.size) == size and not priorities[size:].any()
            assert priorities[:size].tolist() == self.model.table("priority")
            if size:
                values = np.asarray(held[np.arange(capacity) % size])[:size]
                assert values.tolist() == self.model.table("value")

    AgainstModel.TestCase.settings = hypothesis.settings(stateful_step_count=20)
    return AgainstModel.TestCase


def by_draw(batch):
    items, (times, streams), *rest = jax.tree.map(np.ndarray.tolist, batch)
    return zip(items, zip(times, streams), *rest)


TestSmall = machine(capacity=7, burst=9)
# This is large enough for native code, and for a buffer to draw before it sends its newest items.
TestLarge = machine(capacity=400, burst=300)
