"""Grid programs as they are written in ordinary JAX. Each gives a function and its arguments.

At `scale=1` each has about 4M values. The tests run them at a smaller scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.signal import convolve2d


def field(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).random(shape, np.float32))


def repeated(step, steps):
    return lambda state, *fixed: lax.fori_loop(0, steps, lambda _, s: step(s, *fixed), state)


def heat(scale=1):
    def step(u):
        around = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        return u + 0.2 * (around - 4 * u)

    return repeated(step, 50), [field(2048 // scale, 2048 // scale)]


def jacobi(scale=1):
    def step(u):
        mean = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u = u.at[1:-1, 1:-1].set(mean)
        return u.at[:, -1].set(u[:, -2]).at[0].set(1.0)

    return repeated(step, 50), [field(2048 // scale, 2048 // scale)]


def yee(scale=1):
    def step(state):
        ez, hx, hy = state
        hx = hx - 0.5 * jnp.diff(ez, axis=1)
        hy = hy + 0.5 * jnp.diff(ez, axis=0)
        curl = jnp.diff(hy[:, 1:-1], axis=0) - jnp.diff(hx[1:-1], axis=1)
        return ez.at[1:-1, 1:-1].add(0.5 * curl), hx, hy

    n = 1152 // scale
    return repeated(step, 50), [(field(n, n), field(n, n - 1, seed=1), field(n - 1, n, seed=2))]


VELOCITIES = np.array(
    [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
)
WEIGHTS = np.float32([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


def _channel(scale):
    nx, ny = 1024 // scale, 448 // scale
    x, y = np.ogrid[:nx, :ny]
    return WEIGHTS * (1 + 0.05 * field(nx, ny, 9)), np.hypot(x - nx / 4, y - ny / 2) < ny / 8


def boltzmann_last(scale=1):
    def step(f, solid):
        f = f.at[-1].set(f[-2])
        density = f.sum(-1)
        velocity = f @ VELOCITIES.astype(np.float32) / density[..., None]
        along = 3 * jnp.einsum("xyd,qd->xyq", velocity, VELOCITIES.astype(np.float32))
        energy = 1.5 * jnp.sum(velocity**2, -1, keepdims=True)
        balance = density[..., None] * WEIGHTS * (1 + along + 0.5 * along**2 - energy)
        f = jnp.where(solid[..., None], f[..., OPPOSITE], f - 1.2 * (f - balance))
        return jnp.stack([jnp.roll(f[..., q], c, (0, 1)) for q, c in enumerate(VELOCITIES)], -1)

    f, solid = _channel(scale)
    return repeated(step, 20), [f, jnp.asarray(solid)]


def boltzmann_first(scale=1):
    velocities, weights = jnp.asarray(VELOCITIES), jnp.asarray(WEIGHTS)[:, None, None]

    def step(f, solid):
        f = f.at[:, -1].set(f[:, -2])
        density = f.sum(0)
        velocity = jnp.einsum("qd,qxy->dxy", velocities, f) / density
        along = 3 * jnp.einsum("qd,dxy->qxy", velocities, velocity)
        energy = 1.5 * (velocity[0] ** 2 + velocity[1] ** 2)
        balance = density * weights * (1 + along + 0.5 * along**2 - energy)
        f = jnp.where(solid, f[OPPOSITE], f - 1.2 * (f - balance))
        return jnp.stack([jnp.roll(f[q], c, (0, 1)) for q, c in enumerate(VELOCITIES)])

    f, solid = _channel(scale)
    return repeated(step, 20), [jnp.moveaxis(f, -1, 0), jnp.asarray(solid)]


def two_species(scale=1):
    def step(z):
        p = jnp.pad(z, ((0, 0), (1, 1), (1, 1)), "edge")
        spread = p[:, :-2, 1:-1] + p[:, 2:, 1:-1] + p[:, 1:-1, :-2] + p[:, 1:-1, 2:] - 4 * z
        u, v = z
        change = jnp.stack([0.035 * (1 - u) - u * v * v, u * v * v - 0.1 * v])
        return z + jnp.array([0.16, 0.08])[:, None, None] * spread + change

    return repeated(step, 50), [0.25 + 0.25 * field(2, 1448 // scale, 1448 // scale)]


def total_variation(scale=1):
    """The smoothed norm of a volume, and its gradient, as an optimiser asks for them."""

    def norm(u):
        slopes = [jnp.diff(u, axis=a, append=lax.index_in_dim(u, -1, a)) for a in range(3)]
        return jnp.sum(jnp.sqrt(sum(slope**2 for slope in slopes) + 1e-6))

    return jax.value_and_grad(norm), [field(*[160 // scale] * 3)]


def chambolle(scale=1):
    """Denoises a volume by projection."""

    def forward(u, axis):
        return jnp.diff(u, axis=axis, append=lax.index_in_dim(u, -1, axis))

    def denoise(noisy):
        def cleaned(p):
            return noisy - 0.1 * sum(jnp.diff(p[a], axis=a, prepend=0.0) for a in range(3))

        def step(p):
            u = cleaned(p)
            slope = jnp.stack([forward(u, a) for a in range(3)])
            return (p - 1.5 * slope) / (1 + 1.5 * jnp.sqrt(jnp.sum(slope**2, 0)))

        return cleaned(repeated(step, 20)(jnp.zeros((3, *noisy.shape))))

    return denoise, [field(*[160 // scale] * 3)]


def harris(scale=1):
    def corners(image):
        dy, dx = jnp.gradient(image)
        window = jnp.outer(*[jnp.array([1.0, 2.0, 1.0]) / 4] * 2)
        xx, xy, yy = (convolve2d(p, window, mode="same") for p in (dx * dx, dx * dy, dy * dy))
        return xx * yy - xy**2 - 0.05 * (xx + yy) ** 2

    return corners, [field(2048 // scale, 2048 // scale)]


def conjugate_gradients(scale=1):
    def product(p):
        q = jnp.pad(p, 1)
        return 4.5 * p - q[:-2, 1:-1] - q[2:, 1:-1] - q[1:-1, :-2] - q[1:-1, 2:]

    def step(state):
        x, r, p, norm = state
        q = product(p)
        alpha = norm / jnp.sum(p * q)
        x, r = x + alpha * p, r - alpha * q
        following = jnp.sum(r * r)
        return x, r, r + following / norm * p, following

    solve = lambda b: repeated(step, 10)((jnp.zeros_like(b), b, b, jnp.sum(b * b)))[0]
    return solve, [field(2048 // scale, 2048 // scale)]


def multigrid(scale=1):
    def around(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]

    def smooth(u, f):
        for _ in range(2):
            u = u.at[1:-1, 1:-1].add(0.2 * (around(u) + f[1:-1, 1:-1]) - 0.8 * u[1:-1, 1:-1])
        return u

    def cycle(u, f):
        u = smooth(u, f)
        if len(u) > 17:
            r = jnp.pad(f[1:-1, 1:-1] + around(u) - 4 * u[1:-1, 1:-1], 1)
            coarse = jnp.pad((0.5 * around(r) + 2 * r[1:-1, 1:-1])[1::2, 1::2], 1)
            e = cycle(jnp.zeros_like(coarse), coarse)
            fine = jnp.zeros_like(u).at[::2, ::2].set(e)
            fine = fine.at[1::2, ::2].set(0.5 * (e[1:] + e[:-1]))
            u += fine.at[:, 1::2].set(0.5 * (fine[:, :-1:2] + fine[:, 2::2]))
        return smooth(u, f)

    n = 2048 // scale + 1
    return cycle, [field(n, n), 0.01 * field(n, n, seed=1)]


PROGRAMS = {
    "heat by `roll`, 2048², 50 steps": heat,
    "Jacobi by slices, with a wall copied from the field, 2048², 50 steps": jacobi,
    "a Yee grid with three shapes, by `diff`, 1152², 50 steps": yee,
    "D2Q9 on (1024, 448, 9), with an obstacle and an outlet, 20 steps": boltzmann_last,
    "the same on (9, 1024, 448)": boltzmann_first,
    "two species as (2, 1448, 1448), by `pad`, 50 steps": two_species,
    "total variation and its gradient, 160³": total_variation,
    "denoising by total variation, 160³, 20 steps": chambolle,
    "Harris corners by `gradient` and `convolve2d`, 2048²": harris,
    "conjugate gradients, 2048², 10 steps": conjugate_gradients,
    "a multigrid V-cycle, 2049²": multigrid,
}
