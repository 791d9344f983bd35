"""Stencils and sweeps as NumPy loops, and derivatives by finite differences. None uses JAX."""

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


class _LiveWindow:
    """An array that may be changing, indexed relative to one cell. Walls are scalars."""

    def __init__(self, array, cell, axes, rules, cval):
        self.array, self.cell, self.axes, self.rules, self.cval = array, cell, axes, rules, cval
        self.shape, self.position = array.shape, tuple(cell[axis] for axis in axes)

    def __getitem__(self, index):
        entries = index if isinstance(index, tuple) else (index,)
        for k, entry in enumerate(entries):
            if isinstance(entry, slice):
                offsets = range(entry.start, entry.stop, entry.step or 1)
                return np.array([self[*entries[:k], i, *entries[k + 1 :]] for i in offsets])
        cell = list(self.cell)
        for axis, offset in zip(self.axes, entries):
            cell[axis] += offset
        value = self._padded(cell, len(self.axes))
        is_narrow = self.array.dtype.kind in "iu" and self.array.itemsize < 4
        return np.int32(value) if is_narrow else self.array.dtype.type(value)

    def _padded(self, cell, count):
        """Once the first `count` axes are padded."""
        if not count:
            return self.array[tuple(cell)]
        index, size = cell[axis := self.axes[count - 1]], self.shape[self.axes[count - 1]]
        if 0 <= index < size:
            return self._padded(cell, count - 1)
        if (rule := self.rules[count - 1][bool(index >= 0)]) in ("constant", *CELL_RULES):
            return self.cval
        source = _source(index, size, rule)
        value = self._padded([*cell[:axis], source, *cell[axis + 1 :]], count - 1)
        if isinstance(rule, Neumann):
            return value + rule.g * abs(index - source)
        return 2 * rule.v - value if isinstance(rule, Dirichlet) else value


def sweep(kernel, first, *others, halo, boundary="keep", cval=0, reverse=False, axes=None):
    """The nested loop that assigns in place. `first` is an array or a tuple of them."""
    is_one = not isinstance(first, tuple)
    fields = [np.array(x) for x in ([first] if is_one else first)]
    shape = fields[0].shape
    axes = tuple(range(len(shape))) if axes is None else tuple(a % len(shape) for a in axes)
    rules, backwards = _sides(boundary, len(axes)), np.broadcast_to(reverse, len(axes))
    orders, box = [range(size) for size in shape], [slice(None)] * len(shape)
    for axis, (low, high), sides, back in zip(axes, halo, rules, backwards):
        orders[axis] = orders[axis][:: -1 if back else 1]
        start, stop = -low * (sides[0] == "valid"), shape[axis] - high * (sides[1] == "valid")
        box[axis] = slice(start, max(stop, 0))
    for cell in itertools.product(*orders):
        rims = [
            rule
            for axis, (low, high), sides in zip(axes, halo, rules)
            for rule, leaves in zip(sides, [cell[axis] < -low, cell[axis] + high >= shape[axis]])
            if leaves and rule in CELL_RULES
        ]
        if "valid" in rims or rims[-1:] == ["keep"]:
            continue
        windows = [_LiveWindow(np.asarray(x), cell, axes, rules, cval) for x in (*fields, *others)]
        own, rest = tuple(windows[: len(fields)]), windows[len(fields) :]
        with np.errstate(all="ignore"):
            values = [cval] * len(fields) if rims else kernel(own[0] if is_one else own, *rest)
            for field, value in zip(fields, [values] if is_one and not rims else values):
                field[cell] = np.asarray(value).astype(field.dtype)
    return fields[0][tuple(box)] if is_one else tuple(field[tuple(box)] for field in fields)
