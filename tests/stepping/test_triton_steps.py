"""Time stepping on Triton, as far as it can be checked without a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstencil
from jaxstencil.lowering import registry
from jaxstencil.lowering.triton import step_tiling
from tests import no_gpu
from tests.reference import noise
from tests.stepping.programs import Program

pytestmark = pytest.mark.triton


def laplacian(a):
    return a[-1, 0] + a[1, 0] + a[0, -1] + a[0, 1] - 4 * a[0, 0]


def heat(backend):
    kernel = lambda a: a[0, 0] + 0.2 * jnp.sin(laplacian(a))
    return jaxstencil.stencil(kernel, boundary="keep", backend=backend)


def reaction(backend):
    spread = jaxstencil.stencil(laplacian, boundary="wrap", backend=backend)
    return lambda s: (s[0] + 0.2 * spread(s[0]) - s[0] * s[1], s[1] + 0.1 * spread(s[1]))


def wave(backend):
    kernel = lambda u, previous: 2 * u[0, 0] - previous[0, 0] + 0.2 * laplacian(u)
    sweep = jaxstencil.stencil(kernel, boundary="edge", backend=backend)
    return lambda state: (sweep(*state), state[0])


def heat_in_3d(backend):
    kernel = lambda a: 0.25 * (a[-1, 0, 0] + a[1, 0, 0] + a[0, 1, 0] + a[0, 0, -1])
    return jaxstencil.stencil(kernel, boundary="edge", backend=backend)


@given(st.integers(0, 2**32), st.integers(1, 11))
@settings(max_examples=settings().max_examples // 3)
def test_values_are_those_of_a_numpy_loop(seed, steps):
    program = Program.random(np.random.default_rng(seed), rank=1 + (seed % 4 > 0))
    got = jaxstencil.iterate(program.step("triton_interpreter"), program.state, steps)
    for mine, expected in zip(*map(jax.tree.leaves, (got, program.in_numpy(steps)))):
        np.testing.assert_allclose(mine, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make, fields", [(reaction, 2), (wave, 2)])
def test_steps_are_fused_across_the_seams_of_blocks(make, fields):
    state = tuple(noise(70, 75, seed=k) for k in range(fields))
    assert "steps per pass" in jaxstencil.explain_steps(make("triton_interpreter"), state)
    got, expected = (jaxstencil.iterate(make(b), state, 9) for b in ("triton_interpreter", "xla"))
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


def test_the_adjoint_is_fused_too():
    u = noise(20, 90)
    gradient = lambda b: jax.grad(lambda u: jnp.sum(jaxstencil.iterate(heat(b), u, 5) ** 2))(u)
    with registry.collect_notes() as notes:
        got = gradient("triton_interpreter")
    assert len(notes) == 3
    assert all("steps per pass" in note for note in notes)
    np.testing.assert_allclose(got, gradient("xla"), rtol=1e-4, atol=1e-5)


def test_a_step_with_a_source_runs_its_stages_on_triton():
    def run(backend):
        step = lambda u, x: (heat(backend)(u).at[3, 4].add(x), u[5, 5])
        return jaxstencil.scan(step, noise(9, 9), noise(3))[0]

    with registry.collect_notes() as notes:
        got = run("triton_interpreter")
    np.testing.assert_allclose(got, run("xla"), rtol=1e-5)
    assert "touches points" in notes[0]
    assert "launch" in notes[1]


GRID = jax.ShapeDtypeStruct((4096, 4096), np.float32)
CUBE = jax.ShapeDtypeStruct((256, 256, 256), np.float32)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("make, state", [(heat, GRID), (reaction, (GRID, GRID))])
def test_fused_kernels_do_not_spill(make, state, capability):
    run = lambda state: jaxstencil.iterate(make("triton"), state, 100)
    (kernel,) = no_gpu.machine_code(no_gpu.lowered_for_cuda(run, state, capability=capability))
    assert kernel.spilled_bytes == 0
    assert kernel.widest_store_bits == 128


@pytest.mark.triton("cuda")
@pytest.mark.parametrize("backend", ["triton", "xla"])
@pytest.mark.parametrize("make, state", [(heat, GRID), (wave, (GRID, GRID)), (heat_in_3d, CUBE)])
def test_no_loop_copies_the_grid_on_an_h100(make, state, backend):
    steps = 6 * np.lcm.reduce(range(1, step_tiling._MOST_STEPS + 1))
    run = lambda state: jaxstencil.iterate(make(backend), state, steps)
    hlo = no_gpu.compiled_for_h100(run, state).as_text()
    assert ("triton_kernel_call" in hlo) == (backend == "triton")
    outside_entry = re.sub(r"ENTRY .*?\n}", "", hlo, flags=re.DOTALL)
    assert " while(" in hlo
    assert no_gpu.copies(outside_entry, jax.tree.leaves(state)[0].shape) == []
