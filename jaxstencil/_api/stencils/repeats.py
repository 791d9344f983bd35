"""Turns what a Python loop over a large window left in a kernel into work on arrays.

`sum(f(a[i, j]) for ...)` becomes `vmap(f)(a[box]).sum()`, which is compiled as a loop or by an
algorithm of its own. Terms are alike if they differ only in their constants and their offsets.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.stencils.reads import MOST_READ_SINGLY, WindowRead, from_one_box
from jaxstencil._ir import elements, graph
from jaxstencil._ir.graph import Step, Value

# An operation on two arrays, and its reduction of one along some axes.
ASSOCIATIVE: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lax.add, lax.reduce_sum),
    "and": (lax.bitwise_and, lax.reduce_and),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
    "or": (lax.bitwise_or, lax.reduce_or),
}
_FEWEST_TERMS = 12
_DEEPEST_TERM = 120

_Column = tuple[Value, ...]


class _FarApart(Exception):
    pass


def rolled_up(body: list[Value]) -> list[Value]:
    reads = [x for x in graph.inputs_of(body) if isinstance(x.label, WindowRead)]
    if len(reads) < _FEWEST_TERMS or _cells(reads) <= MOST_READ_SINGLY:
        return body
    chains = _Chains(body)
    if not chains.terms:
        return body
    return graph.trace(lambda request: _Roller(chains, request).values(body))


def _cells(reads: Sequence[Value]) -> int:
    return sum(value.aval.size for value in reads)


class _Chains:
    """`terms` has the terms of each long sum, maximum or stack, grouped by their forms."""

    def __init__(self, body: Sequence[Value]):
        values = graph.ancestors(body)
        self.read = graph.depending_on(body, lambda label: label is not None)
        self._forms = self._numbered(values)
        users: dict[Value, list[Step | None]] = collections.defaultdict(list)
        for value, user in [(x, None) for x in body] + [
            (x, step) for step in graph.steps_behind(body) for x in step.inputs
        ]:
            users[value].append(user)
        links = {
            x for x in values if _kind(x.step) and [_kind(x.step)] == list(map(_kind, users[x]))
        }
        self.terms: dict[Value, list[_Column]] = {}
        for value in values:
            if value.step and _kind(value.step) and value not in links:
                groups = self._grouped(value.step, links)
                is_whole = value.step.name in ASSOCIATIVE or len(groups) == 1
                if is_whole and any(map(self.is_long, groups)):
                    self.terms[value] = groups

    def is_long(self, column: _Column) -> bool:
        return len(column) >= _FEWEST_TERMS and _cells(graph.inputs_of(column)) > MOST_READ_SINGLY

    def _grouped(self, step: Step, links: set[Value]) -> list[_Column]:
        groups, pending = collections.defaultdict(list), list(reversed(step.inputs))
        while pending:
            if (value := pending.pop()) in links and value.step:
                pending += reversed(value.step.inputs)
            else:
                groups[self._forms[value]].append(value)
        return list(map(tuple, groups.values()))

    def _numbered(self, values: Sequence[Value]) -> dict[Value, int]:
        """Values that are alike get the same number."""
        forms: dict[Value, int] = {}
        numbers: dict[Any, int] = {}
        depths: dict[Value, int] = {}
        for value in values:
            step, label = value.step, value.label
            depths[value] = 1 + max((depths[x] for x in step.inputs), default=0) if step else 0
            form: Any = value
            if not isinstance(value.aval.dtype, np.dtype):
                pass
            elif value not in self.read:
                form = ()
            elif isinstance(label, WindowRead):
                spans = [(len(x), x.step) if isinstance(x, range) else 0 for x in label.offsets]
                form = label.window, *spans
            elif step and depths[value] < _DEEPEST_TERM and not graph.holds_code(step):
                params = tuple(sorted(step.eqn.params.items()))
                form = step.eqn.primitive, params, value.index, *(forms[x] for x in step.inputs)
            key = form, value.aval.shape, value.aval.dtype
            forms[value] = numbers.setdefault(key, len(numbers))
        return forms


def _kind(step: Step | None) -> Any:
    """What steps of one chain have in common."""
    if step is None:
        return None
    if step.name in ASSOCIATIVE and not step.avals[0].shape:
        return step.name
    is_along_first = step.eqn.params.get("dimension", step.eqn.params.get("axis")) == 0
    if step.name == "stack" and is_along_first:
        return step
    return step.name if step.name == "concatenate" and is_along_first else None


class _Roller:
    def __init__(self, chains: _Chains, request: graph.Request):
        self.chains, self.request = chains, request
        self._known: dict[Value, Any] = {}
        self._columns: dict[_Column, Any] = {}
        self._elements = elements.Elements(lambda _: False)

    def values(self, values: Sequence[Value]) -> list[Any]:
        for value in graph.ancestors(values, stop={*self.chains.terms, *self._known}):
            if value in self.chains.terms and value not in self._known:
                self._known[value] = self._chain(value)
        leaf = lambda value: self.request(value.label, value.aval)
        return graph.evaluate(values, leaf, known=self._known)

    def _chain(self, value: Value) -> Any:
        assert value.step is not None
        groups = self.chains.terms[value]
        if value.step.name not in ASSOCIATIVE:
            terms = self._all(groups[0])
            return (jnp.stack(terms) if isinstance(terms, list) else terms).reshape(
                value.aval.shape
            )
        combine, reduce = ASSOCIATIVE[value.step.name]
        totals = []
        for terms in map(self._all, groups):
            totals += terms if isinstance(terms, list) else [reduce(terms, (0,))]
        return functools.reduce(combine, (jnp.asarray(x, value.aval.dtype) for x in totals))

    def _all(self, column: _Column) -> Any:
        """One array of the terms if they can be rolled up, and otherwise a list."""
        try:
            if self.chains.is_long(column) and len(set(column)) > 1:
                return self._stacked(column)
        except _FarApart:
            pass
        return self.values(column)

    def _stacked(self, column: _Column) -> Any:
        if column not in self._columns:
            first = column[0]
            if first not in self.chains.read:
                stacked = self._shared(column)
            elif first.step is None:
                stacked = self._reads([value.label for value in column])
            else:
                stacked = self._mapped(first.step, column)[first.index]
            self._columns[column] = stacked
        return self._columns[column]

    def _mapped(self, step: Step, column: _Column) -> Sequence[Any]:
        operands = list(zip(*(value.step.inputs for value in column if value.step)))
        axes = [None if _is_one_value(each) else 0 for each in operands]
        arrays = [
            self.values(each[:1])[0] if axis is None else self._stacked(each)
            for each, axis in zip(operands, axes)
        ]
        apply = lambda *arrays: graph.bind_step(step, arrays)
        return jax.vmap(apply, tuple(axes), axis_size=len(column))(*arrays)

    def _reads(self, reads: Sequence[WindowRead]) -> Any:
        offsets, rank, dim = [], len(reads[0].box), 0
        for entries in zip(*(read.offsets for read in reads)):
            shape = [len(reads), *[1] * rank]
            if isinstance(entries[0], range):
                dim += 1
                shape[dim] = -1
            offsets.append(np.reshape(entries, shape))
        window = reads[0].window
        read = lambda box: self.request(box, jax.ShapeDtypeStruct(box.shape, window.dtype))
        if (stacked := from_one_box(window, offsets, read)) is None:
            raise _FarApart
        return stacked

    def _shared(self, column: _Column) -> Any:
        """Values that read no window, such as the elements of an array of weights."""
        aval = column[0].aval
        if all(value.is_concrete for value in column):
            return np.array([value.constant for value in column]).astype(aval.dtype)
        picks = [self._elements.follow(value, elements.numbered(aval.shape)) for value in column]
        if len({pick.value for pick in picks}) > 1:
            return jnp.stack(self.values(column))
        (whole,) = self.values([picks[0].value])
        return jnp.ravel(whole)[np.stack([pick.elements for pick in picks])]


def _is_one_value(column: _Column) -> bool:
    first = column[0]
    if first.is_concrete and not first.aval.shape:
        same = lambda x: (
            x.is_concrete
            and np.asarray(x.constant).tobytes() == np.asarray(first.constant).tobytes()
        )
        return all(map(same, column))
    return all(value is first for value in column)
