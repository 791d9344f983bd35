"""`iterate` and `scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._api.arguments.checks import check_function, static_bool, static_int
from jaxstencil._api.programs import rewrite
from jaxstencil._api.stepping import checks
from jaxstencil._base.unsupported import Unsupported
from jaxstencil._ir.loop import Loop
from jaxstencil.lowering import registry
from jaxstencil.lowering.sharded import steps as sharded
from jaxstencil.primitives.steps.primitive import BINDERS, row_of, run_jaxpr, steps_p, trace_step


def iterate(
    step: Callable[[Any], Any],
    state: Any,
    steps: Any,
    *,
    checkpoints: int | None = None,
    progress: bool = False,
    backend: str = "auto",
) -> Any:
    """Apply `step` to `state`, `steps` times.

    A step whose cells depend only on their neighbours runs many times in each pass over memory,
    whether it is written with stencils or in ordinary JAX.

    Args:
        step: any JAX function from a state to the next, of the same structure, shapes and dtypes.
        state: a pytree of arrays.
        steps: an integer, which may be traced.
        checkpoints: the most states that reverse mode keeps. By default, twice the square root of
            `steps`, or 32 if `steps` is traced.
        progress: show a progress bar.
        backend: as for `fuse`.
    """
    check_function(step, "step", "state")
    count = checks.step_count(steps)
    loop = _loop(count if isinstance(count, int) else None, checkpoints, progress, backend)
    jaxpr, state, following = trace_step(step, checks.arrays(state, "state"))
    checks.same_type(state, following, "step(state)")
    leaves, tree = jax.tree.flatten(state)
    if not (progress or any(isinstance(x, jax.core.Tracer) for x in (*leaves, *jaxpr.consts))):
        # Nothing here has a gradient to plan for, so one program can serve any number of steps.
        loop = loop.but(length=None)
    return jax.tree.unflatten(tree, _run(jaxpr, count, leaves, [], loop)[0])


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoints: int | None = None,
    progress: bool = False,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """`lax.scan`, with the speed of `iterate` and its bound on the memory of gradients.

    `step(state, x)` gives the next state and an output, for each row `x` of `xs`. Returns the last
    state and the stacked outputs. Writing to points of a field with `.at[...]`, and reading points
    from one, cost in proportion to the points. `unroll` is checked and has no effect, since the
    back end chooses how many steps to take together.
    """
    check_function(step, "step", "state, x")
    xs = checks.arrays(xs, "xs")
    length = checks.scan_length(xs, length)
    static_int(unroll, "unroll", 0)
    loop = _loop(length, checkpoints, progress, backend).but(
        reverse=static_bool(reverse, "reverse")
    )
    x = jax.tree.map(row_of, xs)
    jaxpr, state, returned = trace_step(step, checks.arrays(state, "state"), x)
    following, y = checks.pair(returned)
    checks.same_type(state, following, "step(state, x)[0]")
    leaves, tree = jax.tree.flatten(state)
    leaves, ys = _run(jaxpr, length, leaves, jax.tree.leaves(xs), loop)
    return jax.tree.unflatten(tree, leaves), jax.tree.unflatten(jax.tree.structure(y), ys)


def explain_steps(step: Callable[..., Any], state: Any, xs: Any = None) -> str:
    """How `iterate(step, state, ...)`, or `scan(step, state, xs)`, fuses steps, or why not."""
    run = (lambda: iterate(step, state, 1000)) if xs is None else (lambda: scan(step, state, xs))
    pending = list(jax.make_jaxpr(run)().jaxpr.eqns)
    while pending:
        if (eqn := pending.pop()).primitive is steps_p:
            return _verdict(eqn)
        pending += [inner for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns]
    return "fused: no, since there are no steps to run, or the step changes a Ref"


def _verdict(eqn: core.JaxprEqn) -> str:
    params, passed_over = dict(eqn.params), {}
    backend, platform = params.pop("backend"), registry.default_platform()

    def try_rules(*operands: Any) -> None:
        if not sharded.is_placed(params["jaxpr"]):
            choice = registry.run(steps_p, backend, platform, operands, params)
            passed_over.update(choice.passed_over)
            return
        try:
            sharded.lower(BINDERS, *operands, **params)
        except Unsupported as declined:
            passed_over["shards"] = f"{declined}, so each stencil exchanges its own halo"

    with registry.collect_notes() as notes:
        jax.make_jaxpr(try_rules)(*(x.aval for x in eqn.invars))
    reasons = " and ".join(passed_over.values()) or "only the llvm and triton back ends fuse steps"
    return f"fused: {notes[0]}" if notes else f"fused: no, since {reasons}"


def _loop(length: int | None, checkpoints: int | None, progress: bool, backend: str) -> Loop:
    registry.check_backend_name(steps_p, backend)
    return Loop(
        length=length,
        checkpoints=checks.checkpoint_count(checkpoints),
        progress="steps" if progress else None,
        backend=backend,
    )


def _run(
    jaxpr: core.ClosedJaxpr, count: Any, carry: Sequence[Any], xs: Sequence[Any], loop: Loop
) -> tuple[list[Any], list[Any]]:
    loop = loop.but(carries=len(carry))
    if isinstance(count, int) and count == 0:
        ys = [jnp.zeros((0, *y.shape), y.dtype) for y in loop.outputs(jaxpr.out_avals)[1]]
        return list(map(jnp.asarray, carry)), ys
    # A step that changes a Ref cannot be run again for a gradient, and checkpoints cannot be
    # planned for a symbolic length, so those are left to JAX.
    has_refs = any(isinstance(value, jax.Ref) for value in jaxpr.consts)
    if not (has_refs or jax.export.is_symbolic_dim(count)):
        return run_jaxpr(jaxpr, count, carry, xs, loop, rewrite.step)
    step = lambda carry, x: loop.outputs(core.jaxpr_as_fun(jaxpr)(*carry, *x))
    if not isinstance(count, jax.Array):
        rows = list(xs), jnp.arange(count)  # `length` cannot be symbolic.
        return lax.scan(lambda c, row: step(c, row[0]), list(carry), rows, reverse=loop.reverse)
    return lax.fori_loop(0, count, lambda _, carry: step(carry, [])[0], list(carry)), []
