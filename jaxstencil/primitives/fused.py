"""A function whose work on grids is compiled as a whole.

Its batched form, its tangent and its adjoint are such functions again. The tangent computes what it
needs of the primal afresh, so the inputs are the only residuals, and an adjoint is fused with the
part of the primal that it uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jaxstencil._base import compat
from jaxstencil._compiler.pipeline.opened import opened
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.jaxprs import Jaxpr, call, of_some, pick, place
from jaxstencil._transforms.custom_rules import values_of_jaxpr
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives.batch_axes import in_front
from jaxstencil.primitives.stencil import stencil_p
from jaxstencil.primitives.steps.primitive import keep_whole
from jaxstencil.primitives.tangents import is_nonzero, zero_tangent

fused_p = registry.define_primitive("fused")


def bind_fused(jaxpr: Jaxpr, arrays: Sequence[Any], backend: str) -> list[Any]:
    jaxpr, used = jaxprs.pruned(jaxpr, [True] * len(jaxpr.out_avals), [False] * len(arrays))
    return fused_p.bind(*pick(arrays, used), jaxpr=jaxpr, backend=backend)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, backend: str
) -> tuple[list[Any], list[Any]]:
    moving = [i for i, tangent in enumerate(tangents) if is_nonzero(tangent)]
    results = fused_p.bind(*primals, jaxpr=values_of_jaxpr(jaxpr, moving), backend=backend)
    _, moved = compat.jvp_jaxpr(jaxpr, [i in moving for i in range(len(primals))])
    moved = [
        flag and x.to_tangent_aval().dtype != jax.float0 for flag, x in zip(moved, jaxpr.out_avals)
    ]

    def push(xs: list[Any], changes: list[Any]) -> list[Any]:
        fun = of_some(lambda xs: pick(call(jaxpr, *xs), moved), xs, moving)
        return jax.linearize(fun, *(xs[i] for i in moving))[1](*changes)

    found = []
    if any(moved):
        given = [tangents[i] for i in moving]
        derived = jaxprs.trace(push, jaxpr.in_avals, list(map(jax.typeof, given)))
        found = bind_fused(derived, [*primals, *given], backend)
    return results, place(found, moved, map(zero_tangent, results))


def _transpose(cotangents: Sequence[Any], *arrays: Any, jaxpr: Jaxpr, backend: str) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, arrays))
    is_known = [not flag for flag in is_linear]
    is_given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(is_given):
        return [None] * len(arrays)

    def pull(known: list[Any], given: list[Any]) -> Sequence[Any]:
        def linear(*xs: Any) -> list[Any]:
            return pick(
                call(jaxpr, *place(xs, is_linear, place(known, is_known, arrays))), is_given
            )

        return jax.linear_transpose(linear, *pick(jaxpr.in_avals, is_linear))(given)

    operands = pick(arrays, is_known), pick(cotangents, is_given)
    adjoint = jaxprs.trace(pull, *(list(map(jax.typeof, each)) for each in operands))
    found = bind_fused(adjoint, [*operands[0], *operands[1]], backend)
    return place(found, is_linear, [None] * len(arrays))


def _batch(
    axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, jaxpr: Jaxpr, backend: str
) -> tuple[list[Any], list[int | None]]:
    mapped, is_batched = compat.batch_jaxpr(jaxpr, axis, [dim is not None for dim in dims])
    arrays = [x if dim is None else in_front(axis, x, dim) for x, dim in zip(arrays, dims)]
    results = fused_p.bind(*arrays, jaxpr=mapped, backend=backend)
    return results, [0 if flag else None for flag in is_batched]


def _without_dead_code(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, taken = jaxprs.pruned(eqn.params["jaxpr"], used, [False] * len(eqn.invars))
    params, invars = {**eqn.params, "jaxpr": jaxpr}, pick(eqn.invars, taken)
    return taken, eqn.replace(params=params, invars=invars, outvars=pick(eqn.outvars, used))


def _split(trace: Any, *tracers: Any, jaxpr: Jaxpr, backend: str) -> list[Any]:
    """A custom JVP rule may compute values and tangents in one call, which reverse mode parts."""
    outputs = opened(jaxpr)[1]
    is_unknown = lambda label: label is not None and not tracers[label].pval.is_known()
    unknown = graph.depending_on(outputs, is_unknown)
    results = [None] * len(outputs)
    for is_late in dict.fromkeys(value in unknown for value in outputs):
        chosen = [(value in unknown) == is_late for value in outputs]
        part, taken = jaxprs.pruned(jaxpr, chosen, [False] * len(tracers))
        params = {"jaxpr": part, "backend": backend}
        found = trace.default_process_primitive(fused_p, pick(tracers, taken), params)
        results = place(found, chosen, results)
    return results


keep_whole(fused_p)
fused_p.def_abstract_eval(lambda *_, jaxpr, backend: jaxpr.out_avals)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.custom_partial_eval_rules[fused_p] = _split
compat.check_as(fused_p, lambda *arrays, jaxpr, backend: call(jaxpr, *arrays))
compat.register_dce(fused_p, _without_dead_code)
registry.register_lowering(fused_p, "xla", lambda *arrays, jaxpr: call(jaxpr, *arrays))
built_in.register_llvm(fused_p, "lifted", "lower_call")
built_in.register_triton(fused_p, "lifted", "lower_call")
built_in.register_stages(fused_p, stencil_p, "call")
registry.spread_with(fused_p, registry.without_varying_axes)
