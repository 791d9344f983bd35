"""The transpose of a kernel that looks up entries of a large table.

At one cell the table's cotangent is as large as the table. So the entries count as operands of
their own, with one for each cell, and their cotangents are scattered into the table afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxstencil._ir import graph
from jaxstencil._ir.graph import Value
from jaxstencil._ir.kernel import ZERO_FILL, Kernel, Span, Tap, axes_varied, make_kernel
from jaxstencil._transforms import derive
from jaxstencil._transforms.adjoint import transposition
from jaxstencil._transforms.adjoint.transposition import Run

_LARGEST_BY_CELL = 64


def transpose(
    kernel: Kernel,
    operands: Sequence[Any],
    linear: Sequence[int],
    cotangents: Sequence[Any | None],
    run: Run,
    run_as_jax: Run,
) -> dict[int, Any]:
    """As `transposition.transpose`. JAX can transpose what `run_as_jax` does."""
    varied, dependent = axes_varied(kernel.body), derive.depending_on(kernel.body, set(linear))
    entries = [x for x in varied if x in dependent and _is_looked_up(x, varied)]
    if not entries:
        return transposition.transpose(kernel, operands, linear, cotangents, run)
    indices = list(dict.fromkeys(i for x in entries for i in x.step.inputs[1:] if varied[i]))  # type: ignore[union-attr]
    count, rank = len(operands), len(kernel.shape)
    extensions = [*kernel.extensions, *[(ZERO_FILL,) * rank] * max(len(entries), len(indices))]

    def reading(stored: Sequence[Value], body: Sequence[Value], kept: Any = None) -> Any:
        spans = tuple(map(Span, range(rank)))
        known = {x: Value(x.aval, label=Tap(spans, count + k)) for k, x in enumerate(stored)}
        same = lambda value: value
        body = graph.evaluate(body, same, known=known, constant=same, apply=graph.copy_step)
        return make_kernel(kernel.shape, extensions, body, kept)

    rest, used = reading(entries, kernel.body, kernel.kept)
    arrays = [
        *operands,
        *(jax.ShapeDtypeStruct(kernel.shape + x.aval.shape, x.aval.dtype) for x in entries),
    ]
    unknown = [k for k, i in enumerate(used) if i in linear or i >= count]
    by_place = transposition.transpose(rest, [arrays[i] for i in used], unknown, cotangents, run)
    found = {used[k]: cotangent for k, cotangent in by_place.items()}
    given = [found.pop(i, jnp.zeros(x.shape, x.dtype)) for i, x in enumerate(arrays) if i >= count]

    placing, used = reading([], indices)
    arrays = [*operands, *run(placing, [operands[i] for i in used])]
    looking, used = reading(indices, entries)
    tables = {i: jnp.zeros(arrays[i].shape, arrays[i].dtype) for i in used if i in linear}
    look = lambda tables: list(run_as_jax(looking, [tables.get(i, arrays[i]) for i in used]))
    for i, cotangent in jax.vjp(look, tables)[1](given)[0].items():
        found[i] = found[i] + cotangent if i in found else cotangent
    return found


def _is_looked_up(value: Value, varied: dict[Value, frozenset[int]]) -> bool:
    if value.step is None or value.step.name not in graph.LOOK_UPS:
        return False
    table = value.step.inputs[0]
    return varied[table] < varied[value] and table.aval.size > _LARGEST_BY_CELL
