"""`scan_along_axis`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxstencil._api.arguments.checks import check_function, static_bool, static_int
from jaxstencil._api.arguments.compiled import jit_per_function
from jaxstencil._api.arguments.convert import as_arrays
from jaxstencil._api.python.wrapping import warn_of_wrapped_starts
from jaxstencil._api.recurrences import lanes
from jaxstencil._api.recurrences.step import TracedStep, trace_step
from jaxstencil._ir.recurrence import Domain, assemble
from jaxstencil.lowering import registry
from jaxstencil.primitives.scan_along_axis import apply_recurrence, scan_along_axis_p

T = TypeVar("T")
Ranks = tuple[int, ...]


def scan_along_axis(
    f: Callable[..., tuple[Any, Any]],
    init: Any,
    xs: Any,
    *params: Any,
    axis: int = -1,
    reverse: bool = False,
    state_ndim: Any = None,
    xs_ndim: Any = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Run `state, y = f(state, x, *params)` along one axis, for each lane of the other axes.

    Any chunking of that axis, with the state passed on, gives the whole run's result.

    Args:
        f: one step of one lane, a pure function that may use Python's control flow.
            `state`, `x` and `y` may be pytrees.
        init: the first state, which broadcasts against the lanes. It is promoted to the dtype
            that `f` returns.
        xs: the input. `f` sees one scalar of each leaf, or one small array.
        *params: values that are constant in time, and broadcast against the lanes. `f` sees one
            scalar of each leaf, and may close over whole arrays.
        axis: the axis of `xs` to run along, and that of `ys` too. It does not count the axes of
            the arrays that `f` sees or gives.
        reverse: run from the last element to the first.
        state_ndim: how many trailing axes of `init` make up one lane's state: an int, or a pytree
            of them like `init`. By default none do, unless `f` only works on arrays.
        xs_ndim: likewise, how many trailing axes of `xs` make up what `f` sees at one step.
        backend: "auto", or the name of the back end that must run `f` and its derivatives.

    Returns:
        `(state, ys)`. Each leaf has the axes of the lanes first, and then those that `f` gave it.
    """
    check_function(f, "f", "(state, x, *params)")
    registry.check_backend_name(scan_along_axis_p, backend)
    init, xs = as_arrays(init, "init", (list, range)), as_arrays(xs, "xs", (list, tuple, range))
    final, ys = _compiled(f)(
        init,
        xs,
        as_arrays(params, "params", (list, range)),
        axis=static_int(axis, "axis"),
        reverse=static_bool(reverse, "reverse"),
        state_ranks=lanes.ranks_of(state_ndim, "state_ndim", init, "init"),
        xs_ranks=lanes.ranks_of(xs_ndim, "xs_ndim", xs, "xs"),
        backend=backend,
    )
    warn_of_wrapped_starts(init, final)
    return final, ys


def _scan(
    f: Callable[..., Any],
    init: Any,
    xs: Any,
    params: tuple[Any, ...],
    *,
    axis: int,
    reverse: bool,
    state_ranks: Ranks | None,
    xs_ranks: Ranks | None,
    backend: str,
) -> tuple[Any, Any]:
    # With jit disabled, NumPy arrays and Python scalars arrive as they are.
    init, xs, params = jax.tree.map(jnp.asarray, (init, xs, params))
    states = lanes.leaves("init", init)

    def traced(ranks: Ranks) -> tuple[list[lanes.Operand], TracedStep]:
        inputs = lanes.streams(xs, axis, ranks) + lanes.leaves("params", params)
        shape = lanes.broadcast(inputs)
        readings = lanes.readings(states, shape) if state_ranks is None else [state_ranks]
        return inputs, trace_step(f, init, (xs, params), [x.item_rank for x in inputs], readings)

    if xs_ranks is None:
        scalars = (0,) * len(jax.tree.leaves(xs))
        inputs, step = _first_that_works(
            traced, scalars, lambda: lanes.stream_readings(xs, params, axis)
        )
    else:
        inputs, step = traced(xs_ranks)
    states = [
        lanes.Operand(state.name, state.array.astype(item.dtype), item_rank=len(item.shape))
        for state, item in zip(states, step.states)
    ]
    shape = lanes.broadcast(inputs + states)
    axis %= len(shape) + 1
    length = inputs[0].array.shape[inputs[0].time]
    domain = Domain((*shape[:axis], length, *shape[axis:]), axis, reverse)
    placed = [operand.place(domain) for operand in states + inputs]
    placed += [(array, ()) for array in step.closed_over]
    recurrence, used = assemble(
        domain,
        lambda i: placed[i][1],
        dict(enumerate(step.updates)),
        step.outputs,
        range(len(states)),
    )
    results = apply_recurrence(recurrence, [placed[i][0] for i in used], backend=backend)
    final = jax.tree.unflatten(jax.tree.structure(init), results[: len(states)])
    return final, step.output_tree.unflatten(results[len(states) :])


def _first_that_works(
    traced: Callable[[Ranks], T], scalars: Ranks, others: Callable[[], list[Ranks]]
) -> T:
    try:
        return traced(scalars)
    except (TypeError, ValueError, IndexError) as failure:
        for ranks in others():
            try:
                return traced(ranks)
            except (TypeError, ValueError, IndexError) as other:
                reason = str(other).partition("\n")[0]
                failure.add_note(f"It also failed with xs_ndim as {ranks} for the leaves: {reason}")
        raise


_STATIC = "axis", "reverse", "state_ranks", "xs_ranks", "backend"
_compiled = jit_per_function(_scan, "scan_along_axis", _STATIC)
