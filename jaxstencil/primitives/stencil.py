"""The stencil primitive. Its batched form, its tangent and its adjoint are stencils again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxstencil._base import meshes
from jaxstencil._compiler.windows import derivatives
from jaxstencil._ir.jaxprs import of_some
from jaxstencil._ir.kernel import Kernel, make_kernel
from jaxstencil._ir.kernel_view import KernelView, on_kernel
from jaxstencil._ir.placement import Placed, Placement, backend_name, without_types
from jaxstencil._transforms import adjoint, derive
from jaxstencil.lowering import built_in, registry
from jaxstencil.lowering.sharded import stencil as sharded
from jaxstencil.lowering.xla import stencil as xla
from jaxstencil.primitives.batch_axes import mapped_first
from jaxstencil.primitives.tangents import is_nonzero, zero_tangent

stencil_p = registry.define_primitive("stencil")


def apply_kernel(kernel: Kernel, arrays: Sequence[Any], *, backend: str | Placed) -> list[Any]:
    """Bind the primitive, so that no back end ever sees an empty domain."""
    if 0 in kernel.shape or not any(value.aval.size for value in kernel.body):
        return [jnp.zeros(result.shape, result.dtype) for result in kernel.results]
    operands = meshes.vary_together(arrays)
    return stencil_p.bind(*operands, kernel=KernelView(kernel), backend=backend)


@on_kernel
def _abstract_eval(*avals: Any, kernel: Kernel, backend: str | Placed) -> list[Any]:
    results = [meshes.result_aval(avals, x.shape, x.dtype) for x in kernel.results]
    if (placement := Placement.of_types(kernel, avals)) is None:
        return results
    return [sharded.typed(x, kept, kernel, placement) for x, kept in zip(results, kernel.kept)]


@on_kernel
def _batch(
    arrays: Sequence[Any], dims: Sequence[int | None], *, kernel: Kernel, backend: str | Placed
) -> tuple[list[Any], list[int]]:
    size = next(array.shape[dim] for array, dim in zip(arrays, dims) if dim is not None)
    arrays = mapped_first(arrays, dims)
    batched = derive.batch(kernel, size, [dim is not None for dim in dims])
    results = apply_kernel(batched, arrays, backend=backend)
    return results, [0] * len(results)


@on_kernel
def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Kernel, backend: str | Placed
) -> tuple[list[Any], list[Any]]:
    """The tangent stencil reads the primal operands again, so they are the only residuals."""
    avals = [jax.typeof(primal) for primal in primals]
    perturbed = [i for i, tangent in enumerate(tangents) if is_nonzero(tangent)]
    own, used = kernel, list(range(len(primals)))
    if (body := derive.values_under_jvp(kernel, perturbed)) is not kernel.body:
        own, used = make_kernel(kernel.shape, kernel.extensions, body, kernel.kept)
    results = stencil_p.bind(*(primals[i] for i in used), kernel=KernelView(own), backend=backend)
    result_tangents = [zero_tangent(result) for result in results]
    if perturbed and (in_passes := _in_passes(kernel, avals, perturbed, backend)) is not None:
        points, directions = ([each[i] for i in perturbed] for each in (primals, tangents))
        return results, jax.jvp(of_some(in_passes, primals, perturbed), points, directions)[1]
    if perturbed:
        derived, used, covered = derive.tangent(kernel, avals, perturbed)
        arrays = [*primals, *(tangents[i] for i in perturbed)]
        computed = apply_kernel(derived, [arrays[i] for i in used], backend=backend)
        for index, tangent in zip(covered, computed):
            result_tangents[index] = tangent
    return results, result_tangents


def _in_passes(
    kernel: Kernel, avals: Sequence[Any], perturbed: list[int], backend: str | Placed
) -> Any:
    """Passes have domains of their own, which would not split between devices as the grid does."""
    if isinstance(backend, Placed) or Placement.of_types(kernel, avals) is not None:
        return None
    return derivatives.differentiable(
        kernel, perturbed, functools.partial(apply_kernel, backend=backend)
    )


@on_kernel
def _transpose(
    cotangents: Sequence[Any], *arrays: Any, kernel: Kernel, backend: str | Placed
) -> list[Any]:
    linear = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    avals = [x.aval if i in linear else jax.typeof(x) for i, x in enumerate(arrays)]
    known = {i: array for i, array in enumerate(arrays) if i not in linear}
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]

    def transposed(backend: str | Placed, known: dict[int, Any], given: Any) -> list[Any]:
        operands = [known.get(i, aval) for i, aval in enumerate(avals)]
        run = functools.partial(apply_kernel, backend=backend)
        found = adjoint.transpose(kernel, operands, linear, given, run, xla.run)
        return [found.get(i) for i in range(len(arrays))]

    if (placement := Placement.of_types(kernel, avals)) is None:
        return transposed(backend, known, given)
    # The adjoint's domain may have a rim, and then its shards are not even.
    run = functools.partial(transposed, Placed(backend_name(backend), placement.automatic()))
    return without_types(run, placement.mesh, [x.sharding for x in avals], known, given)


stencil_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[stencil_p] = _batch
ad.primitive_jvps[stencil_p] = _jvp
ad.primitive_transposes[stencil_p] = _transpose
built_in.register_xla(stencil_p, "stencil")
built_in.register_llvm(stencil_p, "stencil")
built_in.register_triton(stencil_p, "stencil")
registry.spread_with(stencil_p, functools.partial(sharded.spread, apply_kernel))
