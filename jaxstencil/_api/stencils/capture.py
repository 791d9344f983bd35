"""Traces a user's function at one cell."""

from __future__ import annotations

import dataclasses
import numbers
import re
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.arrays import holds_keys
from jaxstencil._api.stencils import counting
from jaxstencil._api.stencils.fields import Field
from jaxstencil._api.stencils.hoist import Halo, hoist_reads
from jaxstencil._api.stencils.options import Options
from jaxstencil._api.stencils.reads import WindowRead
from jaxstencil._api.stencils.window import Window
from jaxstencil._ir import graph

_FIXES = {
    jax.errors.TracerBoolConversionError: (
        "A Python `if`, `and`, `or`, `min` or `max` needs a value that a kernel only has when it "
        "runs. Write `jnp.where(test, x, y)`, `lax.cond`, `&`, `|` or `jnp.maximum` instead."
    ),
    jax.errors.TracerArrayConversionError: (
        "NumPy cannot work on a kernel's values. Write `jnp` in place of `np`, and wrap a NumPy "
        "array in `jnp.asarray` before indexing it with one."
    ),
    jax.errors.TracerIntegerConversionError: (
        "Python needs an int here, and got a traced value. Pass a Python int (under an outer "
        "`jit`, a static argument), or use `lax.fori_loop`."
    ),
    jax.errors.ConcretizationTypeError: (
        "`math`, `float` and `int` cannot work on a kernel's values. Write `jnp` in place of "
        "`math`, and `.astype` for a cast."
    ),
}
_SCALAR = "This indexes a scalar, such as one cell of a window."
_CHANNELS = (
    f"{_SCALAR} An axis that `axes=` leaves out is a batch axis, of which a kernel sees one entry. "
    "To mix channels, pass each as an array of its own, as in `jnp.unstack(f, axis=-1)`, and write "
    "`f[3][1, 0]`."
)


@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of one cell, before any boundary rule is applied."""

    fields: list[Field]
    windows: list[Window]
    axes: tuple[int, ...]
    body: list[graph.Value]
    result_tree: Any
    reaches: list[Halo]
    halo: Halo


def capture(
    call: Callable[[Sequence[Window]], Any], fields: list[Field], options: Options
) -> Captured:
    _check_shapes(fields)
    axes = options.stencil_axes(fields[0].array.ndim)
    if not all(isinstance(field.array.shape[axis], int) for field in fields for axis in axes):
        raise TypeError(
            f"The stencil axes need fixed sizes, but `{fields[0].name}` has shape "
            f"{fields[0].array.shape}. Only batch axes, those left out of `axes=`, may be symbolic."
        )
    neighborhood = options.neighborhood
    if neighborhood is not None and len(neighborhood) != len(axes):
        raise ValueError(
            f"neighborhood has {len(neighborhood)} pairs, but the stencil has {len(axes)} axes. "
            "Give a (low, high) pair for each."
        )
    windows = [Window(f.name, f.array.shape, read_dtype(f.array.dtype), len(axes)) for f in fields]
    jaxpr, shapes = _trace_with_clear_errors(lambda: _checked_result(call(windows)), windows)
    if jaxpr.effects:
        effects = ", ".join(map(str, jaxpr.effects))
        raise TypeError(
            f"A kernel must be pure, but this one has effects ({effects}). Print, store and use "
            "named axes outside the stencil, and pass values in or out."
        )
    body, reads = hoist_reads(jaxpr, neighborhood)
    for value in graph.inputs_of(body):
        if not any(value.label.window is window for window in windows):
            raise TypeError(
                f"This kernel reads window `{value.label.window.name}` of another stencil. Index "
                "it in its own kernel, and pass the value on."
            )
    halo = _reach(reads, len(axes))
    if neighborhood is not None:
        declared = tuple((min(low, 0), max(high, 0)) for low, high in neighborhood)
        if any(low < least or high > most for (low, high), (least, most) in zip(halo, declared)):
            raise ValueError(
                f"neighborhood={neighborhood} is narrower than the kernel's reads, which span "
                f"{halo}. Widen it, or leave it out to have it inferred."
            )
        halo = declared
    reaches = [_reach([r for r in reads if r.window is w], len(axes)) for w in windows]
    return Captured(fields, windows, axes, body, jax.tree.structure(shapes), reaches, halo)


def read_dtype(dtype: Any) -> np.dtype:
    """Narrow integers are widened, so that a sum of pixels does not wrap."""
    is_narrow = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4
    return np.dtype(np.int32) if is_narrow else dtype


def _check_shapes(fields: Sequence[Field]) -> None:
    if not fields:
        raise TypeError(
            "A stencil needs an array with at least one axis among its positional arguments. "
            "Scalars, keyword arguments and those in `standard_indexing` arrive whole."
        )
    first = fields[0]
    for field in fields[1:]:
        shape, needed = field.array.shape, first.array.shape
        if len(shape) != len(needed) or any(have < need for have, need in zip(shape, needed)):
            raise ValueError(
                f"Window `{field.name}` has shape {shape}, which does not cover the shape {needed} "
                f"of `{first.name}`. To get it whole, pass it by keyword or add "
                f"`standard_indexing=({field.argument!r},)`."
            )


def _checked_result(result: Any) -> Any:
    is_window = lambda node: isinstance(node, Window)
    leaves = jax.tree.leaves(result, is_leaf=is_window)
    if not leaves:
        raise TypeError(f"A kernel must return the cell's value, but this one returned {result!r}.")
    for leaf in leaves:
        if is_window(leaf):
            leaf.refuse()
        is_number = isinstance(leaf, (jax.Array, np.ndarray, np.generic, numbers.Number))
        if not is_number or holds_keys(leaf):
            raise TypeError(f"A kernel must return numbers or arrays of numbers, got {leaf!r}.")
    return result


def _trace_with_clear_errors(fun: Callable[[], Any], windows: Sequence[Window]) -> Any:
    try:
        return counting.trace(fun)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        fix = next((fix for kind, fix in _FIXES.items() if isinstance(error, kind)), None)
        # JAX's own complaints about an unindexed window name its type or show its repr.
        if re.search(r"Window[('>]", str(error)):
            fix = _unindexed_message([w for w in windows if repr(w) in str(error)] or windows)
        if counting.is_refusal(error):
            fix = f"JAX cannot subtract bools here. {counting.FIX}."
        if isinstance(error, IndexError) and "0-dimensional" in str(error):
            fix = _CHANNELS if windows[0].ndim > windows[0]._rank else _SCALAR
        if fix is None:
            raise
        raise TypeError(f"{fix}{_users_line(error)}").with_traceback(error.__traceback__) from None


def _unindexed_message(suspects: Sequence[Window]) -> str:
    if len(suspects) == 1:
        return suspects[0].unindexed_message()
    names = ", ".join(f"`{window.name}`" for window in suspects)
    return (
        f"One of {names} is used without an index. For example, {suspects[-1].unindexed_message()}"
    )


def _users_line(error: BaseException) -> str:
    libraries = (sysconfig.get_path("purelib"), __file__.removesuffix("capture.py"), *jax.__path__)
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if not frame.filename.startswith(libraries):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


def _reach(reads: Sequence[WindowRead], rank: int) -> Halo:
    ends: list[list[int]] = [[0] for _ in range(rank)]
    for read in reads:
        for axis, entry in enumerate(read.offsets):
            ends[axis] += [entry] if isinstance(entry, int) else [entry[0], entry[-1]]
    return tuple((min(offsets), max(offsets)) for offsets in ends)
