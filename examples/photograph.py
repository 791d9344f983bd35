"""Denoises a photograph, finds its edges, and learns a filter by gradient descent.

Needs scikit-image, optax and matplotlib. Run as `python examples/photograph.py [PICTURE.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from skimage import data

from jaxstencil import stencil

NOISE = 0.08
NEARNESS = np.exp(-(np.hypot(*np.ogrid[-2:3, -2:3]) ** 2) / 8).astype(np.float32)


@stencil(boundary="reflect", axes=(0, 1))
def bilateral(a, *, nearness, contrast):
    """A mean of the neighbours, in which those unlike the cell count for little."""
    block = a[-2:3, -2:3]
    weights = nearness * jnp.exp(-jnp.square((block - a[0, 0]) / contrast))
    return (weights * block).sum() / weights.sum()


@stencil(boundary="edge")
def sobel(a):
    down = a[1, -1:2] - a[-1, -1:2]
    across = a[-1:2, 1] - a[-1:2, -1]
    smoothing = jnp.array([1.0, 2.0, 1.0]) / 8
    return jnp.hypot(down @ smoothing, across @ smoothing)


def filtered(logarithms, image):
    return bilateral(image, **jax.tree.map(jnp.exp, logarithms))


def learn(noisy, clean, steps):
    """Fits the bilateral filter's 26 numbers, as logarithms so that they stay positive."""
    optimizer = optax.adam(0.1)

    @jax.jit
    def improve(logarithms, moments):
        loss = lambda logarithms: jnp.square(filtered(logarithms, noisy) - clean).mean()
        updates, moments = optimizer.update(jax.grad(loss)(logarithms), moments)
        return optax.apply_updates(logarithms, updates), moments

    logarithms = {"nearness": np.log(NEARNESS), "contrast": np.log(np.float32(1.5 * NOISE))}
    moments = optimizer.init(logarithms)
    for _ in range(steps):
        logarithms, moments = improve(logarithms, moments)
    return logarithms


def with_noise(image, seed):
    return image + np.random.default_rng(seed).normal(0, NOISE, image.shape).astype(np.float32)


def decibels(image, clean):
    """Peak signal to noise ratio."""
    return -10 * np.log10(np.mean(np.square(np.asarray(image) - clean)))


def main(path="photograph.png", size=256, steps=100):
    """Returns the quality of each picture. The filter learns from another photograph."""
    clean = data.astronaut()[:size, 100 : 100 + size] / np.float32(255)
    noisy = with_noise(clean, 0)
    teacher = data.camera()[80 : 80 + size, 150 : 150 + size] / np.float32(255)
    logarithms = learn(with_noise(teacher, 1), teacher, steps)
    pictures = {
        "noisy": noisy,
        "bilateral filter": bilateral(noisy, nearness=NEARNESS, contrast=1.5 * NOISE),
        "learned filter": filtered(logarithms, noisy),
    }
    quality = {name: decibels(image, clean) for name, image in pictures.items()}
    edges = jax.vmap(sobel, in_axes=2)(pictures["learned filter"]).max(axis=0)

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    *panels, last = figure.subplots(1, 4)
    for panel, (name, image) in zip(panels, pictures.items()):
        panel.imshow(np.clip(image, 0, 1))
        panel.set(title=f"{name}: {quality[name]:.1f} dB", xticks=[], yticks=[])
    last.imshow(edges, cmap="gray_r", vmax=0.2)
    last.set(title="its edges", xticks=[], yticks=[])
    figure.savefig(path, dpi=90, bbox_inches="tight")
    return quality


if __name__ == "__main__":
    for name, value in main(*sys.argv[1:2]).items():
        print(f"{name}: {value:.1f} dB")
