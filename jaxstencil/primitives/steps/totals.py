"""Sums the cotangent of a constant over the steps, with as little as possible inside the loop.

The last operations on such a cotangent are often linear and the same at every step: a scaling, a
sum over a batch, a write of a few points into zeros. They are applied once, after the loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxstencil._base import meshes
from jaxstencil._base.sizes import comparable
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel_view import KernelView, kernel_of

_ADDITIONS = ("add", "add_any", "sub")
_LINEAR_IN_FIRST = ("broadcast_in_dim", "div", "mul", "neg", "reshape", "squeeze", "transpose")
_OVER_DEVICES = "psum_invariant"
# Which operand is written to, and which is written.
_WRITES = {"dynamic_update_slice": (0, 1), "pad": (1, 0), "scatter-add": (0, 2)}


@dataclasses.dataclass(frozen=True)
class Total:
    """The sum of `value` over the steps follows from the sums of `terms`."""

    value: Value
    terms: list[Value]

    @classmethod
    def of(cls, value: Value, most_elements: float) -> Total:
        changing: set[Value] = set()
        terms: dict[Value, list[Value]] = {}
        saves_work: set[Value] = set()
        for each in graph.ancestors([value]):
            inputs = [x for x in each.step.inputs if x in changing] if each.step else []
            if inputs or each.label is not None:
                changing.add(each)
            terms[each] = [each]
            is_large = any(comparable(x.aval.size) > most_elements for x in inputs)
            if not each.step or not inputs or is_large:
                continue
            if _is_costly(each.step) or saves_work.intersection(inputs):
                is_deferred = _is_linear(each.step, inputs)
                saves_work.update([each] * is_deferred)
            else:
                is_deferred = each.step.name in _LINEAR_IN_FIRST and _is_linear(each.step, inputs)
            if is_deferred:
                terms[each] = list(dict.fromkeys(term for x in inputs for term in terms[x]))
        return cls(value, terms[value])

    def zeros(self) -> list[Any]:
        return [ad.zeros_like_aval(term.aval) for term in self.terms]

    def finish(self, sums: Sequence[Any]) -> Any:
        known = dict(zip(self.terms, sums))
        return graph.evaluate(
            [self.value], known.__getitem__, known=known, apply=graph.bind_on_own_mesh
        )[0]


def with_plain_sums(step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
    """Apply a step, with any costly sum in a stencil taken out of it, where `Total` can see it."""
    if (kernel := kernel_of(step)) is None:
        return graph.bind_on_own_mesh(step, arrays)
    every = tuple(range(len(kernel.shape)))
    is_costly = [
        _keeps_a_later_axis(axes, len(every)) and not value.aval.shape
        for axes, value in zip(kernel.summed_axes, kernel.body)
    ]
    kept = tuple(every if costly else axes for costly, axes in zip(is_costly, kernel.kept))
    params = {**step.eqn.params, "kernel": KernelView(dataclasses.replace(kernel, kept=kept))}
    with meshes.mesh_of(step.eqn):
        results = step.eqn.primitive.bind(*arrays, **params)
        return [
            jnp.sum(result, axes) if costly else result
            for result, costly, axes in zip(results, is_costly, kernel.summed_axes)
        ]


def _is_costly(step: Step) -> bool:
    """Whether it keeps steps from being fused, or spends a field on a few points."""
    if step.name == "reduce_sum":
        return _keeps_a_later_axis(step.eqn.params["axes"], step.inputs[0].aval.ndim)
    return step.name == _OVER_DEVICES or step.name in _WRITES


def _keeps_a_later_axis(summed: Sequence[int], rank: int) -> bool:
    return bool(summed) and min(summed) < rank - len(summed)


def _is_linear(step: Step, changing: Sequence[Value]) -> bool:
    """A custom rule may do anything to a cotangent, so only known operations count."""
    if step.name in _ADDITIONS:
        return len(changing) == 2
    if step.name in _WRITES:
        target, written = (step.inputs[i] for i in _WRITES[step.name])
        return list(changing) == [written] and _is_zero(target)
    is_known = step.name in (*_LINEAR_IN_FIRST, "reduce_sum", _OVER_DEVICES)
    return is_known and len(changing) == 1 and (step.name == "mul" or changing[0] is step.inputs[0])


def _is_zero(value: Value) -> bool:
    while value.step is not None and value.step.name in ("broadcast_in_dim", "pvary"):
        value = value.step.inputs[0]
    is_number = isinstance(value.constant, (np.ndarray, np.generic, float, complex))
    return is_number and not np.any(value.constant)
