"""The three kinds of control flow. Each describes one lane, whose first operand controls it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from jax.interpreters import ad

from jaxstencil._base import compat
from jaxstencil._ir import jaxprs
from jaxstencil._ir.control import dependence
from jaxstencil._ir.control.dependence import Labels, union
from jaxstencil._ir.jaxprs import Jaxpr, split

MOST_TRIPS = 2**31 - 1
# The names of the primitives that hold a flow.
MASKED = ("masked_switch", "masked_tangent", "masked_while")
SAMPLERS = ("random_gamma", "random_poisson")


def count_loops(code: Iterable[Jaxpr]) -> int:
    """Those that run for as long as their data says, at any depth."""
    return sum(
        (eqn.primitive.name in ("masked_while", "while", *SAMPLERS))
        + count_loops(jaxprs.inner_jaxprs(compat.all_params(eqn)))
        + count_loops(eqn.params["flow"].jaxprs if eqn.primitive.name in MASKED else ())
        for jaxpr in code
        for eqn in jaxpr.jaxpr.eqns
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Flow(tuple[Jaxpr, ...]):
    """What one lane does.

    It is a tuple of its jaxprs because that is where JAX looks for meshes and callbacks.
    """

    jaxprs: tuple[Jaxpr, ...]

    def __new__(cls, jaxprs: tuple[Jaxpr, ...], *options: Any, **named: Any) -> Self:
        return super().__new__(cls, jaxprs)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.jaxprs)

    @property
    def results(self) -> list[Any]:
        raise NotImplementedError

    def follow(self, operands: Sequence[Labels]) -> list[Labels]:
        """For each result, the labels of the operands that it depends on."""
        return [union(operands)] * len(self.results)

    def steering(self, operands: Sequence[Labels]) -> Labels:
        """The labels of the operands that decide which code runs."""
        return operands[0]

    @property
    def effects(self) -> frozenset[Any]:
        return frozenset(effect for jaxpr in self.jaxprs for effect in jaxpr.effects)

    def map_jaxprs(self, transform: Callable[[Jaxpr], Jaxpr]) -> Self:
        new = tuple(map(transform, self.jaxprs))
        if all(a is b for a, b in zip(new, self.jaxprs)):
            return self
        return dataclasses.replace(self, jaxprs=new)

    def __repr__(self) -> str:
        inner = "".join(f"\n  {line}" for j in self.jaxprs for line in str(j).splitlines())
        return f"{type(self).__name__}({inner}\n)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Switch(Flow):
    """`(index, *args)` gives `jaxprs[index](*args)`. The index is an int32, and in range."""

    @property
    def results(self) -> list[Any]:
        return self.jaxprs[0].out_avals

    def follow(self, operands: Sequence[Labels]) -> list[Labels]:
        each = [dependence.follow(branch, operands[1:]) for branch in self.jaxprs]
        return [operands[0] | union(options) for options in zip(*each)]

    def with_idle_branch(self) -> Switch:
        """With one more branch at the end, which gives zeros."""
        zeros = lambda _: map(ad.zeros_like_aval, self.results)
        return Switch((*self.jaxprs, jaxprs.trace(zeros, self.jaxprs[0].in_avals)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop(Flow):
    """`body(*consts, *state)` gives the next state. No lane takes more than `most_trips`."""

    most_trips: int = MOST_TRIPS

    @property
    def body(self) -> Jaxpr:
        return self.jaxprs[0]

    @property
    def state(self) -> list[Any]:
        return self.body.in_avals[len(self.consts) :]

    @property
    def consts(self) -> list[Any]:
        return self.body.in_avals[: len(self.body.in_avals) - len(self.body.out_avals)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class While(Loop):
    """`(mask, *consts, *state)` gives the first state that fails `test(*consts, *state)`.

    Where the mask is false it gives the state as it came.
    """

    @property
    def test(self) -> Jaxpr:
        return self.jaxprs[1]

    @property
    def results(self) -> list[Any]:
        return self.body.out_avals

    def follow(self, operands: Sequence[Labels]) -> list[Labels]:
        _, consts, state = split(operands, 1, len(self.consts))
        steering = self.steering(operands)
        return [steering | x for x in dependence.follow_loop(self.body, consts, state)]

    def steering(self, operands: Sequence[Labels]) -> Labels:
        _, consts, state = split(operands, 1, len(self.consts))
        state = dependence.follow_loop(self.body, consts, state)
        return operands[0] | dependence.follow(self.test, [*consts, *state])[0]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rewind(Loop):
    """Visits the states of a loop from the last to the first, as reverse mode does.

    `(trips, *consts, *state, *carry)` gives `(*carry, *totals)`. For each state that the body was
    applied to, `back(*consts, *state, *carry)` gives the next carry, and the totals' terms.
    `is_linear` says that `back` is known to be linear in the carry.
    """

    is_linear: bool = False

    @property
    def back(self) -> Jaxpr:
        return self.jaxprs[1]

    @property
    def carry(self) -> list[Any]:
        return self.back.in_avals[len(self.body.in_avals) :]

    @property
    def totals(self) -> list[Any]:
        return self.results[len(self.carry) :]

    @property
    def results(self) -> list[Any]:
        return self.back.out_avals
