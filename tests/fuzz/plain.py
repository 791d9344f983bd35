"""Random programs of ordinary JAX, whose oracle is the same program without this package."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from tests.fuzz import idioms
from tests.fuzz.program import UNFUSED, Dice, Program, is_float, values

BACKENDS = ("llvm", "triton_interpreter")
_MOST_ELEMENTS = 20_000


def _shape(dice):
    rank = dice.pick(1, 2, 2, 2, 2, 3)
    shape = [dice.between(1, [0, 150, 45, 12][rank]) for _ in range(rank)]
    shape[-1] = max(shape[-1], 2) + 40 * dice.chance(0.2)
    if rank < 3 and dice.chance(0.3):
        shape.insert(dice.pick(0, rank), dice.pick(2, 3, 3, 5))
    return tuple(shape)


def _inputs(dice, dtype, shape):
    """Fields that may be staggered, and now and then have a NaN and an infinity."""
    is_spoiled = is_float(dtype) and dice.chance(0.15)

    def draw(shape, dice):
        x = values(shape, dtype)(dice)
        if is_spoiled:
            x.flat[dice.integers(x.size, size=2)] = np.nan, np.inf
        return x

    shapes = [shape, tuple(size + (size > 5 and dice.chance(0.3)) for size in shape)]
    return [functools.partial(draw, each) for each in shapes]


def _apply(dice, choices, count, arrays):
    """Each idiom takes the latest array, mostly. Returns every array so far."""
    arrays = list(arrays)
    for _ in range(count):
        x, y = arrays[-1] if dice.chance(0.75) else dice.pick(*arrays), dice.pick(*arrays)
        new = dice.pick(*choices)(dice, x, y)
        if new.ndim and 1 < new.size <= _MOST_ELEMENTS:
            arrays.append(new)
    return arrays


def _fused(backend, fun):
    return fun if backend == UNFUSED else jaxstencil.fuse(fun, backend=backend)


def function(dice, dtype):
    seed, shape, count = dice.between(0, 2**31), _shape(dice), dice.pick(1, 2, 2, 3, 3, 4, 6)
    is_adjoint = is_float(dtype) and dice.chance(0.15)

    def fun(*fields):
        dice = Dice(seed)
        arrays = _apply(dice, idioms.EVERY, count, fields)
        return [
            idioms.arithmetic(dice, arrays[-1], arrays[-2]),
            *arrays[-2:-1][: dice.between(0, 1)],
        ]

    def adjoint(*fields):
        results, pull = jax.vjp(fun, *fields)
        return list(pull(results))

    ours = lambda backend, *fields: _fused(backend, adjoint if is_adjoint else fun)(*fields)
    text = f"{count} idioms from {seed=} on {shape}, {is_adjoint=}"
    return Program(text, _inputs(dice, dtype, shape), ours, None, BACKENDS)


def loop(dice, dtype):
    seed, shape, count = dice.between(0, 2**31), _shape(dice), dice.pick(1, 1, 2, 2, 4)
    choices, steps = dice.pick(idioms.LOCAL, idioms.LOCAL, idioms.EVERY), dice.pick(1, 2, 3, 7)
    form = dice.pick("fori_loop", "lax.scan", "nested", "iterate", "scan")
    point = tuple(np.array([dice.between(0, size - 1)]) for size in shape)

    def step(fixed, state):
        dice = Dice(seed)
        *_, before, last = _apply(dice, choices, count, [fixed, *state])
        new = idioms.blend(dice, idioms.fitted(dice, last, state[1]), state[1])
        return idioms.fitted(dice, dice.pick(state[1], before, new), state[0]), new

    def driven(fixed, where, state, push):
        dice, (first, second) = Dice(seed, 1), step(fixed, state)
        where = dice.pick(point, where)
        second = second.at[where].set(push) if dice.chance(0.5) else second
        heard = dice.pick(second[where], first[1::3], first, second.max(0), jnp.max(first))
        return (first, second), heard

    def run(backend, pushes, *state):
        where = tuple(i + (pushes[0] != pushes[0]) * 0 for i in point)
        plain, scanned = (
            functools.partial(step, state[0]),
            functools.partial(driven, state[0], where),
        )
        looped = lambda count, state: lax.fori_loop(0, count, lambda _, state: plain(state), state)
        if form == "nested":
            return lax.scan(lambda state, _: (looped(steps, state), state[0]), state, length=2)
        if form == "iterate" and backend != UNFUSED:
            return jaxstencil.iterate(plain, state, steps, backend=backend)
        if form == "scan" and backend != UNFUSED:
            return jaxstencil.scan(scanned, state, pushes, reverse=steps == 3, backend=backend)
        if "scan" in form:
            return lax.scan(scanned, state, pushes, reverse=steps == 3)
        return looped(steps, state)

    def ours(backend, *arrays):
        fun = functools.partial(run, backend)
        return jax.tree.leaves(
            (fun if form in ("iterate", "scan") else _fused(backend, fun))(*arrays)
        )

    text = f"{form} of {steps} steps of {count} idioms from {seed=} on {shape}"
    return Program(
        text, [values((steps,), dtype), *_inputs(dice, dtype, shape)], ours, None, BACKENDS
    )
