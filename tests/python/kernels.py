"""Kernels in numba's style. Each runs under numba itself, which is the oracle."""

import cmath
import math

import numba
import numpy as np

WEIGHTS = np.array([[1.0, 2.0, 1.0], [2.0, 4.0, 2.0], [1.0, 2.0, 1.0]])
STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1))


def life(a):
    count = 0
    for i in range(-1, 2):
        for j in range(-1, 2):
            if i == 0 and j == 0:
                continue
            if a[i, j] > 0:
                count += 1
    if a[0, 0] > 0 and (count == 2 or count == 3):
        return 1.0
    elif not a[0, 0] > 0 and count == 3:
        return 2.0
    return 0.0


def upwind(a):
    slope = a[0, 0] - a[0, -1] if a[0, 0] > 0 else a[0, 1] - a[0, 0]
    return slope * (0.5 if -0.5 < a[1, 0] <= a[-1, 0] < 1 else 2)


def first_positive(a):
    for k in range(-2, 3):
        if a[0, k] > 0.5:
            break
    else:
        return -10.0
    return k + a[1, 0]


def is_peak(a):
    for i in range(-2, 3):
        for j in range(-2, 3):
            if (i or j) and a[i, j] >= a[0, 0] + 1:
                return 0.0
    return a[0, 0]


def halvings(a):
    x, count = abs(a[0, 1]) * 100, 0
    while x > 1:
        x /= 2
        count += 1
    return count + x


def doublings(a):
    """It would never end on the zeros beyond the array."""
    x = abs(a[-1, -1])
    while x < 8:
        x *= 2
    return x


def collatz(a):
    n, steps = int(abs(a[0, 0]) * 20) + 1, 0
    while True:
        if n == 1:
            break
        if steps > 30:
            return -1.0
        steps += 1
        if n % 2:
            n = 3 * n + 1
            continue
        n //= 2
    return float(steps)


def escape(a):
    c, z = complex(a[0, 0], a[0, 1]) / 2, 0j
    for trip in range(200):
        z = z * z + c
        if abs(z) > 2:
            return min(trip, 12) * 1.0
    return 12.0


def traced_range(a):
    total = 0.0
    for i in range(int(abs(a[0, 0]) * 3)):
        for j in range(i, 0, -1):
            total += j * a[1, 0]
    return total


def built_ins(a):
    low, high = min(a[0, -1], a[0, 1], 0.25), max(a[-1, 0], a[1, 0])
    return round(low * 5) + int(high * 3) + float(int(a[0, 0])) + abs(low) + bool(high > 1)


def from_math(a):
    x, y = a[0, 0], a[0, 1]
    angles = math.atan2(x, y) + math.hypot(x, y) + math.floor(3 * x) + math.ceil(y) + math.erf(x)
    return angles + math.log(abs(x) + 1) + math.copysign(math.pi, y) + math.pow(2, x)


def from_numpy(a):
    block = a[-1:2, -1:2]
    spread = np.sqrt(np.mean((block - np.median(block)) ** 2)) + np.sum(block * WEIGHTS)
    cast = np.float32(np.int32(a[0, 0] * 4)) + np.uint8(abs(a[0, 1]) * 60) * np.uint8(200)
    return spread + cast + np.max(np.array([a[0, 1], a[1, 0], 0.0])) + np.exp(a[0, 0])


def types_of_numba(a):
    whole = np.zeros(2, numba.int32)
    whole[0] = numba.float32(a[0, 1] * 5)
    return whole[0] + np.ones(2, dtype=numba.types.float64).sum()


def extremes_of_nan(a):
    x = a[0, 1] if a[0, 1] > 0 else np.nan
    firsts = math.isnan(max(x, 0.5)) + 2 * math.isnan(min(x, 0.5))
    return firsts + 4 * math.isnan(max(0.5, x)) + 8 * math.isnan(min(0.5, x, 1.0))


def from_cmath(a):
    return (cmath.exp(1j * a[0, 0]) * cmath.sqrt(a[0, 1])).imag


def median_by_hand(a):
    values, n = np.empty(9), 0
    for i in range(-1, 2):
        for j in range(-1, 2):
            values[n] = a[i, j]
            n += 1
    for i in range(1, 9):
        x, j = values[i], i - 1
        while j >= 0 and values[j] > x:
            values[j + 1] = values[j]
            j -= 1
        values[j + 1] = x
    return values[4]


def packed(a):
    kept, n = np.zeros(5), 0
    for k in range(-2, 3):
        if a[k, 0] > 0:
            kept[n] = a[k, 0]
            n += 1
    kept[0] += 1
    return kept[0] + 2 * kept[1] + kept[n - 1]


def histogram(a):
    counts = np.zeros(4, np.int32)
    for i in range(-1, 2):
        for j in range(-1, 2):
            counts[min(int(abs(a[i, j]) * 2), 3)] += 1
    return np.argmax(counts) + WEIGHTS[int(a[0, 0] > 0), 1]


@numba.njit
def _fill(into, x):
    if x > 0:
        into[0] = x
    into[1:] += 1


def shared_scratch(a):
    block = np.zeros((2, 3))
    row, flat = block[1], block.reshape(6)
    _fill(row, a[0, 1])
    block[0][1] = a[1, 0]
    flat[2] = 7
    copy = row.copy()
    copy.sort()
    copy *= 2
    return block[1, 0] + 10 * flat[1] + block[0, 2] + row[2] + copy[0]


@numba.njit
def _minmod(x, y):
    if x * y <= 0:
        return 0.0
    return x if abs(x) < abs(y) else y


@numba.njit
def _ordered(x, y):
    if x > y:
        x, y = y, x
    return x, y


def with_helpers(a):
    low, high = _ordered(a[-1, 0], a[1, 0])
    return _minmod(a[0, 1] - a[0, 0], a[0, 0] - a[0, -1]) + high - 2 * low


def steepest(a):
    best, where = 0.0, -1
    for k in range(4):
        drop = a[0, 0] - a[k - 1, 1]
        if drop > best:
            best, where = drop, k
    return best + STEPS[where][0] + (where in (1, 2))


def twenty_four(a):
    total, count = 0.0, 0
    for i in range(-2, 3):
        for j in range(-2, 3):
            if (i != 0 or j != 0) and abs(a[i, j] - a[0, 0]) < 1:
                total += a[i, j]
                count += 1
    return total / count if count else a[0, 0]


def walk(a):
    k = 0
    while k < 2 and a[0, k + 1] > a[0, k]:
        k += 1
    return a[0, k]


def sorted_in_place(a):
    values = a[-1:2, -1:2].flatten()
    values.sort()
    return values[4]


def changed_through_a_view(a):
    values = a[-1:2, -1:2].flatten()
    tail = values[1:]
    tail *= 2
    return values.sum()


def changed_under_another_name(a):
    total = same = np.zeros(3)
    total += a[0, 0]
    return same[0]


def changed_through_a_part(a):
    whole = np.zeros(4)
    _, second = np.split(whole, 2)
    second += a[0, 0]
    return whole[3]


def negative_powers(a):
    exponent = math.floor(9 * a[0, 0])
    return 2**exponent + (-1) ** exponent


def negative_powers_that_jax_can_trace(a):
    return 2 ** (3 * (a[0, 0] > 0) - 40 * (a[0, 1] > 0))


def is_true(a):
    flag = a[0, 0] > 0
    return 1.0 if flag is True else 0.0


def a_known_test_after_a_traced_one(a):
    total = 0.0
    for k in range(3):
        if a[0, k] > 0 and k < 2:
            total += a[0, k + 1]
    return total


def left_only_by_return(a):
    x = abs(a[0, 0]) + 1
    while True:
        x /= 2
        if x < 0.3:
            return x


KERNELS = {
    name: kernel
    for name, kernel in list(globals().items())
    if getattr(kernel, "__module__", None) == __name__ and not name.startswith("_")
}
