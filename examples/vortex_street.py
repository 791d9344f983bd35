"""A cylinder sheds vortices. Run with `python examples/vortex_street.py [picture.png]`.

It is a lattice Boltzmann solver in ordinary JAX, with one decorator.
"""

import sys

import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure

import jaxstencil

MOVES = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)])
WEIGHTS = np.float32([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])
SPEED, REYNOLDS = 0.08, 120


def moments(f):
    density = f.sum(-1, keepdims=True)
    return density, f @ np.float32(MOVES) / density


def balanced(density, velocity):
    along = 3 * velocity @ np.float32(MOVES).T
    return (
        density * WEIGHTS * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(-1, keepdims=True))
    )


@jaxstencil.fuse
def simulate(solid, probe, diameter, steps):
    """The last velocity, and its part across the stream at `probe`, at each step."""
    inflow = balanced(1.0, jnp.array([SPEED, 0.0]))
    rate = 1 / (3 * SPEED * diameter / REYNOLDS + 0.5)

    def step(f, _):
        f = f.at[0].set(inflow).at[-1].set(f[-2])
        density, velocity = moments(f)
        f = jnp.where(
            solid[..., None], f[..., OPPOSITE], f + rate * (balanced(density, velocity) - f)
        )
        f = jnp.stack([jnp.roll(f[..., k], move, (0, 1)) for k, move in enumerate(MOVES)], -1)
        return f, velocity[*probe, 1]

    # A start that is slightly askew sets the shedding off.
    start = jnp.broadcast_to(balanced(1.0, jnp.array([SPEED, 0.01])), (*solid.shape, 9))
    f, across = lax.scan(step, start, length=steps)
    return moments(f)[1], across


def main(path="vortex_street.png", diameter=24, steps=20_000):
    """Returns the Strouhal number, which is the frequency of shedding in units of the cylinder."""
    x, y = np.ogrid[: 24 * diameter, : 8 * diameter]
    solid = np.hypot(x - 5 * diameter, y - 4 * diameter) < diameter / 2
    velocity, across = simulate(solid, (8 * diameter, 4 * diameter), diameter, steps)
    spin = np.gradient(velocity[..., 1], axis=0) - np.gradient(velocity[..., 0], axis=1)
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes, limit = figure.subplots(), 3 * SPEED / diameter
    axes.set(facecolor="k", xticks=[], yticks=[])
    axes.imshow(np.ma.array(spin, mask=solid).T, "RdBu", vmin=-limit, vmax=limit, origin="lower")
    figure.savefig(path, dpi=80)
    late = np.asarray(across[steps // 2 :])
    spectrum = np.abs(np.fft.rfft(late - late.mean(), 16 * steps))
    return spectrum.argmax() / (16 * steps) * diameter / SPEED


if __name__ == "__main__":
    print(f"The Strouhal number is {main(*sys.argv[1:2]):.3f}.")
