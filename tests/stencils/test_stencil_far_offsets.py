"""Offsets far beyond a small array cost what the array does."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxstencil import Dirichlet, Neumann, stencil
from tests import reference
from tests.reference import noise

N = 20_000
KERNELS = {
    "a point": lambda a: a[N, N] * a[0, 0],
    "both sides": lambda a: a[-N, N] * a[N, -N],
    "a sparse slice": lambda a: a[-N : N + 1 : N, 0 : N + 1 : N].prod(),
}


@pytest.mark.parametrize(
    "boundary", ["edge", "reflect", [("wrap", "symmetric"), Neumann(0.0)]], ids=str
)
@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_gradient_needs_little_memory(kernel, boundary, backend):
    far = stencil(kernel, boundary=boundary, backend=backend)
    compiled = jax.jit(jax.grad(lambda x: far(x).sum())).lower(noise(4, 4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


def test_the_gradient_of_a_far_corner(any_backend):
    x, far = noise(4, 4), stencil(KERNELS["a point"], boundary="edge", backend=any_backend)
    expected = np.full((4, 4), x[3, 3])
    expected[3, 3] += x.sum()
    np.testing.assert_allclose(jax.grad(lambda x: far(x).sum())(x), expected, rtol=1e-5)


RULES = st.sampled_from([*reference.READ_RULES, Dirichlet(0.5), Neumann(0.25)])


@settings(max_examples=settings().max_examples // 2)
@given(
    size=st.integers(1, 5),
    stride=st.integers(1, 2),
    start=st.integers(-70, 70),
    step=st.sampled_from([-23, 1, 31]),
    rules=st.tuples(RULES, RULES),
)
def test_values_and_gradients_are_those_of_padding(size, stride, start, step, rules):
    kernel = lambda a: a[start : start + 3 * step : step] @ np.float32([1, 2, 4]) + a[-start] * a[0]
    options, x = {"boundary": [rules], "stride": stride}, noise(size)
    oracle = lambda x: reference.stencil(kernel, x, halo=[(-140, 140)], **options)
    steps = np.eye(size) / 1024
    jacobian = np.transpose([oracle(x + step) - oracle(x - step) for step in steps]) * 512
    for backend in "xla", "llvm":
        ours = stencil(kernel, **options, backend=backend)
        np.testing.assert_allclose(ours(x), oracle(x), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(jax.jit(jax.jacrev(ours))(x), jacobian, rtol=1e-4, atol=1e-4)
