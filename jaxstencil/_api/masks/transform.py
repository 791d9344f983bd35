"""`masked` and `vmap`, which mend code that is written with JAX's own control flow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.arrays import in_native_order
from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import with_numpy_converted
from jaxstencil._api.masks.rewrite import call_rewritten
from jaxstencil._base import compat


def masked(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, with its `lax.cond`, `lax.switch` and `lax.while_loop` replaced by masked ones.

    The values are the same. Under `vmap`, a lane then runs only the code that it would run alone,
    and the loops gain reverse-mode derivatives. Apply it before `jax.vmap`, not after.

    JAX arrays among the arguments are traced, as under `jit`. Anything else is passed as it is.
    If `fun` then needs a value, it is traced again with whatever is known left known.
    """
    check_function(fun, "fun")

    @functools.wraps(fun, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        try:
            return _call(fun, *jax.tree.map(_in_native_order, (args, kwargs)))
        except ValueError as error:
            if "Reverse-mode differentiation does not work for lax.while_loop" in str(error):
                error.add_note("Apply masked before grad, as in jax.grad(jaxstencil.masked(f)).")
            raise

    return rewritten


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
    **kwargs: Any,
) -> Callable[..., Any]:
    """`jax.vmap(masked(fun), ...)`: it ends whenever each lane alone would, with its values."""
    options = axis_name, axis_size, spmd_axis_name, sum_match
    mapped = jax.vmap(masked(fun), in_axes, out_axes, *options, **kwargs)

    @functools.wraps(mapped)
    def converting(*args: Any, **kwargs: Any) -> Any:
        args = _mapped_converted(args, tuple(in_axes) if isinstance(in_axes, list) else in_axes)
        return mapped(*args, **with_numpy_converted(kwargs, "kwargs"))

    return converting


def _mapped_converted(args: tuple[Any, ...], in_axes: Any) -> tuple[Any, ...]:
    """An argument that is not mapped reaches `fun` as NumPy's, and may be used as that."""
    convert = lambda path, axis, tree: (
        tree if axis is None else with_numpy_converted(tree, f"args{jax.tree_util.keystr(path)}")
    )
    try:
        axes: Any = jax.tree.structure(in_axes, is_leaf=lambda axis: axis is None)
        axes.flatten_up_to(args)
    except ValueError:
        return args  # `jax.vmap` explains what is wrong with `in_axes`.
    return jax.tree.map_with_path(convert, in_axes, args, is_leaf=lambda axis: axis is None)


def _in_native_order(leaf: Any) -> Any:
    is_swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(in_native_order(leaf.dtype)) if is_swapped else leaf


def _call(fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return call_rewritten(lambda args, kwargs: fun(*args, **kwargs), (args, kwargs))
    except (TypeError, IndexError):  # JAX's ways of saying that it needs a value
        outer = compat.current_trace()

    # Not at first, since what is run here and now gets no native code and no reverse mode.
    def with_known_values() -> Any:
        with compat.in_trace(_KnownStaysKnown(outer)):
            return fun(*args, **kwargs)

    return call_rewritten(with_known_values, ())


class _KnownStaysKnown(compat.InterposedTrace):
    """Hands an operation on known values to the `outer` trace, as if nothing were recording."""

    def __init__(self, outer: Any):
        super().__init__()
        self._outer = outer

    def apply(self, operation: compat.Operation, operands: Sequence[Any], *, is_call: bool) -> Any:
        # A call may close over traced values, and a recorded write to a Ref has not happened yet.
        is_unknown = lambda x: (
            isinstance(x, jax.core.Tracer) or not isinstance(jax.typeof(x), jax.core.ShapedArray)
        )
        is_recorded = is_call or any(map(is_unknown, operands))
        return operation(self.parent if is_recorded else self._outer, operands)
