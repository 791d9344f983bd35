"""Heat in a channel with a different rule on each wall, against the closed form.

The left wall is held at a cosine profile and the right at zero. The bottom is insulated, and heat
flows in through the top. Run with `python examples/heated_channel.py [picture.png]`.
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxstencil
from jaxstencil import Dirichlet, Neumann

LENGTH, TIME = 2.0, 0.2
K = np.pi / (2 * LENGTH)


def exact(x, y, time):
    """A steady part that meets the walls, and a mode that decays."""
    steady = np.cos(K * x) * np.cosh(K * y)
    mode = np.sin(2 * K * x) * np.cos(np.pi * y)
    return steady + mode * np.exp(-(4 * K**2 + np.pi**2) * time)


def solve(cells):
    """The temperature at `TIME` on `cells` cells across the channel, and its greatest error."""
    h = 1 / cells
    x, y = (np.arange(round(LENGTH * cells)) + 0.5) * h, (np.arange(cells) + 0.5) * h
    steps = round(TIME / (0.2 * h**2))
    rate = TIME / steps / h**2
    walls = [
        (Dirichlet(np.cosh(K * y)), Dirichlet(0.0)),
        ("symmetric", Neumann(h * K * np.cos(K * x) * np.sinh(K))),
    ]

    @jaxstencil.stencil(boundary=walls)
    def diffuse(u):
        return u[0, 0] + rate * (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1] - 4 * u[0, 0])

    u = jaxstencil.iterate(diffuse, exact(x[:, None], y, 0), steps)
    return np.asarray(u), np.abs(np.asarray(u) - exact(x[:, None], y, TIME)).max()


def main(path="heated_channel.png", sizes=(8, 16, 32, 64, 128)):
    """Returns the order of convergence between each size and the next."""
    with jax.enable_x64():
        fields, errors = zip(*map(solve, sizes))
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1.2])
    figure.colorbar(left.imshow(fields[-1].T, "inferno", origin="lower", extent=(0, LENGTH, 0, 1)))
    left.set(title=f"temperature at t = {TIME}")
    right.loglog(sizes, errors, "o", label="greatest error")
    right.loglog(sizes, errors[0] * (sizes[0] / np.array(sizes)) ** 2, label="second order")
    right.set(xlabel="cells across")
    right.legend()
    figure.savefig(path, dpi=80)
    return -np.diff(np.log(errors)) / np.diff(np.log(sizes))


if __name__ == "__main__":
    print("orders of convergence:", main(*sys.argv[1:2]).round(3))
