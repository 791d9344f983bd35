"""Tracing, searching and editing jaxprs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend import core
from jax.interpreters import partial_eval

from jaxstencil._base import compat
from jaxstencil._ir import graph

T = TypeVar("T")
Jaxpr = core.ClosedJaxpr


def per_jaxpr(fun: Callable[[Jaxpr], T]) -> Callable[[Jaxpr], T]:
    """Remember a result for as long as its jaxpr lives."""
    results: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    # Storing a jaxpr under itself would keep it alive.
    itself = object()

    @functools.wraps(fun)
    def remembered(jaxpr: Jaxpr) -> Any:
        if (result := results.get(jaxpr)) is None:
            result = fun(jaxpr)
            result = results[jaxpr] = itself if result is jaxpr else result
        return jaxpr if result is itself else result

    return remembered


def trace(fun: Callable[..., Iterable[Any]], *groups: Sequence[Any]) -> Jaxpr:
    """`fun` takes a list of values for each list of avals. Dead code is dropped."""

    def flat(*values: Any) -> list[Any]:
        return list(fun(*split(values, *map(len, groups[:-1]))))

    traced = compat.make_jaxpr(flat, *(aval for group in groups for aval in group))
    return pruned(traced, [True] * len(traced.out_avals), [True] * len(traced.in_avals))[0]


def pruned(
    jaxpr: Jaxpr, outputs: Sequence[bool], inputs: Sequence[bool]
) -> tuple[Jaxpr, list[bool]]:
    """The code for those outputs, and the inputs that it takes, which are at least those."""
    old, count = jaxpr.jaxpr, len(jaxpr.consts)
    opened = old.replace(constvars=(), invars=[*old.constvars, *old.invars]) if count else old
    live, taken = partial_eval.dce_jaxpr(opened, outputs, instantiate=[True] * count + [*inputs])
    if count:
        live = live.replace(constvars=live.invars[:count], invars=live.invars[count:])
    return Jaxpr(live, jaxpr.consts), list(taken[count:])


def call(jaxpr: Jaxpr, *values: Any) -> list[Any]:
    return list(core.jaxpr_as_fun(jaxpr)(*values))


def split(items: Iterable[T], *counts: int) -> list[list[T]]:
    """Lists of those lengths, and then the rest."""
    remaining = iter(items)
    return [*([next(remaining) for _ in range(count)] for count in counts), list(remaining)]


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def place(picked: Iterable[Any], flags: Iterable[bool], others: Iterable[Any]) -> list[Any]:
    """`others`, with the flagged ones replaced."""
    remaining = iter(picked)
    return [next(remaining) if flag else other for flag, other in zip(flags, others)]


def of_some(
    run: Callable[[list[Any]], T], arrays: Sequence[Any], moving: Sequence[int]
) -> Callable[..., T]:
    """`run` as a function of the arrays at these indices, with the others fixed."""

    def fun(*points: Any) -> T:
        changed = dict(zip(moving, points))
        return run([changed.get(i, array) for i, array in enumerate(arrays)])

    return fun


def edited(jaxpr: Jaxpr, **changes: Any) -> Jaxpr:
    return Jaxpr(jaxpr.jaxpr.replace(**changes), jaxpr.consts)


def with_equations(jaxpr: Jaxpr, eqns: Sequence[core.JaxprEqn], **changes: Any) -> Jaxpr:
    effects = frozenset(effect for eqn in eqns for effect in eqn.effects)
    return edited(jaxpr, eqns=eqns, effects=effects, **changes)


def with_calls_inlined(jaxpr: Jaxpr, wanted: Callable[[core.JaxprEqn], bool]) -> Jaxpr:
    """Open each `jit` that holds a wanted equation."""
    eqns: list[core.JaxprEqn] = []

    def copy(source: Any, inputs: Sequence[Any], outer: dict[Any, Any]) -> list[Any]:
        atoms = outer | dict(zip(source.invars, inputs))
        read = lambda atom: atom if isinstance(atom, core.Literal) else atoms[atom]
        for eqn in source.eqns:
            arguments = list(map(read, eqn.invars))
            if can_open(eqn):
                results = copy(eqn.params["jaxpr"].jaxpr, arguments, {})
            else:
                results = [core.Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=arguments, outvars=results))
            atoms.update(zip(eqn.outvars, results))
        return list(map(read, source.outvars))

    def can_open(eqn: core.JaxprEqn) -> bool:
        is_plain = eqn.primitive.name == "jit" and not eqn.params["jaxpr"].consts
        return is_plain and graph.contains(eqn, wanted)

    old = jaxpr.jaxpr
    if not any(map(can_open, old.eqns)):
        return jaxpr
    outputs = copy(old, old.invars, {var: var for var in old.constvars})
    return edited(jaxpr, eqns=eqns, outvars=outputs)


def inner_jaxprs(value: Any) -> Iterator[Jaxpr]:
    """The jaxprs in an equation's parameters, or in one of them."""
    if isinstance(value, (core.Jaxpr, Jaxpr)):
        yield compat.closed(value)
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from inner_jaxprs(item)


def equations(jaxprs: Iterable[Jaxpr]) -> Iterator[core.JaxprEqn]:
    """Every equation, at any depth."""
    for jaxpr in jaxprs:
        for eqn in jaxpr.jaxpr.eqns:
            yield eqn
            yield from equations(inner_jaxprs(eqn.params))


def map_params(eqn: core.JaxprEqn, transform: Callable[[Jaxpr], Jaxpr]) -> dict[str, Any]:
    """The parameters that `transform` changes, including those that trace rules on demand."""

    def mapped(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return transform(value)
        if isinstance(value, core.Jaxpr):
            new = transform(Jaxpr(value, ())).jaxpr
            return value if new is value else new
        if hasattr(value, "map_jaxprs"):
            return value.map_jaxprs(transform)
        if isinstance(value, tuple) and any(True for _ in inner_jaxprs(value)):
            items = [mapped(item) for item in value]
            if any(new is not old for new, old in zip(items, value)):
                return getattr(type(value), "_make", tuple)(items)
        return value

    changes = {name: new for name, old in eqn.params.items() if (new := mapped(old)) is not old}
    return changes | compat.map_rule_jaxprs(eqn, transform)


def side_effects(effects: Iterable[Any]) -> frozenset[Any]:
    return frozenset(effect for effect in effects if compat.axis_of_effect(effect) is None)


@per_jaxpr
def silenced(jaxpr: Jaxpr) -> Jaxpr:
    """Without prints and other calls that return nothing, for code that is being run again."""
    if not side_effects(jaxpr.effects):
        return jaxpr
    kept = []
    for eqn in jaxpr.jaxpr.eqns:
        if side_effects(eqn.effects):
            if not eqn.outvars:
                continue
            eqn = eqn.replace(params=eqn.params | map_params(eqn, silenced))
            if inner := list(inner_jaxprs(eqn.params)):
                eqn = eqn.replace(effects=eqn.effects & {e for j in inner for e in j.effects})
        kept.append(eqn)
    return with_equations(jaxpr, kept)
