"""Evaluates the terms of an adjoint: tap cotangents, each at a shifted cell.

There are three ways, and the first that suits is taken.

1. *Recompute* the transposed body at every shift. This needs no memory, and suits small windows.
2. *Follow* each element of the cotangent back through elementwise operations to the scalars that it
   shares with the others, such as the normaliser of a bilateral filter. A first stencil stores
   those scalars, so a large window needs a few fields and time in proportion to its area.
3. *Store* each element of the cotangent as a field of its own. This works for any body.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import Reader, box_shape
from jaxstencil._transforms.adjoint.cell import FREE, Cell, TermEvaluator
from jaxstencil._transforms.adjoint.follow import CannotFollow, Follower
from jaxstencil._transforms.adjoint.term import Term

# Costs are in additions per cell. Storing a field and reading it back costs about thirty.
_RECOMPUTE_LIMIT = 400
_RECOMPUTED_WINDOW = 32
_DEAR = movement.names("exp expm1 log log1p logistic pow sin cos tan tanh erf sort")


def term_values(
    evaluator: TermEvaluator,
    read: Reader,
    shape: Sequence[int],
    periodic: set[int],
    terms: Sequence[Term],
) -> dict[Term, Any]:
    """Each term, summed over its elements, at a cell of an adjoint domain of this shape."""
    cell = Cell(evaluator, read, tuple(shape), periodic)
    taps_on = collections.Counter(tap.operand for tap in evaluator.cotangents)
    lone = [t for t in terms if taps_on[t.tap.operand] == 1 and not box_shape(t.tap)]
    shifted = [t for t in terms if taps_on[t.tap.operand] > 1 or box_shape(t.tap)]
    if _is_cheap_to_recompute(evaluator, shifted):
        return cell.recompute(terms)
    values = cell.recompute(lone)
    try:
        followers = [Follower(cell, term) for term in shifted]
        fields = {field for follower in followers for field in follower.fields}
        if len(fields) > sum(math.prod(term.shape) for term in shifted):
            raise CannotFollow
    except CannotFollow:
        return values | {term: cell.from_stored_elements(term) for term in shifted}
    return values | {follower.term: follower.total() for follower in followers}


def _is_cheap_to_recompute(evaluator: TermEvaluator, terms: Sequence[Term]) -> bool:
    if sum(math.prod(term.shape) for term in terms) > _RECOMPUTED_WINDOW:
        return False
    wanted = collections.defaultdict(list)
    for term in terms:
        for _, shift in term.points():
            wanted[shift].append(evaluator.cotangents[term.tap])
    once = _cost(evaluator, list(itertools.chain(*wanted.values())))
    at_every_shift = sum(_cost(evaluator, each) for each in wanted.values())
    return at_every_shift <= max(_RECOMPUTE_LIMIT, 2.5 * once)


def _cost(evaluator: TermEvaluator, outputs: Sequence[Value]) -> int:
    steps = {v.step for v in graph.ancestors(outputs) if v.step and evaluator.varied[v]}
    return sum(
        max(aval.size for aval in (*(x.aval for x in step.inputs), *step.avals))
        * (0 if step.name in FREE else 12 if step.name in _DEAR else 1)
        for step in steps
    )
