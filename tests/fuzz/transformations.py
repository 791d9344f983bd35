"""Each makes one program of another: by JAX on our side, and by loops and differences in NumPy."""

import contextvars
import dataclasses
import functools

import jax
import numpy as np
from jax import lax

import jaxstencil
from tests.fuzz.program import UNFUSED, Dice, is_float, values

difference_step = contextvars.ContextVar("difference_step", default=1e-4)


def _changed(program, name, **changes):
    return dataclasses.replace(program, text=f"{name} of {program.text}", **changes)


def _invisible(name, wrap, *, is_ours=False):
    def transform(dice, program):
        def ours(backend, *xs):
            # An oracle does without this package, and must be able to run uncompiled.
            fun = functools.partial(program.ours, backend)
            return fun(*xs) if is_ours and backend == UNFUSED else wrap(fun)(*xs)

        return _changed(program, name, ours=ours)

    return transform


def _some(dice, positions):
    return [i for i in positions if dice.chance(0.6)] or [dice.pick(*positions)]


def _replaced(xs, positions, news):
    by_position = dict(zip(positions, news))
    return [by_position.get(i, x) for i, x in enumerate(xs)]


def _example(program):
    dice = Dice(0)
    return [draw(dice) for draw in program.inputs]


def _looped(program, name, size, axes, ours):
    def stacked(draw, axis):
        return draw if axis is None else lambda d: np.stack([draw(d) for _ in range(size)], axis)

    def expected(*xs):
        at = lambda i: [x if axis is None else np.take(x, i, axis) for x, axis in zip(xs, axes)]
        return [np.stack(ys) for ys in zip(*(program.expected(*at(i)) for i in range(size)))]

    inputs = list(map(stacked, program.inputs, axes))
    return _changed(program, f"{name} {size} {axes}", inputs=inputs, ours=ours, expected=expected)


def vmap(dice, program):
    xs = _example(program)
    mapped = _some(dice, range(len(xs)))
    axes = _replaced([None] * len(xs), mapped, [dice.between(0, xs[i].ndim) for i in mapped])
    ours = lambda backend, *xs: jax.vmap(functools.partial(program.ours, backend), axes)(*xs)
    axes = tuple(axes)
    return _looped(program, "vmap", dice.pick(1, 2, 3, 3), axes, ours)


def scan(dice, program):
    positions = range(len(program.inputs))
    mapped, loop = _some(dice, positions), dice.pick(lax.scan, lax.scan, jaxstencil.scan)

    def ours(backend, *xs):
        step = lambda _, now: ((), program.ours(backend, *_replaced(xs, mapped, now)))
        return loop(step, (), [xs[i] for i in mapped])[1]

    axes = [0 if i in mapped else None for i in positions]
    return _looped(program, "lax.scan" if loop is lax.scan else "scan", 2, axes, ours)


def _derivative(dice, program, name, differentiate, contract):
    """The values, and then `contract` of the slopes along directions that are further inputs."""
    xs = _example(program)
    moving, count = _some(dice, [i for i, x in enumerate(xs) if is_float(x)]), len(xs)

    def ours(backend, *xs):
        def fun(*moved):
            ys = program.ours(backend, *_replaced(xs[:count], moving, moved))
            return [y for y in ys if is_float(y)]

        return differentiate(fun, tuple(xs[i] for i in moving), xs[count:])

    def expected(*xs):
        def moved(by):
            there = [xs[i] + by * direction for i, direction in zip(moving, xs[count:])]
            return [
                y for y in program.expected(*_replaced(xs[:count], moving, there)) if is_float(y)
            ]

        step = difference_step.get()
        after, before = moved(step), moved(-step)
        slopes = [(a - b) / (2 * step) for a, b in zip(after, before)]
        return [*((a + b) / 2 for a, b in zip(after, before)), *contract(slopes)]

    return _changed(
        program,
        f"{name} {moving}",
        inputs=program.inputs + [values(xs[i].shape, xs[i].dtype, -1, 1) for i in moving],
        ours=ours,
        expected=expected,
        derivatives=program.derivatives + 1,
    )


def jvp(dice, program):
    differentiate = lambda fun, point, directions: jax.tree.leaves(jax.jvp(fun, point, directions))
    return _derivative(dice, program, "jvp", differentiate, list)


def grad(dice, program):
    """A gradient is checked by its product with a random direction, which any wrong entry moves."""

    def weights(y):
        return (Dice(y.size).uniform(-1, 1, y.shape) / np.sqrt(max(y.size, 1))).astype(y.dtype)

    def differentiate(fun, point, directions):
        ys, pullback = jax.vjp(fun, *point)
        gradients = pullback([weights(y) for y in ys])
        return [*ys, sum((g * direction).sum() for g, direction in zip(gradients, directions))]

    contract = lambda slopes: [sum((slope * weights(slope)).sum() for slope in slopes)]
    return _derivative(dice, program, "grad", differentiate, contract)


TRANSFORMATIONS = {
    "jit": _invisible("jit", jax.jit),
    "checkpoint": _invisible("checkpoint", jax.checkpoint),
    "fuse": _invisible("fuse", jaxstencil.fuse, is_ours=True),
    "masked": _invisible("masked", jaxstencil.masked, is_ours=True),
    "vmap": vmap,
    "scan": scan,
    "jvp": jvp,
    "grad": grad,
}
