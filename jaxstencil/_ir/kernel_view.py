"""What a stencil's equation holds, and so what back ends outside the package see of a kernel."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._ir import graph, movement
from jaxstencil._ir.extension import source_index
from jaxstencil._ir.graph import Step, Value
from jaxstencil._ir.kernel import Kernel, Position, Read, Tap, Within, box_shape, interior_of

T = TypeVar("T")
Weights = dict[int, tuple[tuple[int, ...], Any]]


@dataclasses.dataclass(frozen=True, repr=False)
class KernelView:
    """What a stencil computes, apart from how any back end schedules it."""

    _kernel: Kernel

    @property
    def shape(self) -> tuple[int, ...]:
        """The box of cells, which is never empty."""
        return self._kernel.shape

    @property
    def summed_axes(self) -> tuple[tuple[int, ...], ...]:
        """For each result, the axes of the box over which its cells' values are summed."""
        return self._kernel.summed_axes

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The types that the rule returns. Each has the axes not summed, and then its own."""
        return self._kernel.results

    def at(self, cell: Any, *arrays: Any) -> list[Any]:
        """Each result's value at one cell, given as an index for each axis, which may be traced."""
        kernel = self._kernel
        values = {read: _read(kernel, read, cell, arrays) for read in kernel.reads}
        results = zip(kernel.evaluate(values), kernel.body)
        return [jnp.asarray(x, value.aval.dtype) for x, value in results]

    def interior(self, *arrays: Any) -> tuple[range, ...]:
        """The box of cells on which no boundary rule has any effect."""
        bounds = interior_of(self.shape, self._kernel.reads, arrays)
        return tuple(range(*each) or range(0) for each in bounds)

    def weights(self, *arrays: Any) -> list[Weights] | None:
        """For each result, `{i: (corner, w)}`; or None if the kernel is not of this form.

        In the interior, the result is the sum over `i` and `k` of
        `w[k] * arrays[i][cell + corner + k]`.
        """
        return _weights(self._kernel, arrays)

    def __repr__(self) -> str:
        return repr(self._kernel)


def kernel_of(step: Step | None) -> Kernel | None:
    """None unless the step is a stencil."""
    view = step.eqn.params.get("kernel") if step and step.name == "stencil" else None
    return view._kernel if isinstance(view, KernelView) else None


def on_kernel(rule: Callable[..., T]) -> Callable[..., T]:
    """Gives one of the package's own rules the kernel that is behind its parameter."""

    @functools.wraps(rule)
    def unwrapping(*args: Any, kernel: KernelView, **params: Any) -> T:
        return rule(*args, kernel=kernel._kernel, **params)

    return unwrapping


def _read(kernel: Kernel, read: Read, cell: Any, arrays: Sequence[Any]) -> Any:
    indices = [
        span.stride * jnp.asarray(cell[span.axis]) + jnp.array(span.offsets, jnp.int32)
        for span in read.spans
    ]
    if isinstance(read, Position):
        return indices[0].astype(jnp.int32).reshape(box_shape(read))
    if isinstance(read, Within):
        return ((indices[0] >= read.low) & (indices[0] < read.high)).reshape(box_shape(read))
    array, extension = jnp.asarray(arrays[read.operand]), kernel.extensions[read.operand]
    sides = list(zip(jnp.ix_(*indices), array.shape, extension))
    value = array[tuple(source_index(*side) for side in sides)]
    for index, size, (low, high) in sides:
        is_zero = ((index < 0) & (low == "zero")) | ((index >= size) & (high == "zero"))
        is_zero = jnp.expand_dims(is_zero, range(len(sides), array.ndim))
        value = jnp.where(is_zero, jnp.zeros_like(value), value)
    return value.reshape(box_shape(read) + array.shape[len(sides) :])


def _weights(kernel: Kernel, arrays: Sequence[Any]) -> list[Weights] | None:
    forms = graph.evaluate(kernel.body, _leaf_form, constant=_constant_form, apply=_step_form)
    is_plain = lambda value: (
        value.aval.shape == () and jnp.issubdtype(value.aval.dtype, np.floating)
    )
    if any(kernel.summed_axes) or not all(map(is_plain, kernel.body)):
        return None
    if not all(isinstance(form, frozenset) for form in forms):
        return None
    everywhere = [(axis, 1) for axis in range(len(kernel.shape))]
    for tap in frozenset().union(*forms):
        axes = [(span.axis, span.stride) for span in tap.spans]
        if axes != everywhere or arrays[tap.operand].ndim != len(axes):
            return None
    return [_result_weights(kernel, i, taps, arrays) for i, taps in enumerate(forms)]


def _result_weights(
    kernel: Kernel, result: int, used: frozenset[Tap], arrays: Sequence[Any]
) -> Weights:
    """The gradient of a linear function is its coefficients."""
    values = {read: jnp.ones(aval.shape, aval.dtype) for read, aval in kernel.reads.items()}
    values |= {read: arrays[read.operand] for read in values if _is_whole(read)}
    taps = [read for read in kernel.reads if read in used]
    body = lambda tapped: kernel.evaluate(values | dict(zip(taps, tapped)))[result]
    gradients = dict(zip(taps, jax.grad(body)([values[tap] for tap in taps])))
    found = {}
    for operand in sorted({tap.operand for tap in taps}):
        own = [tap for tap in taps if tap.operand == operand]
        reaches = np.array([[span.reach for span in tap.spans] for tap in own])
        corner = reaches[..., 0].min(0)
        dense = jnp.zeros(reaches[..., 1].max(0) - corner + 1, arrays[operand].dtype)
        for tap in own:
            places = [np.array(span.offsets) - low for span, low in zip(tap.spans, corner)]
            dense = dense.at[np.ix_(*places)].add(gradients[tap].reshape([*map(len, places)]))
        found[operand] = tuple(map(int, corner)), dense
    return found


class _Form(enum.Enum):
    """What a value is in the interior, unless it is linear, in which case it is its set of taps."""

    TRUE = enum.auto()
    ZERO = enum.auto()
    UNIFORM = enum.auto()  # the same at every cell
    OTHER = enum.auto()


def _is_whole(read: Read) -> TypeGuard[Tap]:
    return isinstance(read, Tap) and not read.spans


def _leaf_form(value: Value) -> Any:
    read = value.label
    if isinstance(read, Within):
        return _Form.TRUE
    if _is_whole(read):
        return _Form.UNIFORM
    is_float = jnp.issubdtype(value.aval.dtype, np.floating)
    return frozenset({read}) if isinstance(read, Tap) and is_float else _Form.OTHER


def _constant_form(value: Value) -> _Form:
    return _Form.UNIFORM if np.any(value.constant) else _Form.ZERO


def _step_form(step: Step, forms: Sequence[Any]) -> list[Any]:
    return [_form(step, list(forms))] * len(step.avals)


def _form(step: Step, forms: list[Any]) -> Any:
    name, linear = step.name, [form for form in forms if isinstance(form, frozenset)]
    if name == "jaxstencil_guard":
        return forms[1]
    if name == "select_n" and forms[0] is _Form.TRUE:
        return forms[2]
    if (name == "and" or movement.is_move(name)) and set(forms) == {_Form.TRUE}:
        return _Form.TRUE
    if _Form.OTHER in forms or step.eqn.effects:
        return _Form.OTHER
    keeps_float = jnp.issubdtype(step.avals[0].dtype, np.floating)
    is_sum = name in ("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type")
    if (is_sum or movement.is_move(name)) and keeps_float:
        if all(form in linear or form is _Form.ZERO for form in forms):
            return frozenset().union(*linear) or _Form.ZERO
    elif len(linear) == 1 and (
        name in ("mul", "dot_general") or (name, forms[0]) == ("div", *linear)
    ):
        return linear[0]
    return _Form.OTHER if linear else _Form.UNIFORM
