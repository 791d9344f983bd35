"""What every generator makes, and the random choices that they share."""

import dataclasses
from collections.abc import Callable

import numpy as np

BACKENDS = ("xla", "llvm", "triton_interpreter")
# For functions with no `backend`: "auto" picks native code, and picks XLA when exporting.
UNNAMED = ("auto", "exported")
# Stands for a back end where a program is its own oracle, and is run without this package.
UNFUSED = "unfused"


@dataclasses.dataclass(frozen=True)
class Program:
    """One function from arrays to a list of arrays, written twice."""

    text: str
    inputs: list[Callable]  # Each draws one argument from a generator.
    ours: Callable  # (backend, *arguments)
    expected: Callable | None  # (*arguments), in NumPy, with floats in f64. None for UNFUSED
    backends: tuple = BACKENDS
    runs_eagerly: bool = True
    derivatives: int = 0


class Dice(np.random.Generator):
    """A generator whose choices are plain Python values."""

    def __init__(self, *seed):
        super().__init__(np.random.PCG64(seed))

    def pick(self, *options):
        return options[self.integers(len(options))]

    def between(self, low, high):
        return int(self.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.random() < probability)

    def shape(self, rank):
        """Sizes on both sides of a vector's width, and now and then enough for several threads."""
        shape = [self.pick(1, 2, 3, 4, 5, 7, 8, 9) for _ in range(rank)]
        if rank and self.chance(0.5):
            shape[self.pick(-1, self.between(0, rank - 1))] = self.between(10, 70)
        if rank and self.chance(0.015):
            axis = self.between(0, rank - 1)
            shape[axis] *= self.between(20_000, 100_000) // int(np.prod(shape))
        return tuple(shape)

    def broadcastable(self, shape):
        trailing = shape[self.between(0, len(shape)) :]
        return tuple(size if self.chance(0.7) else 1 for size in trailing)


def values(shape, dtype, low=None, high=None):
    """Draws floats around zero, and integers from most of a narrow dtype's range."""
    kind = np.dtype(dtype).kind
    if low is None:
        low, high = {"f": (-1.5, 1.5), "i": (-120, 120), "u": (0, 250), "b": (0, 3)}[kind]

    def draw(dice):
        drawn = dice.uniform(low, high, shape)
        return np.asarray(drawn if kind == "f" else np.floor(drawn)).astype(dtype)

    return draw


def is_float(x):
    return np.dtype(getattr(x, "dtype", x)).kind == "f"
