"""Random time loops, with the steps that the stepping tests make, and sources and receivers."""

import jax
import numpy as np

import jaxstencil
from tests.fuzz.program import Program, values
from tests.stepping import programs


def steps(dice, dtype):
    drawn = programs.Program.random(dice, dtype, dice.pick(1, 2, 2, 2, 3))
    fields, structure = jax.tree.flatten(drawn.state)
    shape, count = fields[0].shape, dice.pick(0, 1, 2, 3, 5, 9)
    checkpoints, has_points = dice.pick(None, None, 2, 3, 16), dice.chance(0.4)
    source, receiver = (tuple(dice.between(0, size - 1) for size in shape) for _ in range(2))

    def ours(backend, speed, pushes, *fields):
        step, state = drawn.step(backend, speed), structure.unflatten(fields)
        if not has_points:
            return jax.tree.leaves(jaxstencil.iterate(step, state, count, checkpoints=checkpoints))

        def driven(state, push):
            first, *rest = jax.tree.leaves(step(state))
            first = first.at[source].add(push)
            return structure.unflatten([first, *rest]), first[receiver]

        return jax.tree.leaves(jaxstencil.scan(driven, state, pushes, checkpoints=checkpoints))

    def expected(speed, pushes, *fields):
        heard = np.zeros(count)
        for t, push in enumerate(pushes):
            state = drawn.in_numpy(1, structure.unflatten(fields), speed)
            fields = [np.array(field) for field in jax.tree.leaves(state)]
            fields[0][source] += push * has_points
            heard[t] = fields[0][receiver]
        return [*fields, heard] if has_points else list(fields)

    inputs = [values(drawn.speed.shape, dtype, 0.5, 1), values((count,), dtype)]
    inputs += [values(shape, dtype, 0, 1)] * len(fields)
    text = f"{count} of {drawn.form.__name__} {drawn.sweeps} {shape=} {checkpoints=} {has_points=}"
    return Program(text, inputs, ours, expected)
