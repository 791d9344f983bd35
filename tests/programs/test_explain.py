"""What `explain` says, and the errors of `fuse`."""

import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxstencil
import jaxstencil.lowering.llvm
from examples import cavity, vortex_street
from jaxstencil import explain, fuse
from jaxstencil._compiler import passes
from jaxstencil._compiler.pipeline.planner import Options
from tests.programs.test_composition import smooth
from tests.test_docs import program

GRID = jax.ShapeDtypeStruct((128, 96), np.float32)


@fuse
def mixed(u, steps):
    u = lax.fori_loop(0, steps, lambda _, u: smooth(u), u)
    u = jnp.fft.fft2(u).real
    return smooth(u[u.argmax(0), np.arange(96)] * u)


def line_of(text):
    lines, first = inspect.getsourcelines(mixed.__wrapped__)
    return f"{__file__}:{first + next(k for k, line in enumerate(lines) if text in line)})"


def test_each_part_is_listed_with_its_back_end_and_the_users_line():
    lines = explain(mixed, GRID, steps=50).splitlines()
    assert any(x.startswith("loop") and re.search(r"\.py:\d+\): llvm$", x) for x in lines)
    assert any("steps per pass" in line for line in lines)
    left = [line for line in lines if "left to XLA" in line]
    assert any("`fft`" in line and line.endswith(line_of("fft2")) for line in left)
    assert any("`argmax` runs along 128" in x and x.endswith(line_of("argmax")) for x in left)


def test_derivatives_batches_and_the_other_primitives_are_explained():
    blur = jaxstencil.stencil(lambda a: a[0, -1] + a[0, 1])
    fun = lambda u: jaxstencil.signal.ema(blur(fuse(smooth)(u)), 0.1)[0].var()
    text = explain(jax.vmap(jax.grad(fun)), np.zeros((2, 128, 96), ">f4"))
    assert {line.split()[0] for line in text.splitlines()} >= {"kernel", "stencil", "recurrence"}


def test_a_function_with_nothing_to_compile_says_so():
    assert explain(smooth, GRID).startswith("nothing is compiled")
    assert "XLA is as fast" in explain(fuse(smooth), np.zeros((8, 8)))


def test_a_named_back_end_that_can_compile_nothing_raises():
    spectrum = lambda u: jax.pure_callback(np.sin, u, u)
    for call in (
        fuse(spectrum, backend="llvm"),
        lambda u: jaxstencil.iterate(spectrum, u, 2, backend="llvm"),
    ):
        with pytest.raises(ValueError, match=r"'llvm' can compile nothing.*test_explain\.py"):
            call(np.zeros(9))
    with pytest.raises(ValueError, match="it runs on cuda, not cpu"):
        fuse(smooth, backend="triton")(np.zeros((9, 9)))


def test_mistakes_are_named():
    for call in (
        lambda: fuse(backend="fast"),
        lambda: jaxstencil.scan(None.__eq__, 0, length=1, backend="fast"),
    ):
        with pytest.raises(ValueError, match="backend must be one of 'auto', 'xla', 'llvm'"):
            call()
    with pytest.raises(TypeError, match="fun must be a function"):
        explain(3)


def test_fuse_is_a_decorator_with_or_without_arguments():
    u = np.float32([[1, 2], [4, 8]])
    for fused in fuse(backend="llvm")(smooth), fuse(fun=smooth), fuse()(smooth):
        np.testing.assert_allclose(fused(u), smooth(u), rtol=1e-6)


def test_the_cavity_has_the_known_vortex(tmp_path):
    """Ghia, Ghia and Shin (1982) give -0.1034 for a Reynolds number of 100."""
    psi = cavity.main(tmp_path / "picture.png", 100.0, cells=32, steps=1500)
    assert psi.min() == pytest.approx(-0.1034, rel=0.03)


def test_the_cylinder_sheds_vortices_at_the_usual_rate(tmp_path):
    """It is near 0.17 in the open, and the narrow channel raises it."""
    assert 0.16 < vortex_street.main(tmp_path / "picture.png", diameter=12, steps=9000) < 0.21


def test_the_design_page_shows_the_pipeline_of_its_program():
    page = pathlib.Path(__file__).parents[2] / "docs" / "design.md"
    exec(program(page), names := {})
    _, outputs = passes.prepared(jax.make_jaxpr(names["step"])(np.zeros(100)))
    (phase,) = passes.in_phases(outputs, Options("llvm")).phases
    assert f"```text\n{phase.pipeline}\n```" in page.read_text()
