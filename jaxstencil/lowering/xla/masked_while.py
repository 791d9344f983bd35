"""Masked branches and loops as JAX's own, on all the lanes at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.control.flow import Flow, Rewind, Switch, While
from jaxstencil._ir.control.lanes import Axes, Lanes, outermost_first
from jaxstencil._ir.control.varying import call_locally, zeros
from jaxstencil._ir.jaxprs import split
from jaxstencil._transforms.control import rewind
from jaxstencil.lowering.xla import idle_lanes
from jaxstencil.lowering.xla.idle_lanes import Live
from jaxstencil.lowering.xla.rounding import needs_steadying, steadied

_ONE_LANE_AT_A_TIME = (None, "sequential", "sequential_unrolled")


def lower(*arrays: Any, flow: Flow, lanes: Lanes) -> list[Any]:
    # Without their mesh in force, new arrays such as zeros would not be sharded like the lanes.
    meshes = [axis.mesh for axis in lanes.axes if axis.mesh is not None]
    with jax.sharding.use_abstract_mesh(meshes[0]) if meshes else contextlib.nullcontext():
        return _all_lanes(flow, lanes, arrays)


def _all_lanes(flow: Flow, lanes: Lanes, arrays: Sequence[Any]) -> list[Any]:
    if 0 in lanes.shape():
        return list(map(zeros, map(lanes.aval, flow.results, lanes.results)))
    lane = functools.partial(one_lane, flow)
    if not flow.steering(lanes.operands):
        results = lanes.map(lane, lanes.operands)(*arrays)
    elif _calls_out(flow):
        results = _in_turn(lane, arrays, lanes, outermost_first(lanes.all))
    elif isinstance(flow, Switch):
        return _switch(flow, lanes, *arrays)
    elif isinstance(flow, Rewind):
        return _rewind(flow, lanes, *arrays)
    else:
        assert isinstance(flow, While)
        results = _while(flow, lanes, *arrays)
    return [lanes.summed(x, lanes.all, axes) for x, axes in zip(results, lanes.results)]


def one_lane(flow: Flow, control: Any, *arrays: Any, way: Any = rewind.rewind) -> list[Any]:
    if isinstance(flow, Switch):
        branches = [functools.partial(_call, branch) for branch in flow.jaxprs]
        return lax.switch(control, branches, *arrays)
    if isinstance(flow, Rewind):
        return rewind.one_lane(flow, control, *arrays, way=way, call=_call)
    assert isinstance(flow, While)
    consts, state = split(arrays, len(flow.consts))
    test = lambda state: _call(flow.test, *consts, *state)[0]
    body = lambda state: _call(flow.body, *consts, *state)
    if idle_lanes.is_harmless(flow.test):
        return lax.while_loop(lambda state: control & test(state), body, state)

    def step(pair: Any) -> Any:
        state = body(pair[1])
        return test(state), state

    running = lax.cond(control, test, lambda _: False, state)
    return lax.while_loop(lambda pair: pair[0], step, (running, state))[1]


def _call(jaxpr: jaxprs.Jaxpr, *arrays: Any) -> list[Any]:
    if not any(map(needs_steadying, jaxprs.equations([jaxpr]))) or jaxpr.effects:
        return call_locally(jaxpr, *arrays)
    _, outputs = graph.as_graph(jaxpr)
    run = lambda _, *xs: graph.evaluate(outputs, lambda x: xs[x.label], apply=steadied(outputs))
    return call_locally(jaxpr, *arrays, run=run)


def _calls_out(flow: Flow) -> bool:
    """Whether anyone could tell that an idle lane had repeated a live lane's work."""
    return bool(jaxprs.side_effects(flow.effects)) or any(
        eqn.primitive.name == "pure_callback" and eqn.params["vmap_method"] in _ONE_LANE_AT_A_TIME
        for eqn in jaxprs.equations(flow.jaxprs)
    )


def _in_turn(
    fun: Callable[..., list[Any]], arrays: Sequence[Any], lanes: Lanes, axes: Sequence[int]
) -> list[Any]:
    if not axes:
        return fun(*arrays)
    has = [axes[0] in each for each in lanes.operands]
    step = lambda _, xs: (None, _in_turn(fun, jaxprs.place(xs, has, arrays), lanes, axes[1:]))
    return lax.scan(step, None, jaxprs.pick(arrays, has), length=lanes.axes[axes[0]].size)[1]


def _switch(flow: Switch, lanes: Lanes, index: Any, *arrays: Any) -> list[Any]:
    def merge(number: int, live: Live, results: list[Any]) -> list[Any]:
        new = live.run(flow.jaxprs[number], arrays, lanes.operands[1:], lanes.results)
        if number == 0:
            return new  # The later branches overwrite its idle lanes.
        return [
            live.select(x, old) if axes == lanes.all else old + x
            for x, old, axes in zip(new, results, lanes.results)
        ]

    results = list(map(zeros, map(lanes.aval, flow.results, lanes.results)))
    for number, branch in enumerate(flow.jaxprs):
        live = Live(lanes, index == number, lanes.operands[0])
        take = functools.partial(merge, number, live)
        # Skipping a little arithmetic would cost more, by keeping XLA from fusing it.
        results = take(results) if idle_lanes.is_cheap(branch) else live.if_any(take, results)
    return results


def _while(flow: While, lanes: Lanes, mask: Any, *arrays: Any) -> list[Any]:
    consts, state, axes = _spread_state(lanes, len(flow.consts), arrays)

    def still_running(running: Any, state: list[Any]) -> Any:
        return running & Live(lanes, running, lanes.all).run(flow.test, consts + state, axes)[0]

    def step(pair: Any) -> Any:
        live, state = Live(lanes, pair[0], lanes.all), pair[1]
        state = list(map(live.select, live.run(flow.body, consts + state, axes), state))
        return still_running(live.mask, state), state

    wanted = Live(lanes, lanes.spread(mask, lanes.operands[0]), lanes.all)
    running = wanted.if_any(lambda mask: still_running(mask, state), wanted.mask)
    return lax.while_loop(lambda pair: pair[0].any(), step, (running, state))[1]


def _rewind(flow: Rewind, lanes: Lanes, trips: Any, *arrays: Any) -> list[Any]:
    """The lanes share one counter, and so one schedule."""
    consts, rest, axes = _spread_state(lanes, len(flow.consts), arrays)
    state, carry = split(rest, len(flow.state))
    carry_axes, total_axes = split(lanes.results, len(carry))
    live_at = lambda trip: Live(lanes, trip < trips, lanes.operands[0])

    def advance(trip: Any, state: list[Any]) -> list[Any]:
        # What a finished lane computes is never used, so it need not keep its state.
        return live_at(trip).run(flow.body, consts + state, axes[: len(consts + state)])

    def retreat(trip: Any, state: list[Any], sums: Any) -> Any:
        live, (carry, totals) = live_at(trip), sums
        wanted = [lanes.all] * len(carry) + total_axes
        new, terms = split(live.run(flow.back, consts + state + carry, axes, wanted), len(carry))
        return list(map(live.select, new, carry)), [
            live.select(total + term, total) if kept == lanes.all else total + term
            for total, term, kept in zip(totals, terms, total_axes)
        ]

    totals = list(map(zeros, map(lanes.aval, flow.totals, total_axes)))
    sums = rewind.rewind(jnp.max(trips), flow.most_trips, state, (carry, totals), advance, retreat)
    return [lanes.summed(x, lanes.all, kept) for x, kept in zip(sums[0], carry_axes)] + sums[1]


def _spread_state(
    lanes: Lanes, count: int, arrays: Sequence[Any]
) -> tuple[list[Any], list[Any], list[Axes]]:
    """The constants, the rest with every lane axis, and the axes of both."""
    consts, state = split(arrays, count)
    const_axes, state_axes = split(lanes.operands[1:], count)
    return consts, list(map(lanes.spread, state, state_axes)), const_axes + [lanes.all] * len(state)
