"""The Gray-Scott reaction on a torus. Run with `python examples/gray_scott.py [picture.png]`."""

import functools
import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxstencil

# Feed and kill rates.
PATTERNS = {"spots": (0.035, 0.065), "coral": (0.055, 0.062), "maze": (0.029, 0.057)}


@jaxstencil.stencil(boundary="wrap")
def laplacian(a):
    return a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4 * a[0, 0]


def react(feed, kill, state):
    u, v = state
    reaction = u * v * v
    return (
        u + 0.16 * laplacian(u) - reaction + feed * (1 - u),
        v + 0.08 * laplacian(v) + reaction - (feed + kill) * v,
    )


def seeded(size):
    rng = np.random.default_rng(0)
    drops = np.kron(rng.random((size // 8, size // 8)) < 0.04, np.ones((8, 8), np.float32))
    return 1 - 0.5 * drops, 0.25 * drops + 0.02 * rng.random((size, size), np.float32)


def main(path="gray_scott.png", size=192, steps=12_000):
    """Returns the second chemical, for each pattern. One batched loop grows them all."""

    def grow(feed, kill):
        step = functools.partial(react, feed, kill)
        return jaxstencil.iterate(step, seeded(size), steps, progress=True)[1]

    grown = jax.vmap(grow)(*np.array(list(PATTERNS.values()), np.float32).T)
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    for panel, name, v in zip(figure.subplots(1, len(PATTERNS)), PATTERNS, grown):
        panel.imshow(v, "magma")
        panel.set(title=name, xticks=[], yticks=[])
    figure.savefig(path, dpi=72)
    return grown


if __name__ == "__main__":
    main(*sys.argv[1:2])
