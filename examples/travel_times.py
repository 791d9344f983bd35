"""Travel times by fast sweeping, and a tomography by their gradient.

Run with `python examples/travel_times.py [picture.png]`.
"""

import itertools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxstencil

# Stands for "not reached". An infinity would make NaN of a difference of two.
FAR = 1e9


def arrival(time, slowness):
    """Godunov's upwind update for |grad time| = slowness, on cells of size 1."""
    a, b = min(time[-1, 0], time[1, 0]), min(time[0, -1], time[0, 1])
    cost = slowness[0, 0]
    if abs(a - b) >= cost:
        return min(time[0, 0], min(a, b) + cost)
    return min(time[0, 0], (a + b + math.sqrt(2 * cost**2 - (a - b) ** 2)) / 2)


SWEEPS = [
    jaxstencil.sweep(arrival, reverse=reverse, boundary="constant", cval=FAR)
    for reverse in itertools.product([False, True], repeat=2)
]


def travel_times(slowness, source, rounds=2):
    """Each sweep follows the rays that head for one corner. Rays that bend need more rounds."""

    def each_way(time):
        for sweep in SWEEPS:
            time = sweep(time, slowness)
        return time

    return jaxstencil.iterate(each_way, jnp.full_like(slowness, FAR).at[*source].set(0), rounds)


def main(path="travel_times.png", size=96, descents=60):
    """Returns the misfit before and after."""
    rows, columns = np.mgrid[:size, :size] / size
    blob = lambda row, column: np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 0.015)
    true = (1 + 0.4 * blob(0.35, 0.35) - 0.3 * blob(0.65, 0.65)).astype(np.float32)
    side = np.linspace(0, size - 1, 4, endpoint=False).astype(int)
    far, last = size - 1 - side, np.full_like(side, size - 1)
    stations = np.hstack([[0 * side, side], [side, last], [last, far], [far, 0 * side]]).T
    is_edge = np.pad(np.zeros((size - 2, size - 2), bool), 1, constant_values=True)

    def heard(slowness):
        return jax.vmap(lambda source: travel_times(slowness, source)[is_edge])(stations)

    observed = jax.jit(heard)(true)

    def model(rough):
        return 1 + jaxstencil.ndimage.gaussian_filter(rough, size / 32)

    @jax.jit
    def descend(rough, velocity):
        misfit = lambda rough: jnp.mean((heard(model(rough)) - observed) ** 2)
        value, gradient = jax.value_and_grad(misfit)(rough)
        velocity = 0.8 * velocity - 0.4 * gradient
        return rough + velocity, velocity, value

    rough, velocity, misfits = jnp.zeros_like(true), jnp.zeros_like(true), []
    for _ in range(descents):
        rough, velocity, misfit = descend(rough, velocity)
        misfits.append(float(misfit))

    source, receiver = (size // 8, size // 8), (size - 1, 3 * size // 4)
    ray = jax.grad(lambda slowness: travel_times(slowness, source)[receiver])(true)
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    panels, scale = figure.subplots(1, 3), {"cmap": "RdBu_r", "vmin": 0.6, "vmax": 1.4}
    panels[0].imshow(true, **scale)
    panels[0].contour(travel_times(true, source), 16, colors="black", linewidths=0.6)
    panels[1].imshow(ray, "magma", vmax=0.3)
    panels[2].imshow(model(rough), **scale)
    titles = "slowness, and wavefronts", "the gradient of one time", "slowness from edge times"
    for panel, title in zip(panels, titles):
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=72)
    print(f"misfit {misfits[0]:.3g} before, and {misfits[-1]:.3g} after")
    return misfits[0], misfits[-1]


if __name__ == "__main__":
    main(*sys.argv[1:2])
