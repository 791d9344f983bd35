"""Sums over lanes, such as the cotangent of a weight that they share.

A weight matrix's cotangent is an outer product in each lane. Summing those is one matrix product of
the factors, which never holds a matrix for each lane. A branch or loop nested in the code is asked
for the sum, and so does the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxstencil._ir import graph
from jaxstencil._ir.control.flow import Rewind, Switch
from jaxstencil._ir.control.lanes import Axes, Lanes
from jaxstencil._ir.graph import Value
from jaxstencil._ir.jaxprs import pick

# The sum of any of these is the same operation on the sums of its operands.
_LINEAR = ("add_any", "neg", "reshape", "squeeze", "transpose")


class Plan:
    """Each lane computes `parts`, from which `results` finishes the outputs.

    The `pooled` parts are results of nested flows, and are to be summed over live lanes already.
    That masks the flow, so none of its results may be `exposed` to code that takes no mask.
    """

    def __init__(
        self, outputs: Sequence[Value], axes: Sequence[Axes], lanes: Lanes, exposed: set[Value]
    ):
        self._outputs, self._axes, self._lanes = outputs, axes, lanes
        # JAX cannot tell how to shard a product that is contracted along a sharded axis.
        can_contract = all(axis.mesh_axis is None for axis in lanes.axes)
        self._is_factored = [can_contract and not kept for kept in axes]
        self.parts: list[Value] = []
        for output, is_factored in zip(outputs, self._is_factored):
            self.parts += _factors(output) if is_factored else [output]
        terms = {x for y in pick(outputs, self._is_factored) for x in _terms(y) if _can_pool(x)}
        others = [x for x in self.parts if x not in terms]
        others += [x for x, is_factored in zip(outputs, self._is_factored) if not is_factored]
        # A term that anything else reads is needed lane by lane.
        for y in pick(outputs, self._is_factored):
            others += [x for term in _terms(y) if term.step for x in term.step.inputs]
        unmasked = {x.step for x in exposed}
        self.pooled = {x for x in terms - set(graph.ancestors(others)) if x.step not in unmasked}

    def results(self, parts: Sequence[Any], zero_if_idle: Callable[[Any], Any]) -> list[Any]:
        lanes, arrays = self._lanes, dict(zip(self.parts, parts))

        def total(value: Value) -> Any:
            if value in self.pooled:
                return arrays[value][(0,) * len(lanes.axes)]
            if value.step is not None and value.step.name in _LINEAR:
                return graph.bind_step(value.step, list(map(total, value.step.inputs)))[0]
            if value.step is not None and value.step.name == "dot_general":
                factors = [zero_if_idle(arrays[x]) for x in value.step.inputs]
                return _contracted(value.step.eqn.params, len(lanes.axes), *factors)
            return lanes.summed(zero_if_idle(arrays[value]), lanes.all, frozenset())

        def result(value: Value, kept: Axes, is_factored: bool) -> Any:
            if kept == lanes.all:
                return arrays[value]
            if is_factored:
                return total(value)
            return lanes.summed(zero_if_idle(arrays[value]), lanes.all, kept)

        return list(map(result, self._outputs, self._axes, self._is_factored))


def _terms(value: Value) -> list[Value]:
    if value.step is not None and value.step.name in _LINEAR:
        return [term for x in value.step.inputs for term in _terms(x)]
    return [value]


def _factors(value: Value) -> list[Value]:
    is_product = lambda x: x.step is not None and x.step.name == "dot_general"
    factors = lambda x: x.step.inputs if is_product(x) else [x]
    return [factor for term in _terms(value) for factor in factors(term)]


def _can_pool(value: Value) -> bool:
    """Whether it comes from a nested flow that gives zero for it in an idle lane."""
    if value.step is None or value.step.name not in ("masked_switch", "masked_while"):
        return False
    flow = value.step.eqn.params["flow"]
    return isinstance(flow, Switch) or (isinstance(flow, Rewind) and value.index >= len(flow.carry))


def _contracted(params: dict[str, Any], count: int, left: Any, right: Any) -> Any:
    """The product, with the first `count` axes of each factor contracted too."""
    summed, batch = ([[count + d for d in dims] for dims in x] for x in params["dimension_numbers"])
    return lax.dot_general(
        left,
        right,
        (tuple([*range(count), *dims] for dims in summed), tuple(batch)),  # type: ignore[arg-type]
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
