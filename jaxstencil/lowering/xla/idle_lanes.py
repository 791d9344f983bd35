"""Runs one lane's code on all the lanes, so that the idle ones do no harm.

Arithmetic may run on anything. A masked loop is told which lanes are idle. For any other code, an
idle lane borrows the inputs of a live one, and so ends whenever that one does.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph, jaxprs, movement
from jaxstencil._ir.control import graphs
from jaxstencil._ir.control.flow import MASKED, Switch
from jaxstencil._ir.control.lanes import Axes, Lanes, outermost_first
from jaxstencil._ir.control.varying import call_locally
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil.lowering.xla import lane_sums
from jaxstencil.lowering.xla.rounding import steadied

_LIGHT = movement.ELEMENTWISE | movement.names(
    "call closed_call custom_jvp_call custom_vjp_call iota jit name pvary remat2 stage"
)
# These take the same time, and raise no error, whatever their input.
_BOUNDED = _LIGHT | movement.names(
    """argmax argmin as_strided bessel_i0e bessel_i1e bitcast_convert_type cholesky clz cond
    conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum custom_linear_solve digamma
    dot_general dynamic_slice dynamic_update_slice erf_inv fft fmuladd gather lgamma lu nextafter
    optimization_barrier polynomial population_count qr random_bits random_fold_in random_seed
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or
    reduce_precision reduce_prod reduce_sum reduce_window_max reduce_window_min reduce_window_sum
    reduce_xor reshard rolling scan scan_along_axis scatter scatter-add scatter-max scatter-min
    scatter-mul scatter-sub select_and_scatter_add sharding_constraint sort stencil strided_add
    strided_set sweep threefry2x32 top_k triangular_solve tridiagonal_solve"""
)
_MOST_UNSKIPPED = 16


def is_harmless(jaxpr: Jaxpr) -> bool:
    return not jaxpr.effects and all(map(_is_bounded, jaxpr.jaxpr.eqns))


def is_cheap(jaxpr: Jaxpr) -> bool:
    eqns = list(jaxprs.equations([jaxpr]))
    return len(eqns) <= _MOST_UNSKIPPED and all(_is_in(_LIGHT, eqn) for eqn in eqns)


@dataclasses.dataclass(frozen=True)
class Live:
    """`mask`, which has the lane axes `axes`, tells the lanes that count."""

    lanes: Lanes
    mask: Any
    axes: Axes

    def if_any(self, update: Callable[[Any], Any], value: Any) -> Any:
        return lax.cond(self.mask.any(), update, lambda value: value, value)

    def select(self, new: Any, old: Any) -> Any:
        everywhere = self.lanes.all
        return self.lanes.map(lax.select, [self.axes, everywhere, everywhere])(self.mask, new, old)

    def run(
        self,
        jaxpr: Jaxpr,
        arrays: Sequence[Any],
        axes: Sequence[Axes],
        result_axes: Sequence[Axes] | None = None,
    ) -> list[Any]:
        """Some lane must be live, unless the code is harmless.

        A result that has every axis is arbitrary in idle lanes. Others are summed over the live.
        """
        lanes = self.lanes
        inputs, outputs = graph.as_graph(jaxpr)
        exposed = _exposed(outputs)
        sums = lane_sums.Plan(outputs, result_axes or [lanes.all] * len(outputs), lanes, exposed)
        differing = [x for x, has in zip(inputs, axes) if has & self.axes and x not in exposed]
        arrays, axes = list(arrays), list(axes)
        for i in (x.label for x in inputs if x in exposed):
            arrays[i], axes[i] = self._borrowed(arrays[i], axes[i])

        def one_lane(active: Any, *values: Any) -> list[Any]:
            apply = functools.partial(_apply, active, set(differing), set(), sums.pooled)
            evaluate = lambda _, *xs: graph.evaluate(
                sums.parts, lambda x: xs[x.label], apply=steadied(sums.parts, apply)
            )
            return call_locally(jaxpr, *values, run=evaluate)

        # A nested flow can sum only along the axes that it is given.
        mask_axes = lanes.all if sums.pooled else self.axes
        mask = lanes.spread(self.mask, self.axes, mask_axes)
        parts = lanes.map(one_lane, [mask_axes, *axes])(mask, *arrays)
        return sums.results(parts, lambda x: self.select(x, jnp.zeros_like(x)))

    def _borrowed(self, x: Any, axes: Axes) -> tuple[Any, Axes]:
        """Each idle lane copies a live one in its row, and each idle row a row that has one."""
        mask, mask_axes = self.mask, self.axes
        for axis in sorted(self.axes):
            if axis in axes:
                x, axes = self.lanes.spread(x, axes, axes | mask_axes), axes | mask_axes
                live = self.lanes.spread(mask, mask_axes, axes)
                x = _filled(x, live, outermost_first(axes).index(axis))
            mask, mask_axes = mask.any(-1), mask_axes - {axis}
        return x, axes


def _is_in(names: frozenset[str], eqn: core.JaxprEqn) -> bool:
    name = compat.operation_name(eqn.primitive)
    return name in names or movement.is_move(name)


def _is_bounded(eqn: core.JaxprEqn) -> bool:
    inner = [e for jaxpr in jaxprs.inner_jaxprs(eqn.params) for e in jaxpr.jaxpr.eqns]
    return _is_in(_BOUNDED, eqn) and all(map(_is_bounded, inner + graphs.equations(eqn.params)))


def _exposed(outputs: Sequence[Value]) -> set[Value]:
    """The values that reach code which needs a mask and cannot take one."""
    steps = {x.step for x in graph.ancestors(outputs) if x.step is not None}
    unsafe = [step for step in steps if step.name not in MASKED and not _is_bounded(step.eqn)]
    return set(graph.ancestors(x for step in unsafe for x in step.inputs))


def _apply(
    active: Any,
    differing: set[Value],
    reached: set[tuple[Value, ...]],
    pooled: set[Value],
    step: Step,
    arguments: Sequence[Any],
) -> Sequence[Any]:
    """A masked flow whose operands are the same in every lane runs once, for them all."""
    # A step is known by its inputs, which it keeps when `steadied` rewrites it.
    if any(x in differing or (x.step and x.step.inputs in reached) for x in step.inputs):
        reached.add(step.inputs)
    summed = frozenset(value.index for value in pooled if value.step is step)
    if not summed and (step.inputs not in reached or step.name not in MASKED):
        return graph.bind_step(step, arguments)
    (control, *rest), params, idle = arguments, step.eqn.params, 0
    if summed:
        params = params | {"lanes": dataclasses.replace(params["lanes"], pooled=summed)}
    if isinstance(flow := params["flow"], Switch):
        params, idle = params | {"flow": flow.with_idle_branch()}, len(flow.jaxprs)
    control = jnp.where(active, control, np.asarray(idle, jax.typeof(control).dtype))
    return step.eqn.primitive.bind(control, *rest, **params)


def _filled(x: Any, live: Any, dim: int) -> Any:
    """Reductions find the lane to copy, where a gather would collect a sharded batch."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _filled(jax.random.key_data(x), live, dim)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if jnp.iscomplexobj(x):
        return lax.complex(_filled(x.real, live, dim), _filled(x.imag, live, dim))
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
        return lax.bitcast_convert_type(_filled(bits, live, dim), x.dtype)
    live = lax.expand_dims(live, range(live.ndim, x.ndim))
    numbers = lax.broadcasted_iota(np.int32, live.shape, dim)
    lender = numbers == jnp.where(live, numbers, live.shape[dim]).min(dim, keepdims=True)
    lent = jnp.where(lender, x, jnp.zeros_like(x)).sum(dim, x.dtype, keepdims=True)
    return jnp.where(live, x, lent)
