"""What a ring with priorities and streams should do, in plain Python."""

import collections
import dataclasses


@dataclasses.dataclass
class Cell:
    value: int
    priority: float = 0.0


class Model:
    """An item is a list of cells, one for each stream. A negative value ends an episode."""

    def __init__(self, capacity):
        self.items, self.largest = collections.deque(maxlen=capacity), 0.0

    def insert(self, values, priorities=None):
        if priorities is None:
            priorities = [self.largest or 1.0] * len(values)
        self.items.append([Cell(*pair) for pair in zip(values, priorities)])
        self.largest = max(self.largest, *priorities)

    def holds(self, cell):
        return any(cell is other for item in self.items for other in item)

    def prioritize(self, cell, priority):
        if self.holds(cell):
            cell.priority, self.largest = priority, max(self.largest, priority)

    def table(self, field):
        return [[getattr(cell, field) for cell in item] for item in self.items]

    def window(self, time, stream, before, after):
        """The times at each place, and which are valid."""
        first = last = time
        while first > 0 and self.items[first - 1][stream].value >= 0:
            first -= 1
        while last < len(self.items) - 1 and self.items[last][stream].value >= 0:
            last += 1
        places = range(time - before, time + after + 1)
        return [min(max(t, first), last) for t in places], [first <= t <= last for t in places]
