"""Private primitives that stand for a JAX function, and exist so that it can run as native code.

XLA runs a few dozen small operations one by one, or wakes threads for them, and either costs more
than their work. A batch of calls, and every other back end, gets the function itself.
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
from jaxstencil.lowering import built_in, registry


class Shortcut:
    """`fun(*arrays, **params)` gives a list of arrays. So does `rule`, in that module of `llvm`."""

    def __init__(self, name: str, fun: Callable[..., Sequence[Any]], module: str, rule: str):
        self._fun, self.primitive = fun, registry.define_primitive(name)
        self.primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self.primitive] = self._batch
        registry.register_lowering(self.primitive, "xla", fun)
        built_in.register_llvm(self.primitive, module, rule)

    def __call__(self, *arrays: Any, backend: str, **params: Any) -> Sequence[Any]:
        own = [jax.typeof(x).sharding.mesh for x in arrays]
        if backend == "xla" or any(x.explicit_axes for x in (*own, get_abstract_mesh())):
            return self._fun(*arrays, **params)
        return self.primitive.bind(*meshes.vary_together(arrays), backend=backend, **params)

    def _abstract_eval(self, *avals: Any, backend: str, **params: Any) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        # An array that was made with x64 keeps its width in a thread that has none.
        is_wide = any(x.dtype in (np.int64, np.uint64, np.float64, np.complex128) for x in avals)
        with compat.ignoring_varying_axes(), jax.enable_x64(is_wide or jax.config.jax_enable_x64):
            results = jax.eval_shape(functools.partial(self._fun, **params), *shapes)
        like = meshes.on_mesh(avals[-1], get_abstract_mesh())
        return [meshes.result_aval([like], x.shape, x.dtype) for x in results]

    def _batch(
        self, arrays: Sequence[Any], dims: Sequence[Any], *, backend: str, **params: Any
    ) -> tuple[Sequence[Any], list[int]]:
        results = jax.vmap(functools.partial(self._fun, **params), tuple(dims))(*arrays)
        return results, [0] * len(results)


_kernel = Shortcut(
    "ring_draw", lambda *arrays, jaxpr: jaxprs.call(jaxpr, *arrays), "lifted", "lower_small_call"
)


def as_one_kernel(fun: Callable[..., Any], *args: Any, backend: str) -> Any:
    """`fun(*args)`, for elementwise work on keys and integers. It closes over no traced value."""
    if backend == "xla":
        return fun(*args)
    jaxpr, results = compat.make_jaxpr(fun, *args, return_shape=True)
    leaves = _kernel(*jax.tree.leaves(args), jaxpr=jaxpr, backend=backend)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)
