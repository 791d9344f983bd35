"""Replaces JAX's `cond` and `while` in a jaxpr with masked ones.

Each replacement has the types of the original, so whatever holds a jaxpr can hold the new one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs, movement
from jaxstencil._ir.control import graphs
from jaxstencil._ir.control.flow import MASKED, SAMPLERS, Flow, Switch, While, count_loops
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.graph import Value
from jaxstencil._ir.jaxprs import Jaxpr, split
from jaxstencil.primitives.masked import masked_switch_p, masked_while_p

# These batch the jaxprs in their parameters with the rules of the primitives in them.
_TRANSPARENT = movement.names(
    """call closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call eval_jaxpr fused
    jit remat2 scan shard_map steps while"""
)
_TRUE = core.Literal(np.True_, jax.core.ShapedArray((), np.dtype(bool)))
_FIRST = core.Literal(np.int32(0), jax.core.ShapedArray((), np.dtype(np.int32)))
_MOST_VALUES = 12


@jaxprs.per_jaxpr
def rewrite(jaxpr: Jaxpr) -> Jaxpr:
    old = jaxpr.jaxpr.eqns
    new = [replacement for eqn in old for replacement in _rewritten(eqn)]
    return jaxpr if all(a is b for a, b in zip(old, new)) else jaxprs.edited(jaxpr, eqns=new)


def rewrite_graph(values: Sequence[Value]) -> list[Value]:
    return list(graphs.map_params({"body": tuple(values)}, _rewritten).get("body", values))


def _rewritten(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    name = compat.operation_name(eqn.primitive)
    if kernels := graphs.map_params(eqn.params, _rewritten):
        return [eqn.replace(params=eqn.params | kernels)]
    if _is_small_and_loops(eqn):
        # As a branch of its own, its loops are compiled for a lane, and it keeps its derivative.
        branch = jaxprs.trace(lambda xs: compat.bind(eqn, xs), [x.aval for x in eqn.invars])
        return _equations(eqn, Switch((branch,)), [_FIRST, *eqn.invars])
    if name not in _TRANSPARENT:
        if name not in MASKED and _hides_control_flow(eqn):
            _warn(f"inside {compat.display_name(eqn)}", "Apply masked to the function inside it")
        return [eqn]
    changes = jaxprs.map_params(eqn, rewrite) | compat.wrap_backward_rule(eqn, _masked_rule)
    if changes:
        eqn = eqn.replace(params=eqn.params | changes)
    if name not in ("cond", "while") or eqn.params.get("branches_platforms") is not None:
        return [eqn]
    if any(map(compat.is_stateful, eqn.effects)):
        _warn(f"of a {name} that uses a Ref or checkify.check", "Pass that state as values")
        return [eqn]
    if name == "cond":
        return _equations(eqn, Switch(tuple(eqn.params["branches"])), eqn.invars)
    if eqn.params["cond_jaxpr"].out_avals[0].shape:
        return _already_batched(eqn)
    if _keeps_lanes_in_step(eqn):
        return [eqn]
    return _equations(eqn, _loop(eqn.params), [_TRUE, *eqn.invars])


def _is_small_and_loops(eqn: core.JaxprEqn) -> bool:
    """Of the operations whose code cannot be rewritten. A root's one loop needs no mask inside."""
    inner = jaxprs.inner_jaxprs(compat.all_params(eqn))
    is_root = compat.display_name(eqn) == "CustomRoot" and count_loops(inner) == 1
    size = sum(getattr(var.aval, "size", 0) for var in eqn.outvars)
    return (is_root or eqn.primitive.name in SAMPLERS) and size <= _MOST_VALUES


def _loop(params: dict[str, Any]) -> While:
    """The test and the body take each other's constants too."""
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    test_consts, test_state = split(test.jaxpr.invars, params["cond_nconsts"])
    body_consts, body_state = split(body.jaxpr.invars, params["body_nconsts"])
    body = jaxprs.edited(body, invars=[*_fresh(test_consts), *body_consts, *body_state])
    test = jaxprs.edited(test, invars=[*test_consts, *_fresh(body_consts), *test_state])
    return While((body, test))


def _already_batched(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    """Only a loop with another in it can go wrong on the lanes that have finished."""
    inner = jaxprs.equations(jaxprs.inner_jaxprs(eqn.params))
    if any(e.primitive.name in ("while", "masked_while") for e in inner):
        warnings.warn(
            "jaxstencil.masked found nested while loops that jax.vmap has already batched, which "
            "is too late to mask them. Use jaxstencil.vmap in place of that jax.vmap.",
            stacklevel=2,
        )
    return [eqn]


def _keeps_lanes_in_step(eqn: core.JaxprEqn) -> bool:
    """Equinox's loops mask their own lanes, and raise unless all of them share one counter."""
    return any(e.primitive.name == "nonbatchable" for e in eqn.params["cond_jaxpr"].jaxpr.eqns)


def _equations(eqn: core.JaxprEqn, flow: Flow, operands: Sequence[Any]) -> list[core.JaxprEqn]:
    """`axis_index` moves out, so that a lane's index is an operand like its other values."""
    is_index = lambda e: e.primitive.name == "axis_index"
    if flow.effects:
        flow = flow.map_jaxprs(lambda jaxpr: jaxprs.with_calls_inlined(jaxpr, is_index))
    indices = [e for jaxpr in flow.jaxprs for e in jaxpr.jaxpr.eqns if is_index(e)]
    moved = [e.replace(outvars=_fresh(e.outvars)) for e in indices]

    def taking_indices(jaxpr: Jaxpr) -> Jaxpr:
        own = {e.outvars[0] for e in jaxpr.jaxpr.eqns if is_index(e)}
        inputs = [e.outvars[0] if e.outvars[0] in own else _fresh(e.outvars)[0] for e in indices]
        rest = [e for e in jaxpr.jaxpr.eqns if not is_index(e)]
        return jaxprs.with_equations(jaxpr, rest, invars=[*inputs, *jaxpr.jaxpr.invars])

    if indices:
        flow = flow.map_jaxprs(taking_indices)
    operands = [operands[0], *(e.outvars[0] for e in moved), *operands[1:]]
    params = {"flow": flow, "lanes": Lanes.single(len(operands), len(eqn.outvars))}
    masked = eqn.replace(
        primitive=masked_switch_p if isinstance(flow, Switch) else masked_while_p,
        invars=operands,
        params=params | {"backend": "auto"},
        effects=flow.effects,
    )
    return [*moved, masked]


def _fresh(variables: Sequence[Any]) -> list[Any]:
    return [core.Var(var.aval) for var in variables]


def _masked_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: call_rewritten(rule, args, rewrite)


def call_rewritten(
    fun: Callable[..., Any], args: Sequence[Any], transform: Callable[[Jaxpr], Jaxpr] = rewrite
) -> Any:
    """`fun(*args)`, traced with its arrays abstract. Other leaves pass in and out as they are."""
    return rewritten(fun, args, transform)()


def rewritten(
    fun: Callable[..., Any], args: Sequence[Any], transform: Callable[[Jaxpr], Jaxpr]
) -> Callable[[], Any]:
    """Traces now, and gives what makes the call."""
    leaves, in_tree = jax.tree.flatten(tuple(args))
    is_traced = list(map(_is_array, leaves))
    outputs: list[Any] = []

    def of_arrays(*arrays: Any) -> list[Any]:
        results = fun(*jax.tree.unflatten(in_tree, jaxprs.place(arrays, is_traced, leaves)))
        flat, tree = jax.tree.flatten(results)
        flags = list(map(_is_array, flat))
        outputs.extend([tree, flags, [None if flag else x for x, flag in zip(flat, flags)]])
        return jaxprs.pick(flat, flags)

    arrays = jaxprs.pick(leaves, is_traced)
    with compat.plain_control_flow():
        jaxpr = transform(jax.make_jaxpr(of_arrays)(*arrays))
    out_tree, flags, others = outputs
    # Unlike `jaxprs.call`, this leaves `debug_nans` on.
    results = lambda: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays)
    return lambda: out_tree.unflatten(jaxprs.place(results(), flags, others))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def _hides_control_flow(eqn: core.JaxprEqn) -> bool:
    return any(
        inner.primitive.name in ("cond", "while") or _hides_control_flow(inner)
        for jaxpr in jaxprs.inner_jaxprs(compat.all_params(eqn))
        for inner in jaxpr.jaxpr.eqns
    )


def _warn(where: str, fix: str) -> None:
    warnings.warn(
        f"jaxstencil.masked cannot rewrite the control flow {where}, so under vmap it runs on "
        f"lanes that would not reach it. {fix}.",
        stacklevel=3,
    )
