"""Control flow that computes only some of its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.interpreters import ad

from jaxstencil._ir import jaxprs
from jaxstencil._ir.control.flow import Flow, Switch, While
from jaxstencil._ir.jaxprs import Jaxpr, pick, place


def given_only(flow: Flow, given: Sequence[bool]) -> tuple[Flow, list[bool], list[bool]] | None:
    """The part that needs only the `given` operands, with the operands and results that it has."""
    marks = [frozenset([] if flag else [0]) for flag in given]
    kept = [not sources for sources in flow.follow(marks)]
    if not any(kept):
        return None
    inputs = list(given[1:])
    if isinstance(flow, Switch):
        return flow.map_jaxprs(lambda branch: _part(branch, inputs, kept)), [True, *inputs], kept
    assert isinstance(flow, While)
    inputs[len(flow.consts) :] = kept
    parts = _part(flow.body, inputs, kept), _part(flow.test, inputs, [True])
    return dataclasses.replace(flow, jaxprs=parts), [True, *inputs], kept


def for_results(flow: Flow, read: Sequence[bool]) -> tuple[Flow, list[bool], list[bool]]:
    """The part that the `read` results need, with the operands and results that it has."""
    inputs, results = [False] * len(flow.jaxprs[-1].in_avals), list(read)
    if not isinstance(flow, (Switch, While)):
        return flow, [True] * (1 + len(inputs)), [True] * len(read)
    if isinstance(flow, While):
        inputs[len(flow.consts) :] = read
    while True:
        outputs = [results, [True]] if isinstance(flow, While) else [results] * len(flow.jaxprs)
        parts, taken = zip(*(jaxprs.pruned(*pair, inputs) for pair in zip(flow.jaxprs, outputs)))
        if all(each == inputs for each in taken):
            return dataclasses.replace(flow, jaxprs=parts), [True, *inputs], results
        inputs = list(map(any, zip(*taken)))
        if isinstance(flow, While):
            results = inputs[len(flow.consts) :]


def _part(jaxpr: Jaxpr, inputs: Sequence[bool], outputs: Sequence[bool]) -> Jaxpr:
    def some(values: list[Any]) -> list[Any]:
        zeros = [None if flag else ad.zeros_like_aval(x) for flag, x in zip(inputs, jaxpr.in_avals)]
        return pick(jaxprs.call(jaxprs.silenced(jaxpr), *place(values, inputs, zeros)), outputs)

    return jaxprs.trace(some, pick(jaxpr.in_avals, inputs))
