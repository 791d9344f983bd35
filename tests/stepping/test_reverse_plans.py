"""What reverse mode keeps, and that every plan gives the gradient of `lax.scan`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
from jaxstencil.lowering.llvm import host
from jaxstencil.primitives.steps import blocks
from tests.programs.compiled import assert_close
from tests.reference import noise

SPEED = 0.2 * noise(12, 21)
GRID = jax.ShapeDtypeStruct((1024, 1024), np.float32)


def laplacian(u, boundary):
    p = jnp.pad(u, 1, boundary)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def survey(scan, boundary, speed, wavelet, damping=0.99):
    def step(state, push):
        u, previous, time = state
        following = damping * (2 * u - previous + speed * laplacian(u, boundary))
        following = following.at[3, 4].add(push * jnp.cos(time))
        return (following, u, time + 0.1), following[1, jnp.array([0, 5, 9])]

    (u, *_), traces = scan(step, (speed, speed, jnp.zeros(())), wavelet)
    return jnp.sum((traces - 0.1) ** 2) + jnp.sum(u**2)


@pytest.fixture
def blocks_at_any_size(monkeypatch):
    monkeypatch.setattr(blocks, "_LEAST_UPDATES", 0)
    monkeypatch.setattr(blocks, "_LEAST_CELLS", 0)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(host, "cache_bytes", lambda level: 16 << 20)


@pytest.mark.parametrize(
    "boundary, steps, options, plan",
    [
        ("edge", 24, {"checkpoints": 9}, "3 blocks of 8 steps$"),
        ("wrap", 29, {"reverse": True, "checkpoints": 9}, "3 blocks of 8 steps$"),
        ("constant", 200, {"checkpoints": 10}, "blocks of 8 steps in a segment"),
    ],
)
def test_blocks_of_steps(boundary, steps, options, plan, blocks_at_any_size, x64):
    ours = functools.partial(jaxstencil.scan, backend="llvm", **options)
    plain = functools.partial(lax.scan, reverse=options.get("reverse", False))
    ours, plain = (jax.grad(functools.partial(survey, x, boundary), (0, 1)) for x in (ours, plain))
    point = np.float64(SPEED), noise(steps, dtype=float)
    assert re.search(plan, jaxstencil.explain(ours, *point), re.MULTILINE)
    assert_close(jax.jit(ours)(*point), jax.jit(plain)(*point), 1e-11)


def test_blocks_have_higher_derivatives(blocks_at_any_size):
    def curvature(scan):
        step = lambda u, _: (u + 0.1 * jnp.roll(u, 1) * jnp.roll(u, -1), None)
        gradient = jax.grad(lambda u: jnp.sum(scan(step, u, length=8)[0] ** 2))
        return lambda u: jax.jvp(gradient, (u,), (u + 1,))

    ours = curvature(functools.partial(jaxstencil.scan, backend="llvm", checkpoints=16))
    u = 0.3 * noise(50)
    assert "blocks of 8" in jaxstencil.explain(ours, u)
    assert_close(jax.jit(ours)(u), jax.jit(curvature(lax.scan))(u))


def staggered(stiffness, state, _):
    *velocity, pressure = state
    velocity = [v + 0.1 * (jnp.roll(pressure, -1, k) - pressure) for k, v in enumerate(velocity)]
    swelling = sum(v - jnp.roll(v, 1, k) for k, v in enumerate(velocity))
    return (*velocity, pressure + stiffness * swelling), None


def pressure(stiffness, scan=jaxstencil.scan, steps=400):
    step = functools.partial(staggered, stiffness)
    return jnp.sum(scan(step, (stiffness,) * 3, length=steps)[0][2] ** 2)


@pytest.mark.parametrize("checkpoints", [2, 8, 99])
def test_one_field_that_is_not_in_the_state_is_all_that_is_kept(checkpoints, backend):
    scan = functools.partial(jaxstencil.scan, checkpoints=checkpoints, backend=backend)
    ours, plain = (
        jax.grad(functools.partial(pressure, scan=x, steps=30)) for x in (scan, lax.scan)
    )
    assert "it keeps float32[12, 21] for each of" in jaxstencil.explain(ours, SPEED)
    assert_close(jax.jit(ours)(SPEED), jax.jit(plain)(SPEED))


@pytest.mark.parametrize("checkpoints, states", [(None, 40), (10, 10)])
def test_explain_gives_the_memory_which_is_within_the_bound(checkpoints, states):
    scan = functools.partial(jaxstencil.scan, checkpoints=checkpoints)
    text = jaxstencil.explain(jax.grad(functools.partial(pressure, scan=scan)), GRID)
    mebibytes = float(re.search(r"temporary memory: ([\d.]+) MiB", text)[1])
    assert 12 * states / 2 < mebibytes <= 12 * (states + 8)
    assert "passed over" not in text


def test_a_linear_step_keeps_no_states():
    run = lambda u: jaxstencil.iterate(lambda u: u + 0.1 * laplacian(u, "edge"), u, 99).sum()
    assert "the adjoint: it keeps no states" in jaxstencil.explain(jax.grad(run), GRID)
