"""Time steps of many ranks, sizes, shapes, halos, field counts and dtypes, in two spellings."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil

# Each loop updates about so many cells, which takes some tens of milliseconds.
UPDATES = 1 << 27


class Shifted:
    """Gives a kernel slices of an array that has `halo` more cells at each end of its `axes`."""

    def __init__(self, padded, halo=1, axes=None):
        self.padded, self.halo, self.axes = padded, halo, axes or range(padded.ndim)

    def __getitem__(self, offsets):
        index = [slice(None)] * self.padded.ndim
        for axis, k in zip(self.axes, offsets):
            index[axis] = slice(self.halo + k, self.padded.shape[axis] - self.halo + k)
        return self.padded[tuple(index)]


class Rolled:
    """Gives a kernel an array that is rolled along its `axes`."""

    def __init__(self, array, axes=None):
        self.array, self.axes = array, tuple(axes or range(array.ndim))

    def __getitem__(self, offsets):
        return jnp.roll(self.array, [-k for k in offsets], self.axes)


def plain_loop(step, together, steps, state, *fixed):
    """With several steps in each trip, XLA need not copy the state at every step."""

    def trip(_, state):
        for _ in range(together):
            state = lax.optimization_barrier(step(*fixed, state))
        return state

    state = lax.fori_loop(0, steps // together, trip, state)
    for _ in range(steps % together):
        state = lax.optimization_barrier(step(*fixed, state))
    return state


def star(a, rank, halo):
    """The mean of the cells that are within `halo` along one axis."""
    offsets = [k * unit for unit in np.eye(rank, dtype=int) for k in range(1, halo + 1)]
    cells = [a[tuple(map(int, sign * offset))] for offset in offsets for sign in (1, -1)]
    return functools.reduce(jnp.add, cells) * (1 / len(cells))


def life(a, rank, halo):
    around = [a[i, j] for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    count = sum(x.astype(jnp.int32) for x in around)
    return ((count == 3) | ((count == 2) & (a[0, 0] != 0))).astype(a[0, 0].dtype)


def diffusion(spread, speed, fields):
    """Each field feeds the next."""
    return [0.9 * spread(u) + 0.1 * fed for u, fed in zip(fields, [*fields[1:], fields[0]])]


def wave(spread, speed, fields):
    u, previous = fields
    return [2 * u - previous + speed * (spread(u) - u), u]


def chained(spread, speed, fields):
    """Each field takes the new values of the one before, as on a staggered grid."""
    following = [fields[-1]]
    for u in fields:
        following.append(0.5 * u + speed * spread(following[-1]))
    return following[1:]


def automaton(spread, speed, fields):
    return list(map(spread, fields))


@dataclasses.dataclass(frozen=True)
class Workload:
    """The stencil runs along `axes`, or else along all."""

    shape: tuple
    form: object = diffusion
    fields: int = 1
    halo: int = 1
    boundary: str = "constant"
    dtype: str = "float32"
    axes: tuple = ()

    def __str__(self):
        name = "Life" if self.form is automaton else self.form.__name__
        along = f" along {self.axes}" * bool(self.axes)
        on = f"{self.fields} of {self.dtype}{list(self.shape)}{along}"
        return f"{name}, {on}, halo {self.halo}, {self.boundary}"

    @property
    def steps(self):
        steps = UPDATES // (math.prod(self.shape) * self.fields * self.halo)
        return min(max(steps // 8 * 8, 16), 4096)

    def precision(self):
        return jax.enable_x64(self.dtype == "float64")

    def arguments(self):
        """The coefficient and the fields."""
        speed, *fields = np.random.default_rng(0).random((self.fields + 1, *self.shape), np.float32)
        fields = [x < 0.3 for x in fields] if self.form is automaton else fields
        return jnp.asarray(speed / 2), [jnp.asarray(x, self.dtype) for x in fields]

    def _kernel(self, a):
        return (life if self.form is automaton else star)(
            a, len(self.axes or self.shape), self.halo
        )

    def with_stencils(self, speed, fields, backend="auto"):
        dtype = self.dtype if self.form is automaton else None
        options = {"boundary": self.boundary, "axes": self.axes or None, "dtype": dtype}
        return self.form(
            jaxstencil.stencil(self._kernel, backend=backend, **options), speed, fields
        )

    def with_slices(self, speed, fields):
        axes = self.axes or range(len(self.shape))
        pads = [(self.halo * (axis in axes),) * 2 for axis in range(len(self.shape))]
        spread = lambda u: self._kernel(Shifted(jnp.pad(u, pads, self.boundary), self.halo, axes))
        return self.form(spread, speed, fields)

    def iterated(self, speed, fields, backend="auto"):
        step = functools.partial(self.with_stencils, speed, backend=backend)
        return jaxstencil.iterate(step, fields, self.steps, backend=backend)

    def compiled(self, fun, arguments):
        """A new function, so that JAX compiles it afresh."""
        return functools.partial(
            jax.jit(lambda *xs: fun(*xs)).lower(*arguments).compile(), *arguments
        )


GRID = [
    Workload((1000,), wave, 2),
    Workload((1 << 20,), halo=4, boundary="wrap"),
    Workload((500, 4001), axes=(1,), boundary="edge"),
    Workload((32, 32)),
    Workload((64, 64), fields=2, boundary="wrap"),
    Workload((128, 128), wave, 2, dtype="float64", boundary="edge"),
    Workload((257, 255), chained, 3),
    Workload((384, 384), wave, 2),
    Workload((1024, 1024)),
    Workload((1024, 1024), automaton, boundary="wrap", dtype="bool"),
    Workload((2000, 1000), automaton, dtype="uint8"),
    Workload((700, 900), fields=9, boundary="wrap"),
    Workload((400, 1200), wave, 2, halo=4),
    Workload((2048, 2048), wave, 2, boundary="reflect", dtype="float64"),
    Workload((3001, 2999), halo=2, boundary="edge"),
    Workload((40_000, 24), boundary="edge"),
    Workload((12, 100_003), wave, 2),
    Workload((512, 512, 3), axes=(0, 1), boundary="edge"),
    Workload((64, 96, 96), axes=(1, 2), boundary="wrap"),
    Workload((32, 32, 32), boundary="wrap"),
    Workload((64, 64, 64), wave, 2, halo=2, dtype="float64"),
    Workload((96, 96, 96), chained, 6),
    Workload((128, 128, 128), wave, 2),
    Workload((200, 180, 50), fields=2, boundary="edge"),
    Workload((16, 501, 499), halo=2),
    Workload((256, 256, 256), boundary="wrap"),
    Workload((192, 192, 256), wave, 2, halo=4),
    Workload((24, 24, 24, 64), boundary="wrap"),
]
