"""`fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import with_numpy_converted
from jaxstencil._api.arguments.static import Watch, traced_on_leaves, unwrap_static
from jaxstencil._api.programs import rewrite
from jaxstencil._api.views.rewrite import with_views_reduced
from jaxstencil._base.sizes import any_symbolic
from jaxstencil._ir import jaxprs
from jaxstencil.lowering import registry
from jaxstencil.primitives.fused import fused_p


def fuse(fun: Callable[..., Any] | None = None, *, backend: str = "auto") -> Any:
    """`fun`, with its work on grids compiled into a few passes over memory.

    It takes ordinary JAX: rolls, pads, slices, updates, small convolutions, channels, reductions
    and loops, mixed freely with stencils and strided views. The rest stays with XLA, and `explain`
    says what that is. It is compiled as by `jit`, except that only arrays and floats are traced, so
    an int can be a window's size or a number of steps.

    Args:
        fun: any function that `jax.jit` takes. Without it, `fuse` gives a decorator.
        backend: "auto", or the name of a back end. If one is named and it can compile nothing of
            `fun`, the call raises.
    """
    registry.check_backend_name(fused_p, backend)
    if fun is None:
        return functools.partial(fuse, backend=backend)
    check_function(fun, "fun")

    def traced(call: Any) -> Any:
        jaxpr, leaves, structure = traced_on_leaves(fun, call)
        # Every choice rests on sizes.
        if not any_symbolic(n for aval in jaxpr.in_avals for n in getattr(aval, "shape", ())):
            jaxpr = rewrite.function(with_views_reduced(jaxpr), backend)
        return jax.tree.unflatten(structure, jaxprs.call(jaxpr, *leaves))

    traced.__name__ = getattr(fun, "__name__", "fused")
    compiled, watch = jax.jit(traced), Watch()

    @functools.wraps(fun, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        call = with_numpy_converted(args, "args"), with_numpy_converted(kwargs, "kwargs")
        return unwrap_static(compiled(watch.wrapped(call)))

    return fused
