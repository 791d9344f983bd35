"""`moving_window`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstencil._api.arguments.checks import check_function, static_ints
from jaxstencil._api.arguments.compiled import jit_per_function
from jaxstencil._api.arguments.convert import as_array
from jaxstencil._api.views import arguments
from jaxstencil._api.views.tiles import Windows
from jaxstencil._api.views.windows import map_windows
from jaxstencil._ir.kernel import Span


def moving_window(
    x: Any, size: Any, func: Callable[[jax.Array], Any], *, axis: Any = -1, step: Any = 1
) -> Any:
    """`func(window)` for each whole window of `x`, without building them all.

    Memory is in proportion to `x` and the result for any `size`, in derivatives too.

    Args:
        x: any array.
        size: the length of a window, or a length for each of several axes.
        func: any JAX function of one window. It may return a pytree, and close over arrays. As
            with `jit`, it is traced once for each shape.
        axis: the axis to move along, or several, in the order that the window has them.
        step: the distance between the starts of windows. An int, or one for each axis.

    Returns:
        For each leaf, an array with the axes of `x` and then the leaf's own. Along `axis` it has an
        entry for each window, and so none if `size` is longer than `x`.
    """
    check_function(func, "func", "one window")
    x = as_array(x, "x")
    axes = tuple(arguments.checked_axis(a, x.ndim) for a in static_ints(axis, "axis"))
    sizes, steps = static_ints(size, "size", 1), static_ints(step, "step", 1)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name one or more different axes, got {axis}.")
    if len(sizes) != len(axes):
        raise ValueError(
            f"size must have an entry for each of the axes {axes}, got {size}. Name the axes to "
            "move along with `axis`."
        )
    if len(steps) not in (1, len(axes)):
        raise ValueError(f"step must be an int or have an entry for each of {axes}, got {step}.")
    return _compiled(func)(x, axes=axes, sizes=sizes, steps=steps * (len(axes) // len(steps)))


def _run(func: Any, x: Any, *, axes: Any, sizes: Any, steps: Any) -> Any:
    shape, spans, trees = list(x.shape), list(map(Span, range(x.ndim))), []
    for axis, size, step in zip(axes, sizes, steps):
        shape[axis] = max(0, (x.shape[axis] - size) // step + 1)
        spans[axis] = Span(axis, size=size, stride=step if shape[axis] > 1 else 1)

    def cell(window: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(func(window.transpose(np.argsort(np.argsort(axes)))))
        trees.append(tree)
        return [jnp.asarray(as_array(leaf, "The result of func")) for leaf in leaves]

    results = map_windows(cell, shape, [Windows(jnp.asarray(x), tuple(spans))])
    return jax.tree.unflatten(trees[0], results)


_compiled = jit_per_function(_run, "moving_window", ("axes", "sizes", "steps"))
