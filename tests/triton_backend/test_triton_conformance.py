"""The checks that need no GPU, on the conformance cases of every primitive."""

import functools

import jax
import pytest

from jaxstencil._api.conformance.check import all_cases, check_case
from tests import no_gpu

pytestmark = pytest.mark.triton


@pytest.fixture(params=all_cases().items(), ids=lambda item: item[0], scope="module")
def case(request):
    """Module scope runs a case's tests together, while its kernels are still cached."""
    return request.param[1]


def test_values(case):
    check_case(case, "triton_interpreter")


def test_lowers_for_cuda(case):
    assert "triton_kernel_call" in lowered(case, 90).as_text()


@pytest.mark.triton("cuda")
@pytest.mark.parametrize("capability", [80, 90])
def test_nothing_spills(case, capability):
    kernels = no_gpu.machine_code(lowered(case, capability))
    assert kernels
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.ptx
        assert kernel.spilled_bytes == 0


@pytest.mark.triton("cuda")
def test_compiles_for_an_h100(case):
    with jax.enable_x64(case.x64):
        fun = functools.partial(case.fun, "triton")
        assert "triton_kernel_call" in no_gpu.compiled_for_h100(fun, *case.arguments()).as_text()


@functools.lru_cache(maxsize=2)
def lowered(case, capability):
    with jax.enable_x64(case.x64):
        fun = functools.partial(case.fun, "triton")
        return no_gpu.lowered_for_cuda(fun, *case.arguments(), capability=capability)
