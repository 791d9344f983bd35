"""JVP and transpose rules of the masked primitives. The only residuals are operands and trips."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from jaxstencil._base import meshes
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control import varying
from jaxstencil._ir.control.flow import Flow, While
from jaxstencil._ir.control.lanes import Axes, Lanes
from jaxstencil._ir.jaxprs import pick, place, split
from jaxstencil._transforms.control import derive
from jaxstencil._transforms.control.derive import Laned
from jaxstencil.primitives.masked.binding import bind, masked_tangent_p
from jaxstencil.primitives.tangents import is_nonzero, zero_tangent


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, flow: Flow, lanes: Lanes, backend: str
) -> tuple[list[Any], list[Any]]:
    perturbed = tuple(map(is_nonzero, tangents[1:]))
    wanted = derive.perturbed_results(flow, perturbed)
    if not any(wanted):
        results = bind(flow, primals, lanes, backend)
        return results, list(map(zero_tangent, results))
    own = derive.values_under_jvp(flow, perturbed)
    results, operands = _with_trips(own, primals, lanes, backend)
    operands += pick(map(Laned, tangents[1:], lanes.operands[1:]), perturbed)
    flow, operands = _local_to_device(_repeatable(flow), operands, perturbed)
    arrays, axes = zip(*operands)
    slopes = masked_tangent_p.bind(
        *arrays,
        flow=flow,
        lanes=Lanes(lanes.axes, axes, lanes.results),
        backend=backend,
        perturbed=perturbed,
    )
    return results, place(slopes, wanted, map(zero_tangent, results))


def transpose(
    cotangents: Sequence[Any], *arrays: Any, flow: Flow, lanes: Lanes, backend: str
) -> list[Any]:
    """For flows that are linear in some operands, as those in custom JVP rules are."""
    linear = list(map(ad.is_undefined_primal, arrays))
    primals = [ad.zeros_like_aval(x.aval) if flag else x for x, flag in zip(arrays, linear)]
    flow = _repeatable(flow)
    operands = _with_trips(flow, primals, lanes, backend)[1]
    wanted = [axes if flag else None for axes, flag in zip(lanes.operands, linear)]
    return [None, *_pulled(flow, operands, wanted[1:], cotangents, lanes, backend)]


def tangents(
    *arrays: Any, flow: Flow, lanes: Lanes, backend: str, perturbed: Sequence[bool]
) -> list[Any]:
    operands, given = split(map(Laned, arrays, lanes.operands), 1 + len(perturbed))
    given = place(given, perturbed, [None] * len(perturbed))
    run = functools.partial(_run, lanes, backend)
    return [x.array for x in derive.push_forward(flow, operands, given, lanes.results, run)]


def tangent_abstract_eval(
    *avals: Any, flow: Flow, lanes: Lanes, backend: str, perturbed: Sequence[bool]
) -> tuple[list[Any], Any]:
    wanted = derive.perturbed_results(flow, perturbed)
    results = pick(map(lanes.aval, flow.results, lanes.results), wanted)
    return [aval.to_tangent_aval() for aval in results], flow.effects


def tangent_jvp(
    primals: Sequence[Any], directions: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    moving = list(map(is_nonzero, directions))
    of_moving = lambda *values: tangents(*place(values, moving, primals), **params)
    return jax.jvp(of_moving, pick(primals, moving), pick(directions, moving))


def tangent_transpose(
    cotangents: Sequence[Any],
    *arrays: Any,
    flow: Flow,
    lanes: Lanes,
    backend: str,
    perturbed: Sequence[bool],
) -> list[Any]:
    operands, given = split(map(Laned, arrays, lanes.operands), 1 + len(perturbed))
    axes = [x.axes if ad.is_undefined_primal(x.array) else None for x in given]
    wanted = place(axes, perturbed, [None] * len(perturbed))
    seeds = place(cotangents, derive.perturbed_results(flow, perturbed), [None] * len(flow.results))
    pulled = _pulled(flow, operands, wanted, seeds, lanes, backend)
    return [None] * len(operands) + pick(pulled, perturbed)


def _pulled(
    flow: Flow,
    operands: Sequence[Laned],
    wanted: Sequence[Axes | None],
    cotangents: Sequence[Any],
    lanes: Lanes,
    backend: str,
) -> list[Any]:
    seeds = [
        Laned(x, axes) if x is not None and is_nonzero(x) else None
        for x, axes in zip(cotangents, lanes.results)
    ]
    if all(seed is None for seed in seeds):
        return [None] * len(wanted)
    pulled = derive.pull_back(
        flow, operands, wanted, seeds, functools.partial(_run, lanes, backend)
    )
    return [
        None if x is None or axes is None else lanes.summed(x.array, x.axes, axes)
        for x, axes in zip(pulled, wanted)
    ]


def _run(
    lanes: Lanes,
    backend: str,
    flow: Flow,
    operands: Sequence[Laned],
    result_axes: Sequence[Axes | None] | None,
) -> list[Laned]:
    arrays, axes = zip(*operands)
    if result_axes is None:
        return list(map(Laned, bind(flow, arrays, None, backend)))
    kept = tuple(lanes.all if x is None else x for x in result_axes)
    return list(map(Laned, bind(flow, arrays, Lanes(lanes.axes, axes, kept), backend), kept))


def _with_trips(
    flow: Flow, primals: Sequence[Any], lanes: Lanes, backend: str
) -> tuple[list[Any], list[Laned]]:
    """The results, and the operands with a loop's mask replaced by its trip count."""
    operands = list(map(Laned, primals, lanes.operands))
    if not isinstance(flow, While):
        return bind(flow, primals, lanes, backend), operands
    counted = Lanes(lanes.axes, (*lanes.operands, frozenset()), (*lanes.results, lanes.all))
    *results, trips = bind(derive.counting(flow), [*primals, np.int32(0)], counted, backend)
    devices = meshes.varying_axes(flow.test.out_avals[0])
    devices |= meshes.varying_axes(jax.typeof(primals[0]))
    return results, [Laned(meshes.vary(trips, devices), lanes.all), *operands[1:]]


def _repeatable(flow: Flow) -> Flow:
    flow = flow.map_jaxprs(jaxprs.silenced)
    if effects := jaxprs.side_effects(flow.effects):
        names = ", ".join(sorted({type(effect).__name__ for effect in effects}))
        raise TypeError(
            f"Cannot differentiate a masked loop or branch that takes values from a call with "
            f"side effects ({names}), because derivatives run it again. Use jax.pure_callback, or "
            "make that call outside."
        )
    return flow


def _local_to_device(
    flow: Flow, operands: list[Laned], perturbed: Sequence[bool]
) -> tuple[Flow, list[Laned]]:
    """Under `shard_map`, have shared weights' cotangents summed after the flow and not inside it.

    Devices that take different paths would never meet at a sum inside.
    """
    axes = meshes.varying_axes(jax.typeof(operands[0].array))
    moving = pick(operands[1 : 1 + len(perturbed)], perturbed)
    if all(axes <= meshes.varying_axes(jax.typeof(x.array)) for x in moving):
        return flow, operands
    flow = flow.map_jaxprs(lambda jaxpr: varying.everywhere(jaxpr, axes))
    return flow, [x._replace(array=meshes.vary(x.array, axes)) for x in operands]
