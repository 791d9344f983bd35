"""Native rules that are written for one call, and run a batch in a loop round that code."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._ir.mapped import Mapped
from jaxstencil.lowering.llvm import native
from jaxstencil.lowering.llvm.builder import Int
from jaxstencil.lowering.llvm.memory import Memory


@dataclasses.dataclass(frozen=True)
class Call:
    """Tasks that never wait for one another, and do `work` in all.

    The first `in_place` results take over the memory of as many operands.
    """

    emit_task: Callable[[native.Task], None]
    results: Sequence[Any]
    tasks: int = 1
    work: float = 0
    in_place: int = 0


def mappable(describe: Callable[..., Call]) -> Callable[..., list[Any]]:
    """`describe(*types, **params)` becomes the rule of a `Shortcut`."""

    @functools.wraps(describe)
    def rule(*arrays: Any, mapped: Mapped, **params: Any) -> list[Any]:
        ranks = [sum(flags[i] for flags in mapped) for i in range(len(arrays))]
        types = [jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for x, rank in zip(arrays, ranks)]
        call = describe(*types, **params)
        operands, in_place = list(arrays), call.in_place
        for flags in mapped:
            first = flags.index(True)
            size = operands[first].shape[-types[first].ndim - 1]
            for i in range(in_place):
                if not flags[i]:
                    operands[i] = _repeated(operands[i], size, types[i].ndim)
            flags = tuple(flag or i < in_place for i, flag in enumerate(flags))
            call = _for_each(call, size, [x if flag else None for x, flag in zip(types, flags)])
            types = [_stacked(x, size) if flag else x for x, flag in zip(types, flags)]
        aliases = {i: i for i in range(in_place)}
        return native.call(
            call.emit_task, operands, call.results, tasks=call.tasks, aliases=aliases
        )

    return rule


def _for_each(call: Call, size: int, lanes: Sequence[Any]) -> Call:
    """`lanes` has the type of one lane of each operand, or None where they all share it."""
    units = call.tasks * size
    tasks = native.task_count(call.work * size, units)

    def emit_task(task: native.Task) -> None:
        with task.code.loop(*task.share(units, tasks)) as unit:
            of_lane = functools.partial(_of_lane, unit // call.tasks)
            operands = list(map(of_lane, task.operands, lanes))
            results = list(map(of_lane, task.results, call.results))
            call.emit_task(
                native.Task(task.code, unit % call.tasks, operands, results, task.scratch)
            )

    results = [_stacked(x, size) for x in call.results]
    return Call(emit_task, results, tasks, call.work * size, call.in_place)


def _of_lane(lane: Int, memory: Memory, like: Any) -> Memory:
    size = 0 if like is None else math.prod(like.shape) * memory.dtype.itemsize
    return (memory.viewed_as("u1") + lane * size).viewed_as(memory.dtype)


def _stacked(like: Any, size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, *like.shape), like.dtype)


def _repeated(array: Any, size: int, inner_axes: int) -> Any:
    return jnp.repeat(jnp.expand_dims(array, -inner_axes - 1), size, -inner_axes - 1)
