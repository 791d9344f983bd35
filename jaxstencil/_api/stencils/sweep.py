"""The `sweep` decorator."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxstencil._api.arguments.arrays import kind_of
from jaxstencil._api.arguments.checks import static_bool
from jaxstencil._api.arguments.static import is_traced
from jaxstencil._api.stencils.assemble import assemble
from jaxstencil._api.stencils.capture import Captured
from jaxstencil._api.stencils.decorated import Decorated
from jaxstencil._api.stencils.geometry import lay_out
from jaxstencil._api.stencils.options import Options
from jaxstencil._transforms.in_place import in_place
from jaxstencil.lowering import registry
from jaxstencil.primitives.sweep import apply_sweep, sweep_p


@overload
def sweep(fun: Callable[..., Any], /, **options: Any) -> Sweep: ...
@overload
def sweep(fun: None = ..., /, **options: Any) -> Callable[..., Any]: ...


def sweep(  # type: ignore[misc]
    fun: Callable[..., Any] | None = None,
    /,
    *,
    reverse: bool | Sequence[bool] = False,
    boundary: Any = "keep",
    cval: Any = 0,
    neighborhood: Sequence[tuple[int, int]] | None = None,
    standard_indexing: Sequence[str] = (),
    axes: int | Sequence[int] | None = None,
    backend: str = "auto",
) -> Any:
    """A stencil that updates its first argument cell by cell, in row-major order.

    A read of an earlier cell sees its new value, as in a nested loop that assigns in place. The
    decorated function returns the new array, and leaves the one that it was given as it was.

    Args:
        fun: the kernel, as for `stencil`. If its first argument is a pytree of fields, it returns
            a value for each. That is cast to the field's dtype. Other windows are only read.
        reverse: go from the last cell to the first. A bool, or one for each axis that is indexed.
        boundary: as for `stencil`. By default, cells whose reads would leave the array are kept.
        cval: what "skip" stores and "constant" reads.
        neighborhood: `(low, high)` offsets per axis. Inferred unless an offset depends on data.
        standard_indexing: names of positional arguments that arrive whole.
        axes: the axes that indices refer to, in order. The others are batch axes.
        backend: "auto", or the name of the back end that must run the kernel and its derivatives.
    """
    options = Options.checked(
        boundary, cval, neighborhood, standard_indexing, axes, 1, None, backend, None
    )
    options = dataclasses.replace(options, reverse=_checked_reverse(reverse))
    return (lambda fun: Sweep(fun, options)) if fun is None else Sweep(fun, options)


class Sweep(Decorated):
    """A decorated kernel. Calling it visits every cell once."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)[0]

    def _apply(self, args: Any, kwargs: dict[str, Any], out: None) -> tuple[Any, None]:
        options = self._options
        registry.check_backend_name(sweep_p, options.backend)
        tree = self._structure_of_fields(args)
        captured = self._captured(args, kwargs)
        _check_fields(captured, tree)
        cropped = lay_out(captured, options, unnamed="keep")
        geometry, valid = cropped.uncropped(captured.shape)
        dtypes = [field.array.dtype for field in captured.fields[: tree.num_leaves]]
        kernel, operands = assemble(captured, geometry, options, None, dtypes)
        arrays = list(operands.values())
        targets = {k: window for k, window in enumerate(operands) if window < len(dtypes)}
        ordered, used = in_place(kernel, arrays, targets, _by_axis(options.reverse, captured))
        results = apply_sweep(ordered, [arrays[i] for i in used], backend=options.backend)
        if cropped.shape != geometry.shape:
            results = [result[valid] for result in results]
        return tree.unflatten(results), None

    def _structure_of_fields(self, args: Sequence[Any]) -> Any:
        place = int(self._parameters.name(0) in ("self", "cls"))
        name, given = self._parameters.name(place), args[place : place + 1]
        if name in self._options.standard_indexing:
            raise ValueError(
                f"standard_indexing names `{name}`, but a sweep updates its first argument, and "
                "reads that as a window. Put the array to update first."
            )
        leaves = jax.tree.leaves(given)
        if not leaves or not all(is_traced(leaf) and np.ndim(leaf) for leaf in leaves):
            raise TypeError(
                f"A sweep updates its first argument, `{name}`, so pass that by position, as an "
                "array with at least one axis or a pytree of them. Pass scalars after it."
            )
        return jax.tree.structure(given[0])


def _checked_reverse(reverse: Any) -> bool | tuple[bool, ...]:
    if isinstance(reverse, list | tuple) or (isinstance(reverse, np.ndarray) and reverse.ndim):
        return tuple(static_bool(each, f"reverse[{k}]") for k, each in enumerate(reverse))
    return static_bool(reverse, "reverse")


def _by_axis(reverse: bool | tuple[bool, ...], captured: Captured) -> list[bool]:
    count = len(captured.axes)
    flags = (reverse,) * count if isinstance(reverse, bool) else reverse
    if len(flags) != count:
        raise ValueError(f"reverse must be a bool, or one for each of {count} axes; got {reverse}.")
    return [dict(zip(captured.axes, flags)).get(axis, False) for axis in range(len(captured.shape))]


def _check_fields(captured: Captured, tree: Any) -> None:
    first = captured.fields[0]
    if captured.result_tree != tree:
        raise TypeError(
            f"A sweep's kernel must return a value for each field of `{first.argument}`, which is "
            f"{tree}; got {captured.result_tree}. To update several arrays, pass them together as "
            "the first argument."
        )
    for field, value in zip(captured.fields, captured.body):
        if field.array.shape != first.array.shape:
            raise ValueError(
                f"The fields of a sweep must have one shape, but `{first.name}` has "
                f"{first.array.shape} and `{field.name}` has {field.array.shape}."
            )
        if value.aval.shape:
            raise TypeError(
                f"A sweep's kernel must return a scalar for `{field.name}`, got shape "
                f"{value.aval.shape}. Give each channel a field of its own."
            )
        if kind_of(value.aval.dtype) > kind_of(field.array.dtype):
            warnings.warn(
                f"The kernel gives {value.aval.dtype}, which is cut to the {field.array.dtype} of "
                f"`{field.name}` at each cell. Convert the array first, or cast in the kernel.",
                stacklevel=2,
            )
