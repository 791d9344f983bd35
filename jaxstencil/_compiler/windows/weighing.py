"""The shortcuts for a weighted sum: a pass along each axis, or a plain sum for each weight."""

from __future__ import annotations

import functools

import numpy as np

from jaxstencil._compiler.windows.footprint import runs
from jaxstencil._compiler.windows.nodes import Total
from jaxstencil._ir import elements
from jaxstencil._ir.elements import Term

_MOST_LEVELS = 3
# Weights may differ from an outer product by this many roundings.
_ROUNDINGS = 8


def has_shortcut(total: Total) -> bool:
    return bool(levels(total) or by_axis(total))


def levels(total: Total) -> list[np.generic]:
    """The different weights, if each covers a few long runs, as those of a disc do."""
    footprint, weights = total.footprint, total.weights
    if total.factors or weights is None:
        return []
    found = np.unique(weights[footprint.mask])
    if len(found) > _MOST_LEVELS or not np.isfinite(found).all():
        return []
    pieces = [runs(footprint.mask & (weights == x), footprint.axes[0])[1] for x in found]
    return list(found) if 8 * sum(map(len, pieces)) <= footprint.count or len(found) == 1 else []


def by_axis(total: Total) -> dict[int, tuple[np.ndarray | None, list[Term]]]:
    """For each axis, the constant weights and the traced ones. Empty if they do not separate."""
    footprint = total.footprint
    if not footprint.is_box or len(footprint.axes) < 2:
        return {}
    lines = [None] * footprint.terms.ndim if total.weights is None else outer_factors(total.weights)
    if lines is None:
        return {}
    found = {axis: (lines[axis], list[Term]()) for axis in footprint.axes}
    for term in total.factors:
        picks = [pick.elements[footprint.terms] for pick in elements.picks_of([term])]
        axes = [a for a in found if any(np.ptp(each, axis=a).any() for each in picks)]
        if len(axes) > 1:
            return {}
        found[axes[0] if axes else footprint.axes[0]][1].append(term)
    return found


def outer_factors(weights: np.ndarray) -> list[np.ndarray] | None:
    """The vectors whose outer product they are."""
    if weights.dtype.kind != "f" or not np.isfinite(weights).all() or not weights.any():
        return None
    peak = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    wide, first = weights.astype(np.float64), int(np.argmax(weights.shape))
    lines = [
        np.moveaxis(wide, axis, -1)[peak[:axis] + peak[axis + 1 :]]
        / (1 if axis == first else wide[peak])
        for axis in range(weights.ndim)
    ]
    info = np.finfo(weights.dtype)
    error = np.abs(functools.reduce(np.multiply.outer, lines) - wide)
    # The rounding of an exponent shows in a tiny weight, but not in the sum.
    allowed = _ROUNDINGS * info.eps * np.abs(wide) * (1 + _depth(wide)) + info.tiny
    return [line.astype(weights.dtype) for line in lines] if np.all(error <= allowed) else None


def _depth(weights: np.ndarray) -> np.ndarray:
    """How many factors of e each lies below the greatest."""
    magnitudes = np.abs(weights)
    return np.log(magnitudes.max()) - np.log(np.maximum(magnitudes, np.finfo(float).tiny))
