"""Random time steps, each of which runs both on jaxstencil and on padded NumPy slices."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np

import jaxstencil
from jaxstencil import Dirichlet, Neumann
from jaxstencil._base.sizes import round_up
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.wavefront import search
from tests import reference
from tests.processors import with_vector_bits

SIDES = ["constant", "edge", "reflect", "symmetric", Dirichlet(0.7), Neumann(0.1)]


@dataclasses.dataclass
class Sweep:
    """A weighted sum of neighbours. With `bent`, the first is multiplied by the last."""

    taps: list
    boundary: object
    axes: tuple
    bent: bool = False

    def kernel(self, a):
        total = sum(weight * a[offsets] for offsets, weight in self.taps)
        return total + 0.1 * a[self.taps[0][0]] * a[self.taps[-1][0]] if self.bent else total

    def on(self, backend):
        return jaxstencil.stencil(
            self.kernel, boundary=self.boundary, cval=0.25, axes=self.axes, backend=backend
        )

    def in_numpy(self, u):
        columns = np.array([offsets for offsets, _ in self.taps]).T
        halo = [(min(0, *column), max(0, *column)) for column in columns]
        is_whole = isinstance(self.boundary, str)
        rules = [(self.boundary,) * 2] * len(halo) if is_whole else self.boundary
        padded = reference.pad(u, self.axes, halo, rules, 0.25)

        def box(array, ends):
            index = [slice(None)] * array.ndim
            for axis, (start, stop) in zip(self.axes, ends):
                index[axis] = slice(start, max(start, stop))
            return tuple(index)

        sizes = [u.shape[axis] for axis in self.axes]
        shifted = {
            offsets: padded[
                box(u, [(k - low, k - low + n) for k, (low, _), n in zip(offsets, halo, sizes)])
            ]
            for offsets, _ in self.taps
        }
        result = self.kernel(shifted)
        if self.boundary not in ("skip", "keep"):
            return result
        framed = u.copy() if self.boundary == "keep" else np.full_like(u, 0.25)
        inside = box(u, [(-low, n - high) for (low, high), n in zip(halo, sizes)])
        framed[inside] = result[inside]
        return framed


def random_sweep(rng, axes, wrapped, reach):
    count = rng.integers(2, 6)
    offsets = {tuple(map(int, rng.integers(-reach, reach + 1, len(axes)))) for _ in range(count)}
    taps = [(each, float(rng.uniform(0.2, 0.8)) / len(offsets)) for each in sorted(offsets)]
    if not wrapped and rng.random() < 0.3:
        boundary = str(rng.choice(["skip", "keep"]))
    else:
        side = lambda: SIDES[rng.integers(len(SIDES))]
        boundary = [("wrap", "wrap") if axis in wrapped else (side(), side()) for axis in axes]
    return Sweep(taps, boundary, axes, rng.random() < 0.4)


def one_field(first, second, speed, u):
    return first(u) * speed


def chain(first, second, speed, u):
    return second(first(u) * speed) + 0.1 * u


def two_levels(first, second, speed, state):
    u, previous = state
    return first(u) * speed - 0.3 * previous, u


def three_levels(first, second, speed, state):
    u, previous, earliest = state
    return first(u) - 0.2 * second(earliest) + 0.1 * speed * previous, u, previous


def staggered(first, second, speed, state):
    velocity = 0.5 * state[0] + speed * first(state[1])
    return velocity, 0.5 * state[1] - 0.5 * second(velocity)


def swapped(first, second, speed, state):
    return state[1], 0.5 * (first(state[0]) + second(state[1]))


def blurred_coefficient(first, second, speed, u):
    return 0.5 * first(u * speed) + 0.2 * second(speed * (1 + 0 * u))


FORMS = {
    one_field: 1,
    chain: 1,
    two_levels: 2,
    three_levels: 3,
    staggered: 2,
    swapped: 2,
    blurred_coefficient: 1,
}


@dataclasses.dataclass
class Program:
    form: object
    sweeps: list
    speed: np.ndarray
    state: object

    @classmethod
    def random(cls, rng, dtype=np.float32, rank=None, shape=None):
        rank = len(shape) if shape else rank or int(rng.choice([1, 2, 2, 3]))
        batch = (int(rng.integers(1, 4)),) if rng.random() < 0.2 and not shape else ()
        reach = int(rng.integers(1, 4 if rank < 3 else 3))
        shape = shape or (*batch, *map(int, rng.integers(reach + 1, [0, 300, 60, 24][rank], rank)))
        axes = tuple(range(len(batch), len(shape)))
        wrapped = {axis for axis in axes if rng.random() < 0.25}
        form = list(FORMS)[rng.integers(len(FORMS))]
        fields = tuple(rng.random(shape).astype(dtype) for _ in range(FORMS[form]))
        speed = rng.uniform(0.5, 1, [n if rng.random() < 0.7 else 1 for n in shape]).astype(dtype)
        sweeps = [random_sweep(rng, axes, wrapped, reach) for _ in range(2)]
        return cls(form, sweeps, speed, fields if len(fields) > 1 else fields[0])

    def step(self, backend, speed=None):
        speed = self.speed if speed is None else speed
        return functools.partial(self.form, *(sweep.on(backend) for sweep in self.sweeps), speed)

    def in_numpy(self, steps, state=None, speed=None):
        state = self.state if state is None else state
        for _ in range(steps):
            sweeps = (sweep.in_numpy for sweep in self.sweeps)
            state = self.form(*sweeps, self.speed if speed is None else speed, state)
        return state


@contextlib.contextmanager
def random_schedule(rng, family=None):
    """Any depth, tiles, vector width and number of workers. Yields the schedules that were used.

    A `family` numbers one of the kinds, of which the first takes one step in each pass.
    """
    used = []

    def choose(pipeline, length):
        families = search.families(pipeline, length)
        kind = families[rng.integers(len(families)) if family is None else family]
        geometry = kind.geometry
        tile = [int(rng.integers(1, n + 1)) if rng.random() < 0.7 else n for n in geometry.shape]
        tile[: len(geometry.outer)] = [1] * len(geometry.outer)
        tile[-1] = round_up(tile[-1], geometry.lanes)
        used.append(kind.member(1 if kind.depths == [1] else int(rng.integers(2, 7)), tuple(tile)))
        return used[-1]

    target = with_vector_bits(int(rng.choice([128, 256, 512])))
    with (
        mock.patch.object(search, "choose", choose),
        mock.patch.object(host, "cores", return_value=int(rng.integers(1, 6))),
        host.generating_for(target),
    ):
        yield used
