"""Gradients of loops. Run with `python -m benchmarks.gradients [job ...]`."""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstencil
from benchmarks import harness
from benchmarks import stepping_peers as peers
from benchmarks.stepping import EIGHTH_ORDER, field, framed, laplacian
from benchmarks.workloads import Shifted

PADDED = ["constant", "edge", "reflect", "symmetric", "wrap"]


def checkpointed_scan(step, state, xs=None, length=None):
    """Nested scans, of which the inner is run again, so about `2 * sqrt(length)` states live."""
    length = length or len(xs)
    outer = max(k for k in range(1, math.isqrt(length) + 1) if length % k == 0)
    inner = jax.checkpoint(lambda state, xs: lax.scan(step, state, xs, length // outer))
    state, ys = lax.scan(inner, state, jax.tree.map(lambda x: x.reshape(outer, -1), xs), outer)
    return state, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)


def compare(report, job, ours, plain, point, others=None):
    """`ours(scan, point)` and `plain(scan, point)` are the same loss."""
    point = jax.tree.map(jnp.asarray, point)
    compiled = lambda fun: functools.partial(jax.jit(fun).lower(point).compile(), point)
    ours = functools.partial(ours, jaxstencil.scan)
    contenders = {"jaxstencil": compiled(jax.grad(ours)), **(others or {})}
    # Whether it pays to recompute each step's own values too depends on the step.
    each_again = lambda step, *xs, **options: checkpointed_scan(
        jax.checkpoint(step), *xs, **options
    )
    scans = [
        compiled(jax.grad(functools.partial(plain, x))) for x in (checkpointed_scan, each_again)
    ]
    expected = contenders["jaxstencil"]()
    for run in (scans[0], *contenders.values()):
        harness.assert_agree(expected, run(), 1e-3)
    seconds = harness.race(contenders)
    # They take ten times as long, so each is timed once, between two races of the others.
    scanned = min(map(harness.timed, scans))
    seconds = {name: min(t, seconds[name]) for name, t in harness.race(contenders).items()}
    report.times(job, seconds | {"checkpointed scan": scanned})
    cost = harness.relative_times(
        {"forward": compiled(ours), "gradient": contenders["jaxstencil"]}, least_rounds=5
    )
    report.figure(f"{job}: cost", cost["gradient"], "forward runs")


def second_order(a, rank):
    units = np.eye(rank, dtype=int)
    return sum(a[tuple(k)] + a[tuple(-k)] for k in units) - 2 * rank * a[(0,) * rank]


def wave_loss(spread, start, steps, scan, velocity):
    courant = velocity**2
    step = lambda s, _: ((2 * s[0] - s[1] + courant * spread(s[0]), s[0]), None)
    return jnp.sum(scan(step, (start, start), length=steps)[0][0] ** 2)


def wave_losses(shape, steps, boundary):
    kernel = functools.partial(second_order, rank=len(shape))
    stencil = jaxstencil.stencil(lambda a: kernel(a), boundary=boundary)
    sliced = lambda u: kernel(Shifted(jnp.pad(u, 1, boundary)))
    loss = lambda spread, scan, v: wave_loss(
        spread, jnp.sin(40 * lax.stop_gradient(v)), steps, scan, v
    )
    return (
        functools.partial(loss, stencil),
        functools.partial(loss, sliced),
        0.3 + 0.2 * field(*shape),
    )


def large_wave(report):
    for boundary in PADDED:
        job = f"2-D wave, 1500², 144 steps, {boundary}"
        compare(report, job, *wave_losses((1500, 1500), 144, boundary))


def small_wave(report):
    compare(report, "2-D wave, 384², 576 steps", *wave_losses((384, 384), 576, "constant"))


def cube_wave(report):
    compare(report, "3-D wave, 128³, 64 steps", *wave_losses((128,) * 3, 64, "constant"))


def elastic_step(moduli, state, _):
    """Velocities and stresses on a staggered grid, in ordinary JAX."""

    def slope(u, axis, side):
        pads = [(1 - side, side) if k == axis else (0, 0) for k in range(3)]
        return jnp.diff(jnp.pad(u, pads), axis=axis)

    (lame, shear), (velocity, stress) = moduli, state
    velocity = [
        v + 0.3 * sum(slope(stress[min(i, j), max(i, j)], j, i == j) for j in range(3))
        for i, v in enumerate(velocity)
    ]
    rate = {(i, j): slope(velocity[i], j, i != j) for i in range(3) for j in range(3)}
    swelling = lame * (rate[0, 0] + rate[1, 1] + rate[2, 2])
    stress = {(i, j): s + shear * (rate[i, j] + rate[j, i]) for (i, j), s in stress.items()}
    stress |= {(i, i): stress[i, i] + swelling for i in range(3)}
    return (velocity, stress), None


def elastic_loss(scan, moduli, steps=64):
    start = jnp.sin(40 * lax.stop_gradient(moduli[0]))
    stress = {(i, j): start * (i == j) for i in range(3) for j in range(i, 3)}
    state = [jnp.zeros_like(start)] * 3, stress
    (velocity, _), _ = scan(functools.partial(elastic_step, moduli), state, length=steps)
    return sum(jnp.sum(v**2) for v in velocity)


def elasticity(report):
    moduli = [0.1 + 0.1 * field(96, 96, 96, seed=seed) for seed in (0, 1)]
    compare(report, "3-D elasticity, 96³, 64 steps", elastic_loss, elastic_loss, moduli)


def eighth_order(a):
    total = 2 * EIGHTH_ORDER[0] * a[0, 0]
    for k, weight in enumerate(EIGHTH_ORDER[1:], 1):
        total += weight * ((a[-k, 0] + a[k, 0]) + (a[0, -k] + a[0, k]))
    return total


def shot_losses(shape=(400, 1200), steps=1024):
    """One source, a line of receivers, and a sponge by three walls. Also gives those arrays."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    depth = np.maximum(np.maximum(40 - columns, columns - shape[1] + 41), rows - shape[0] + 41)
    damping = (1 - 0.1 * (np.maximum(depth, 0) / 40) ** 2).astype(np.float32)
    phase = (np.arange(steps, dtype=np.float32) - 60) / 16
    wavelet = (1 - 2 * phase**2) * np.exp(-(phase**2))
    source, receivers = (8, shape[1] // 2), (np.full(280, 6), np.arange(40, 1160, 4))

    def loss(spread, scan, courant):
        def step(state, push):
            u, previous = state
            following = damping * (2 * u + courant * spread(u) - damping * previous)
            following = following.at[source].add(push)
            return (following, u), following[receivers]

        return jnp.sum(scan(step, (jnp.zeros(shape),) * 2, wavelet)[1] ** 2) / 2

    stencil = jaxstencil.stencil(eighth_order, boundary="constant")
    sliced = lambda u: eighth_order(Shifted(jnp.pad(u, 4), 4))
    courant = (0.15 + 0.1 * rows / shape[0] + 0.01 * field(*shape)).astype(np.float32)
    survey = damping, wavelet, source, receivers
    return functools.partial(loss, stencil), functools.partial(loss, sliced), courant, survey


def seismic_shot(report):
    ours, plain, courant, survey = shot_losses()
    job = "a seismic shot, order 8, 400x1200, 1,024 steps"
    compare(report, job, ours, plain, courant, {"Devito": peers.devito_shot(courant, *survey)})


def nonlinear(a):
    """Diffusion with a bistable reaction."""
    return a[0, 0] + 0.2 * laplacian(a) + 0.01 * a[0, 0] * (1 - a[0, 0] * a[0, 0])


def reaction_loss(step, steps, scan, u):
    return jnp.sum(scan(lambda u, _: (step(u), None), u, length=steps)[0] ** 2)


def reaction(report):
    steps = (
        jaxstencil.stencil(nonlinear, boundary="keep"),
        lambda u: framed(nonlinear, u, pad_first=True),
    )
    losses = (functools.partial(reaction_loss, step, 196) for step in steps)
    compare(report, "nonlinear diffusion, 2048², 196 steps", *losses, field(2048, 2048))


def memory(report):
    u, step = jnp.zeros((2048, 2048)), jaxstencil.stencil(nonlinear, boundary="keep")
    scan = functools.partial(jaxstencil.scan, checkpoints=12)
    gradient = jax.grad(functools.partial(reaction_loss, step, 1000, scan))
    fields = harness.temporary_bytes(gradient, u) / u.nbytes
    report.figure("1,000 steps, checkpoints=12: temporary memory", fields, "fields")


JOBS = [large_wave, small_wave, cube_wave, elasticity, seismic_shot, reaction, memory]

if __name__ == "__main__":
    harness.main("gradients", JOBS, sys.argv[1:])
