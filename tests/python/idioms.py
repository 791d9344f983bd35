"""Kernels of one axis that reach at most two cells. Python itself is the oracle."""

import collections
import dataclasses
import functools
import math

import numpy as np
import scipy.special

Pair = collections.namedtuple("Pair", "low high")
TABLE = np.array([3.0, 1, 4, 1, 5])


def operands_of_and_and_or(a):
    return (
        (a[0] > 0 and a[1]) + (int(a[1]) or 7) + (bool(a[0] > 0) is True) + (a[1] > 0) - (a[2] > 0)
    )


def named_expressions(a):
    return drop if a[0] > 0 and (drop := a[0] - a[1]) > 0 else 0.0


def membership(a):
    k = int(a[0] * 3)
    return (k in (1, 2)) + 2 * (k not in range(-2, 9, 2)) + 4 * ((k, 1) in [(0, 1), (1, 1)])


def tuples_compare_in_order(a):
    _, k = min((abs(int(a[k] * 2)), k) for k in range(-2, 3))
    return k + 10 * ((int(a[0]), a[1]) <= (0, 0.2)) + 20 * ((int(a[0]), 1) == (0, 1))


def all_and_any(a):
    return all(a[k] > -1 for k in (-1, 1)) + 2 * any([a[0] > 1, a[2] < 0])


def sums_with_a_filter(a):
    return sum(a[k] for k in range(-2, 3) if k and a[k] > 0) + sum(x > 0 for x in a[-1:2])


def sorting(a):
    items = [a[-1], a[0], a[1]]
    nearest = sorted(items, key=abs)[0] + sorted([(a[0], 1), (a[1], 2)], reverse=True)[0][1]
    items.sort()
    return nearest + items[1] + sorted([2, -3], key=abs)[0] + max(items, key=lambda x: -x * x)


def functions_as_arguments(a):
    return sum(map(math.cos, a[-1:2])) + functools.reduce(max, [a[0], a[1], 0.0])


def rounding(a):
    q, r = divmod(int(a[0] * 9), 4)
    return q + r + round(a[1] * 3) + round(a[2], 1) + math.trunc(a[-1] * 2) + math.fmod(a[0], 0.3)


def libraries(a):
    solved = np.linalg.norm(np.array([a[0], a[1]])) + scipy.special.expit(a[0])
    return solved + np.clip(a[1], 0, 1) + np.dot(a[-2:3], TABLE) + np.maximum.reduce(a[0:2])


def wide_dtypes(a):
    block = np.zeros(3, np.float64) + np.array([a[0], 1, 2], dtype=np.int64)
    return np.float64(block[0]) if a[0] > 0 else np.sum(block, dtype=np.float64)


def unsigned_with_a_sentinel(a):
    n, total = np.uint32(abs(a[0]) * 3), 0
    for i in range(n, -1, -1):
        total += i
    return total + (n if a[1] > 0 else -1) * 1.0


def constant_fault_that_is_never_reached(a):
    total = 0.0
    for k in range(-2, 3):
        if a[k] > a[0]:
            total += 1 / k + math.log(abs(k)) + 7 % k
    return total


def types_differ_by_path(a):
    x = 0
    if a[0] > 0:
        x = a[1] > 0
    elif a[1] > 0:
        x = a[2]
    return x


def dead_variables_may_differ(a):
    if a[0] > 0:
        scrap = np.zeros(2) + a[1]
        y = scrap[1]
    else:
        scrap, y = "none", 1.0
    return y


def exits_from_nested_loops(a):
    for i in range(3):
        k = 0
        while k < i + int(a[0] > 0):
            k += 1
            if a[i] * k > 1:
                break
            if a[-i] * k < -1:
                return -k
        else:
            continue
        break
    return 10 * i + k


def long_loop(a):
    x = a[0]
    for i in range(100_000):
        if i > 20:
            break
        x = math.cos(x)
    return x


def long_loop_that_needs_its_counter(a):
    total = 0.0
    for i in range(70):
        total += a[i % 5 - 2]
    return total


def long_loop_whose_ints_outgrow_int32(a):
    total = 0.0
    for i in range(250, 320):
        total += math.cos(a[0]) * (i**4 / 1e10)
    return total


def long_loop_that_fills_a_list(a):
    terms = []
    for i in range(70):
        terms.append(a[0] * i)
    return terms[69] + len(terms)


def lists_and_dicts(a):
    items, named = [0.0, 1.0, [2.0]], {"b": 1.0, "a": 2.0}
    if a[0] > 0:
        items[0], named["b"] = a[1], a[2]
        items[2][0] += 1
    flat = [1.0, 2.0, 3.0]
    flat[int(a[1] > 0) - 1] = a[0]
    return items[0] + items[2][0] + next(iter(named.values())) + flat[0] - flat[2]


def records(a):
    pair = Pair(a[0], np.zeros(2)) if a[0] < a[1] else Pair(a[1], np.ones(2))
    pair.high[0] += 3
    return pair.low + pair.high[0]


def closures(a):
    total = 0.0

    def add(x):
        nonlocal total
        if x > 0:
            total += x

    for k in range(3):
        add(a[k])
    return total + (lambda x: x if x > 0 else -2 * x)(a[-1])


@dataclasses.dataclass
class _Counter:
    count: int = 0

    def see(self, x):
        if x > 0:
            self.count += 1


class _DoubleCounter(_Counter):
    def see(self, x):
        if x < 1:
            super().see(x)
            super().see(x)


def methods(a):
    counter = _DoubleCounter()
    for k in range(3):
        counter.see(a[k])
    return counter.count


def _bump(array):
    array += 1


def views_share_their_array(a):
    block = np.zeros((2, 3)) + a[0]
    np.asarray(block)[0, 0] = 1
    np.flip(block, 1)[0, 0] = 2
    block.T[1, int(a[1] > 0)] = 3
    for row in block:
        if row[0] > 0:
            _bump(row)
    flat = block.flatten()
    _bump(flat)
    return (block.ravel() * np.arange(6)).sum() + flat[0]


def copies_do_not_share(a):
    block = np.zeros((2, 2)) + a[0]
    for copy in block.T.ravel(), np.array(block), block[[0, 1]], +block, np.asarray(block, int):
        copy[0] = 7
    np.add(block[1], 1, out=block[1])
    return sum(block.flat) + sum(x * i for (i, _), x in np.ndenumerate(block))


def masks_and_index_arrays(a):
    block = a[-2:3].copy()
    block[block < 0] = 0.5
    block[[0, 4]] = block[[4, 0]]
    return block @ TABLE + TABLE[np.argmax(block)]


def buffers_swap(a):
    old, new = a[-1:2].copy(), np.empty(3)
    for _ in range(int(abs(a[2]) * 3)):
        for i in range(3):
            new[i] = old[i] + old[i - 1]
        old, new = new, old
    old[0] += 1
    return old[0] + old[1]


def best_candidate(a):
    best = np.zeros(2)
    for k in range(3):
        candidate = np.array([a[k], k])
        if candidate[0] > best[0]:
            best = candidate
    best[1] *= 2
    return best.sum()


def rows_in_a_traced_loop(a):
    block = np.zeros((3, 2))
    for i in range(min(int(abs(a[0]) * 3), 3)):
        row = block[i]
        row[0] = a[1]
    block[0, 1] = 2
    return block.sum()


IDIOMS = {
    name: kernel
    for name, kernel in list(globals().items())
    if getattr(kernel, "__module__", None) == __name__ and name[0].islower()
}
