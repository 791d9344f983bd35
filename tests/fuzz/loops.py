"""Random masked loops and recurrences, against Python loops over all lanes at once."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import lax

import jaxstencil
from tests.fuzz import expressions
from tests.fuzz.program import Program, is_float, values


def masked(dice, dtype):
    """A lane whose `rate` is negative would never end, and is kept out by a mask or a branch."""
    lanes = tuple(min(size, 300) for size in dice.shape(dice.pick(0, 1, 1, 1, 2)))
    guard = dice.pick("mask", "mask", "mask", "cond", "switch")
    nested, max_steps = dice.chance(0.15), dice.pick(None, None, 0, 1, 3, 20)
    own, tree = dice.pick((), (), (), (2,)), expressions.random(dice, 3, size=dice.pick(1, 2))
    shared = dice.pick(None, 0)

    def advance(xp, clock, y, weight):
        one = lambda y: 0.3 * xp.tanh(expressions.evaluate(xp, tree, [y, clock, weight])) + 0.6 * y
        return xp.stack([one(y[1]), y[0]]) if own else one(y)

    def lane(backend, rate, y, weight):
        def body(state):
            clock, y, trips = state
            y = advance(jnp, clock, y, weight)
            if nested:
                halve = lambda pair: (pair[0] + rate + 0.4, 0.5 * pair[1] + 0.1)
                y = lax.while_loop(lambda pair: pair[0] < 1, halve, (clock, y))[1]
            return clock + rate + 0.2, y, trips + 1

        start = jnp.zeros_like(rate), jnp.stack([y, -y]) if own else y, jnp.int32(0)
        loop = functools.partial(
            jaxstencil.masked_while,
            lambda s: s[0] < 1.1,
            body,
            max_steps=max_steps,
            backend=backend,
        )
        if guard == "mask":
            clock, y, trips = loop(start, mask=rate > 0)
        elif guard == "cond":
            clock, y, trips = jaxstencil.cond(rate > 0, loop, lambda s: s, start)
        else:
            clock, y, trips = jaxstencil.switch(jnp.int32(rate > 0), [lambda s: s, loop], start)
        return [clock, y.sum(), trips]

    def ours(backend, *arrays):
        fun = functools.partial(lane, backend)
        for _ in lanes:
            fun = jax.vmap(fun, (0, 0, shared))
        return fun(*arrays)

    def expected(rate, y, weight):
        clock, y, trips = np.zeros(lanes), np.stack([y, -y]) if own else y, np.zeros(lanes, "i4")
        while (live := (rate > 0) & (clock < 1.1) & (trips != max_steps)).any():
            new, inner = advance(np, clock, y, weight), clock
            while nested and (going := live & (inner < 1)).any():
                new, inner = np.where(going, 0.5 * new + 0.1, new), inner + rate + 0.4
            clock, y, trips = clock + live * (rate + 0.2), np.where(live, new, y), trips + live
        return [clock, y.sum(0) if own else y, trips]

    inputs = [values(lanes, dtype, -0.5, 1), values(lanes, dtype)]
    inputs.append(values(() if shared is None else lanes, dtype))
    text = f"{lanes=} {guard=} {nested=} {max_steps=} {own=} {shared=} {tree}"
    return Program(text, inputs, ours, expected)


def _series(dice):
    shape = dice.shape(dice.pick(1, 2, 2, 2, 3))
    axis = dice.between(0, len(shape) - 1)
    lanes = shape[:axis] + shape[axis + 1 :]
    return (*lanes[:axis], min(shape[axis], 70), *lanes[axis:]), axis, lanes


def recurrence(dice, dtype):
    shape, axis, lanes = _series(dice)
    states, reverse = dice.pick(1, 1, 2), dice.chance(0.3)
    cut = dice.between(0, shape[axis]) if dice.chance(0.15) else None
    operations = expressions.FLOAT if is_float(dtype) else expressions.INTEGER
    drive, output = (expressions.random(dice, n, operations, dice.pick(0, 1, 2)) for n in (3, 5))

    def step(xp, closed, state, x, parameter):
        push = expressions.evaluate(xp, drive, [x, parameter, closed], operations)
        # A contraction, so that rounding errors do not grow with time.
        new = 0.6 * state[-1] / (1 + x * x) + 0.3 * push if is_float(x) else 3 * state[-1] + push
        leaves = [x, parameter, closed, new, state[0]]
        return (new, *state[:-1]), expressions.evaluate(xp, output, leaves, operations) + new

    def ours(backend, xs, parameter, closed, *state):
        f, chunks = functools.partial(step, jnp, closed), []
        order = slice(None, None, -1 if reverse else 1)
        for chunk in [xs] if cut is None else jnp.split(xs, [cut], axis)[order]:
            state, ys = jaxstencil.scan_along_axis(
                f, state, chunk, parameter, axis=axis, reverse=reverse, backend=backend
            )
            chunks.append(ys)
        return [*state, jnp.concatenate(chunks[order], axis)]

    def expected(xs, parameter, closed, *state):
        ys = np.empty_like(xs)
        for t in range(shape[axis])[:: -1 if reverse else 1]:
            now = (*[slice(None)] * axis, t)
            state, ys[now] = step(np, closed, state, xs[now], parameter)
        return [*(np.broadcast_to(each, lanes) for each in state), ys]

    shapes = [shape, dice.broadcastable(lanes), ()]
    shapes += [dice.broadcastable(lanes) for _ in range(states)]
    text = f"{shapes=} {axis=} {reverse=} {cut=} {drive} {output}"
    return Program(text, [values(each, dtype) for each in shapes], ours, expected)


def _set(xp, line, index, value):
    return (
        np.where(np.arange(len(line)) == index, value, line)
        if xp is np
        else line.at[index].set(value)
    )


def _slid(xp, line):
    return np.append(line[0], line[:-1]) if xp is np else line.at[1:].set(line[:-1])


def _set_twice(xp, line, index, value):
    body = lambda k, line: _set(xp, line, (index + 2 * k) % len(line), value - line[index] / 2)
    return body(1, body(0, line)) if xp is np else lax.fori_loop(0, 2, body, line)


def _set_if(xp, line, index, value):
    changed = lambda line: _set(xp, line, index, value)
    if xp is np:
        return changed(line) if index % 2 else line
    return lax.cond(index % 2 == 1, changed, lambda line: line, line)


# Each takes the array module, a line, an index into it and a value, and gives a line.
LINE_CHANGES = {
    "set": _set,
    "set a fixed place": lambda xp, line, index, value: _set(xp, line, 5, value),
    "add": lambda xp, line, index, value: _set(xp, line, index, 0.5 * line[index] + value),
    "roll": lambda xp, line, index, value: xp.roll(line, 3),
    "push": lambda xp, line, index, value: xp.concatenate([value[None], line[:-1]]),
    "append": lambda xp, line, index, value: xp.append(line[1:], value),
    "assign a slice": lambda xp, line, index, value: _set(xp, _slid(xp, line), 0, value),
    "set if": lambda xp, line, index, value: xp.where(
        index % 2 == 1, _set(xp, line, index, value), line
    ),
    "flip": lambda xp, line, index, value: line[::-1],
    "in a loop": _set_twice,
    "in a branch": _set_if,
}


def line(dice, dtype):
    """A large state, which a step changes in ways that may or may not leave it in memory."""
    size, lanes, length = dice.between(33, 70), dice.pick(1, 2, 9), dice.between(1, 80)
    names = [*LINE_CHANGES, *list(LINE_CHANGES)[:8] * 2]
    changes = [(dice.pick(*names), dice.between(0, 9)) for _ in range(dice.between(1, 3))]
    taps, reverse = dice.integers(-size, size, len(changes)).tolist(), dice.chance(0.3)

    def step(xp, gain, state, x):
        line, clock = state
        for (name, pace), tap in zip(changes, taps):
            index = (clock * pace + tap) % size
            x = 0.4 * (x + gain * xp.tanh(line[index]) + line[tap])
            line = LINE_CHANGES[name](xp, line, index, x)
        return (line, clock + 1), x + line[taps[0]]

    def ours(backend, line, xs, gain):
        f, start = functools.partial(step, jnp, gain), (line, np.arange(lanes, dtype=np.int32))
        options = {"reverse": reverse, "state_ndim": (1, 0), "backend": backend}
        (line, _), ys = jaxstencil.scan_along_axis(f, start, xs, **options)
        return [line, ys]

    def expected(line, xs, gain):
        states, ys = [(line, lane) for lane in range(lanes)], np.empty_like(xs)
        for lane, t in itertools.product(range(lanes), range(length)[:: -1 if reverse else 1]):
            states[lane], ys[lane, t] = step(np, gain, states[lane], xs[lane, t])
        return [np.array([line for line, _ in states]), ys]

    inputs = [values(each, dtype) for each in [(size,), (lanes, length), ()]]
    return Program(
        f"{size=} {lanes=} {length=} {changes} {taps=} {reverse=}", inputs, ours, expected
    )


def signal(dice, dtype):
    shape, axis, lanes = _series(dice)
    name = dice.pick("lfilter", "sosfilt")
    zeros, poles = (3, 3) if name == "sosfilt" else (dice.between(2, 4), dice.between(1, 4))
    sections = (dice.between(1, 2),) if name == "sosfilt" else ()
    state = (*sections, *lanes[:axis], max(zeros, poles) - 1, *lanes[axis:])

    def run(xp, module, x, b, a, zi, **options):
        a = xp.concatenate([xp.ones((*sections, 1), a.dtype) * (1 if sections else 1.25), a], -1)
        coefficients = [xp.concatenate([b, a], -1)] if sections else [b, a]
        return list(getattr(module, name)(*coefficients, x, axis, zi, **options))

    inputs = [values(shape, dtype), values((*sections, zeros), dtype)]
    inputs += [values((*sections, poles - 1), dtype, -0.3, 0.3), values(state, dtype)]
    return Program(
        f"{name} {shape=} {axis=} {zeros=} {poles=} {sections=}",
        inputs,
        lambda backend, *arrays: run(jnp, jaxstencil.signal, *arrays, backend=backend),
        functools.partial(run, np, scipy.signal),
    )
