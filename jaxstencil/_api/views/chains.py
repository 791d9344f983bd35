"""Finds stencils that feed one another, directly or through elementwise arithmetic."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstencil._api.views.derivatives import differentiated_as
from jaxstencil._api.views.program import Program, Replacement, typed_like
from jaxstencil._base import compat
from jaxstencil._compiler.compose import compose
from jaxstencil._ir import graph, movement
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import ZERO_FILL, Kernel, Reader, Span, Tap, make_kernel, trace_body
from jaxstencil._ir.kernel_view import kernel_of
from jaxstencil.primitives.stencil import apply_kernel, stencil_p

# Every code generator has these, so merging arithmetic into a kernel cannot lose it its back end.
_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))


@dataclasses.dataclass(frozen=True)
class _Link:
    """A kernel that does the work of `steps`. Arithmetic alone has no back end."""

    kernel: Kernel
    operands: Sequence[Value]
    steps: frozenset[Step]
    backend: str | None


class Chains:
    def __init__(self, program: Program):
        self._position = {step: k for k, step in enumerate(program.steps)}
        self._users: dict[Step | None, set[Step | None]] = collections.defaultdict(set)
        for value in program.outputs:
            self._users[value.step].add(None)
        for step in reversed(program.steps):
            for value in step.inputs if self._users[step] or step.eqn.effects else ():
                self._users[value.step].add(step)

    def plan(self, root: Step) -> Replacement | None:
        """One kernel for `root` and for whatever can be merged into it and has no other use."""
        if root.eqn.primitive is not stencil_p:
            steps = self._arithmetic(root) if _is_pointwise(root) else frozenset()
            feeding = {value.step for step in steps for value in step.inputs}
            if not any(_is_stencil(step) and self._users[step] <= steps for step in feeding):
                return None
        alone = link = self._link(root)
        while (longer := self._longer(link)) is not None:
            link = longer
        if link is alone or link.backend is None:
            return None
        backend, inputs = link.backend, self._inputs(link.steps)

        def merged(arrays: Sequence[Any]) -> list[Any]:
            operands = [
                arrays[inputs.index(x)] if x in inputs else x.constant for x in link.operands
            ]
            results = apply_kernel(link.kernel, list(map(jnp.asarray, operands)), backend=backend)
            return list(map(typed_like, results, root.avals))

        def apart(arrays: Sequence[Any]) -> list[Any]:
            results = root.new_results()
            known = dict(zip(inputs, arrays))
            return graph.evaluate(results, known.get, known=known)

        # An adjoint would repeat the whole merged body at each tap, and the discarded cells too.
        return Replacement(inputs, lambda *xs: differentiated_as(lambda *_: apart, merged, xs))

    def _inputs(self, steps: frozenset[Step]) -> list[Value]:
        ordered = sorted(steps, key=self._position.__getitem__)
        values = (x for step in ordered for x in step.inputs if x.step not in steps)
        return list(dict.fromkeys(x for x in values if not _is_literal(x)))

    def _longer(self, link: _Link) -> _Link | None:
        for step in dict.fromkeys(value.step for value in link.operands):
            if step is None or not self._users[step] <= link.steps:
                continue
            if not (_is_stencil(step) or _is_pointwise(step)):
                continue
            first = self._link(step)
            if len({link.backend, first.backend} - {None}) > 1:
                continue
            results = {
                i: value.index for i, value in enumerate(link.operands) if value.step is step
            }
            operands = [*link.operands, *first.operands]
            if merged := compose(link.kernel, first.kernel, results, [x.aval for x in operands]):
                used = [operands[i] for i in merged[1]]
                backend = link.backend or first.backend
                return _Link(merged[0], used, link.steps | first.steps, backend)
        return None

    def _link(self, step: Step) -> _Link:
        if (kernel := kernel_of(step)) is not None:
            return _Link(kernel, step.inputs, frozenset([step]), step.eqn.params["backend"])
        steps, (aval,) = self._arithmetic(step), step.avals
        operands = self._inputs(steps)

        def body(read: Reader) -> Sequence[Any]:
            known = {
                x: read(Tap(tuple(map(Span, range(x.aval.ndim))), i))
                for i, x in enumerate(operands)
            }
            return graph.evaluate([Value(aval, step)], known.get, known=known, apply=_on_scalars)

        with compat.ignoring_varying_axes():
            traced = trace_body([x.aval for x in operands], body)
        extensions = [(ZERO_FILL,) * x.aval.ndim for x in operands]
        kernel, used = make_kernel(aval.shape, extensions, traced)
        return _Link(kernel, [operands[i] for i in used], steps, None)

    def _arithmetic(self, last: Step) -> frozenset[Step]:
        """`last`, and the elementwise steps that serve only it."""
        steps, pending = {last}, {value.step for value in last.inputs if value.step}
        while pending:
            pending.remove(step := max(pending, key=self._position.__getitem__))
            if _is_pointwise(step) and self._users[step] <= steps:
                steps.add(step)
                pending.update(value.step for value in step.inputs if value.step)
        return frozenset(steps)


def _is_stencil(step: Step | None) -> bool:
    return step is not None and step.eqn.primitive is stencil_p


def _is_literal(value: Value) -> bool:
    is_constant = value.constant is not None and not isinstance(value.constant, jax.Array)
    return is_constant and not value.aval.shape


def _is_pointwise(step: Step) -> bool:
    if step.name not in movement.ELEMENTWISE and step.name != "broadcast_in_dim":
        return False
    (result,), avals = step.avals, [value.aval for value in step.inputs]
    return (
        result.ndim > 0
        and result.size > 0
        and all(aval.shape in ((), result.shape) for aval in avals)
        and all(aval.dtype in _DTYPES and not any(aval.sharding.spec) for aval in (result, *avals))
    )


def _on_scalars(step: Step, arguments: Sequence[Any]) -> Sequence[Any]:
    if step.name == "broadcast_in_dim":
        return [lax.convert_element_type(arguments[0], step.avals[0].dtype)]
    return graph.bind_step(step, arguments)
