"""The weights of a Gaussian filter."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import hermite_e

from jaxstencil._api.arguments.checks import static_int
from jaxstencil._ir.kernel import check_window_size

# SciPy leaves an axis alone below this.
_LEAST_SIGMA = 1e-15


def gaussian_weights(sigma: Any, order: Any, radius: Any, truncate: float) -> Any:
    """For a correlation, or None if there is nothing to do."""
    order, is_traced = static_int(order, "order", 0), isinstance(sigma, jax.core.Tracer)
    if is_traced and radius is None:
        raise TypeError("A traced sigma cannot set the size of the window. Give `radius` too.")
    if not is_traced:
        if not 0 <= (sigma := float(sigma)) < math.inf:
            raise ValueError(f"sigma must be finite and at least 0, got {sigma}.")
        if sigma <= _LEAST_SIGMA:
            return None
    if radius is None and not 0 <= truncate < math.inf:
        raise ValueError(f"truncate must be finite and at least 0, got {truncate}.")
    radius = int(truncate * sigma + 0.5) if radius is None else static_int(radius, "radius", 0)
    check_window_size(2 * radius + 1)
    xp: Any = jnp if is_traced else np
    sigma = xp.maximum(sigma * 1.0, _LEAST_SIGMA)
    distances = xp.arange(-radius, radius + 1, dtype=sigma.dtype) / sigma
    bell = xp.exp(-0.5 * distances**2)
    coefficients = xp.asarray(hermite_e.herme2poly([0] * order + [1])[::-1], sigma.dtype)
    weights = bell / bell.sum() * xp.polyval(coefficients, distances) / sigma**order
    return xp.where(sigma > _LEAST_SIGMA, weights, distances == 0)
