"""Makes `+` and `-` count bools in a kernel, as they do in Python and numba.

JAX traces `+` of bools as `or`, and a jaxpr cannot be mended afterwards, since every later type
would be wrong. So a kernel's values are tracers of this module's own, which have other operators.

Inside a `jit`, a branch or a loop, JAX makes the tracers. If bools are added there, the kernel is
traced again: calls and short loops are opened, and reads and comparisons are moved out of the rest.
"""

from __future__ import annotations

import contextvars
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs

T = TypeVar("T")

FIX = "Convert one of them first, as in `x.astype(int)`"
_MOST_OPENED_TRIPS = 4096
# JAX's own words, when it is asked to subtract or negate bools.
_REFUSALS = ("sub does not accept dtype bool", "neg does not accept dtype bool")

_moving_to: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar(
    "moving_to", default=None
)


def trace(kernel: Callable[[Callable[[Any], Any]], Any]) -> tuple[core.ClosedJaxpr, Any]:
    """The jaxpr and the shapes of `kernel(own)`. `own(tree)` makes its arguments count too."""
    try:
        traced = _traced(kernel, moves_out=False, opens=False)
    except TypeError as error:
        if not is_refusal(error):
            raise
        traced = _traced(kernel, moves_out=True, opens=False)
    else:
        if not _uncounted(traced[0]):
            return traced
        traced = _traced(kernel, moves_out=True, opens=_trips(traced[0]) <= _MOST_OPENED_TRIPS)
    if places := _uncounted(traced[0]):
        warnings.warn(
            f"The `+` at {places[0]} adds bools out of this kernel's reach, where JAX takes it "
            f"for `or`. {FIX}, or write `|`.",
            stacklevel=2,
        )
    return traced


def is_refusal(error: BaseException) -> bool:
    return str(error).startswith(_REFUSALS)


def moved_out(read: Callable[[], T]) -> T:
    """For a read at fixed offsets. It is made in place as well, where it may be forbidden."""
    value = read()
    if (target := _moving_to.get()) is None:
        return value
    with compat.in_trace(target):
        return read()


def _traced(kernel: Callable[..., Any], *, moves_out: bool, opens: bool) -> Any:
    def counting() -> Any:
        own = _Trace()
        token = _moving_to.set(own if moves_out else None)
        try:
            with compat.in_trace(own), jax.disable_jit(opens):
                return jax.tree.map(own.unwrapped, kernel(own.adopted))
        finally:
            _moving_to.reset(token)
            own.invalidate()

    return compat.make_jaxpr(counting, return_shape=True)


def _uncounted(jaxpr: core.ClosedJaxpr) -> list[str]:
    ors = (eqn for eqn in jaxprs.equations([jaxpr]) if eqn.primitive is lax.or_p)
    return list(filter(None, map(compat.where_plus_was_written, ors)))


def _trips(jaxpr: core.ClosedJaxpr) -> float:
    """How many times the bodies of loops would be traced, if all were opened."""
    total = 0.0
    for eqn in jaxpr.jaxpr.eqns:
        inner = sum(map(_trips, jaxprs.inner_jaxprs(eqn.params)))
        if eqn.primitive is lax.while_p:
            return np.inf
        total += eqn.params["length"] * (1 + inner) if eqn.primitive is lax.scan_p else inner
    return total


class _Trace(compat.InterposedTrace):
    def apply(self, operation: compat.Operation, operands: Sequence[Any], *, is_call: bool) -> Any:
        if not is_call:
            return self._wrapped(operation(self.parent, list(map(self.unwrapped, operands))))
        # The function may close over this trace's values, which tracing it alone brings out.
        alone = lambda *xs: operation(compat.current_trace(), xs)
        with compat.in_trace(self.parent):
            jaxpr = compat.make_jaxpr(alone, *operands)
            consts, operands = (list(map(self.unwrapped, xs)) for xs in (jaxpr.consts, operands))
            return self._wrapped(jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *operands))

    def adopted(self, tree: Any) -> Any:
        is_bools = lambda x: isinstance(x, jax.Array) and x.dtype == bool
        return jax.tree.map(lambda x: _Value(self, x) if is_bools(x) else x, tree)

    def unwrapped(self, x: Any) -> Any:
        return x.inner if isinstance(x, _Value) and x.owner is self else x

    def _wrapped(self, results: Any) -> Any:
        if isinstance(results, list | tuple):
            return list(map(self._wrapped, results))
        return _Value(self, results) if isinstance(results, jax.core.Tracer) else results


def _operator(name: str, *, counts: bool) -> Callable[..., Any]:
    plain = getattr(jax.core.Tracer, name)

    def operator(*operands: Any) -> Any:
        owner = operands[0].owner
        # None of these can put NaN in a gradient, and so each can leave the branch that it is in.
        can_move = _moving_to.get() is owner and all(
            isinstance(x, _Value) or not isinstance(x, jax.core.Tracer) for x in operands
        )
        is_count = (
            counts
            and all(map(_is_bool, operands))
            and not compat.is_jax_file(sys._getframe(1).f_code.co_filename)
        )
        with compat.in_trace(owner if can_move else compat.current_trace()):
            if is_count:
                operands = tuple(jnp.asarray(x, np.int32) for x in operands)
                return getattr(operands[0], name)(*operands[1:])
            return plain(*operands)

    return operator


def _is_bool(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == np.bool_


class _Value(jax.core.Tracer):
    __slots__ = ("inner", "owner")

    def __init__(self, owner: _Trace, inner: Any):
        super().__init__(owner, jax.typeof(inner))
        self.owner, self.inner = owner, inner

    def __repr__(self) -> str:
        return repr(self.inner)


for _name in "add radd sub rsub neg pos".split():
    setattr(_Value, f"__{_name}__", _operator(f"__{_name}__", counts=True))
for _name in "abs and eq ge gt invert le lt ne or xor".split():
    setattr(_Value, f"__{_name}__", _operator(f"__{_name}__", counts=False))
