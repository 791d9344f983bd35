"""`explain`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import with_numpy_converted
from jaxstencil._api.arguments.static import traced_on_leaves, wrap_static
from jaxstencil._api.programs.barriers import barrier, is_small
from jaxstencil._base import compat
from jaxstencil._ir import jaxprs
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.jaxprs import Jaxpr
from jaxstencil.lowering import registry

_KINDS = {"fused": "kernel", "steps": "loop", "scan_along_axis": "recurrence"}
_NOTHING_FOUND = "it is not under `fuse`, or has no work on the neighbours of a grid"
_OUR_OTHERS = ("masked_tangent", "ring_fence", "steps_tangent")
_LOOPS = ("scan", "while")


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """How `fun(*args, **kwargs)` will run: each kernel, loop and recurrence, and what XLA keeps.

    `fun` is any function that uses this package, or a `grad` or `vmap` of one. Nothing is run, so
    an argument may be a `jax.ShapeDtypeStruct`. The text is for people to read, and may change.
    """
    check_function(fun, "fun")
    call = with_numpy_converted(args, "args"), with_numpy_converted(kwargs, "kwargs")
    jaxpr, leaves, _ = traced_on_leaves(fun, wrap_static(call))
    with registry.collect_reports() as reports:
        lowered = jax.jit(lambda *leaves: jaxprs.call(jaxpr, *leaves)).lower(*leaves)
    entries = list(dict.fromkeys(_entry(x) for x in reports if not _only_links_segments(x)))
    if any(map(_purpose, reports)) and (memory := lowered.compile().memory_analysis()):
        entries.append(f"temporary memory: {memory.temp_size_in_bytes / 2**20:,.1f} MiB")
    if not entries:
        is_off = registry.first_choice() == "xla"
        why = '"auto" has no native code here' if is_off else _NOTHING_FOUND
        entries = [f"nothing is compiled, so XLA runs all of it: {why}"]
    return "\n".join([*entries, *dict.fromkeys(_left_out(jaxpr))])


def _purpose(report: registry.Report) -> str | None:
    return getattr(report.params.get("loop"), "purpose", None)


def _only_links_segments(report: registry.Report) -> bool:
    """A loop that holds one of a gradient's, whose entry tells of both."""
    inner = jaxprs.equations(jaxprs.inner_jaxprs(report.params))
    return not _purpose(report) and any(getattr(x.params.get("loop"), "purpose", 0) for x in inner)


def _entry(report: registry.Report) -> str:
    name = report.primitive.name
    largest = max([*report.results, *report.operands], key=lambda aval: aval.size)
    title = f"{_KINDS.get(name, name)} on {largest.dtype}{list(largest.shape)}"
    inner = list(jaxprs.equations(jaxprs.inner_jaxprs(report.params)))
    inner.sort(key=lambda eqn: is_small(_step(eqn)))
    lines = [
        f"{compat.located(title, *inner)}: {report.backend}",
        *filter(None, [_purpose(report)]),
    ]
    lines += [note.replace("no, since", "one step at a time, since", 1) for note in report.notes]
    lines += [f"passed over {name}: {reason}" for name, reason in report.passed_over.items()]
    return "\n  ".join(lines)


def _left_out(jaxpr: Jaxpr, call: Any = None) -> Iterator[str]:
    """Large operations outside the package's own."""
    for eqn in compat.with_callers_line(call, jaxpr):
        step = _step(eqn)
        if registry.is_ours(eqn.primitive) or eqn.primitive.name in _OUR_OTHERS or is_small(step):
            continue
        if inner := list(jaxprs.inner_jaxprs(eqn.params)):
            if eqn.primitive.name in _LOOPS:
                yield compat.located(
                    f"left to XLA: the steps of a `{step.name}` run one at a time", eqn
                )
            yield from (line for each in inner for line in _left_out(each, eqn))
        elif reason := barrier(step):
            yield compat.located(f"left to XLA: {reason}", eqn)


def _step(eqn: Any) -> Step:
    return Step(eqn, tuple(Value(x.aval) for x in eqn.invars))
