"""Random stencils. The reference evaluates the kernel on shifted slices of padded arrays."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxstencil
from jaxstencil import Dirichlet, Neumann
from tests import reference
from tests.fuzz import expressions
from tests.fuzz.program import Program, is_float, values

# Each takes the array module, and a block of cells along the last axis.
REDUCTIONS = {
    "sum": lambda xp, block: block.sum(-1, dtype=block.dtype),
    "max": lambda xp, block: block.max(-1),
    "second": lambda xp, block: xp.sort(block, -1)[..., 1 % block.shape[-1]],
    "dot": lambda xp, block: block @ np.arange(1, block.shape[-1] + 1).astype(block.dtype),
}


def _offsets(entry):
    return range(entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry]


@dataclasses.dataclass
class Stencil:
    axes: tuple
    reads: list  # (window, index, reduction)
    tree: tuple
    rules: list  # By window, axis and side.
    stride: tuple
    extra: str | None

    @classmethod
    def random(cls, dice, ndim, windows, dtype, plain=False, wide=False):
        """A `plain` one returns a single array, of its input's shape."""
        axes = tuple(map(int, dice.permutation(ndim)[: dice.pick(ndim, dice.between(1, ndim))]))
        axes = axes if dice.chance(0.4) else tuple(sorted(axes))

        def read():
            index = [dice.pick(-1, 0, 1, 0, dice.between(-4, 4)) for _ in axes]
            if dice.chance(0.25):
                axis, step = dice.between(0, len(axes) - 1), dice.pick(1, 1, 2, -1)
                index[axis] = slice(index[axis], index[axis] + step * dice.between(1, 3), step)
            if wide and dice.chance(0.7):
                spanned = dice.permutation(len(axes))[: dice.between(1, len(axes))]
                least = round(26 ** (1 / len(spanned)))
                for axis in spanned:
                    side = dice.between(least, least * 3 // 2 + 1)
                    index[axis] = slice(low := dice.between(-side, 1), low + side, 1)
            return dice.between(0, windows - 1), tuple(index), dice.pick(*REDUCTIONS)

        reads = [read() for _ in range(dice.between(1, 3))]
        copies = [*reference.READ_RULES, *[Dirichlet, Neumann] * is_float(dtype)]
        any_rule = [*copies, *["valid"] * (not plain), dice.pick("skip", "keep")]
        common = dice.pick(*any_rule)
        side = lambda: common if dice.chance(0.6) else dice.pick(*any_rule)
        rules = [[(side(), side()) for _ in axes]] * windows
        if windows > 1 and dice.chance(0.4):
            other = lambda rule: dice.pick(*copies) if rule in copies else rule
            rules[1] = [tuple(map(other, sides)) for sides in rules[0]]
        stride = tuple(1 if plain or dice.chance(0.75) else dice.pick(2, 3) for _ in axes)
        extras = [None, None, "position", *["patch", "pair", "lookup"] * (not plain)]
        operations = expressions.FLOAT if is_float(dtype) else expressions.INTEGER
        tree = expressions.random(dice, len(reads) + 1, operations)
        return cls(axes, reads, tree, rules, stride, dice.pick(*extras))

    def halo(self):
        columns = zip(*(index for _, index, _ in self.reads))
        ends = [[0, *(k for entry in column for k in _offsets(entry))] for column in columns]
        return [(min(each), max(each)) for each in ends]

    def _kernel(self, xp, read, look_up, position, weight):
        blocks = [read(which, index) for which, index, _ in self.reads]
        leaves = [
            REDUCTIONS[name](xp, block) if block.shape[-1] > 1 else block[..., 0]
            for block, (*_, name) in zip(blocks, self.reads)
        ]
        operations = expressions.FLOAT if is_float(leaves[0]) else expressions.INTEGER
        weight = xp.asarray(weight).astype(leaves[0].dtype)
        value = expressions.evaluate(xp, self.tree, [*leaves, weight], operations) + leaves[0]
        if self.extra == "position":
            value = value + (position[-1] % 3 - position[0] % 2).astype(value.dtype)
        if self.extra == "lookup":
            value = value + look_up(position[-1] % 7 - 3)
        if self.extra == "patch":
            return [blocks[-1] * value[..., None]]
        is_pair = self.extra == "pair" and len(self.rules) > 1
        return [value, leaves[-1] * weight] if is_pair else [value]

    def _boundary(self, window, shape, wall):
        def rule(name, axis):
            if isinstance(name, str):
                return name
            others = shape[:axis] + shape[axis + 1 :]
            is_array = len(self.rules) == 1 and axis % 2 == 0
            return name(wall * reference.noise(*others) if is_array else wall)

        pairs = zip(self.axes, self.rules[window])
        return [(rule(low, axis), rule(high, axis)) for axis, (low, high) in pairs]

    def ours(self, backend, arrays, weight, cval):
        def kernel(a, b=None):
            read = lambda which, index: jnp.ravel((a, b)[which][index])
            look_up = lambda offset: a[(offset,) * len(self.axes)]
            return self._kernel(jnp, read, look_up, a.position, weight)

        shape = arrays[0].shape
        rules = {name: self._boundary(i, shape, cval) for i, name in enumerate("ab"[: len(arrays)])}
        return jaxstencil.stencil(
            kernel,
            boundary=rules["a"] if self.rules[0] is self.rules[-1] else rules,
            cval=cval,
            axes=self.axes,
            stride=self.stride,
            neighborhood=self.halo() if self.extra == "lookup" else None,
            backend=backend,
        )(*arrays)

    def expected(self, arrays, weight, cval):
        arrays = [x.astype(np.int32) if x.itemsize < 4 else x for x in arrays]
        shape, halo = arrays[0].shape, self.halo()
        padded = [
            reference.pad(x, self.axes, halo, self._boundary(i, shape, cval), cval)
            for i, x in enumerate(arrays)
        ]
        kept = [np.arange(size) for size in shape]
        for axis, (low, high), sides, step in zip(self.axes, halo, self.rules[0], self.stride):
            first, last = (rule == "valid" for rule in sides)
            kept[axis] = np.arange(-low * first, shape[axis] - high * last, step)
        cells = np.ix_(*kept)

        def shifted(which, offsets):
            index = list(cells)
            for axis, offset, (low, high) in zip(self.axes, offsets, halo):
                index[axis] = cells[axis] + np.clip(offset, low, high) - low
            return padded[which][tuple(index)]

        def read(which, index):
            taps = itertools.product(*map(_offsets, index))
            return np.stack([shifted(which, offsets) for offsets in taps], -1)

        look_up = lambda offset: shifted(0, [offset] * len(self.axes))
        results = self._kernel(np, read, look_up, [cells[axis] for axis in self.axes], weight)
        for axis, (low, high), sides in zip(self.axes, halo, self.rules[0]):
            for rule, leaves in zip(sides, [cells[axis] < -low, cells[axis] + high >= shape[axis]]):
                for i, result in enumerate(results if rule in ("skip", "keep") else []):
                    own = (..., *[None] * (result.ndim - len(shape)))
                    held = cval if rule == "skip" else arrays[i][cells][own]
                    results[i] = np.where(leaves[own], held, result)
        return results


def stencil(dice, dtype, wide=False):
    shape, windows = dice.shape(dice.pick(1, 2, 2, 2, 3)), dice.pick(1, 1, 2)
    spare = dice.pick(0, 0, 2)
    drawn = Stencil.random(dice, len(shape), windows, dtype, wide=wide)
    shapes = [shape, tuple(n + spare * (a in drawn.axes) for a, n in enumerate(shape))][:windows]
    return Program(
        f"{drawn} on {shapes}",
        [values(each, dtype) for each in [(), (), *shapes]],
        lambda backend, weight, cval, *arrays: drawn.ours(backend, arrays, weight, cval),
        lambda weight, cval, *arrays: drawn.expected(arrays, weight, cval),
    )


def chain(dice, dtype):
    """Two stencils and arithmetic, for `fuse` to merge or for `iterate` to repeat."""
    shape = dice.shape(dice.pick(1, 2, 2, 3))
    first, second = (Stencil.random(dice, len(shape), n, dtype, plain=True) for n in (1, 2))
    steps = dice.pick(None, None, None, 2, 3)

    def step(apply, weight, cval, u):
        (middle,) = apply(first, [u], weight, cval)
        return 0.2 * apply(second, [0.3 * middle + 0.1 * u, u], weight, cval)[0]

    def ours(backend, weight, cval, u):
        apply = lambda drawn, *arguments: drawn.ours(backend, *arguments)
        if steps is None:
            return [jaxstencil.fuse(lambda *arguments: step(apply, *arguments))(weight, cval, u)]
        return [jaxstencil.iterate(lambda u: step(apply, weight, cval, u), u, steps)]

    def expected(weight, cval, u):
        for _ in range(steps or 1):
            u = step(Stencil.expected, weight, cval, u)
        return [u]

    inputs = [values(each, dtype, -0.8, 0.8) for each in [(), (), shape]]
    return Program(f"{steps=} of {first} and {second} on {shape}", inputs, ours, expected)


def channels(dice, dtype):
    """A mix of the channels of two neighbours, weighed by a field that has none."""
    grid = tuple(min(size, 90) for size in dice.shape(dice.pick(1, 2, 2)))
    given, made, end = dice.pick(1, 2, 3, 9), dice.pick(1, 2, 3), dice.pick("first", "last")
    taps = [tuple(dice.between(-2, 2) for _ in grid) for _ in range(3)]
    rule, tree = dice.pick("wrap", "edge", "reflect", "constant"), expressions.random(dice, 3)
    placed = lambda xp, x, *move: xp.moveaxis(x, *move) if end == "first" else x

    def ours(backend, x, weight, mix):
        def kernel(x, weight):
            leaves = [x[taps[0]], x[taps[1]], weight[taps[2]]]
            one = lambda *leaves: expressions.evaluate(jnp, tree, leaves) + leaves[0]
            return jax.vmap(one, (0, 0, None))(*leaves) @ mix

        run = jaxstencil.stencil(kernel, boundary=rule, channels=end, backend=backend)
        return [placed(jnp, run(placed(jnp, x, -1, 0), weight), 0, -1)]

    def expected(x, weight, mix):
        def shifted(x, tap):
            padded = np.pad(x, [(2, 2)] * len(grid) + [(0, 0)], rule)
            return padded[tuple(slice(2 + k, 2 + k + n) for k, n in zip(tap, grid))]

        leaves = list(map(shifted, [x, x, weight[..., None]], taps))
        return [(expressions.evaluate(np, tree, leaves) + leaves[0]) @ mix]

    inputs = [values(each, dtype) for each in [(*grid, given), grid, (given, made)]]
    return Program(f"{grid=} {given=} {made=} {end=} {taps=} {rule} {tree}", inputs, ours, expected)
