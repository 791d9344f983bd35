"""Turns each `reduce_window` with a large window into a stencil, which has algorithms for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._base.sizes import any_symbolic
from jaxstencil._compiler.lift.windows import MOST_REDUCED
from jaxstencil._ir import graph, jaxprs
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil._ir.kernel import (
    MOST_WINDOW_CELLS,
    ZERO_FILL,
    Reader,
    Span,
    Tap,
    Within,
    make_kernel,
    trace_body,
)
from jaxstencil._ir.placement import is_sharded
from jaxstencil._ir.program import Program
from jaxstencil.primitives.stencil import apply_kernel

_POOLS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")


def with_pools_as_stencils(jaxpr: Jaxpr, backend: str) -> Jaxpr:
    if not any(graph.contains(eqn, _is_large_pool) for eqn in jaxpr.jaxpr.eqns):
        return jaxpr

    def run(*arrays: Any) -> list[Any]:
        known = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *arrays]))
        read = lambda atom: atom.val if isinstance(atom, core.Literal) else known[atom]
        for eqn in jaxpr.jaxpr.eqns:
            arguments = list(map(read, eqn.invars))
            if _is_large_pool(eqn):
                known[eqn.outvars[0]] = _pooled(eqn, backend, *arguments)
                continue
            if graph.contains(eqn, _is_large_pool):
                inner = functools.partial(with_pools_as_stencils, backend=backend)
                eqn = eqn.replace(params=eqn.params | jaxprs.map_params(eqn, inner))
            with eqn.ctx.manager:
                known.update(zip(eqn.outvars, compat.bind(eqn, arguments)))
        return list(map(read, jaxpr.jaxpr.outvars))

    return compat.make_jaxpr(run, *jaxpr.in_avals)


def _is_large_pool(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name not in _POOLS:
        return False
    aval: Any = eqn.invars[0].aval
    is_plain = aval.dtype in Program.dtypes and aval.dtype != np.bool_ and not is_sharded(aval)
    if not is_plain or any_symbolic(aval.shape) or not 0 < aval.size < 2**31:
        return False
    is_large = MOST_REDUCED < math.prod(eqn.params["window_dimensions"]) <= MOST_WINDOW_CELLS
    return is_large and set(eqn.params["base_dilation"]) == {1}


def _pooled(eqn: core.JaxprEqn, backend: str, x: Any) -> Any:
    params, name = eqn.params, eqn.primitive.name.removeprefix("reduce_window_")
    shape: Sequence[int] = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    sides = params["padding"], params["window_dimensions"], params["window_dilation"]
    spans = tuple(
        Span(axis, -low, size if size > 1 else None, spacing, params["window_strides"][axis])
        for axis, ((low, _), size, spacing) in enumerate(zip(*sides))
    )
    box = [span.axis for span in spans if span.size]

    def reduced(reduce: Callable[[Any], Any], x: Any) -> Any:
        def body(read: Reader) -> list[Any]:
            window = read(Tap(spans, 0))
            for span, size in zip(spans, x.shape) if name != "sum" else ():
                low, high = span.touched(shape)
                if low < 0 or high >= size:
                    dims = [box.index(span.axis)] if span.size else []
                    inside = lax.broadcast_in_dim(
                        read(Within((span,), 0, size)), window.shape, dims
                    )
                    window = jnp.where(inside, window, _identity(name, x.dtype))
            return [reduce(window)]

        kernel, _ = make_kernel(shape, [(ZERO_FILL,) * x.ndim], trace_body([x], body))
        return apply_kernel(kernel, [x], backend=backend)[0]

    if name == "sum":
        return reduced(lambda window: window.sum(dtype=window.dtype), jnp.asarray(x))

    def with_tangent(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """As in `reduce_window`, the first of equal extremes takes the whole derivative."""
        found = reduced(getattr(jnp, f"arg{name}"), lax.stop_gradient(primals[0]))
        steps = jnp.unravel_index(found, params["window_dimensions"])
        index = tuple(
            lax.broadcasted_iota(k.dtype, shape, s.axis) * s.stride + k * s.spacing + s.start
            for s, k in zip(spans, steps)
        )
        picked = tangents[0].at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return extreme(*primals), picked

    extreme = jax.custom_jvp(functools.partial(reduced, getattr(jnp, name)))
    extreme.defjvp(with_tangent)
    return extreme(jnp.asarray(x))


def _identity(name: str, dtype: np.dtype) -> np.ndarray:
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(ends[name == "min"], dtype)
