"""Branches and loops, run by all the lanes of a vector together."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._base import compat, meshes
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._compiler.scalar.array_ops import choose
from jaxstencil._compiler.scalar.arrays import Nodes, elementwise, flatten, from_list, unflatten
from jaxstencil._compiler.scalar.scalarize import Scalarizer
from jaxstencil._ir import jaxprs, tables
from jaxstencil._ir.control.flow import Flow, Rewind, Switch, While
from jaxstencil._ir.control.lanes import Lanes, outermost_first
from jaxstencil._ir.graph import Step
from jaxstencil._ir.program import Node
from jaxstencil._transforms.control import rewind

_LONGEST_UNROLLED = 32

State = list[Nodes]


def while_loop(
    s: Scalarizer,
    initial: Sequence[Nodes],
    test: Callable[[Scalarizer, State], Node],
    body: Callable[[Scalarizer, State], Sequence[Nodes]],
) -> State:
    """Lanes that are not active leave at once, and those that have left are idle in the body."""

    initial = list(map(s.nodes, initial))

    def step(carried: Sequence[Node]) -> tuple[Node, list[Node]]:
        state = unflatten(carried, initial)
        running = s.only_where(test(s, state))
        return running.active, flatten(body(running, state))

    return unflatten(s.program.loop(flatten(initial), step), initial)


def _cond(
    s: Scalarizer, step: Step, index: Nodes, *operands: Nodes, branches: Any, **params: Any
) -> State:
    return _branches(s, index.item(), branches, operands)


def _platform_index(s: Scalarizer, step: Step, *, platforms: Any) -> Nodes:
    """Each branch has some platforms, or None if it is the default."""
    own = {"llvm": "cpu", "triton": "cuda"}.get(s.backend)
    found = [k for k, names in enumerate(platforms) if names is None or own in names]
    if not found:
        raise Unsupported(f"it has a branch for each platform, and none for {own or 'any other'}")
    return s.constants(found[0], step.avals[0])


def _branches(s: Scalarizer, which: Node, branches: Any, operands: Sequence[Nodes]) -> State:
    p = s.program
    if which.op == "constant":
        return s.jaxpr(branches[min(max(int(which.constant), 0), len(branches) - 1)], operands)
    numbers = [p.constant(i, which.dtype) for i in range(len(branches))]
    results = [
        s.only_where(p.apply("eq", choose(p, which, numbers), number)).jaxpr(branch, operands)
        for number, branch in zip(numbers, branches)
    ]
    return [
        elementwise(lambda *options: choose(p, which, options), *each) for each in zip(*results)
    ]


def _while(
    s: Scalarizer,
    step: Step,
    *arrays: Nodes,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> State:
    count = cond_nconsts + body_nconsts
    if cond_jaxpr.out_avals[0].shape:
        raise Unsupported("it has a while loop under vmap")
    return while_loop(
        s,
        arrays[count:],
        lambda s, state: s.jaxpr(cond_jaxpr, [*arrays[:cond_nconsts], *state])[0].item(),
        lambda s, state: s.jaxpr(body_jaxpr, [*arrays[cond_nconsts:count], *state]),
    )


def _scan(
    s: Scalarizer, step: Step, *arrays: Nodes, jaxpr: Any, length: int, reverse: bool, **_: Any
) -> State:
    const_count, carry_count = compat.scan_counts(step.eqn)
    consts, rest = arrays[:const_count], arrays[const_count:]
    carry, xs = list(map(s.nodes, rest[:carry_count])), list(map(s.nodes, rest[carry_count:]))
    y_avals = step.avals[carry_count:]
    if length > _LONGEST_UNROLLED and not xs and not y_avals:
        return _counted_loop(s, length, carry, lambda s, state: s.jaxpr(jaxpr, [*consts, *state]))
    ys = [np.empty(aval.shape, object) for aval in y_avals]
    for i in reversed(range(length)) if reverse else range(length):
        results = s.jaxpr(jaxpr, [*consts, *carry, *(x[i, ...] for x in xs)])
        carry = results[:carry_count]
        for y, result in zip(ys, results[carry_count:]):
            y[i, ...] = result
    return carry + ys


def _counted_loop(
    s: Scalarizer, length: int, initial: State, body: Callable[[Scalarizer, State], State]
) -> State:
    p = s.program
    number = functools.partial(p.constant, dtype=np.int32 if length < 2**31 else np.int64)
    return while_loop(
        s,
        [from_list([number(0)], ()), *initial],
        lambda _, state: p.apply("lt", state[0].item(), number(length)),
        lambda s, state: [
            from_list([p.apply("add", state[0].item(), number(1))], ()),
            *body(s, state[1:]),
        ],
    )[1:]


def one_lane(s: Scalarizer, flow: Flow, control: Nodes, *arrays: Nodes) -> State:
    """The results of a masked branch or loop."""
    if isinstance(flow, Switch):
        return _branches(s, control.item(), flow.jaxprs, arrays)
    if isinstance(flow, Rewind):
        return _rewind(s, flow, control, *arrays)
    assert isinstance(flow, While)
    consts, initial = jaxprs.split(arrays, len(flow.consts))
    return while_loop(
        s.only_where(control.item()),
        initial,
        lambda s, state: s.jaxpr(flow.test, [*consts, *state])[0].item(),
        lambda s, state: s.jaxpr(flow.body, [*consts, *state]),
    )


def _rewind(s: Scalarizer, flow: Rewind, trips: Nodes, *arrays: Nodes) -> State:
    avals = [jax.core.ShapedArray((), np.int32), *map(meshes.unvarying, flow.back.in_avals)]
    rewinding = lambda xs: rewind.one_lane(flow, *xs, way=rewind.rewind_in_blocks)
    return s.jaxpr(jaxprs.trace(rewinding, avals), [trips, *arrays])


def _masked(
    s: Scalarizer, step: Step, *arrays: Nodes, flow: Flow, lanes: Lanes, backend: str
) -> State:
    """The lanes of a `vmap` inside the code are unrolled."""
    if backend != "auto" and backend.removesuffix("_interpreter") != s.backend:
        raise Unsupported(f"it holds a masked_while with backend={backend!r}")
    if math.prod(lanes.shape()) > _LONGEST_UNROLLED:
        raise Unsupported(f"it holds a vmap over a loop or branch, of shape {lanes.shape()}")
    results = [s.constants(np.zeros(aval.shape), aval) for aval in step.avals]
    for lane in np.ndindex(lanes.shape()):
        at = lambda axes, lane=lane: (*(lane[-1 - i] for i in outermost_first(axes)), ...)
        own = [s.nodes(x)[at(axes)] if axes else x for x, axes in zip(arrays, lanes.operands)]
        for result, axes, x in zip(results, lanes.results, one_lane(s, flow, *own)):
            if axes != lanes.all:
                x = elementwise(functools.partial(s.program.apply, "add"), result[at(axes)], x)
            result[at(axes)] = x
    return results


_RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "masked_switch": _masked,
    "masked_while": _masked,
    "jaxstencil_local": lambda s, step, x: x,
    "platform_index": _platform_index,
    "scan": _scan,
    "while": _while,
}
tables.UNROLLED.update(_RULES)
