"""The recurrence primitive. Its batched form, its tangent and its adjoint are recurrences again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxstencil._base import compat, meshes
from jaxstencil._base.sizes import comparable
from jaxstencil._ir.recurrence import Recurrence, assemble, batch, lane_sharding, spread
from jaxstencil._transforms import recurrence_derivatives
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives.tangents import is_nonzero, transposed, zero_tangent

scan_along_axis_p = registry.define_primitive("scan_along_axis")


def apply_recurrence(recurrence: Recurrence, arrays: Sequence[Any], *, backend: str) -> list[Any]:
    """Bind the primitive, so that no back end ever sees an empty domain."""
    domain, count = recurrence.domain, len(recurrence.updates)
    if 0 in domain.shape or not recurrence.body:
        initial = zip(arrays[:count], recurrence.layouts)
        return [
            *(spread(x, layout, domain, domain.lane_axes) for x, layout in initial),
            *(jnp.zeros(y.shape, y.dtype) for y in recurrence.results[count:]),
        ]
    arrays = meshes.vary_together(arrays)
    return scan_along_axis_p.bind(*arrays, recurrence=recurrence, backend=backend)


def _abstract_eval(*avals: Any, recurrence: Recurrence, backend: str) -> list[Any]:
    sharding = lane_sharding(recurrence, avals)
    return [
        meshes.result_aval(avals, result.shape, result.dtype).update(sharding=sharding(layout))
        for result, layout in zip(recurrence.results, recurrence.result_layouts)
    ]


def _batch(
    arrays: Sequence[Any], dims: Sequence[int | None], *, recurrence: Recurrence, backend: str
) -> tuple[list[Any], list[int]]:
    """The batch axis becomes a lane axis where it lies, so that no operand is transposed."""
    arrays, dims, layouts = list(arrays), list(dims), recurrence.layouts
    batched = {i: dim for i, dim in enumerate(dims) if dim is not None}
    for i, dim in batched.items():
        if dim > len(layouts[i]):
            arrays[i] = jnp.moveaxis(arrays[i], dim, 0)
            dims[i] = batched[i] = 0
    largest = max(batched, key=lambda i: comparable(arrays[i].size))
    dim = batched[largest]
    axis = layouts[largest][dim - 1] + 1 if dim else 0
    derived = batch(recurrence, arrays[largest].shape[dim], axis, dims)
    results = apply_recurrence(derived, arrays, backend=backend)
    return results, [layout.index(axis) for layout in derived.result_layouts]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, recurrence: Recurrence, backend: str
) -> tuple[list[Any], list[Any]]:
    apply = functools.partial(apply_recurrence, backend=backend)
    if given := {i: tangent for i, tangent in enumerate(tangents) if is_nonzero(tangent)}:
        results, found = recurrence_derivatives.tangent(recurrence, primals, given, apply)
    else:
        results, found = apply(recurrence, primals), {}
    return results, [
        found[i] if i in found else zero_tangent(result) for i, result in enumerate(results)
    ]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, recurrence: Recurrence, backend: str
) -> list[Any]:
    apply = functools.partial(apply_recurrence, backend=backend)
    pull = functools.partial(recurrence_derivatives.transpose, recurrence, apply=apply)
    return transposed(pull, cotangents, arrays)


def _drop_unused(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    """XLA cannot see into generated code, so it would still write outputs that nothing reads."""
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    recurrence = eqn.params["recurrence"]
    count = len(recurrence.updates)
    outputs = [i for i in range(count, len(used)) if used[i]]
    smaller, operands = assemble(
        recurrence.domain,
        recurrence.layouts.__getitem__,
        dict(enumerate(recurrence.updates)),
        [recurrence.body[i] for i in outputs],
        [i for i in range(count) if used[i]],
        recurrence.spent,
    )
    return [i in operands for i in range(len(eqn.invars))], eqn.replace(
        invars=[eqn.invars[i] for i in operands],
        outvars=[eqn.outvars[i] for i in operands[: len(smaller.updates)] + outputs],
        params={**eqn.params, "recurrence": smaller},
    )


scan_along_axis_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[scan_along_axis_p] = _batch
ad.primitive_jvps[scan_along_axis_p] = _jvp
ad.primitive_transposes[scan_along_axis_p] = _transpose
compat.register_dce(scan_along_axis_p, _drop_unused)
built_in.register_xla(scan_along_axis_p, "scan_along_axis")
built_in.register_llvm(scan_along_axis_p, "scan_along_axis")
built_in.register_triton(scan_along_axis_p, "scan_along_axis")
