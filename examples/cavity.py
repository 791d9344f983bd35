"""Flow in a box whose lid slides. Run with `python examples/cavity.py [picture.png]`.

It is ordinary JAX, with one decorator. The unknowns are the vorticity and the stream function, and
multigrid gives the second from the first.
"""

import sys

import jax.numpy as jnp
import numpy as np
from jax import lax
from matplotlib.figure import Figure

import jaxstencil


def laplacian(u):
    """At the inner points, in units of the spacing."""
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def smoothed(u, f, times):
    relax = lambda _, u: u.at[1:-1, 1:-1].add(0.2 * (laplacian(u) + f[1:-1, 1:-1]))
    return relax(0, relax(0, u)) if times == 2 else lax.fori_loop(0, times, relax, u)


def restricted(r):
    rows = r[1:-2:2] + 2 * r[2:-1:2] + r[3::2]
    return jnp.pad(rows[:, 1:-2:2] + 2 * rows[:, 2:-1:2] + rows[:, 3::2], 1) / 4


def prolonged(e):
    fine = jnp.zeros((2 * len(e) - 1,) * 2).at[::2, ::2].set(e)
    fine = fine.at[1::2, ::2].set((e[1:] + e[:-1]) / 2)
    return fine.at[:, 1::2].set((fine[:, :-1:2] + fine[:, 2::2]) / 2)


def v_cycle(u, f):
    """Brings `u` nearer to the solution of `laplacian(u) = -f` that is zero on the walls."""
    if len(u) <= 9:
        return smoothed(u, f, 40)
    u = smoothed(u, f, 2)
    coarse = restricted(jnp.pad(laplacian(u) + f[1:-1, 1:-1], 1))
    return smoothed(u + prolonged(v_cycle(jnp.zeros_like(coarse), coarse)), f, 2)


@jaxstencil.fuse
def flow(reynolds, cells, steps):
    """The stream function, with x along the first axis, after `steps` from rest."""
    h = 1 / cells

    def step(_, state):
        psi, w = state
        psi = v_cycle(psi, h * h * w)
        w = w.at[0].set(-2 * psi[1] / h**2).at[-1].set(-2 * psi[-2] / h**2)
        w = w.at[:, 0].set(-2 * psi[:, 1] / h**2).at[:, -1].set(-2 * (psi[:, -2] + h) / h**2)
        (psi_x, psi_y), (w_x, w_y) = jnp.gradient(psi, h), jnp.gradient(w, h)
        change = laplacian(w) / (reynolds * h * h) + (psi_x * w_y - psi_y * w_x)[1:-1, 1:-1]
        dt = jnp.minimum(0.2 * reynolds * h * h, 2 / reynolds)
        return psi, w.at[1:-1, 1:-1].add(dt * change)

    rest = jnp.zeros((cells + 1, cells + 1))
    return lax.fori_loop(0, steps, step, (rest, rest))[0]


def main(path="cavity.png", reynolds=1000.0, cells=128, steps=25_000):
    """Returns the stream function."""
    psi = np.asarray(flow(reynolds, cells, steps))
    figure = Figure(figsize=(3.6, 3.6), layout="constrained")
    axes, places = figure.subplots(), np.linspace(0, 1, cells + 1)
    axes.imshow(
        np.hypot(*np.gradient(psi.T, 1 / cells)), "Blues", origin="lower", extent=(0, 1, 0, 1)
    )
    levels = [*np.linspace(psi.min(), 0, 10)[:-1], -1e-3, 1e-5, 1e-4, 5e-4, 1e-3]
    axes.contour(places, places, psi.T, levels, colors="k", linewidths=0.6, linestyles="solid")
    axes.set(title=f"Re = {reynolds:g}", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)
    return psi


if __name__ == "__main__":
    print(f"The stream function's least value is {main(*sys.argv[1:2]).min():.4f}.")
