"""A loop over time steps. It holds the step's jaxpr, so a back end can run many steps as one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import compat, meshes
from jaxstencil._ir import graph
from jaxstencil._ir.constants import is_table
from jaxstencil._ir.graph import as_graph
from jaxstencil._ir.jaxprs import pick, place, pruned
from jaxstencil._ir.loop import Loop
from jaxstencil._ir.placement import backend_name, is_sharded
from jaxstencil.lowering import built_in, registry
from jaxstencil.lowering.sharded import steps as sharded
from jaxstencil.primitives.stencil import apply_kernel, stencil_p

steps_p = registry.define_primitive("steps")

Step = Callable[[Any, Any], tuple[Any, Any]]
Rewrite = Callable[[core.ClosedJaxpr, str], core.ClosedJaxpr]

# JAX keeps a function's trace for as long as the function lives, and these live as long as that.
_runners: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_steps(step: Step, count: Any, carry: Any, xs: Any, loop: Loop) -> tuple[Any, Any]:
    """`lax.scan` for the first `count` rows, on pytrees. `step` must keep the carry's shapes."""
    x = jax.tree.map(row_of, xs)
    jaxpr, carry, (_, y) = trace_step(step, carry, x)
    leaves, tree = jax.tree.flatten(carry)
    leaves, ys = run_jaxpr(jaxpr, count, leaves, jax.tree.leaves(xs), loop)
    return jax.tree.unflatten(tree, leaves), jax.tree.unflatten(jax.tree.structure(y), ys)


def trace_step(step: Callable[..., Any], carry: Any, *x: Any) -> tuple[Any, Any, Any]:
    """The jaxpr of `step(carry, *x)`, the carry cast to fit it, and the shapes that it returns.

    The first leaves returned are the next carry. As in `lax.scan`, a Python number takes the type
    that the step gives it. A leaf is also split, or varies between devices, if the step's is.
    """
    leaves, tree = jax.tree.flatten(carry)
    types = list(map(jax.typeof, leaves))
    while True:
        like = jax.tree.unflatten(tree, types)
        jaxpr, shapes = compat.make_jaxpr(step, like, *x, return_shape=True)
        following = [*jaxpr.out_avals, *types[len(jaxpr.out_avals) :]]
        leaves = list(map(_fitted, leaves, following))
        tried, types = types, list(map(_split_like, map(jax.typeof, leaves), types, following))
        if types == tried:
            return jaxpr, jax.tree.unflatten(tree, leaves), shapes


def run_jaxpr(
    jaxpr: core.ClosedJaxpr,
    count: Any,
    carry: Sequence[Any],
    xs: Sequence[Any],
    loop: Loop,
    rewrite: Rewrite | None = None,
) -> tuple[list[Any], list[Any]]:
    """`rewrite(step, backend)` gives the jaxpr that the loop holds."""
    runners, options = _runners.setdefault(jaxpr.jaxpr, {}), (len(carry), loop.backend, rewrite)
    # A NumPy array may have been changed in place since the last call.
    key = options, *(np.asarray(x).tobytes() for x in jaxpr.consts if is_table(x))
    if key not in runners:
        runners[key] = _runner(jaxpr, *options)
    consts = [x for x in jaxpr.consts if not is_table(x)]
    return runners[key](count, consts, list(carry), list(xs), loop)


def bind(count: Any, arrays: Sequence[Any], jaxpr: core.ClosedJaxpr, loop: Loop) -> list[Any]:
    backend = backend_for(graph.steps_behind(as_graph(jaxpr)[1]), loop.backend)
    return steps_p.bind(count, *arrays, jaxpr=jaxpr, loop=loop, backend=backend)


def backend_for(steps: Iterable[graph.Step], backend: str) -> str:
    """With none named, work runs on Triton if one of its own stencils asks to."""
    asked = {backend_name(x.eqn.params["backend"]) for x in steps if x.name in ("stencil", "fused")}
    return (
        min(asked & {"triton", "triton_interpreter"}, default=backend)
        if backend == "auto"
        else backend
    )


def keep_whole(primitive: Any) -> None:
    """JAX expands high-level operations, such as `searchsorted`, before it lowers a program, and
    asks each primitive that holds one to do so too. A step's are expanded as the step is lowered.
    """
    primitive.is_high = lambda *avals, **params: False


def row_of(array: Any) -> Any:
    """Something to trace with, of the type of one row of `array`."""
    return core.mapped_aval(array.shape[0], 0, jax.typeof(array))


def _fitted(leaf: Any, following: Any) -> Any:
    aval = jax.typeof(leaf)
    if aval.weak_type and aval.shape == following.shape and not following.weak_type:
        weak = aval.dtype.type(0).item()
        return lax.convert_element_type(leaf, jnp.result_type(weak, following.dtype))
    if aval.weak_type and aval.shape == following.shape:
        dtype = jnp.result_type(aval.dtype.type(0).item(), following.dtype.type(0).item())
        if dtype != aval.dtype:
            return leaf * following.dtype.type(1).item()
    return meshes.vary(leaf, meshes.varying_axes(following))


def _split_like(aval: Any, *others: Any) -> Any:
    """Only the type changes here, since the devices are known only once the step is compiled."""
    like = next((x for x in (aval, *others) if is_sharded(x) and x.shape == aval.shape), aval)
    return aval if like is aval else aval.update(sharding=like.sharding)


def _runner(
    traced: core.ClosedJaxpr, carries: int, backend: str, rewrite: Rewrite | None
) -> Callable[..., Any]:
    """Closed-over values, and the parts of the carry that never change, become constants.

    Small tables of integers and bools stay in the step, since they may be its indices and shifts.
    """
    inputs, outputs = as_graph(traced)
    moving = [i for i in range(carries) if outputs[i] is not inputs[i]]
    fixed = [i for i in range(carries) if outputs[i] is inputs[i]]
    order = [*fixed, *moving, *range(carries, len(inputs))]
    is_passed = [not is_table(x) for x in traced.consts]
    closed = sum(is_passed)

    def step(*args: Any) -> list[Any]:
        given = dict(zip(order, args[closed:]))
        fun = core.jaxpr_as_fun(
            core.ClosedJaxpr(traced.jaxpr, place(args[:closed], is_passed, traced.consts))
        )
        results = fun(*(given[i] for i in range(len(given))))
        carry = [meshes.vary(results[i], meshes.varying_axes(inputs[i].aval)) for i in moving]
        return [*carry, *results[carries:]]

    avals = [
        *(var.aval for var in pick(traced.jaxpr.constvars, is_passed)),
        *(inputs[i].aval for i in order),
    ]
    jaxpr = compat.make_jaxpr(step, *avals)
    jaxpr = rewrite(jaxpr, backend) if rewrite else jaxpr

    @functools.partial(jax.jit, static_argnums=4)
    def steps(count: Any, consts: list[Any], carry: list[Any], xs: list[Any], loop: Loop) -> Any:
        carry = [
            jax.sharding.reshard(x, wanted.aval.sharding) if is_sharded(wanted.aval) else x
            for x, wanted in zip(carry, inputs)
        ]
        consts = [*consts, *(carry[i] for i in fixed)]
        loop = loop.but(consts=len(consts), carries=len(moving))
        arrays = [*consts, *(carry[i] for i in moving), *xs]
        final, ys = loop.outputs(bind(jnp.asarray(count, jnp.int32), arrays, jaxpr, loop))
        changed = dict(zip(moving, final))
        return [changed.get(i, leaf) for i, leaf in enumerate(carry)], ys

    return steps


def result_avals(jaxpr: core.ClosedJaxpr, loop: Loop) -> list[Any]:
    carry, y = loop.outputs(jaxpr.out_avals)
    return [*carry, *(core.unmapped_aval(loop.length or 0, 0, aval) for aval in y)]


def _abstract_eval(*_: Any, jaxpr: core.ClosedJaxpr, loop: Loop, backend: str) -> Any:
    return result_avals(jaxpr, loop), jaxpr.effects


def _one_by_one(*arrays: Any, backend: str, **params: Any) -> list[Any]:
    return registry.get_lowering(steps_p, "xla")(*arrays, **params)


def _without_dead_code(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    jaxpr, loop = eqn.params["jaxpr"], eqn.params["loop"]
    if jaxpr.effects or loop.progress or not any(used):
        is_kept = bool(jaxpr.effects) or any(used)
        return [is_kept] * len(eqn.invars), eqn if is_kept else None
    carried, ys = loop.outputs(used)
    while True:
        fixed, xs = [False] * loop.consts, [False] * len(loop.inputs(jaxpr.in_avals)[2])
        live, taken = pruned(jaxpr, [*carried, *ys], [*fixed, *carried, *xs])
        fixed, needed, _ = loop.inputs(taken)
        if needed == carried:
            break
        carried = needed
    params = {
        **eqn.params,
        "jaxpr": live,
        "loop": loop.but(consts=sum(fixed), carries=sum(carried)),
    }
    invars, outvars = pick(eqn.invars, [True, *taken]), pick(eqn.outvars, [*carried, *ys])
    return [True, *taken], eqn.replace(params=params, invars=invars, outvars=outvars)


keep_whole(steps_p)
compat.check_as(steps_p, _one_by_one)
compat.register_dce(steps_p, _without_dead_code)
steps_p.def_effectful_abstract_eval(_abstract_eval)
built_in.register_xla(steps_p, "steps")
built_in.register_llvm(steps_p, "lifted", "lower_steps")
built_in.register_triton(steps_p, "lifted", "lower_steps")
built_in.register_stages(steps_p, stencil_p, "steps")

BINDERS = sharded.Binders(apply_kernel, run_steps)
registry.spread_with(steps_p, functools.partial(sharded.spread, BINDERS))
