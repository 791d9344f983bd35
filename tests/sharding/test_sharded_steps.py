"""Time stepping on many devices."""

import contextlib
import functools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import jaxstencil
from tests.reference import noise
from tests.sharding.meshes import (
    WAYS,
    assert_close,
    is_native,
    make_mesh,
    put,
    run_checked,
    sent,
    spread,
)
from tests.stepping.programs import Program, Sweep

BLUR = Sweep([((-1, 0), 0.2), ((1, 1), 0.3), ((0, -1), 0.1), ((0, 1), 0.35)], "keep", (0, 1))


@given(st.integers(0, 2**32), st.integers(1, 11))
@settings(max_examples=settings().max_examples // 4)
def test_any_program_gives_the_values_of_a_numpy_loop(seed, steps):
    rng = np.random.default_rng(seed)
    shape, mesh, spec = [
        ((96,), (4,), P("x")),
        ((7, 200), (8,), P(None, "x")),
        ((52, 36), (2, 2), P("y", "x")),
    ][seed % 3]
    program = Program.random(rng, shape=shape)
    step = jaxstencil.shard(program.step(rng.choice(["xla", "llvm"]).item()), make_mesh(mesh), spec)
    assert "per exchange" in jaxstencil.explain_steps(step, program.state)
    assert_close(jaxstencil.iterate(step, program.state, steps), program.in_numpy(steps))


@pytest.mark.parametrize("way", WAYS)
def test_a_traced_number_of_steps(way):
    mesh, u = make_mesh((4,), way), noise(32, 9)
    step = spread(BLUR.on("auto"), way, mesh, P("x"))
    got, hlo = run_checked(functools.partial(jaxstencil.iterate, step), put(u, mesh, P("x")), 13)
    assert is_native(hlo) == (way != "automatic")
    for _ in range(13):
        u = BLUR.in_numpy(u)
    assert_close(got, u)


def test_one_exchange_serves_many_steps_and_grows_with_the_surface():
    def halos(rows, columns):
        mesh = make_mesh((2,))
        step = jaxstencil.shard(BLUR.on("xla"), mesh, P("x"))
        u = jax.ShapeDtypeStruct((rows, columns), "f", sharding=jax.NamedSharding(mesh, P("x")))
        hlo = jax.jit(lambda u: jaxstencil.iterate(step, u, 20)).lower(u).compile().as_text()
        return sent(hlo, "collective-permute")

    assert halos(2048, 100) == halos(8192, 100) == [20 * 100] * 2
    assert halos(2048, 300) == [20 * 300] * 2


@pytest.mark.parametrize("way, checkpoints", [("shard", 3), ("explicit", 99), ("automatic", 99)])
def test_sources_receivers_and_sums_have_one_devices_gradients(way, checkpoints):
    mesh, rows, columns = make_mesh((2,), way), np.array([15, 16, 0]), np.array([3, 3, 8])

    def misfit(sweep, to_grid, to_all, speed, wavelet):
        def step(state, push):
            u = (speed * jnp.sin(sweep(state[0])) - 0.5 * state[1]).at[rows, columns]
            u = u.add(push, **to_grid)
            heard = u.at[rows + 17, columns].get(mode="fill", fill_value=2, **to_all)
            return (u, state[0]), (heard, jnp.sum(u * u))

        _, ys = jaxstencil.scan(step, (speed, 2 * speed), wavelet, checkpoints=checkpoints)
        return jnp.sum(ys[0] ** 2) + jnp.sum(ys[1]), ys

    both = lambda *options: jax.grad(functools.partial(misfit, *options), (0, 1), has_aux=True)
    hints = [{"out_sharding": spec} if way == "explicit" else {} for spec in (P("x"), P())]
    speed, wavelet = noise(32, 9), noise(7)
    with jax.set_mesh(mesh):
        ours = both(spread(BLUR.on("auto"), way, mesh, P("x")), *hints)
        got, _ = run_checked(ours, put(speed, mesh, P("x")), wavelet)
    assert_close(got, jax.jit(both(BLUR.on("xla"), {}, {}))(speed, wavelet))


@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize("progress", [False, True])
def test_a_gradient_on_explicit_axes_whether_or_not_the_mesh_is_set(is_set, progress):
    mesh, u = make_mesh((2, 2), "explicit"), noise(16, 12)
    drift = jaxstencil.stencil(lambda a: a[0, 1] + 0.1 * a[-1, 0] * a[0, 0], boundary="edge")

    def loss(scan, u):
        return scan(lambda u, _: (jnp.tanh(drift(u)), u), u, None, length=11)[1].sum()

    ours = functools.partial(jaxstencil.scan, checkpoints=3, progress=progress)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        got = jax.jit(jax.grad(functools.partial(loss, ours)))(put(u, mesh, P("x", "y")))
    assert_close(got, jax.grad(functools.partial(loss, jax.lax.scan))(u))


@pytest.mark.parametrize("rows, reason", [(32, "depends on a sum"), (30, "uneven")])
def test_other_steps_exchange_at_every_sweep(rows, reason):
    u = expected = noise(rows, 9)
    scale = lambda u: u / u.mean() if rows == 32 else u
    step = jaxstencil.shard(lambda u: scale(BLUR.on("llvm")(u)), make_mesh((4,)), P("x"))
    assert reason in jaxstencil.explain_steps(step, u)
    for _ in range(5):
        expected = scale(BLUR.in_numpy(expected))
    assert_close(jaxstencil.iterate(step, u, 5), expected)


def test_progress_on_shards(capsys):
    step, u = jaxstencil.shard(BLUR.on("llvm"), make_mesh((2,)), P("x")), noise(32, 9)
    got = jaxstencil.iterate(step, u, 30, progress=True)
    assert_close(got, jaxstencil.iterate(BLUR.on("xla"), u, 30))
    assert "30/30" in capsys.readouterr().err


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "tests.sharding.worker", f"127.0.0.1:{port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert all("2 of 4 shards agree" in output for output in outputs)


@pytest.mark.parametrize("way", ["shard", "shard, explicit"])
def test_debugging_settings_and_export(way):
    mesh, u = make_mesh((2,), way), noise(16, 5)
    step = jaxstencil.shard(BLUR.on("auto"), mesh, P("x"))
    run = lambda u: jaxstencil.iterate(step, step(u), 2)
    expected = BLUR.in_numpy(BLUR.in_numpy(BLUR.in_numpy(u)))
    with jax.disable_jit(), jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        assert_close(run(u), expected)
    u = put(u, mesh, P("x"))
    with jax.checking_leaks():
        assert_close(jax.export.export(jax.jit(run))(u).call(u), expected)
