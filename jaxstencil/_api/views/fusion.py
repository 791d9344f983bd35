"""`fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import with_numpy_converted
from jaxstencil._api.arguments.static import unwrap_static, wrap_static
from jaxstencil._api.views.chains import Chains
from jaxstencil._api.views.program import Program
from jaxstencil._api.views.reductions import Reductions
from jaxstencil._base import compat
from jaxstencil._base.sizes import any_symbolic
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.graph import Value
from jaxstencil.primitives.as_strided import as_strided_p
from jaxstencil.primitives.stencil import stencil_p

_ENTERED = frozenset("cond jit remat2 scan while".split())


def fuse(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, with reductions of strided views, and chains of stencils, run as single kernels.

    A view that is reduced is never built, not even for derivatives of the result. It is compiled as
    by `jit`, except that only arrays and floats are traced, so an int can be a window's size.
    """
    check_function(fun, "fun")

    def traced(call: Any) -> Any:
        leaves, tree = jax.tree.flatten(call)

        def flat(*leaves: Any) -> Any:
            args, kwargs = unwrap_static(jax.tree.unflatten(tree, leaves))
            return wrap_static(fun(*args, **kwargs))

        jaxpr, shapes = compat.make_jaxpr(flat, *leaves, return_shape=True)
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(jaxpr, *leaves))

    traced.__name__ = getattr(fun, "__name__", "fused")
    compiled = jax.jit(traced)

    @functools.wraps(fun, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        call = with_numpy_converted(args, "args"), with_numpy_converted(kwargs, "kwargs")
        return unwrap_static(compiled(wrap_static(call)))

    return fused


def _run(jaxpr: core.ClosedJaxpr, *arrays: Any) -> list[Any]:
    if any_symbolic(size for aval in jaxpr.in_avals for size in getattr(aval, "shape", ())):
        return jaxprs.call(jaxpr, *arrays)  # Every choice below rests on sizes.
    reductions = Reductions()

    def expand(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
        if eqn.primitive.name in _ENTERED and not any(map(compat.is_stateful, eqn.effects)):
            eqn = eqn.replace(params=eqn.params | jaxprs.map_params(eqn, _rewritten))
        return reductions.expand(eqn, inputs)

    with compat.plain_control_flow():
        program = Program(jaxpr, expand)
        chains = Chains(program)
        return program.run(arrays, lambda step: reductions.plan(step) or chains.plan(step))


def _rewritten(jaxpr: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The body of a loop, a branch or a checkpoint."""
    is_fusible = lambda eqn: eqn.primitive in (as_strided_p, stencil_p)
    if not any(graph.contains(eqn, is_fusible) for eqn in jaxpr.jaxpr.eqns):
        return jaxpr
    new = jax.make_jaxpr(functools.partial(_run, jaxpr))(*jaxpr.in_avals)
    # The equation that holds a body has no operands to pass new constants in.
    return jaxpr if new.consts and not jaxpr.consts else new
