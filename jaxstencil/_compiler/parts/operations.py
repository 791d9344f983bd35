"""What each operation does to the parts of its operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._base import compat
from jaxstencil._compiler.parts import complex_numbers, half, types
from jaxstencil._compiler.parts.types import Parts, is_complex, is_half, is_key
from jaxstencil._ir import graph, movement, tables
from jaxstencil._ir.graph import Step

# `rule(step, operands)` gives the parts of each result.
Rule = Callable[[Step, Sequence[Parts]], list[Parts]]

_COPY = movement.UNCHANGED | movement.names(
    "dynamic_slice dynamic_update_slice gather jaxstencil_guard jaxstencil_local scatter select_n"
)
_LINEAR = movement.names("add add_any cumsum neg reduce_sum reduce_window_sum scatter-add sub")
_BILINEAR = movement.names("conv_general_dilated dot_general mul")
# Their decompositions hold for complex numbers too.
_ALGEBRAIC = movement.names(
    "cholesky integer_pow lu one_minus_square polynomial square triangular_solve"
)
# On 16-bit floats, these need no rounding, and these make no NaN with low bits set.
_EXACT = movement.names(
    """abs argmax argmin ceil clamp cummax cummin floor le_to lt_to max min neg reduce_max
    reduce_min reduce_window_max reduce_window_min round sign sort top_k"""
)
_ARITHMETIC = movement.names("add add_any div mul sub")
_ROUNDED = movement.ELEMENTWISE | _LINEAR | _BILINEAR | _ALGEBRAIC | {"cumprod", "reduce_prod"}
_ON_KEYS = movement.names(
    """random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    raw_bits"""
)


def dtypes_of(step: Step) -> list[Any]:
    return [getattr(x, "dtype", None) for x in (*step.avals, *(x.aval for x in step.inputs))]


def rule_for(step: Step) -> Rule | None:
    """For a step on values that have parts."""
    name, dtypes = step.name, dtypes_of(step)
    if name == "scatter" and step.eqn.params["update_jaxpr"] is not None:
        return None
    if name in _COPY or movement.is_move(name):
        return _part_by_part
    if name in _BY_NAME:
        return _BY_NAME[name]
    if any(map(is_key, dtypes)):
        return _on_key_data if name in _ON_KEYS else None
    if not any(map(is_complex, dtypes)):
        return _in_f32 if name in _EXACT or name in _ROUNDED else None
    if name in complex_numbers.FORMULAS:
        return _by_formula
    return _part_by_part if name in _LINEAR else _product if name in _BILINEAR else None


def in_other_terms(step: Step) -> Callable[..., Any] | None:
    """A function of a step's whole operands, whose own operations have rules."""
    name, dtypes = step.name, dtypes_of(step)
    if any(map(is_complex, dtypes)):
        algebraic = tables.DECOMPOSITIONS.get(name, tables.STAND_INS.get(name))
        fun = algebraic if name in _ALGEBRAIC else complex_numbers.IN_OTHER_TERMS.get(name)
        return fun and functools.partial(fun, **step.eqn.params)
    return None


def _bind(step: Step, arrays: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """With the parts' types in its parameters."""
    is_typed = lambda x: is_complex(x) or is_half(x)
    params = {
        name: types.dtypes_of_parts(x)[0] if isinstance(x, np.dtype) and is_typed(x) else x
        for name, x in step.eqn.params.items()
    }
    if step.name == "scatter-add":  # Its parameters hold code for the old type.
        del params["update_jaxpr"], params["update_consts"]
        return [lax.scatter_add(*arrays, **params)]
    return graph.bind_step(Step(step.eqn.replace(params=params | changes), step.inputs), arrays)


def _part_by_part(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    dtype, fill = step.avals[0].dtype, step.eqn.params.get("fill_value")
    if any(aval.dtype != dtype for aval in step.avals):
        return list(operands)  # A barrier, which has nothing to hold back here.
    columns = []
    for k in range(len(types.dtypes_of_parts(dtype))):
        changes = {} if fill is None else {"fill_value": _fill(fill, dtype, k)}
        columns.append(_bind(step, [x[k % len(x)] for x in operands], **changes))
    return list(zip(*columns))


def _fill(value: Any, dtype: Any, part: int) -> Any:
    return np.iinfo(np.uint32).max if is_key(dtype) else types.split(value, dtype)[part].item()


def _in_f32(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    results = _bind(step, types.flat(operands))
    rounded = functools.partial(half.rounded, is_any_nan=step.name not in _ARITHMETIC)
    return [
        (rounded(x, aval.dtype) if is_half(aval.dtype) and step.name not in _EXACT else x,)
        for x, aval in zip(results, step.avals)
    ]


def _by_formula(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    return [tuple(complex_numbers.FORMULAS[step.name](*map(jnp.asarray, types.flat(operands))))]


def _product(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    x, y = (_as(x, old.aval.dtype, step.avals[0].dtype) for x, old in zip(operands, step.inputs))
    ac, ad, bc, bd = (_bind(step, [first, second])[0] for first in x for second in y)
    return [(ac - bd, ad + bc)]


def _as(parts: Parts, old: Any, new: Any) -> Parts:
    if old == new:
        return parts
    if new == np.bool_:
        return (functools.reduce(operator.or_, (jnp.asarray(x) != 0 for x in parts)),)
    dtypes = types.dtypes_of_parts(new)
    converted = [lax.convert_element_type(x, dtype) for x, dtype in zip(parts, dtypes)]
    if is_half(new):
        return (half.rounded(converted[0], new),)
    return *converted, *(jnp.zeros_like(converted[0]) for _ in dtypes[len(converted) :])


def _convert(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    return [_as(operands[0], step.inputs[0].aval.dtype, step.avals[0].dtype)]


def _bitcast(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    bits, new = types.stored(operands[0], step.inputs[0].aval.dtype), step.avals[0].dtype
    return [types.loaded(lax.bitcast_convert_type(bits, np.uint16 if is_half(new) else new), new)]


def _compare(combine: Callable[..., Any], step: Step, operands: Sequence[Parts]) -> list[Parts]:
    return [(functools.reduce(combine, (_bind(step, pair)[0] for pair in zip(*operands))),)]


def _iota(step: Step, _: Sequence[Parts]) -> list[Parts]:
    aval = step.avals[0]
    numbers = lax.broadcasted_iota(np.int32, aval.shape, step.eqn.params["dimension"])
    return [_as((numbers,), numbers.dtype, aval.dtype)]


def _zeros(step: Step, _: Sequence[Parts]) -> list[Parts]:
    return [tuple(jnp.zeros(x.shape, x.dtype) for x in types.avals_of_parts(step.avals))]


def _on_key_data(step: Step, operands: Sequence[Parts]) -> list[Parts]:
    """JAX's own code, and so its own bits."""
    dtypes = [value.aval.dtype for value in step.inputs]
    results = compat.on_key_data(step.eqn, list(map(types.stored, operands, dtypes)))
    return [types.loaded(x, aval.dtype) for x, aval in zip(results, step.avals)]


_BY_NAME: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
    "empty": _zeros,
    "empty2": _zeros,
    "eq": functools.partial(_compare, operator.and_),
    "iota": _iota,
    "ne": functools.partial(_compare, operator.or_),
}
