"""Makes `+` and `-` count bools in a kernel, as they do in Python and numba.

JAX traces `+` of bools as `or`, and a jaxpr cannot be mended afterwards, since every later type
would be wrong. So a kernel's values are tracers of this module's own, which have other operators.

Inside a `jit`, a branch or a loop, JAX makes the tracers. So reads at fixed offsets, and
comparisons of them, are moved out of those. A `+` of bools that is still out of reach is warned of.
"""

from __future__ import annotations

import contextlib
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

from jaxstencil._api.python import whole_power, with_snapshots
from jaxstencil._base import compat
from jaxstencil._ir import graph, jaxprs

T = TypeVar("T")

FIX = "Convert one of them first, as in `x.astype(int)`"
# JAX's own words, when it is asked to subtract or negate bools.
_REFUSALS = ("sub does not accept dtype bool", "neg does not accept dtype bool")

_innermost: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("kernel", default=None)


def trace(kernel: Callable[[], Any]) -> tuple[core.ClosedJaxpr, Any]:
    """The jaxpr of `kernel()`, and the shapes that it returns."""
    traced = _traced(kernel, opens_calls=False)
    places = _uncounted(traced[0])
    # Opening calls opens loops too, whose counters would become Python's and mean something else.
    is_loop = lambda eqn: eqn.primitive in (lax.scan_p, lax.while_p)
    if places and not any(map(is_loop, jaxprs.equations(traced[:1]))):
        # A function may rely on its `jit` to make arrays of its arguments.
        with contextlib.suppress(AttributeError, TypeError, ValueError, ArithmeticError):
            traced = _traced(kernel, opens_calls=True)
            places = _uncounted(traced[0])
    if places:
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
    own = _innermost.get()
    return value if own is None or isinstance(value, KernelTracer) else own.at_top(read)


def _traced(kernel: Callable[[], Any], *, opens_calls: bool) -> Any:
    def counting() -> Any:
        token = _innermost.set(own := _Trace())
        try:
            with compat.in_trace(own), jax.disable_jit(opens_calls):
                return jax.tree.map(own.unwrapped, kernel())
        finally:
            _innermost.reset(token)
            own.close()

    return compat.make_jaxpr(with_snapshots(counting), return_shape=True)


def _uncounted(jaxpr: core.ClosedJaxpr) -> list[str]:
    ors = (eqn for eqn in jaxprs.equations([jaxpr]) if eqn.primitive is lax.or_p)
    return list(filter(None, map(compat.where_plus_was_written, ors)))


class _Trace(compat.InterposedTrace):
    def __init__(self) -> None:
        super().__init__()
        self._moved: list[KernelTracer] = []

    def at_top(self, compute: Callable[[], T]) -> T:
        """Compute a value outside any call, branch or loop that is being traced."""
        is_nested = compat.current_trace() is not self
        with compat.in_trace(self):
            value = compute()
        if is_nested and isinstance(value, KernelTracer):
            self._moved.append(value)
        return value

    def close(self) -> None:
        """JAX's caches keep what was moved out of a jitted helper, which would count as a leak."""
        self.invalidate()
        for value in self._moved:
            value.inner = None
        self._moved, self.parent = [], None

    def apply(self, operation: compat.Operation, operands: Sequence[Any]) -> Any:
        return self._wrapped(operation(self.parent, list(map(self.unwrapped, operands))))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        """An array from outside the kernel, or a `vmap` inside it, brings JAX's own `+` here."""
        may_be_sum = primitive.name in ("jit", "or") and len(operands) == 2
        if not (may_be_sum and all(map(_is_bool, operands)) and compat.where_plus_was_written()):
            return super().process_primitive(primitive, operands, params)
        with compat.in_trace(self):
            counts = [jnp.asarray(x, np.int32) for x in operands]
            if primitive is lax.or_p:
                return lax.add(*counts)
            _, sums = graph.as_graph(compat.closed(params["jaxpr"]))
            return graph.evaluate(sums, lambda leaf: counts[leaf.label], apply=_on_counts)

    def unwrapped(self, x: Any) -> Any:
        return x.inner if isinstance(x, KernelTracer) and x.owner is self else x

    def _wrapped(self, results: Any) -> Any:
        if isinstance(results, list | tuple):
            return list(map(self._wrapped, results))
        return KernelTracer(self, results) if isinstance(results, jax.core.Tracer) else results


def _on_counts(step: graph.Step, counts: Sequence[Any]) -> Sequence[Any]:
    if step.name == "convert_element_type":
        return counts
    return [lax.add(*counts)] if step.name == "or" else graph.bind_step(step, counts)


def _operator(name: str, *, counts: bool) -> Callable[..., Any]:
    plain = getattr(jax.core.Tracer, name)

    def operator(*operands: Any) -> Any:
        owner = operands[0].owner
        # None of these can put NaN in a gradient, and so each can leave the branch that it is in.
        can_move = _innermost.get() is owner and all(
            x.owner is owner if isinstance(x, KernelTracer) else not isinstance(x, jax.core.Tracer)
            for x in operands
        )
        is_count = (
            counts
            and any(map(_is_bool, operands))
            and all(_is_bool(x) or _is_count(x) for x in operands)
            and not compat.is_in_jax_numpy(sys._getframe(1).f_code.co_filename)
        )

        def compute() -> Any:
            if not is_count:
                return plain(*operands)
            first, *others = (jnp.asarray(x, np.int32) for x in operands)
            return getattr(first, name)(*others)

        return owner.at_top(compute) if can_move else compute()

    return operator


def _is_count(x: Any) -> bool:
    """Strict promotion would not add a third bool to the sum of two."""
    return isinstance(x, jax.Array) and x.dtype == np.int32 and not jax.typeof(x).weak_type


def _is_bool(x: Any) -> bool:
    return isinstance(x, bool) or getattr(x, "dtype", None) == np.bool_


class KernelTracer(jax.core.Tracer):
    __slots__ = ("inner", "owner")

    def __init__(self, owner: _Trace, inner: Any):
        super().__init__(owner, jax.typeof(inner))
        self.owner, self.inner = owner, inner

    def __repr__(self) -> str:
        return repr(self.inner)

    def __pow__(self, other: Any) -> Any:
        return super().__pow__(other) if (power := whole_power(self, other)) is None else power

    def __rpow__(self, other: Any) -> Any:
        return super().__rpow__(other) if (power := whole_power(other, self)) is None else power


for _name in "add radd sub rsub neg pos".split():
    setattr(KernelTracer, f"__{_name}__", _operator(f"__{_name}__", counts=True))
for _name in "abs and eq ge gt invert le lt ne or xor".split():
    setattr(KernelTracer, f"__{_name}__", _operator(f"__{_name}__", counts=False))
