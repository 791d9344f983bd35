"""Masked loops in Triton's interpreter. The conformance cases cover compilation."""

import jax
import numpy as np
import pytest

import jaxstencil
from tests.masks import test_mask_cases as cases

pytestmark = pytest.mark.triton

BACKEND = "triton_interpreter"


@pytest.mark.parametrize("row", cases.ROWS)
def test_values(row):
    np.testing.assert_array_equal(*row(cases.Loops(BACKEND), jaxstencil.vmap))


def test_gradient_with_no_max_steps():
    def lane(w):
        return jaxstencil.masked_while(lambda y: y < 1000, lambda y: y * w, 1.0, backend=BACKEND)

    got = jax.jit(jax.vmap(jax.grad(lane)))(np.float32([2, 10, 2000]))
    np.testing.assert_array_equal(got, [10 * 2**9, 300, 1])
