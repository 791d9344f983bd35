"""Sound on a staggered grid, passing through a slow lens, in a periodic box.

Velocities live half a cell after pressures, and are half a step out of time with them. The scheme
conserves an energy exactly. Run with `python examples/staggered_wave.py [picture.png]`.
"""

import sys

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxstencil

COURANT = 0.5


@jaxstencil.stencil(boundary="wrap")
def gradient(p):
    return p[1, 0] - p[0, 0], p[0, 1] - p[0, 0]


@jaxstencil.stencil(boundary="wrap")
def divergence(vx, vy):
    return vx[0, 0] - vx[-1, 0] + vy[0, 0] - vy[0, -1]


def main(path="staggered_wave.png", size=384):
    """Returns the energy at each step."""
    x, y = np.ogrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    lens = np.hypot(x - 0.5, y - 0.55) < 0.15
    stiffness = np.where(lens, 0.4, 1).astype(np.float32)
    pressure = np.exp(-((x - 0.5) ** 2 + (y - 0.25) ** 2) / 0.015**2).astype(np.float32)

    def step(state, _):
        p, vx, vy = state
        dx, dy = gradient(p)
        new_vx, new_vy = vx - COURANT * dx, vy - COURANT * dy
        energy = jnp.sum(p * p / stiffness + vx * new_vx + vy * new_vy)
        return (p - COURANT * stiffness * divergence(new_vx, new_vy), new_vx, new_vy), energy

    state, energies = (pressure, 0 * pressure, 0 * pressure), []
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    for panel in figure.subplots(1, 3):
        state, energy = jaxstencil.scan(step, state, length=size * 3 // 8)
        energies.extend(np.asarray(energy))
        panel.imshow(state[0], "RdBu_r", vmin=-0.08, vmax=0.08)
        panel.contour(lens, [0.5], colors="gray", linewidths=0.7)
        panel.set(title=f"step {len(energies)}", xticks=[], yticks=[])
    figure.savefig(path, dpi=72)
    return np.array(energies)


if __name__ == "__main__":
    energies = main(*sys.argv[1:2])
    print(f"the energy varied by {np.ptp(energies) / energies[0]:.1e} of itself")
