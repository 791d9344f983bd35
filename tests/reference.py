"""Stencils as plain NumPy loops, and derivatives by finite differences. Nothing here uses JAX."""

import itertools

import numpy as np

from jaxstencil import Dirichlet, Neumann

CELL_RULES = ("skip", "keep", "valid")
READ_RULES = ("constant", "edge", "reflect", "symmetric", "wrap")


def noise(*shape, seed=0, dtype=np.float32):
    """Values between 0.5 and 1.5, where logarithms and quotients are tame."""
    return (np.random.default_rng([seed, *shape]).random(shape) + 0.5).astype(dtype)


class Window:
    """A padded array, indexed relative to one cell."""

    def __init__(self, padded, shape, cell, axes, halo):
        self.padded, self.shape, self.cell, self.axes, self.halo = padded, shape, cell, axes, halo
        self.position = tuple(cell[axis] for axis in axes)

    def __getitem__(self, index):
        line = tuple(slice(None) if a in self.axes else i for a, i in enumerate(self.cell))
        block = self.padded[line].transpose(np.argsort(np.argsort(self.axes)))
        entries = index if isinstance(index, tuple) else (index,)
        centres = [i - low for i, (low, _) in zip(self.position, self.halo)]
        return block[tuple(map(_shifted, entries, centres))]


def _shifted(entry, centre):
    if not isinstance(entry, slice):
        return centre + np.asarray(entry)[()]
    stop = centre + entry.stop
    return slice(centre + entry.start, stop if stop >= 0 else None, entry.step)


def stencil(kernel, *arrays, halo, boundary="skip", cval=0, axes=None, stride=1):
    """`kernel` at every cell, for one result. `boundary` may be a dict by position in `arrays`."""
    arrays = [np.asarray(array) for array in arrays]
    shape = arrays[0].shape
    axes = tuple(range(len(shape))) if axes is None else tuple(a % len(shape) for a in axes)
    by_window = boundary if isinstance(boundary, dict) else dict.fromkeys(range(9), boundary)
    rules = [_sides(by_window[i], len(axes)) for i in range(len(arrays))]
    padded = [pad(array, axes, halo, each, cval) for array, each in zip(arrays, rules)]

    def value_at(cell):
        windows = [Window(p, x.shape, cell, axes, halo) for p, x in zip(padded, arrays)]
        with np.errstate(all="ignore"):
            value = np.asarray(kernel(*windows))
        for axis, (low, high), sides in zip(axes, halo, rules[0]):
            for rule, leaves in zip(
                sides, [cell[axis] + low < 0, cell[axis] + high >= shape[axis]]
            ):
                if leaves and rule in ("skip", "keep"):
                    value = np.full_like(value, cval if rule == "skip" else arrays[0][cell])
        return value

    cells = [range(size) for size in shape]
    strides = np.broadcast_to(stride, len(axes))
    for axis, (low, high), (first, last), step in zip(axes, halo, rules[0], strides):
        cells[axis] = range(-low * (first == "valid"), shape[axis] - high * (last == "valid"), step)
    values = np.array([value_at(cell) for cell in itertools.product(*cells)])
    return values.reshape(*map(len, cells), *values.shape[1:])


def _sides(boundary, rank):
    entries = boundary if isinstance(boundary, list) else [boundary] * rank
    return [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]


def pad(array, axes, halo, rules, cval):
    """Pads the axes in order. A wall's values are lengthened to match the axes padded before it."""
    shape, done = array.shape, []
    for axis, (low, high), sides in zip(axes, halo, rules):
        lines = []
        for index in [*range(low, 0), *range(shape[axis], shape[axis] + high)]:
            rule = sides[index >= 0]
            source = _source(index, shape[axis], rule)
            line = np.take(array, [source], axis)
            if isinstance(rule, Dirichlet):
                line = 2 * _wall(rule.v, shape, axis, done) - line
            elif isinstance(rule, Neumann):
                line = line + _wall(rule.g, shape, axis, done) * abs(index - source)
            elif rule in ("constant", *CELL_RULES):
                line = np.full_like(line, cval)
            lines.append(line)
        array = np.concatenate([*lines[:-low], array, *lines[-low:]], axis)
        done.append((axis, low, high, sides))
    return array


def _source(index, size, rule):
    mode = rule if rule in READ_RULES[1:] else "edge" if isinstance(rule, str) else "symmetric"
    return np.pad(np.arange(size), abs(index), mode)[index + abs(index)]


def _wall(values, shape, axis, done):
    wall = np.expand_dims(np.broadcast_to(values, shape[:axis] + shape[axis + 1 :]), axis)
    for other, low, high, sides in done:
        cells, size = np.arange(low, shape[other] + high), shape[other]
        wraps = np.where(cells < 0, sides[0] == "wrap", sides[1] == "wrap")
        sources = np.where(wraps, cells % size, cells.clip(0, size - 1))
        wall = np.take(wall, sources, other)
    return wall


def derivative(fun, point, *directions, step=1e-3):
    """The mixed derivative of `fun(*point)`, once along each direction. The error is O(step**4)."""
    if not directions:
        return fun(*point)

    def moved(by):
        there = [np.asarray(x, np.float64) + by * d for x, d in zip(point, directions[0])]
        return derivative(fun, there, *directions[1:], step=step)

    return (8 * (moved(step) - moved(-step)) - (moved(2 * step) - moved(-2 * step))) / (12 * step)
