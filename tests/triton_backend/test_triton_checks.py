"""The checks that need no GPU must themselves be able to fail."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from jaxstencil.lowering.triton import launch
from tests import no_gpu

X = np.arange(128, dtype="f")


def launched(body, *, interpret, size=128):
    """`body(source, target)` gets the addresses of a block of each array."""

    def emit_block(block):
        cells = block.code.arange(size)
        body(block.operands[0] + cells, block.results[0] + cells)

    return lambda x: launch.call(emit_block, [x], [x], name="test", programs=1, interpret=interpret)


@pytest.mark.triton
@pytest.mark.parametrize(
    "body, message",
    [
        (lambda x, y: y.store((x + 1).load()), "a load from element 128 of operand0"),
        (lambda x, y: y.store((x + -1).load()), "a load from element -1 of operand0"),
        (lambda x, y: (y + 1).store(x.load()), "a store to element 128 of result0"),
        (lambda x, y: x.store(0), "operand0, which is read-only"),
    ],
)
def test_the_interpreter_catches_stray_accesses(body, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(launched(body, interpret=True)(X))


@pytest.mark.triton
def test_an_unwritten_result_is_not_plausible():
    assert np.min(launched(lambda x, y: x.load(), interpret=True)(X)[0]) > 1e30


@pytest.mark.triton
def test_the_interpreter_runs_the_source_that_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTENCIL_DUMP_TO", str(tmp_path))
    shift = lambda backend: stencil(lambda a: a[1] * 0.1, boundary="wrap", backend=backend)
    shift("triton_interpreter")(X).block_until_ready()
    (source,) = tmp_path.glob("*.py")
    source.unlink()
    no_gpu.lowered_for_cuda(shift("triton"), X)
    assert list(tmp_path.glob("*.py")) == [source]  # The name holds a hash of the text.


@pytest.mark.triton("cuda")
def test_spills_and_narrow_stores_are_seen():
    def crowded(x, y):
        values = [(x + 128 * k).load() for k in range(5)]
        for k, value in enumerate(reversed(values)):
            (y + (2**14 * k + 1)).store(value)

    fun = launched(crowded, interpret=False, size=2**13)
    (kernel,) = no_gpu.machine_code(no_gpu.lowered_for_cuda(fun, np.zeros(2**17, "f")))
    assert kernel.spilled_bytes > 0 and kernel.widest_store_bits == 32


@pytest.mark.triton("cuda")
def test_copies_are_seen():
    hlo = no_gpu.compiled_for_h100(lambda x: (x, x), X).as_text()
    assert no_gpu.copies(hlo, X.shape) and not no_gpu.copies(hlo, (7,))


def test_without_triton_the_message_says_what_to_install(monkeypatch):
    for runner in "cuda", "interpreter":
        monkeypatch.delitem(sys.modules, f"jaxstencil.lowering.triton.{runner}", raising=False)
    for module in "triton", "triton.language", "jax_triton":
        monkeypatch.setitem(sys.modules, module, None)
    for backend in "triton", "triton_interpreter":
        with pytest.raises(Unsupported, match="pip install jax-triton"):
            no_gpu.lowered_for_cuda(stencil(lambda a: a[1], backend=backend), X)


@pytest.mark.parametrize(
    "required, outcome", [("", pytest.skip), ("triton", pytest.fail), ("triton,cuda", pytest.fail)]
)
def test_a_missing_dependency_fails_where_it_is_required(required, outcome, monkeypatch, request):
    monkeypatch.setenv("JAXSTENCIL_REQUIRE", required)
    monkeypatch.setitem(no_gpu.NEEDS, "triton", {"no_such_module": "its-package"})
    request.node.add_marker(pytest.mark.triton)
    with pytest.raises(outcome.Exception, match="needs its-package"):
        no_gpu.pytest_runtest_setup(request.node)


def ptx_of(kernel, capability=90):
    lowered = no_gpu.lowered_for_cuda(stencil(kernel, backend="triton"), X, capability=capability)
    (ptx,) = no_gpu.ptx_texts(lowered)
    return ptx


@pytest.mark.triton
def test_subnormal_numbers_are_not_flushed():
    """With `.ftz`, the ceiling of 1e-40 would be 0."""
    ptx = ptx_of(lambda a: (jnp.ceil(a[0]), jnp.floor(a[0]), jnp.sqrt(a[0]), a[0] / a[1]))
    assert "cvt.rpi.f32.f32" in ptx and ".ftz" not in ptx


@pytest.mark.triton
def test_quotients_are_correctly_rounded():
    ptx = ptx_of(lambda a: (a[0] / 41, a[0] / a[1]))
    assert set(re.findall(r"\bdiv\.(\w+)\.f32", ptx)) == {"rn"}


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90, 103, 120, 121])
def test_cuda_13_0_can_read_the_ptx(capability):
    version = re.search(r"\.version (\d+)\.(\d+)", ptx_of(lambda a: a[1], capability))
    assert tuple(map(int, version.groups())) <= (9, 0)
