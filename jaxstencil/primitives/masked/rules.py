"""Gives the masked primitives their rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxstencil._base import compat
from jaxstencil._ir.control import structure
from jaxstencil._ir.control.flow import Flow
from jaxstencil.lowering import built_in
from jaxstencil.primitives.masked import derivatives, splitting
from jaxstencil.primitives.masked.batching import batch, batch_tangent
from jaxstencil.primitives.masked.binding import (
    abstract_eval,
    masked_switch_p,
    masked_tangent_p,
    masked_while_p,
    primitive_of,
)


@functools.lru_cache(maxsize=64)
def _first_with(key: structure.Structure) -> list[Flow]:
    return []


def _run_eagerly(run: Callable[..., Any], *arrays: Any, flow: Flow, **params: Any) -> Sequence[Any]:
    """Flows that compute the same thing share one compiled program."""
    if structure.holds_arrays(flow):
        with jax.disable_jit(False):
            return compat.jit_of_primitive(primitive_of(flow), {"flow": flow, **params})(*arrays)
    seen = _first_with(structure.of_flow(flow))
    if not seen:
        seen.append(flow)
    return run(*arrays, flow=seen[0], **params)


def _register(primitive: core.Primitive) -> None:
    primitive.def_impl(functools.partial(_run_eagerly, primitive.impl))
    primitive.def_effectful_abstract_eval(abstract_eval)
    batching.fancy_primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = derivatives.jvp
    ad.primitive_transposes[primitive] = derivatives.transpose
    partial_eval.custom_partial_eval_rules[primitive] = splitting.split_traced
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = splitting.split_equation
    compat.register_dce(primitive, splitting.drop_unread)
    built_in.register_xla(primitive, "masked_while")
    built_in.register_llvm(primitive, "masked_while")


_register(masked_while_p)
_register(masked_switch_p)
built_in.register_triton(masked_while_p, "masked_while")

masked_tangent_p.def_impl(derivatives.tangents)
masked_tangent_p.def_effectful_abstract_eval(derivatives.tangent_abstract_eval)
batching.fancy_primitive_batchers[masked_tangent_p] = batch_tangent
ad.primitive_jvps[masked_tangent_p] = derivatives.tangent_jvp
ad.primitive_transposes[masked_tangent_p] = derivatives.tangent_transpose
mlir.register_lowering(masked_tangent_p, mlir.lower_fun(derivatives.tangents))
