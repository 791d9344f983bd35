"""Soft dynamic time warping, whose gradient aligns two series and averages many.

Run with `python examples/time_warping.py [picture.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxstencil


@jaxstencil.sweep(boundary="constant", cval=1e30)
def accumulate(total, softness):
    """A cell begins as the cost of matching two samples, and ends as that of all paths to it."""
    if total.position == (0, 0):
        return total[0, 0]
    before = jnp.array([total[-1, -1], total[-1, 0], total[0, -1]])
    return total[0, 0] - softness * jax.nn.logsumexp(-before / softness)


def distance(x, y, softness=0.05):
    return accumulate((x[:, None] - y) ** 2, softness)[-1, -1]


def alignment(x, y, softness=0.05):
    """How likely each pair of samples is to be matched."""
    return jax.grad(lambda cost: accumulate(cost, softness)[-1, -1])((x[:, None] - y) ** 2)


def beats(count, length):
    """One shape, played at uneven speeds."""
    rng, clock = np.random.default_rng(0), np.linspace(0, 1, length)
    times = clock + rng.uniform(-0.2, 0.2, (count, 1)) * np.sin(np.pi * clock)
    bump = lambda centre: np.exp(-(((times - centre) / 0.04) ** 2))
    noise = 0.02 * rng.standard_normal(times.shape)
    return (bump(0.35) - 0.6 * bump(0.6) + noise).astype(np.float32)


def main(path="time_warping.png", count=12, length=128, descents=150):
    """Returns the plain mean of the series, and their mean under warping."""
    series = beats(count, length)
    spread = lambda mean: jax.vmap(distance, (None, 0))(mean, series).mean()
    descend = lambda _, mean: mean - 0.05 * jax.grad(spread)(mean)
    mean = jax.lax.fori_loop(0, descents, descend, series.mean(0))

    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 2])
    left.imshow(alignment(series[0], series[2]), "magma")
    left.set(title="the alignment of two", xticks=[], yticks=[])
    right.plot(series.T, color="0.85", linewidth=0.7)
    right.plot(series.mean(0), label="their plain mean")
    right.plot(mean, label="their mean under warping")
    right.set(xticks=[], yticks=[])
    right.legend(frameon=False)
    figure.savefig(path, dpi=72)
    return series.mean(0), mean


if __name__ == "__main__":
    main(*sys.argv[1:2])
