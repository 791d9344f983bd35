"""Keeps the derivatives of cells whose result is discarded from becoming NaN.

A discarded cell may compute `1 / 0`. Its zero cotangent times that infinity is NaN, which would
reach the inputs. `guard(live, x)` is `x`, but passes cotangents back only where `live`. Unlike a
`where`, it costs nothing going forward, and leaves shared weights the same for every cell.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value

guard_p = core.Primitive("jaxstencil_guard")
guard_p.def_impl(lambda live, x: x)
guard_p.def_abstract_eval(lambda live, x: x)
ad.defjvp(guard_p, None, lambda tangent, live, x: guard_p.bind(live, tangent))
ad.primitive_transposes[guard_p] = lambda cotangent, live, x: (
    None,
    cotangent if isinstance(cotangent, ad.Zero) else zero_unless(live, cotangent),
)
# Bodies are only batched by lowerings, when no derivative is left to take.
batching.primitive_batchers[guard_p] = lambda args, dims: (args[1], dims[1])
mlir.register_lowering(guard_p, lambda ctx, live, x: [x])


def guard(live: Any, x: Any) -> Any:
    """`live` is None for a cell that always counts, a scalar, or an array of `x`'s shape."""
    if live is None or not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return x
    return guard_p.bind(live, x)


def zero_unless(live: Any, x: Any) -> Any:
    return x if live is None else lax.select(live, x, lax.full_like(x, 0))


def evaluate_guarded(
    outputs: Sequence[Value],
    leaf: Callable[[Value], Any],
    live: Any,
    varied: Mapping[Value, frozenset[int]],
    axes: frozenset[int],
) -> list[Any]:
    """Evaluate a body at a cell that counts only if `live`, which changes along `axes`.

    A value that is the same along those axes is guarded where it first meets one that is not.
    A masked loop takes no trip, since the zeros beyond an array could keep it going for ever.
    """
    guarded: dict[Value, Any] = {}

    def entering(value: Value, x: Any) -> Any:
        if value.constant is not None or (value.step is not None and varied[value] & axes):
            return x
        if value not in guarded:
            guarded[value] = guard(live, x)
        return guarded[value]

    def apply(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
        if step.name in graph.LOOK_UPS and not varied[step.inputs[0]] & axes:
            # A guarded table would differ from cell to cell.
            (entries,) = graph.bind_step(step, arguments)
            return [guard(live, entries) if any(varied[x] & axes for x in step.inputs) else entries]
        if any(varied[value] & axes for value in step.inputs):
            arguments = list(map(entering, step.inputs, arguments))
            if live is not None and step.name == "masked_while":
                # Its first operand is a mask, or a number of trips to take back.
                arguments = [zero_unless(live, arguments[0]), *arguments[1:]]
        return graph.bind_step(step, arguments)

    return graph.evaluate(outputs, leaf, apply=apply)
