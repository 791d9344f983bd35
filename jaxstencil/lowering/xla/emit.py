"""Emits a scalar program as JAX again, for an added back end to get as a kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._compiler.parts import half
from jaxstencil._ir import movement, tables
from jaxstencil._ir.emitter import Loop, Operation, Walk
from jaxstencil._ir.program import ACTIVE, Node

# Each is a function of `lax` that needs no parameter.
_FUNCTIONS = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor cbrt ceil clz cos cosh div eq erf erfc exp exp2 expm1 floor fma ge gt le lgamma log
    log1p logistic lt max min mul ne neg nextafter population_count pow rem rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sin sinh sqrt sub tan tanh"""


def emit(
    outputs: Sequence[Node], load: Callable[[Node], Any], table: Callable[[Any], Any]
) -> list[Any]:
    """`load(node)` gives an input, and `table(label)` the flat array of a "look_up"."""
    given = lambda node: np.True_ if node.params["label"] is ACTIVE else load(node)
    return list(map(jnp.asarray, Walk("xla", _Emitter(table), given).values(outputs)))


def keep_as_it_is(primitive: core.Primitive) -> None:
    """An operation that some generator knows is left for the back end to compute."""
    if (name := compat.operation_name(primitive)) not in movement.ELEMENTWISE:
        rule = lambda _, *operands, **params: primitive.bind(*operands, **params)
        tables.OPS["xla"].setdefault(name, rule)


@dataclasses.dataclass(frozen=True)
class _Emitter:
    table: Callable[[Any], Any]

    def constant(self, value: np.generic) -> Any:
        return value

    def apply(self, operation: Operation, operands: Sequence[Any]) -> Any:
        return operation.rule(operation, *operands)

    def load(self, array: Any, index: Any) -> Any:
        return self.table(array).at[index].get(mode="clip", wrap_negative_indices=False)

    def loop(self, loop: Loop) -> Sequence[Any]:
        def step(state: Sequence[Any]) -> list[Any]:
            loop.test(state)
            return loop.step()

        return lax.while_loop(loop.test, step, loop.initial)


def _plain(fun: Callable[..., Any], _: Operation, *operands: Any, **__: Any) -> Any:
    return fun(*operands)


def _typed(fun: Callable[..., Any], operation: Operation, x: Any) -> Any:
    return fun(x, operation.dtype)


for _name in _FUNCTIONS.split():
    if (_primitive := compat.jax_primitive(_name.removeprefix("bitwise_"))) is not None:
        tables.add_op("xla", _primitive, functools.partial(_plain, getattr(lax, _name)))
for _primitive in lax.bitcast_convert_type_p, lax.convert_element_type_p:
    tables.add_op("xla", _primitive, functools.partial(_typed, getattr(lax, _primitive.name)))
for _primitive in half.to_f16_p, half.from_f16_p:
    tables.add_op("xla", _primitive, functools.partial(_plain, _primitive.bind))
