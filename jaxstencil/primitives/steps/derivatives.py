"""Derivatives of a loop over time steps.

The JVP binds `tangent_p`, which is linear in the tangents and keeps only the loop's inputs. Run
forward, it is a loop over the step's JVP. Its transpose is the checkpointed loop in `reverse`.
Both are made of `steps_p` again, which gives every higher order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxstencil._base import compat
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.jaxprs import call, of_some
from jaxstencil._ir.loop import Loop
from jaxstencil._transforms.custom_rules import values_of_jaxpr
from jaxstencil.primitives.batch_axes import in_front
from jaxstencil.primitives.steps.primitive import bind, keep_whole, result_avals, run_steps, steps_p
from jaxstencil.primitives.steps.reverse import pull_back
from jaxstencil.primitives.tangents import zero_tangent

tangent_p = core.Primitive("steps_tangent")
tangent_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Perturbation:
    """The positions of the step's inputs and outputs that have tangents."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def _step_tangents(
    jaxpr: core.ClosedJaxpr, primals: Sequence[Any], tangents: dict[int, Any]
) -> tuple[list[Any], list[Any]]:
    of_perturbed = of_some(lambda xs: call(jaxpr, *xs), primals, list(tangents))
    return jax.jvp(of_perturbed, [primals[i] for i in tangents], list(tangents.values()))


def _perturbation(jaxpr: core.ClosedJaxpr, loop: Loop, given: set[int]) -> Perturbation:
    """Follows tangents round the loop. One that stays zero is left out, since 0 * inf is NaN."""
    while True:
        _, changed = compat.jvp_jaxpr(jaxpr, [i in given for i in range(len(jaxpr.in_avals))])
        outputs = {i for i, aval in enumerate(jaxpr.out_avals) if changed[i] and _is_inexact(aval)}
        reached = {loop.consts + i for i in outputs if i < loop.carries}
        if reached <= given:
            outputs |= {i for i in range(loop.carries) if loop.consts + i in given}
            return Perturbation(tuple(sorted(given)), tuple(sorted(outputs)))
        given = given | reached


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    backend: str,
) -> tuple[list[Any], list[Any]]:
    (count, *primals), tangents = operands, tangents[1:]
    given = {
        i
        for i, (tangent, aval) in enumerate(zip(tangents, jaxpr.in_avals))
        if not isinstance(tangent, ad.Zero) and _is_inexact(aval)
    }
    found, moved = {}, _perturbation(jaxpr, loop, given) if given else Perturbation((), ())
    results = bind(count, primals, values_of_jaxpr(jaxpr, moved.inputs), loop)
    if moved.outputs:
        dense = [ad.instantiate_zeros(tangents[i]) for i in moved.inputs]
        computed = tangent_p.bind(*operands, *dense, jaxpr=jaxpr, loop=loop, moved=moved)
        found = dict(zip(moved.outputs, computed))
    zeros = list(map(zero_tangent, results))
    return results, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _push_forward(
    count: Any, *arrays: Any, jaxpr: core.ClosedJaxpr, loop: Loop, moved: Perturbation
) -> list[Any]:
    size = len(jaxpr.in_avals)
    tangents = dict(zip(moved.inputs, arrays[size:]))
    consts, carry, xs = loop.inputs([(x, tangents.get(i)) for i, x in enumerate(arrays[:size])])

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        pairs = [*consts, *carry, *x]
        results, changes = _step_tangents(
            jaxpr, [primal for primal, _ in pairs], {i: pairs[i][1] for i in moved.inputs}
        )
        changes = [change if i in moved.outputs else None for i, change in enumerate(changes)]
        return list(zip(results[: loop.carries], changes)), changes[loop.carries :]

    carry, ys = run_steps(step, count, carry, xs, loop)
    return jax.tree.leaves([[change for _, change in carry], ys])


def _abstract_eval(*_: Any, jaxpr: core.ClosedJaxpr, loop: Loop, moved: Perturbation) -> Any:
    avals = result_avals(jaxpr, loop)
    return [avals[i].to_tangent_aval() for i in moved.outputs], jaxpr.effects


def _tangent_jvp(
    operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    given = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    of_perturbed = of_some(lambda xs: _push_forward(*xs, **params), operands, given)
    return jax.jvp(of_perturbed, [operands[i] for i in given], [tangents[i] for i in given])


def _tangent_batch(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    moved: Perturbation,
) -> tuple[list[Any], list[int | None]]:
    """The tangent of the batched loop, which unlike a batched `_push_forward` has a transpose."""
    size = 1 + len(jaxpr.in_avals)
    primals, in_axes = list(operands[:size]), list(dims[:size])
    tangents = list(operands[size:])
    moving = [1 + i for i in moved.inputs]
    for k, i in enumerate(moving):
        if in_axes[i] is not None or dims[size + k] is not None:
            primals[i] = in_front(axis, primals[i], in_axes[i])
            tangents[k], in_axes[i] = in_front(axis, tangents[k], dims[size + k]), 0

    def batched(primals: Sequence[Any]) -> list[Any]:
        results = jax.vmap(
            lambda count, *arrays: bind(count, arrays, jaxpr, loop),
            in_axes,
            axis_name=axis.name,
            axis_size=axis.size,
            spmd_axis_name=axis.spmd_name,
        )(*primals)
        return [results[i] for i in moved.outputs]

    if all(dim is None for dim in dims) and not jaxpr.effects:
        results = tangent_p.bind(*operands, jaxpr=jaxpr, loop=loop, moved=moved)
        return results, [None] * len(results)
    _, results = jax.jvp(of_some(batched, primals, moving), [primals[i] for i in moving], tangents)
    return results, [0] * len(results)


def _tangent_transpose(
    cotangents: Sequence[Any],
    count: Any,
    *arrays: Any,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    moved: Perturbation,
) -> list[Any]:
    size = len(jaxpr.in_avals)
    wanted = [i for i, x in zip(moved.inputs, arrays[size:]) if ad.is_undefined_primal(x)]
    found = _pulled(jaxpr, loop, count, arrays[:size], dict(zip(moved.outputs, cotangents)), wanted)
    return [None] * (1 + size) + [found.get(i) for i in moved.inputs]


def _transpose(
    cotangents: Sequence[Any],
    count: Any,
    *arrays: Any,
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    backend: str,
) -> list[Any]:
    """A loop that is linear is its own derivative, at any point."""
    linear = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    at_zero = [ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(arrays)]
    moved = _perturbation(jaxpr, loop, set(linear))
    found = _pulled(jaxpr, loop, count, at_zero, {i: cotangents[i] for i in moved.outputs}, linear)
    return [None, *map(found.get, range(len(arrays)))]


def _pulled(
    jaxpr: core.ClosedJaxpr,
    loop: Loop,
    count: Any,
    primals: Sequence[Any],
    cotangents: dict[int, Any],
    wanted: Sequence[int],
) -> dict[int, Any]:
    """Follows cotangents back round the loop, and leaves out a carry's that stays zero too."""
    live = {i for i, x in cotangents.items() if not isinstance(x, ad.Zero)}
    idle = {loop.consts + i for i in cotangents if i < loop.carries and i not in live}
    while live and idle and (reached := _reached(jaxpr, sorted(live), sorted(idle))):
        live |= {i - loop.consts for i in reached}
        idle -= reached
    if not (live and (wanted := [i for i in wanted if i not in idle])):
        return {}
    given = {i: ad.instantiate_zeros(cotangents[i]) for i in sorted(live)}
    found = pull_back(jaxpr, loop, count, primals, given, wanted)
    return {i: found[i] for i in wanted}


def _reached(jaxpr: core.ClosedJaxpr, outputs: Sequence[int], inputs: Sequence[int]) -> set[int]:
    """Those of a step's inputs that get a cotangent from these of its outputs."""

    def pull(given: list[Any], primals: list[Any]) -> Sequence[Any]:
        chosen = lambda xs: [y for i, y in enumerate(call(jaxpr, *xs)) if i in outputs]
        return jax.vjp(of_some(chosen, primals, inputs), *(primals[i] for i in inputs))[1](given)

    with compat.plain_control_flow():
        traced = jaxprs.trace(pull, [jaxpr.out_avals[i] for i in outputs], jaxpr.in_avals)
    found = graph.as_graph(traced)[1]
    moving = graph.depending_on(found, range(len(outputs)).__contains__)
    return {i for i, value in zip(inputs, found) if value in moving}


ad.primitive_jvps[steps_p] = _jvp
ad.primitive_transposes[steps_p] = _transpose
keep_whole(tangent_p)
tangent_p.def_impl(_push_forward)
tangent_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward))
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
