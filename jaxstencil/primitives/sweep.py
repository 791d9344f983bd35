"""The sweep primitive. Its batched form, its tangent and its adjoint are sweeps again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax.interpreters import ad, batching

from jaxstencil._base import compat, meshes
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.placement import Placement
from jaxstencil._ir.sweep import Sweep
from jaxstencil._transforms import derive, sweep_derivatives
from jaxstencil.lowering import built_in, registry
from jaxstencil.lowering.sharded.stencil import typed
from jaxstencil.primitives.batch_axes import mapped_first
from jaxstencil.primitives.stencil import apply_kernel, stencil_p
from jaxstencil.primitives.tangents import is_nonzero, transposed, zero_tangent

sweep_p = registry.define_primitive("sweep")


def apply_sweep(sweep: Sweep, arrays: Sequence[Any], *, backend: str) -> list[Any]:
    """Bind the primitive, so that a back end sees only cells that wait for others."""
    if 0 in sweep.kernel.shape or not sweep.fed:
        return _apply_stencil(backend, sweep.kernel, arrays)[: sweep.shown]
    return sweep_p.bind(*meshes.vary_together(arrays), sweep=sweep, backend=backend)


def _apply_stencil(backend: str, kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    registry.check_backend_name(stencil_p, backend)
    return apply_kernel(kernel, arrays, backend=backend)


def _abstract_eval(*avals: Any, sweep: Sweep, backend: str) -> list[Any]:
    kernel = sweep.kernel
    results = [meshes.result_aval(avals, x.shape, x.dtype) for x in sweep.results]
    if (placement := Placement.of_types(kernel, avals)) is None:
        return results
    return [typed(x, kept, kernel, placement) for x, kept in zip(results, kernel.kept)]


def _batch(
    arrays: Sequence[Any], dims: Sequence[int | None], *, sweep: Sweep, backend: str
) -> tuple[list[Any], list[int]]:
    size = next(array.shape[dim] for array, dim in zip(arrays, dims) if dim is not None)
    derived = derive.batch_sweep(sweep, size, [dim is not None for dim in dims])
    return apply_sweep(derived, mapped_first(arrays, dims), backend=backend), [0] * sweep.shown


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, sweep: Sweep, backend: str
) -> tuple[list[Any], list[Any]]:
    apply = functools.partial(apply_sweep, backend=backend)
    if given := {i: tangent for i, tangent in enumerate(tangents) if is_nonzero(tangent)}:
        results, found = sweep_derivatives.tangent(sweep, primals, given, apply)
    else:
        results, found = apply(sweep, primals), {}
    return results, [found[i] if i in found else zero_tangent(x) for i, x in enumerate(results)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, sweep: Sweep, backend: str) -> list[Any]:
    pull = functools.partial(
        sweep_derivatives.transpose,
        sweep,
        apply=functools.partial(apply_sweep, backend=backend),
        run=functools.partial(_apply_stencil, backend),
    )
    return transposed(pull, cotangents, arrays)


def _drop_unused(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    """A result that nothing reads afterwards need not reach memory."""
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    shown = [i for i, is_used in enumerate(used) if is_used]
    smaller, operands = eqn.params["sweep"].showing(shown)
    avals = [eqn.invars[i].aval for i in operands]
    # Results take their sharding from the operands, and a back end needs something to wait for.
    if not smaller.fed or not all(
        x.sharding.spec == eqn.outvars[i].aval.sharding.spec
        and meshes.varying_axes(x) == meshes.varying_axes(eqn.outvars[i].aval)
        for i, x in zip(shown, _abstract_eval(*avals, **eqn.params | {"sweep": smaller}))
    ):
        return [True] * len(eqn.invars), eqn
    return [i in operands for i in range(len(eqn.invars))], eqn.replace(
        invars=[eqn.invars[i] for i in operands],
        outvars=[eqn.outvars[i] for i in shown],
        params=eqn.params | {"sweep": smaller},
    )


sweep_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[sweep_p] = _batch
ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
compat.register_dce(sweep_p, _drop_unused)
built_in.register_xla(sweep_p, "sweep")
built_in.register_llvm(sweep_p, "sweep")
built_in.register_triton(sweep_p, "sweep")
