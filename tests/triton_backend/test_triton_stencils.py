"""Generated Triton for stencils, beyond the conformance cases."""

import math
import mmap

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from jaxstencil.lowering.triton import stencil as triton_stencil
from tests import no_gpu
from tests.reference import noise
from tests.stencils import operations
from tests.stencils import test_stencil_properties as properties

pytestmark = pytest.mark.triton


def like(*shape, dtype="f"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("name", operations.OPERATIONS)
def test_operations(name):
    operations.check(name, "triton_interpreter")
    no_gpu.lowered_for_cuda(operations.as_stencil(name, "triton"), operations.OPERATIONS[name][1])


@pytest.mark.parametrize("rolled", [False, True], ids=["unrolled", "every array in a loop"])
@properties.examples(0.3)
@hypothesis.given(problem=properties.problems())
def test_random_kernels_and_their_gradients(problem, rolled, monkeypatch, x64):
    if rolled:
        monkeypatch.setattr(triton_stencil, "_MOST_UNROLLED", 1)
    properties.check_values_and_gradients(problem, "triton_interpreter")


def weighted(window, backend):
    cells = tuple(slice(-(size // 2), size // 2 + 1) for size in window)
    ours = stencil(lambda a, *, w: (a[cells] * w).sum(), boundary="reflect", backend=backend)
    return lambda a, w: ours(a, w=w)


@pytest.mark.parametrize("window, shape", [((31, 31), (9, 13)), ((7, 7, 7), (3, 4, 9))])
def test_values_of_large_windows(window, shape):
    x, w = noise(*shape), noise(*window) - 1
    expected = ndimage.correlate(x, w, mode="mirror")
    np.testing.assert_allclose(weighted(window, "triton_interpreter")(x, w), expected, atol=1e-4)


def nonlinear(a):
    rank = len(a.position)
    steps = [tuple(k * (i == axis) for i in range(rank)) for axis in range(rank) for k in (-1, 1)]
    differences = [a[step] - a[(0,) * rank] for step in steps]
    return sum(d / (1 + d * d) for d in differences)


def sweep(a, boundary="constant"):
    return stencil(nonlinear, boundary=boundary, backend="triton")(a)


def pullback(a, cotangent):
    return jax.vjp(sweep, a)[1](cotangent)


FULL_SIZE = {
    "2-D": (sweep, like(8192, 8192)),
    "3-D": (lambda a: sweep(a, "wrap"), like(512, 512, 512)),
    "batch": (jax.vmap(lambda a: sweep(a, "edge")), like(64, 1024, 1024)),
    "2-D pullback": (pullback, like(8192, 8192), like(8192, 8192)),
    "3-D pullback": (pullback, like(512, 512, 512), like(512, 512, 512)),
    "31x31": (weighted((31, 31), "triton"), like(4096, 4096), like(31, 31)),
    "7x7x7": (weighted((7, 7, 7), "triton"), like(256, 256, 256), like(7, 7, 7)),
}


@pytest.mark.triton("cuda")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_machine_code_has_vector_stores_and_no_spills(name, capability):
    (kernel,) = no_gpu.machine_code(
        no_gpu.lowered_for_cuda(*FULL_SIZE[name], capability=capability)
    )
    assert (kernel.spilled_bytes, kernel.widest_store_bits) == (0, 128)


@pytest.mark.triton("cuda")
@pytest.mark.parametrize("name", ["2-D", "3-D pullback"])
def test_an_h100_needs_no_temporary_field(name):
    assert no_gpu.compiled_for_h100(*FULL_SIZE[name]).memory_analysis().temp_size_in_bytes < 2**20


def test_more_than_2_to_the_31_elements(monkeypatch):
    """Runs only the last tile, so the other pages of the arrays are never touched."""
    from jaxstencil.lowering.triton import interpreter

    shape, launches = (2**16 + 1, 2**15), []
    options = {"boundary": "edge", "dtype": "u1"}
    add = lambda backend: stencil(lambda a: a[-1, 0] + a[0, 1], **options, backend=backend)
    no_gpu.lowered_for_cuda(add("triton"), like(*shape, dtype="u1"))
    monkeypatch.setattr(interpreter, "call", lambda launch, xs: launches.append(launch) or xs)
    add("triton_interpreter").explain(like(*shape, dtype="u1"))
    lazily = lambda: mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    source, result = (np.frombuffer(lazily(), np.uint8).reshape(shape) for _ in range(2))
    source[-2:, -2:] = [[1, 2], [4, 8]]
    interpreter.execute(launches[0], [source, result], [result], [launches[0].programs - 1])
    assert result[-1, -3:].tolist() == [4, 9, 10]


def test_auto_does_not_pick_code_that_no_card_has_run():
    assert "triton" not in no_gpu.lowered_for_cuda(stencil(nonlinear), like(64, 64)).as_text()


@pytest.mark.parametrize(
    "kernel, array, reason",
    [
        (lambda a: a[1], like(9, dtype=jnp.float8_e5m2), "no code for values of type float8"),
        (lambda a: jnp.sort(a[0:300]), like(999), "the limit is 256"),
        (lambda a: a[0:700].cumsum()[-1], like(999), "loads and stores.*limit is 640"),
    ],
)
def test_limits(kernel, array, reason):
    with pytest.raises(Unsupported, match=f"backend='triton' cannot run.*{reason}"):
        no_gpu.lowered_for_cuda(stencil(kernel, backend="triton"), array)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.complex64])
def test_other_types_keys_and_tables_compile(dtype):
    def kernel(a, table, key):
        index = jax.random.randint(jax.random.fold_in(key, a.position[0]), (), 0, 5000)
        return a[1] * table[index] + a[-1]

    ours = stencil(kernel, standard_indexing=("table", "key"), backend="triton")
    arrays = like(999, dtype=dtype), like(5000, dtype=dtype), like(2, dtype="u4")
    assert "triton" in no_gpu.lowered_for_cuda(ours, *arrays).as_text()
