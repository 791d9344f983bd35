"""Recovers a velocity anomaly from waves that cross it, by gradient descent through the solver.

The equation is `u_tt / c**2 + damping * u_t = laplacian(u) + source`, at fourth order in space,
with a layer round the edge that absorbs. Lengths are in cells and times in steps.
Run with `python examples/seismic_inversion.py [picture.png]`.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxstencil

BACKGROUND, PERIOD = 0.4, 30


@jaxstencil.stencil(boundary="constant")
def laplacian(u):
    near = u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1]
    far = u[-2, 0] + u[2, 0] + u[0, -2] + u[0, 2]
    return 4 / 3 * near - far / 12 - 5 * u[0, 0]


@dataclasses.dataclass
class Survey:
    """Sources and receivers stand on a circle, inside an absorbing layer that is `layer` thick."""

    size: int
    layer: int

    def ring(self, count):
        angles, radius = np.arange(count) * 2 * np.pi / count, self.size / 2 - self.layer - 2
        offsets = radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return np.round(self.size / 2 + offsets).astype(np.int32)

    @property
    def receivers(self):
        return self.ring(48)

    @property
    def wavelet(self):
        time = np.arange(round((self.size - self.layer) / BACKGROUND) + PERIOD, dtype=np.float32)
        phase = (np.pi * (time / PERIOD - 1)) ** 2
        return (1 - 2 * phase) * np.exp(-phase)

    @property
    def damping(self):
        cells = np.arange(self.size, dtype=np.float32)
        depth = np.maximum(self.layer - np.minimum(cells, cells[::-1]), 0) / self.layer
        return 30 / self.layer * (depth[:, None] ** 2 + depth**2)

    def record(self, speed, source):
        """What each receiver hears at each step."""
        loss = self.damping * speed**2 / 2
        now, before, push = 2 / (1 + loss), (1 - loss) / (1 + loss), speed**2 / (1 + loss)
        source, receivers = tuple(source), tuple(self.receivers.T)

        def step(state, amplitude):
            u, previous = state
            following = now * u - before * previous + push * laplacian(u)
            return (following.at[source].add(push[source] * amplitude), u), u[receivers]

        return jaxstencil.scan(step, (jnp.zeros_like(speed),) * 2, self.wavelet)[1]

    def true_speed(self):
        x, y = np.ogrid[: self.size, : self.size]
        distance = np.hypot(x - 0.45 * self.size, y - 0.55 * self.size)
        return jnp.asarray(BACKGROUND * (1 + 0.1 * (distance < 0.12 * self.size)), jnp.float32)


def main(path="seismic_inversion.png", size=120, shots=8, iterations=25):
    """Returns the error in the speed, as a share of the error at the start."""
    survey = Survey(size, layer=size // 6)
    record_all = lambda speed: jax.vmap(survey.record, (None, 0))(speed, survey.ring(shots))
    truth = survey.true_speed()
    observed = record_all(truth)
    misfit = lambda change: jnp.sum((record_all(BACKGROUND + change) - observed) ** 2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.004, b1=0.7, eps=3e-3))

    @jax.jit
    def improve(change, moments):
        updates, moments = optimizer.update(jax.grad(misfit)(change), moments)
        return optax.apply_updates(change, updates), moments

    change = jnp.zeros_like(truth)
    moments = optimizer.init(change)
    for _ in range(iterations):
        change, moments = improve(change, moments)

    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    *maps, traces = figure.subplots(1, 3)
    for panel, title, speed in zip(maps, ["true speed", "recovered"], [truth, BACKGROUND + change]):
        panel.imshow(speed, vmin=0.98 * BACKGROUND, vmax=1.12 * BACKGROUND)
        panel.set(title=title, xticks=[], yticks=[])
    maps[0].plot(*survey.receivers.T[::-1], "w.", *survey.ring(shots).T[::-1], "r*", markersize=4)
    traces.imshow(observed[0], "gray", aspect="auto", vmin=-0.05, vmax=0.05)
    traces.set(title="one shot", xlabel="receiver", ylabel="step")
    figure.savefig(path, dpi=72)
    return float(jnp.linalg.norm(BACKGROUND + change - truth) / jnp.linalg.norm(BACKGROUND - truth))


if __name__ == "__main__":
    print(f"{main(*sys.argv[1:2]):.0%} of the error in the speed is left")
