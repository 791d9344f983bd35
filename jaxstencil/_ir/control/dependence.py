"""Which inputs of a jaxpr each of its outputs depends on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core

from jaxstencil._base import compat
from jaxstencil._ir.jaxprs import Jaxpr, per_jaxpr, split

# Any labels can be followed through a jaxpr: positions of inputs, lane axes, or a single mark.
Labels = frozenset[Any]
NONE: Labels = frozenset()


def union(sets: Iterable[Labels]) -> Labels:
    return NONE.union(*sets)


def follow(jaxpr: Jaxpr, inputs: Sequence[Labels]) -> list[Labels]:
    """For each output, the labels of the inputs that it depends on."""
    return [union(inputs[i] for i in sources) for sources in sources_of(jaxpr)]


def follow_loop(
    body: Jaxpr, consts: Sequence[Labels], state: Sequence[Labels], xs: Sequence[Labels] = ()
) -> list[Labels]:
    """The labels of the state after any number of trips through `body(*consts, *state, *xs)`."""
    state = list(state)
    while True:
        following = [a | b for a, b in zip(state, follow(body, [*consts, *state, *xs]))]
        if following == state:
            return state
        state = following


@per_jaxpr
def sources_of(jaxpr: Jaxpr) -> list[Labels]:
    found = {var: frozenset([i]) for i, var in enumerate(jaxpr.jaxpr.invars)}
    read = lambda atom: NONE if isinstance(atom, core.Literal) else found.get(atom, NONE)
    for eqn in jaxpr.jaxpr.eqns:
        found.update(zip(eqn.outvars, _through(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.jaxpr.outvars))


def _through(eqn: core.JaxprEqn, inputs: list[Labels]) -> list[Labels]:
    name, params = eqn.primitive.name, eqn.params
    if (callee := compat.called_jaxpr(eqn)) is not None:
        return follow(callee, inputs)
    if name == "scan":
        consts, carry, xs = split(inputs, *compat.scan_counts(eqn))
        carry = follow_loop(params["jaxpr"], consts, carry, xs)
        return carry + follow(params["jaxpr"], [*consts, *carry, *xs])[len(carry) :]
    if name in ("masked_while", "masked_switch"):
        return params["flow"].follow(inputs)
    return [union(inputs)] * len(eqn.outvars)
