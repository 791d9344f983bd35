"""Hands complex, 16-bit and key arrays to generated code, which sees only their bytes."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._base import compat
from jaxstencil._compiler.parts import code, types
from jaxstencil._compiler.scalar.stencil import with_tables_whole
from jaxstencil._ir import graph
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel
from jaxstencil._ir.kernel_view import on_kernel
from jaxstencil._ir.recurrence import Recurrence
from jaxstencil._ir.sweep import Sweep

Rule = Callable[..., list[Any]]


def on_plain_kernel(rule: Rule) -> Rule:
    """A code generator's rule for stencils, given one that takes only its own types."""

    @on_kernel
    @functools.wraps(rule)
    def lower(*arrays: Any, kernel: Kernel, **params: Any) -> list[Any]:
        run = lambda kernel, *xs: rule(*xs, kernel=with_tables_whole(kernel, xs), **params)
        return _on_plain(run, kernel, arrays, kernel.results)

    return lower


def on_plain_sweep(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def lower(*arrays: Any, sweep: Sweep, **params: Any) -> list[Any]:
        def run(kernel: Kernel, *xs: Any) -> list[Any]:
            operands = dataclasses.replace(sweep, kernel=kernel).operands(xs)
            plain = dataclasses.replace(sweep, kernel=with_tables_whole(kernel, operands))
            return rule(*xs, sweep=plain, **params)

        return _on_plain(run, sweep.kernel, arrays, sweep.results)

    return lower


def _on_plain(run: Rule, kernel: Kernel, arrays: Sequence[Any], results: Any) -> list[Any]:
    if not code.is_needed(kernel.body):
        return run(kernel, *arrays)
    return on_stored(functools.partial(run, code.of_kernel(kernel)), arrays, results)


def on_plain_recurrence(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def lower(*arrays: Any, recurrence: Recurrence, **params: Any) -> list[Any]:
        if not (code.is_needed(recurrence.body) or any(map(types.has_parts, arrays))):
            return rule(*arrays, recurrence=recurrence, **params)
        run = functools.partial(rule, recurrence=code.of_recurrence(recurrence), **params)
        return on_stored(run, arrays, recurrence.results)

    return lower


def on_stored(run: Rule, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """`run` takes and gives stored arrays.

    XLA copies an array to change its type. Native code has no use for types, so what goes straight
    to it, or comes straight from it, keeps its own.
    """
    avals = [types.stored_aval(jax.typeof(x)) for x in arrays]
    inputs, outputs = graph.as_graph(compat.make_jaxpr(lambda *xs: run(*xs), *avals))
    uses = collections.Counter(
        [*outputs, *(x for s in graph.steps_behind(outputs) for x in s.inputs)]
    )
    wanted: dict[tuple[Step | None, int], Any] = {}
    for k, result in enumerate(results):
        source = _source(outputs[k], uses)
        if source and _is_copied(result) and _bytes(source.aval) == _bytes(result):
            wanted[source.step, source.index] = jax.ShapeDtypeStruct(result.shape, result.dtype)
            outputs[k] = source

    def stored(value: Value, x: Any) -> Any:
        return types.to_stored(x) if value in inputs else x

    def apply(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        if not _is_native(step):
            return graph.bind_step(step, list(map(stored, step.inputs, operands)))
        aliases, pairs = _aliases(step), enumerate(zip(step.inputs, operands))
        operands = [
            x if _is_copied(x) and k not in aliases else stored(v, x) for k, (v, x) in pairs
        ]
        shapes = [wanted.get((step, k), aval) for k, aval in enumerate(step.avals)]
        target = step.eqn.params["target_name"]
        return jax.ffi.ffi_call(target, shapes, input_output_aliases=aliases)(*operands)

    constant = lambda value: jnp.asarray(value.constant, value.aval.dtype)
    found = graph.evaluate(outputs, lambda x: arrays[x.label], constant=constant, apply=apply)
    return [
        x if x.dtype == y.dtype else types.from_stored(stored(value, x), y.dtype)
        for value, x, y in zip(outputs, found, results)
    ]


def _is_copied(x: Any) -> bool:
    return types.is_half(x.dtype) or types.is_complex(x.dtype)


def _source(value: Value, uses: collections.Counter[Value]) -> Value | None:
    """A new array from native code, with the same elements in the same order and no other use."""
    while uses[value] == 1 and value.step is not None:
        step = value.step
        if _is_native(step):
            return None if value.index in _aliases(step).values() else value
        is_same = step.name in ("slice", "squeeze") and step.inputs[0].aval.size == value.aval.size
        if not is_same:
            break
        value = step.inputs[0]
    return None


def _is_native(step: Step) -> bool:
    return step.eqn.params.get("target_name", "").startswith("jaxstencil_")


def _aliases(step: Step) -> dict[int, int]:
    return dict(step.eqn.params.get("input_output_aliases", ()))


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize
