"""Private primitives that stand for a JAX function, and exist so that it can run as native code.

XLA runs a few dozen small operations one by one, or wakes threads for them, and either costs more
than their work. Every other back end gets the function itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import batching
from jax.sharding import get_abstract_mesh

from jaxstencil._base import compat, meshes
from jaxstencil._ir import jaxprs
from jaxstencil._ir.mapped import Mapped, over_batch
from jaxstencil.lowering import built_in, registry
from jaxstencil.primitives.batch_axes import mapped_first


class Shortcut:
    """`fun(*arrays, **params)` gives a list of arrays. So does `rule`, in that module of `llvm`.

    Batching only records an axis. `fun` is mapped when it is lowered, and `rule` is told of it.
    """

    def __init__(self, name: str, fun: Callable[..., Sequence[Any]], module: str, rule: str):
        self.in_jax = functools.partial(over_batch, fun)
        self.primitive = registry.define_primitive(name)
        self.primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        registry.spread_with(self.primitive, registry.without_varying_axes)
        registry.register_lowering(self.primitive, "xla", self.in_jax)
        built_in.register_llvm(self.primitive, module, rule)

    def __call__(self, *arrays: Any, backend: str, mapped: Mapped = (), **params: Any) -> Any:
        own = [jax.typeof(x).sharding.mesh for x in arrays]
        if backend == "xla" or any(x.explicit_axes for x in (*own, get_abstract_mesh())):
            return self.in_jax(*arrays, mapped=mapped, **params)
        operands = meshes.vary_together(arrays)
        return self.primitive.bind(*operands, backend=backend, mapped=mapped, **params)

    def _abstract_eval(self, *avals: Any, backend: str, **params: Any) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        # An array that was made with x64 keeps its width in a thread that has none.
        is_wide = any(x.dtype in (np.int64, np.uint64, np.float64, np.complex128) for x in avals)
        with compat.ignoring_varying_axes(), jax.enable_x64(is_wide or jax.config.jax_enable_x64):
            results = jax.eval_shape(functools.partial(self.in_jax, **params), *shapes)
        like = meshes.on_mesh(avals[-1], get_abstract_mesh())
        return [meshes.result_aval([like], x.shape, x.dtype) for x in results]

    def _batch(
        self,
        axis: Any,
        arrays: Sequence[Any],
        dims: Sequence[Any],
        *,
        mapped: Mapped,
        **params: Any,
    ) -> tuple[Sequence[Any], list[int | None]]:
        if any(flags := tuple(dim is not None for dim in dims)):
            arrays, mapped = mapped_first(arrays, dims), (*mapped, flags)
        if jax.export.is_symbolic_dim(axis.size) or axis.size == 0:
            params["backend"] = "xla"
        results = self(*arrays, mapped=mapped, **params)
        return results, [0 if any(flags) else None] * len(results)


_kernel = Shortcut(
    "ring_draw", lambda *arrays, jaxpr: jaxprs.call(jaxpr, *arrays), "lifted", "lower_small_call"
)


def as_one_kernel(fun: Callable[..., Any], *args: Any, backend: str) -> Any:
    """`fun(*args)`, for elementwise work on keys and numbers. It closes over no traced value."""
    if backend == "xla":
        return fun(*args)
    jaxpr, results = compat.make_jaxpr(fun, *args, return_shape=True)
    leaves = _kernel(*jax.tree.leaves(args), jaxpr=jaxpr, backend=backend)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)
