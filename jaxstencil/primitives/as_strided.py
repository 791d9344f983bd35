"""Reading and writing through strides. The three primitives are one another's derivatives.

    as_strided_p(x, [offset])            -> (*batch, *layout.shape)
    strided_set_p(x, values, [offset])   -> x's shape
    strided_add_p(x, values, [offset])   -> x's shape

`x` starts with `batch_rank` batch axes, and `layout` counts the elements of the rest in row-major
order. (Flattening `x` first would make XLA copy it, even when it is donated.) `offset`, if there is
one, has shape `batch`, is clamped, and takes the place of the layout's. `values` has the view's
rank. A batch axis, or any axis of `values`, may have size 1 and is then broadcast. Where that is
true of `x`, `strided_add_p` accumulates the whole batch into it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching

from jaxstencil._base import meshes
from jaxstencil._ir.layout import Layout
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives import batch_axes
from jaxstencil.primitives.tangents import zero_tangent

as_strided_p = registry.define_primitive("as_strided", multiple_results=False)
strided_set_p = registry.define_primitive("strided_set", multiple_results=False)
strided_add_p = registry.define_primitive("strided_add", multiple_results=False)


def read(x: Any, *offset: Any, layout: Layout, batch_rank: int, backend: str) -> Any:
    """Bind `as_strided_p`, so that no back end ever sees an empty view."""
    operands = meshes.vary_together([x, *offset])
    shape = batch_axes.batch_shape(operands, batch_rank) + layout.shape
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    # XLA can fuse a slice into whatever uses it, which it cannot do with a call to native code.
    if backend == "auto" and layout.is_nested:
        backend = "xla"
    return as_strided_p.bind(*operands, layout=layout, batch_rank=batch_rank, backend=backend)


def write(
    primitive: core.Primitive, *arrays: Any, layout: Layout, batch_rank: int, backend: str
) -> Any:
    operands = meshes.vary_together(arrays)
    if 0 in batch_axes.batch_shape(operands, batch_rank) + layout.shape:
        return arrays[0]
    # A user's back end registers only the read, and still gets derivatives.
    if backend != "auto" and backend not in registry.backends_of(primitive):
        backend = "xla"
    return primitive.bind(*operands, layout=layout, batch_rank=batch_rank, backend=backend)


def _check_fits(x: Any, offset: Sequence[Any], layout: Layout, batch_rank: int) -> None:
    """Generated code trusts the layout, and the primitives can be bound directly."""
    length = math.prod(x.shape[batch_rank:])
    if layout.size == 0 or not (layout.span <= length if offset else layout.fits(length)):
        raise ValueError(f"{layout} is empty, or leaves an array of {length} elements.")


def _read_aval(x: Any, *offset: Any, layout: Layout, batch_rank: int, backend: str) -> Any:
    _check_fits(x, offset, layout, batch_rank)
    batch = batch_axes.batch_shape([x, *offset], batch_rank)
    return batch_axes.batched_aval([x, *offset], batch, layout.shape, x.dtype)


def _write_aval(
    x: Any, values: Any, *offset: Any, layout: Layout, batch_rank: int, backend: str
) -> Any:
    _check_fits(x, offset, layout, batch_rank)
    return x.update(weak_type=False)


def _batch_read(
    arrays: Sequence[Any], dims: Sequence[Any], *, batch_rank: int, **params: Any
) -> tuple[Any, int]:
    return read(*batch_axes.with_new_axis(arrays, dims), batch_rank=batch_rank + 1, **params), 0


def _batch_write(
    primitive: core.Primitive,
    arrays: Sequence[Any],
    dims: Sequence[Any],
    *,
    batch_rank: int,
    **params: Any,
) -> tuple[Any, int]:
    x, *others = batch_axes.with_new_axis(arrays, dims)
    if dims[0] is None:
        mapped = next(array for array, dim in zip(others, dims[1:]) if dim is not None)
        x = jax.vmap(lambda _: arrays[0])(mapped)
    return write(primitive, x, *others, batch_rank=batch_rank + 1, **params), 0


def _read_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = as_strided_p.bind(*primals, **params)
    if isinstance(tangents[0], ad.Zero) or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, zero_tangent(result)
    return result, read(tangents[0], *primals[1:], **params)


def _write_jvp(
    primitive: core.Primitive, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    result = primitive.bind(*primals, **params)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, zero_tangent(result)
    if primitive is strided_add_p and isinstance(tangents[1], ad.Zero):
        return result, tangents[0]
    return result, write(
        primitive, *map(ad.instantiate_zeros, tangents[:2]), *primals[2:], **params
    )


def _transpose_read(cotangent: Any, x: Any, *offset: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(offset))
    zeros = ad.instantiate_zeros(ad.Zero(x.aval))
    return [write(strided_add_p, zeros, cotangent, *offset, **params), *[None] * len(offset)]


def _transpose_write(
    primitive: core.Primitive, cotangent: Any, x: Any, values: Any, *offset: Any, **params: Any
) -> list[Any]:
    """The values get what the view reads back. `x` gets everything that was not overwritten."""
    results = [None] * (2 + len(offset))
    if isinstance(cotangent, ad.Zero):
        return results
    if ad.is_undefined_primal(values):
        summed = batch_axes.summed_to(read(cotangent, *offset, **params), values.aval.shape)
        results[1] = batch_axes.sharded_like(summed, values.aval)
    if ad.is_undefined_primal(x):
        results[0] = cotangent
        if primitive is strided_set_p:
            zero = jnp.zeros(
                (1,) * (params["batch_rank"] + len(params["layout"].shape)), x.aval.dtype
            )
            results[0] = write(primitive, cotangent, zero, *offset, **params)
    return results


as_strided_p.def_abstract_eval(_read_aval)
batching.primitive_batchers[as_strided_p] = _batch_read
ad.primitive_jvps[as_strided_p] = _read_jvp
ad.primitive_transposes[as_strided_p] = _transpose_read

for _primitive in strided_set_p, strided_add_p:
    _primitive.def_abstract_eval(_write_aval)
    batching.primitive_batchers[_primitive] = functools.partial(_batch_write, _primitive)
    ad.primitive_jvps[_primitive] = functools.partial(_write_jvp, _primitive)
    ad.primitive_transposes[_primitive] = functools.partial(_transpose_write, _primitive)

for _primitive in as_strided_p, strided_set_p, strided_add_p:
    _name = _primitive.name
    built_in.register_xla(_primitive, "as_strided", _name)
    built_in.register_llvm(_primitive, "as_strided", _name)
    built_in.register_triton(_primitive, "as_strided", _name)
