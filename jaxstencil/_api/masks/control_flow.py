"""Masked branches and loops.

JAX's own functions trace the user's code, so their contracts and their type checks hold exactly.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import as_operand, as_wide_array, with_numpy_converted
from jaxstencil._api.masking import call_rewritten, rewrite, rewritten
from jaxstencil._api.python import traced_either_way, with_snapshots
from jaxstencil._api.python.wrapping import warn_of_wrapped_starts
from jaxstencil._base import meshes
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import MOST_TRIPS, While
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil._ir.jaxprs import Jaxpr, call
from jaxstencil._transforms.control import derive
from jaxstencil.lowering import registry
from jaxstencil.primitives.masked import masked_while_p

T = TypeVar("T")
_ABSENT: Any = object()


def cond(
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = _ABSENT,
) -> Any:
    """`lax.cond`, except that under `vmap` each lane runs only its own branch."""
    _check_callable(true_fun=true_fun, false_fun=false_fun)
    pred, operands = with_numpy_converted(pred, "pred"), _operands(operands, operand)
    return call_rewritten(lambda: lax.cond(pred, true_fun, false_fun, *operands), ())


def switch(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`lax.switch`, except that under `vmap` each lane runs only its own branch."""
    index, operands = with_numpy_converted(index, "index"), _operands(operands, operand)
    return call_rewritten(lambda: lax.switch(index, branches, *operands), ())


def _operands(operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is _ABSENT:
        return with_numpy_converted(operands, "operands")
    if operands:
        raise TypeError("Pass operands by position, or one as `operand=`, but not both.")
    return (with_numpy_converted(operand, "operand"),)


def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """`jnp.piecewise`, except that each function sees only the elements that it is chosen for.

    Where several conditions hold, the last wins. One function more than there are conditions serves
    the elements where none holds, which are otherwise zero. A constant can stand for a function.
    """
    x, funclist = jnp.asarray(as_operand(x, "x")), list(funclist)
    conditions = jnp.atleast_1d(as_wide_array(condlist, "condlist").astype(bool))
    if len(funclist) not in (len(conditions), len(conditions) + 1):
        raise ValueError(
            f"funclist must have {len(conditions)} or {len(conditions) + 1} entries, one for each "
            f"condition in condlist and optionally a default; got {len(funclist)}."
        )
    try:
        jnp.broadcast_shapes(conditions.shape[1:], x.shape)
    except ValueError:
        raise ValueError(
            f"Each condition in condlist must have the shape of x, {x.shape}; got "
            f"{conditions.shape[1:]}."
        ) from None

    args, kwargs = with_numpy_converted(args, "args"), with_numpy_converted(kwargs, "kwargs")

    def branch(fun: Any) -> Callable[[Any], Any]:
        return lambda x: jnp.asarray(fun(x, *args, **kwargs) if callable(fun) else fun, x.dtype)

    branches = list(map(branch, [*funclist, 0][: len(conditions) + 1]))
    index = jnp.int32(len(conditions))
    for i, condition in enumerate(conditions):
        index = jnp.where(condition, np.int32(i), index)
    index, x = jnp.broadcast_arrays(index, x)
    elementwise = lambda index, x: switch(index, branches, x)
    for _ in x.shape:
        elementwise = jax.vmap(elementwise)
    return elementwise(index, x)


def masked_while(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    mask: Any = True,
    max_steps: int | None = None,
    backend: str = "auto",
) -> T:
    """`lax.while_loop` with reverse-mode derivatives, in which a finished lane runs no more code.

    Args:
      cond_fun: gives a scalar bool for a state. Both functions may use Python's control flow.
      body_fun: gives the next state.
      init_val: any pytree of arrays.
      mask: a scalar bool. Where it is false the result is `init_val`, and neither function runs.
      max_steps: the loop stops after this many trips. Reverse mode keeps about `log2(max_steps)`
        copies of the state, or 31 without it.
      backend: "auto", or the name of the back end that must run this and its derivatives.
    """
    _check_callable(cond_fun=cond_fun, body_fun=body_fun)
    registry.check_backend_name(masked_while_p, backend)
    init_val = with_numpy_converted(init_val, "init_val")
    mask, max_steps = _checked_mask(mask), _checked_steps(max_steps)

    def traced(wrap: Callable[..., Any], mask: Any) -> T:
        varying = meshes.varying_axes(jax.typeof(mask))
        state = jax.tree.map(lambda x: meshes.vary(x, varying), init_val) if varying else init_val
        return lax.while_loop(with_snapshots(wrap(cond_fun)), with_snapshots(wrap(body_fun)), state)

    configure = lambda jaxpr: _configured(rewrite(jaxpr), max_steps, backend)
    staged = lambda wrap: rewritten(functools.partial(traced, wrap), (mask,), configure)
    final = traced_either_way(staged)[0]()
    warn_of_wrapped_starts(init_val, final)
    return final


def _configured(jaxpr: Jaxpr, max_steps: int | None, backend: str) -> Jaxpr:
    """Give the options to the one loop in `jaxpr`, whose one input is the mask."""
    eqns = list(jaxpr.jaxpr.eqns)
    for i, eqn in enumerate(eqns):
        if eqn.primitive is lax.while_p:
            raise TypeError(
                "masked_while cannot run a cond_fun or body_fun that uses a Ref or "
                "checkify.check. Carry that state in init_val."
            )
        if eqn.primitive is not masked_while_p:
            continue
        loop, operands, results = eqn.params["flow"], eqn.invars[1:], eqn.outvars
        if max_steps is not None:
            loop, count = _limited(loop, max_steps), jax.typeof(np.int32(0))
            operands = [*operands, core.Literal(np.int32(0), count)]
            results = [*results, core.Var(count)]
        operands = [*jaxpr.jaxpr.invars, *operands]
        lanes = Lanes.single(len(operands), len(results))
        params = {"flow": loop, "lanes": lanes, "backend": backend}
        eqns[i] = eqn.replace(invars=operands, outvars=results, params=params)
    return jaxprs.edited(jaxpr, eqns=eqns)


def _limited(loop: While, max_steps: int) -> While:
    counted = derive.counting(loop)
    below = lambda xs: [call(counted.test, *xs)[0] & (xs[-1] < max_steps)]
    return While((counted.body, jaxprs.trace(below, counted.test.in_avals)), max_steps)


def _check_callable(**functions: Any) -> None:
    for name, fun in functions.items():
        check_function(fun, name)


def _checked_mask(mask: Any) -> Any:
    if mask is None:
        raise TypeError("mask must be a bool, got None. Leave it out to run every lane.")
    mask = jnp.asarray(as_operand(mask, "mask"))
    if mask.dtype != bool:
        raise TypeError(f"mask must be a bool, got {mask.dtype}. Write a test such as `mask != 0`.")
    if mask.ndim:
        raise ValueError(
            f"mask must be a scalar, got shape {mask.shape}. Write the loop for one lane, and "
            "apply vmap to it."
        )
    return mask


def _checked_steps(max_steps: Any) -> int | None:
    if max_steps is None:
        return None
    if isinstance(max_steps, (bool, jax.core.Tracer)) or not hasattr(max_steps, "__index__"):
        raise TypeError(
            f"max_steps must be a Python int or None, got {max_steps!r}. For a limit that is "
            "traced, count trips in the state and test the count in cond_fun."
        )
    if not 0 <= (steps := operator.index(max_steps)) <= MOST_TRIPS:
        raise ValueError(f"max_steps must be from 0 to {MOST_TRIPS}, or None; got {steps}.")
    return steps
