"""Sums the terms of an adjoint as people write a stencil: `w * (a + b)`, not `w * a + w * b`."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstencil._ir.graph import Value


def weighted(value: Value) -> tuple[float, Value]:
    """A finite number and another value, of which this one is the product."""
    step = value.step
    if step is not None and step.name == "mul" and value.aval.dtype in (np.float32, np.float64):
        for weight, other in (step.inputs, step.inputs[::-1]):
            is_number = (
                weight.is_concrete and not weight.aval.shape and np.isfinite(weight.constant)
            )
            if is_number and other.aval == value.aval:
                return float(weight.constant), other
    return 1.0, value


def weighted_sum(terms: Sequence[tuple[float, Any]]) -> Any:
    by_weight = collections.defaultdict(list)
    for weight, value in terms:
        by_weight[weight].append(value)
    sums = ((weight, functools.reduce(operator.add, xs)) for weight, xs in by_weight.items())
    return functools.reduce(operator.add, (x if weight == 1 else weight * x for weight, x in sums))
