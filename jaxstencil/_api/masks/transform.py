"""`masked` and `vmap`, which mend code that is written with JAX's own control flow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstencil._api.arguments.arrays import in_native_order
from jaxstencil._api.arguments.checks import check_function
from jaxstencil._api.arguments.convert import check_narrowing, unfit_value, with_numpy_converted
from jaxstencil._api.masking import call_rewritten, rewrite
from jaxstencil._base import compat
from jaxstencil._ir.jaxprs import Jaxpr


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
    leaves = jax.tree.leaves((args, kwargs))
    wide = [x for x in leaves if isinstance(x, np.ndarray) and unfit_value(x) is not None]

    def transform(jaxpr: Jaxpr) -> Jaxpr:
        _check_nothing_wrapped(jaxpr, wide)
        return rewrite(jaxpr)

    try:
        return call_rewritten(lambda args, kwargs: fun(*args, **kwargs), (args, kwargs), transform)
    except (TypeError, IndexError):  # JAX's ways of saying that it needs a value
        outer = compat.current_trace()

    # Not at first, since what is run here and now gets no native code and no reverse mode.
    def with_known_values() -> Any:
        with compat.in_trace(_KnownStaysKnown(outer)):
            return fun(*args, **kwargs)

    return call_rewritten(with_known_values, (), transform)


class _KnownStaysKnown(compat.InterposedTrace):
    """Hands an operation on known values to the `outer` trace, as if nothing were recording."""

    def __init__(self, outer: Any):
        super().__init__()
        self._outer = outer

    def apply(self, operation: compat.Operation, operands: Sequence[Any]) -> Any:
        if not all(map(_is_known, operands)):
            return operation(self.parent, operands)
        return jax.tree.map(compat.full_lower, operation(self._outer, operands))


def _is_known(x: Any) -> bool:
    """A Ref is not, since a write to it may have been recorded and not yet made."""
    return not isinstance(x, jax.core.Tracer) and isinstance(jax.typeof(x), jax.core.ShapedArray)


def _check_nothing_wrapped(jaxpr: Jaxpr, wide: Sequence[np.ndarray]) -> None:
    """`fun` gets NumPy arrays as they are, and may have gone on to hand them to JAX."""
    for array in wide:
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        alike = [x for x in jaxpr.consts if x.dtype == narrowed.dtype]
        if any(_is_known(x) and np.array_equal(x, narrowed) for x in alike):
            check_narrowing(array, "An argument")
