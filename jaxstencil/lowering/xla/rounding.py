"""Keeps XLA from rounding a value in ways that change what a program decides.

It multiplies by a reciprocal in place of dividing, so 41 / 41 falls short of 1 and is truncated to
0. It may also compute a value twice, and fuse a product into a sum only once. The derivative of a
maximum then finds no value equal to that maximum, and divides by zero. An adjoint, which repeats a
cell's test for each of its reads, then sends a cotangent down neither side of a tie. On the CPU it
hands large reductions to YNNPACK with the arithmetic before them, where 8-bit integers saturate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value

Apply = Callable[[Step, Sequence[Any]], Sequence[Any]]

TESTS = "eq", "ge", "gt", "le", "lt"
_PRODUCTS = {"mul", "div", "square", "integer_pow"}
_SATURATED = movement.MAY_WRAP | {"abs", "convert_element_type"}
_HOLDERS = {"cond", "custom_jvp_call", "custom_vjp_call", "scan", "while"}


def steadied(
    outputs: Sequence[Value], apply: Apply = graph.bind_step, tests: Collection[str] = ("eq",)
) -> Apply:
    """`apply`, with true divisions, and with the products behind each of the `tests` rounded."""
    tested = compared(outputs, tests)
    behind = {value.step for value in graph.ancestors(tested)}
    return lambda step, arguments: _steady(step, arguments, apply, rounds=step in behind)


def compared(outputs: Sequence[Value], tests: Collection[str]) -> list[Value]:
    """The floats that these `tests` compare with one another, and what holds such a test."""
    found: list[Value] = []
    is_test = functools.partial(_compares_floats, tests=tests)
    for value in graph.ancestors(outputs):
        if (step := value.step) is None:
            continue
        if is_test(step.eqn) and not any(x.is_concrete for x in step.inputs):
            found += step.inputs
        elif step.name in _HOLDERS and graph.contains(step.eqn, is_test):
            found.append(value)
    return found


def unfused(outputs: Sequence[Value], zero: Any) -> Apply:
    """Steadied, and with every product rounded, for the body of a loop."""
    return steadied(outputs, functools.partial(_with_rounded_products, zero))


def _with_rounded_products(zero: Any, step: Step, arguments: Sequence[Any]) -> Any:
    """XLA fuses some products into sums, and which ones can change with the length of the loop.

    It cannot once their bits have passed through an XOR with a `zero` that it does not know.
    """
    results = graph.bind_step(step, arguments)
    if step.name not in _PRODUCTS - {"div"} or (dtype := results[0].dtype) not in ("f4", "f8"):
        return results
    bits = lax.bitcast_convert_type(results[0], f"int{8 * dtype.itemsize}")
    return [lax.bitcast_convert_type(bits ^ zero.astype(bits.dtype), dtype)]


def needs_steadying(eqn: core.JaxprEqn) -> bool:
    return _compares_floats(eqn) or _is_at_risk(eqn)


def _is_at_risk(eqn: core.JaxprEqn) -> bool:
    return _divides_floats(eqn) or _wraps_bytes(eqn)


def _steady(
    step: Step, arguments: Sequence[Any], apply: Apply = graph.bind_step, *, rounds: bool
) -> Sequence[Any]:
    eqn = step.eqn
    if _divides_floats(eqn):
        arguments = _with_hidden_divisor(*arguments)
    can_open = step.name in _HOLDERS and not eqn.effects
    if can_open and (rounds or graph.contains(eqn, _is_at_risk)):
        params = {name: _steady_within(param, rounds) for name, param in eqn.params.items()}
        step = Step(eqn.replace(params=params), step.inputs)
    results = apply(step, arguments)
    if rounds and step.name in _PRODUCTS and jnp.issubdtype(step.avals[0].dtype, jnp.floating):
        return list(map(_rounded, results))
    if _wraps_bytes(eqn):
        return list(map(_wrapped, results))
    return results


def _steady_within(param: Any, rounds: bool) -> Any:
    if type(param) is tuple:
        return tuple(_steady_within(each, rounds) for each in param)
    if not isinstance(param, core.ClosedJaxpr):
        return param
    _, outputs = graph.as_graph(param)
    apply = functools.partial(_steady, rounds=rounds)
    fun = lambda *xs: graph.evaluate(outputs, lambda leaf: xs[leaf.label], apply=apply)
    return compat.make_jaxpr(fun, *param.in_avals)


def _divides_floats(eqn: core.JaxprEqn) -> bool:
    """Unless it is by a power of two, whose reciprocal is exact."""
    divisor: Any = eqn.invars[1] if eqn.primitive is lax.div_p else None
    if divisor is None or not jnp.issubdtype(divisor.aval.dtype, jnp.floating):
        return False
    is_known = isinstance(divisor, core.Literal) and not jnp.ndim(divisor.val)
    return not is_known or abs(math.frexp(float(divisor.val))[0]) != 0.5


def _with_hidden_divisor(x: Any, y: Any) -> list[Any]:
    """The same quotient, of operands in which XLA sees no constant, broadcast or other quotient."""
    x = _rounded(x)
    return [x, jnp.where(x != x, x, y)]


def _compares_floats(eqn: core.JaxprEqn, tests: Collection[str] = ("eq",)) -> bool:
    is_float = lambda x: (
        not isinstance(x, core.Literal) and jnp.issubdtype(x.aval.dtype, jnp.floating)
    )
    return eqn.primitive.name in tests and all(map(is_float, eqn.invars))


def _rounded(product: Any) -> Any:
    """The same value, which no compiler fuses into a sum. Some versions of XLA drop a barrier."""
    return lax.select(lax.ne(product, product), lax.full_like(product, jnp.nan), product)


def _wraps_bytes(eqn: core.JaxprEqn) -> bool:
    result: Any = eqn.outvars[0].aval if eqn.primitive.name in _SATURATED else None
    return result is not None and result.dtype in ("i1", "u1")


def _wrapped(byte: Any) -> Any:
    """The same value, through an operation that YNNPACK does not take."""
    one = lax.full_like(byte, 1)
    return lax.select(lax.lt(byte, one), byte, lax.max(byte, one))
