"""The derivatives of each kind of control flow, which are control flow again.

Everything here is derived for one lane, and runs only on the lanes that ran the original. So an
idle lane never multiplies a zero cotangent by an infinite slope.

A loop is differentiated with its trip count known: that count, and not its mask, comes first.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control import dependence
from jaxstencil._ir.control.flow import Flow, Loop, Rewind, Switch, While
from jaxstencil._ir.control.lanes import Axes
from jaxstencil._ir.jaxprs import Jaxpr, call, pick, place, split, trace
from jaxstencil._transforms import custom_rules

Flags = Sequence[bool]
_COUNT = jax.core.ShapedArray((), np.int32)
_ARBITRARY_PULLBACKS = ("custom_vjp_call", "call_hi_primitive")


class Laned(NamedTuple):
    """An array, and the lane axes that it starts with."""

    array: Any
    axes: Axes = frozenset()


# `run(flow, operands, result_axes)` binds a primitive. A result whose axes are None has them all.
# With None for `result_axes` it binds for one lane.
Run = Callable[[Flow, Sequence[Laned], Sequence[Axes | None] | None], list[Laned]]


def counting(loop: While) -> While:
    """The same loop, with its trips counted in one more piece of state."""
    groups = loop.body.in_avals, [_COUNT]
    body = trace(lambda xs, count: [*call(loop.body, *xs), count[0] + 1], *groups)
    return dataclasses.replace(
        loop, jaxprs=(body, trace(lambda xs, _: call(loop.test, *xs), *groups))
    )


def perturbed_results(flow: Flow, perturbed: Flags) -> list[bool]:
    """Which results have tangents, given which of the operands after the first do."""
    if isinstance(flow, Switch):
        return list(map(any, zip(*(compat.jvp_jaxpr(j, perturbed)[1] for j in flow.jaxprs))))
    assert isinstance(flow, Loop)
    perturbed = _settled(flow, perturbed)
    if isinstance(flow, Rewind):
        carry = perturbed[len(flow.body.in_avals) :]
        return compat.jvp_jaxpr(flow.back, perturbed, carry + [False] * len(flow.totals))[1]
    return perturbed[len(flow.consts) :]


def values_under_jvp(flow: Flow, perturbed: Flags) -> Flow:
    """The flow that gives the results that go with those tangents."""
    if not any(custom_rules.count(jaxpr.jaxpr.eqns) for jaxpr in flow.jaxprs):
        return flow
    flags = _settled(flow, perturbed) if isinstance(flow, Loop) else perturbed

    def values(jaxpr: Jaxpr) -> Jaxpr:
        moving = [i for i in range(len(jaxpr.in_avals)) if flags[i]]
        is_test = isinstance(flow, While) and jaxpr is flow.test
        return jaxpr if is_test else custom_rules.values_of_jaxpr(jaxpr, moving)

    return flow.map_jaxprs(values)


def push_forward(
    flow: Flow,
    operands: Sequence[Laned],
    tangents: Sequence[Laned | None],
    result_axes: Sequence[Axes],
    run: Run,
) -> list[Laned]:
    """The tangents of the perturbed results."""
    control, *primals = operands
    perturbed = [tangent is not None for tangent in tangents]
    wanted = perturbed_results(flow, perturbed)
    if isinstance(flow, Switch):
        avals = flow.jaxprs[0].in_avals
        derived = flow.map_jaxprs(
            lambda branch: trace(
                lambda xs, dxs: _jvp(branch, xs, perturbed, dxs, wanted)[1],
                avals,
                _tangent_avals(avals, perturbed),
            )
        )
        given = [tangent for tangent in tangents if tangent is not None]
        return run(derived, [*operands, *given], pick(result_axes, wanted))

    assert isinstance(flow, Loop)
    perturbed = _settled(flow, perturbed)
    avals = flow.back.in_avals if isinstance(flow, Rewind) else flow.body.in_avals
    counts = len(flow.consts), len(flow.state)
    flags = split(perturbed, *counts)
    # Constants, state and carry are each followed by their tangents.
    paired = lambda xs, dxs: [
        group
        for x, dx, flag in zip(split(xs, *counts), split(dxs, *counts), flags)
        for group in (x, pick(dx, flag))
    ]
    groups = paired(avals, [aval.to_tangent_aval() for aval in avals])
    tangents = _or_zeros(tangents, avals, perturbed)
    arrays = [x for group in paired(primals, tangents) for x in group]

    def forward(c: Any, dc: Any, x: Any, dx: Any) -> list[Any]:
        x, dx = _jvp(flow.body, c + x, flags[0] + flags[1], dc + dx, flags[1])
        return x + dx

    body = trace(forward, *groups[:4])
    if not isinstance(flow, Rewind):
        return _repeat(body, flow.most_trips, control, arrays, run)[len(flow.state) :]

    def backward(c: Any, dc: Any, x: Any, dx: Any, b: Any, db: Any) -> list[Any]:
        values, slopes = _jvp(flow.back, c + x + b, perturbed, dc + dx + db, wanted)
        return values[: len(b)] + slopes

    paired_flow = dataclasses.replace(flow, jaxprs=(body, trace(backward, *groups)))
    axes = [None] * len(flow.carry) + pick(result_axes, wanted)
    return run(paired_flow, [control, *arrays], axes)[len(flow.carry) :]


def pull_back(
    flow: Flow,
    operands: Sequence[Laned],
    wanted: Sequence[Axes | None],
    cotangents: Sequence[Laned | None],
    run: Run,
) -> list[Laned | None]:
    """The cotangents of the operands after the first, with the `wanted` axes. None means zero."""
    rule = {Switch: _pull_switch, While: _pull_while, Rewind: _pull_rewind}[type(flow)]
    return rule(flow, operands, wanted, cotangents, run)  # type: ignore[operator]


def _pull_switch(flow: Switch, operands: Any, wanted: Any, cotangents: Any, run: Run) -> list[Any]:
    moving, seeded = _present(wanted), _present(cotangents)
    groups = flow.jaxprs[0].in_avals, _tangent_avals(flow.results, seeded)
    derived = flow.map_jaxprs(
        lambda branch: trace(lambda xs, cts: _vjp(branch, xs, moving, seeded, cts)[1], *groups)
    )
    results = run(derived, [*operands, *pick(cotangents, seeded)], pick(wanted, moving))
    return place(results, moving, wanted)


def _pull_while(flow: While, operands: Any, wanted: Any, cotangents: Any, run: Run) -> list[Any]:
    count = len(flow.consts)
    # State that no cotangent reaches is left out: a residual norm may have no slope at zero.
    positions = [frozenset([i]) for i in range(len(wanted))]
    sources = dependence.follow_loop(flow.body, *split(positions, count))
    reached = dependence.union(pick(sources, _present(cotangents)))
    moving = [x and i in reached for i, x in enumerate(_settled(flow, _present(wanted)))]
    summed, carried = split(moving, count)

    def backward(xs: Any, cts: Any) -> list[Any]:
        terms, carry = split(_vjp(flow.body, xs, moving, carried, cts)[1], sum(summed))
        return carry + terms

    avals = flow.body.in_avals
    back = trace(backward, avals, _tangent_avals(flow.state, carried))
    # A custom rule's own forward pass is the one that JAX differentiates again.
    everything = [True] * len(flow.state)
    body = trace(lambda xs: _vjp(flow.body, xs, moving, everything, None)[0], avals)
    is_linear = not any(
        eqn.primitive.name in _ARBITRARY_PULLBACKS for eqn in jaxprs.equations([flow.body])
    )
    results = run(
        Rewind((body, back), flow.most_trips, is_linear or _is_linear(back, len(avals))),
        [*operands, *pick(_or_zeros(cotangents, flow.state, carried), carried)],
        pick(wanted[count:], carried) + pick(wanted[:count], summed),
    )
    carry, totals = split(results, sum(carried))
    return place(totals + carry, moving, [None] * len(moving))


def _pull_rewind(flow: Rewind, operands: Any, wanted: Any, cotangents: Any, run: Run) -> list[Any]:
    """Another rewind. The carry's cotangent `g` runs forward beside the state `x`, and the state's
    cotangent `s` runs backward beside the carry `b`. The totals' cotangents `t` are constants.
    """
    counts = len(flow.consts), len(flow.state)
    control, consts, state, carry = split(operands, 1, *counts)
    summed, carried, _ = split(_settled(flow, _present(wanted)), *counts)
    moving, whole = summed + carried, [True] * len(carry)
    seeded = whole + _present(cotangents[len(carry) :])
    g_avals, t_avals = split(_tangent_avals(flow.results, seeded), len(carry))
    g0, t0 = split(pick(_or_zeros(cotangents, flow.results, seeded), seeded), len(carry))
    groups = flow.consts, t_avals, flow.carry, flow.state, g_avals, [_COUNT]

    def forward(c: Any, t: Any, last: Any, x: Any, g: Any, left: Any) -> list[Any]:
        following, left = call(flow.body, *c, *x), [left[0] - 1]
        if not flow.is_linear:
            # The slope depends on the carry at this trip, which only a rewind from the end gives.
            arrays = list(map(Laned, left + c + following + last))
            last = [b.array for b in run(flow, arrays, None)[: len(last)]]
        only_carry = [False] * len(moving) + whole
        return following + _vjp(flow.back, c + x + last, only_carry, seeded, g + t)[1] + left

    def backward(c: Any, t: Any, _: Any, x: Any, g: Any, __: Any, b: Any, s: Any) -> list[Any]:
        fixed = [False] * len(b)
        values, direct = _vjp(flow.back, c + x + b, moving + fixed, seeded, g + t)
        later = _vjp(flow.body, c + x, moving, carried, s)[1]
        terms, s = split(map(jnp.add, direct, later), sum(summed))
        return values[: len(b)] + s + terms

    body = trace(forward, *groups)
    arrays = consts + t0 + carry + state + g0 + control
    results: list[Any] = [None] * len(moving)
    if any(moving):
        s_avals = _tangent_avals(flow.state, carried)
        back = trace(backward, *groups, flow.carry, s_avals)
        _, s, totals = split(
            run(
                dataclasses.replace(flow, jaxprs=(body, back)),
                control + arrays + carry + [Laned(ad.zeros_like_aval(aval)) for aval in s_avals],
                [None] * len(carry)
                + pick(wanted[len(consts) : len(moving)], carried)
                + pick(wanted[: len(consts)], summed),
            ),
            len(carry),
            len(s_avals),
        )
        results = place(totals + s, moving, results)
    if not any(_present(wanted[len(moving) :])):
        return results + [None] * len(carry)
    return results + _repeat(body, flow.most_trips, control[0], arrays, run)[len(state) : -1]


def _repeat(body: Jaxpr, most: int, trips: Laned, arrays: list[Laned], run: Run) -> list[Laned]:
    """The state after `trips`. Testing again could round differently, and stop somewhere else."""
    groups = body.in_avals, [_COUNT]
    step = trace(lambda xs, left: [*call(body, *xs), left[0] - 1], *groups)
    loop = While((step, trace(lambda _, left: [left[0] > 0], *groups)), most)
    return run(loop, [Laned(np.True_), *arrays, trips], [None] * len(loop.results))[:-1]


def _settled(loop: Loop, perturbed: Flags) -> list[bool]:
    """The operands that have tangents on any trip."""
    consts, state, carry = split(perturbed, len(loop.consts), len(loop.state))
    while (new := compat.jvp_jaxpr(loop.body, consts + state, state)[1]) != state:
        state = list(new)
    while isinstance(loop, Rewind):
        kept = carry + [False] * len(loop.totals)
        new = compat.jvp_jaxpr(loop.back, consts + state + carry, kept)[1][: len(carry)]
        if list(new) == carry:
            break
        carry = list(new)
    return consts + state + carry


def _is_linear(back: Jaxpr, count: int) -> bool:
    """Whether the slopes with respect to the inputs after `count` are the same everywhere."""
    moving = [i >= count for i in range(len(back.in_avals))]
    seeded = [True] * len(back.out_avals)
    pull = functools.partial(_vjp, back, moving=moving, seeded=seeded)
    try:
        slopes = trace(lambda xs, cts: pull(xs, cotangents=cts)[1], back.in_avals, back.out_avals)
    except (NotImplementedError, TypeError, ValueError):
        return False
    sources = dependence.union(dependence.sources_of(slopes))
    return sources.isdisjoint(range(count, len(moving)))


def _jvp(
    jaxpr: Jaxpr, primals: list[Any], perturbed: Flags, tangents: list[Any], wanted: Flags
) -> list[list[Any]]:
    derived, _ = compat.jvp_jaxpr(jaxpr, perturbed, list(wanted))
    return split(call(derived, *primals, *tangents), len(jaxpr.out_avals))


def _vjp(
    jaxpr: Jaxpr, primals: list[Any], moving: Flags, seeded: Flags, cotangents: list[Any] | None
) -> tuple[list[Any], list[Any]]:
    """All the results, and the cotangents of the `moving` inputs if there are any to pull back."""

    def of_moving(*values: Any) -> tuple[list[Any], list[Any]]:
        results = call(jaxpr, *place(values, moving, primals))
        return pick(results, seeded), results

    _, pull, results = jax.vjp(of_moving, *pick(primals, moving), has_aux=True)
    if cotangents is None:
        return results, []
    return results, list(pull(list(cotangents)))


def _present(items: Sequence[Any]) -> list[bool]:
    return [item is not None for item in items]


def _tangent_avals(avals: Sequence[Any], flags: Flags) -> list[Any]:
    return [aval.to_tangent_aval() for aval in pick(avals, flags)]


def _or_zeros(values: Sequence[Laned | None], avals: Sequence[Any], needed: Flags) -> list[Any]:
    return [
        Laned(ad.zeros_like_aval(aval.to_tangent_aval())) if x is None and is_needed else x
        for x, aval, is_needed in zip(values, avals, needed)
    ]
