"""Binding the masked primitives, and their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxstencil._ir.control.flow import Flow, Switch
from jaxstencil._ir.control.lanes import Lanes
from jaxstencil.lowering import registry

masked_while_p = registry.define_primitive("masked_while")
masked_switch_p = registry.define_primitive("masked_switch")

# `(*operands, *tangents)` gives a flow's tangents. Being linear in those, it can be transposed,
# which the loop that computes them cannot.
masked_tangent_p = core.Primitive("masked_tangent")
masked_tangent_p.multiple_results = True


def primitive_of(flow: Flow) -> core.Primitive:
    return masked_switch_p if isinstance(flow, Switch) else masked_while_p


def bind(flow: Flow, arrays: Sequence[Any], lanes: Lanes | None, backend: str) -> list[Any]:
    lanes = lanes or Lanes.single(len(arrays), len(flow.results))
    return primitive_of(flow).bind(*arrays, flow=flow, lanes=lanes, backend=backend)


def abstract_eval(*avals: Any, flow: Flow, lanes: Lanes, backend: str) -> tuple[list[Any], Any]:
    return list(map(lanes.aval, flow.results, lanes.results)), flow.effects
