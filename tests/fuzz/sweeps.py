"""Random sweeps, against the nested loop that assigns in place."""

import dataclasses
import math
from unittest import mock

import jax.numpy as jnp
import numpy as np

import jaxstencil
from jaxstencil import Dirichlet, Neumann
from jaxstencil.lowering.llvm import host
from jaxstencil.lowering.llvm.sweep import jobs, schedule
from tests import reference
from tests.fuzz import expressions
from tests.fuzz.program import Program, is_float, values

# The reference takes a cell at a time.
_MOST_CELLS = 1500


def random_bands(dice):
    """Any schedule that is legal, however slow, with short tiles and several threads."""

    def choose(sweep, scalar):
        widest = host.target().lanes(x.dtype for x in schedule.in_order(scalar.values))
        plan = dice.pick(*schedule.ways(sweep, widest, 1, 4))
        steps = host.target().lanes([]) * dice.pick(1, 1, 2)
        return dataclasses.replace(
            plan,
            steps=steps,
            tiles=-(-(sweep.kernel.shape[plan.column_axis] + plan.skew * (plan.rows - 1)) // steps),
            job_axes=dice.between(0, len(plan.counts)),
            tasks=dice.between(1, 3),
        )

    return mock.patch.object(jobs, "schedule", choose)


def sweep(dice, dtype):
    shape = list(dice.shape(dice.pick(1, 2, 2, 2, 3)))
    shape[0] = dice.between(10, 40) if dice.chance(0.3) else shape[0]
    while math.prod(shape) > _MOST_CELLS:
        shape[np.argmax(shape)] //= 2
    rank, fields, others = len(shape), dice.pick(1, 1, 2), dice.pick(0, 1)
    axes = tuple(map(int, dice.permutation(rank)[: dice.pick(rank, dice.between(1, rank))]))
    axes = axes if dice.chance(0.3) else tuple(sorted(axes))

    def read(window):
        index = [dice.pick(-1, -1, 0, 0, 1, 1, dice.between(-3, 3)) for _ in axes]
        if dice.chance(0.15):
            axis = dice.between(0, len(axes) - 1)
            index[axis] = dice.pick(slice(index[axis], index[axis] + 2), dice.between(-20, 20))
        return window, tuple(index)

    count = fields + others
    reads = [read(k) for k in [*range(count), *dice.integers(0, count, dice.between(1, 2))]]
    ends = lambda entry: [entry.start, entry.stop - 1] if isinstance(entry, slice) else [entry]
    columns = zip(*(index for _, index in reads))
    offsets = ([0, *(k for entry in column for k in ends(entry))] for column in columns)
    halo = [(min(each), max(each)) for each in offsets]
    any_rule = [*reference.READ_RULES, *[Dirichlet, Neumann] * is_float(dtype), "valid"]
    any_rule += [dice.pick("skip", "keep")] * 2
    common = dice.pick(*any_rule)
    rules = [[common if dice.chance(0.7) else dice.pick(*any_rule) for _ in "lh"] for _ in axes]
    reverse = dice.pick(False, True, *[tuple(dice.chance(0.5) for _ in axes)] * 2)
    operations = expressions.FLOAT if is_float(dtype) else expressions.INTEGER
    trees = [expressions.random(dice, len(reads) + 1, operations) for _ in range(fields)]
    has_position, returned = dice.chance(0.25), dice.pick(fields, 1)

    def kernel(xp, weight, own, *rest):
        leaves = [xp.max((*own, *rest)[window][index]) for window, index in reads]
        weight = xp.asarray(weight).astype(leaves[0].dtype)
        found = [expressions.evaluate(xp, tree, [*leaves, weight], operations) for tree in trees]
        if has_position:
            found[0] += xp.asarray(own[0].position[-1] % 3 - own[0].position[0] % 2).astype(dtype)
        if not is_float(dtype):
            return tuple(x + sum(leaves) for x in found)
        # A contraction, so that rounding errors do not grow from cell to cell.
        return tuple(0.1 * xp.tanh(x) + sum(leaves) * (0.6 / len(leaves)) for x in found)

    def run(xp, apply, weight, cval, *arrays):
        wall = lambda rule: rule if isinstance(rule, str) else rule(cval)
        boundary = [tuple(map(wall, sides)) for sides in rules]
        bound = lambda *windows: kernel(xp, weight, *windows)
        options = {"boundary": boundary, "cval": cval, "reverse": reverse, "axes": axes}
        return list(apply(bound, arrays[:fields], *arrays[fields:], **options))[:returned]

    def ours(backend, *arrays):
        apply = lambda f, *xs, **options: jaxstencil.sweep(f, **options, backend=backend)(*xs)
        return run(jnp, apply, *arrays)

    looped = lambda *args, **options: reference.sweep(*args, **options, halo=halo)
    return Program(
        f"{shape=} {axes=} {fields=} {returned=} {reads=} {rules=} {reverse=} {trees}",
        [values(each, dtype) for each in [(), (), *[tuple(shape)] * count]],
        ours,
        lambda *arrays: run(np, looped, *arrays),
    )
