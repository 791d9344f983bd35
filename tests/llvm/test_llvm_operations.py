"""What native code covers, and how it declines the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from tests.reference import noise
from tests.stencils import operations


@pytest.mark.parametrize("name", operations.OPERATIONS)
def test_operations(name):
    operations.check(name, "llvm")


@pytest.mark.parametrize(
    "fun, reason",
    [
        (lambda v: jnp.linalg.eigvalsh(jnp.diag(v))[0], "no rule for the primitive `eigh`"),
        (lambda v: abs(jnp.fft.fft(v))[1], "no rule for `fft` on complex64"),
        (lambda v: v.astype(jnp.int4)[0].astype(float), "no code for values of type int4"),
    ],
)
def test_what_is_declined_goes_to_xla(fun, reason):
    array = noise(7)
    automatic = stencil(lambda a: fun(a[0:3]), boundary="valid")
    assert "backend: xla" in automatic.explain(array)
    assert f"passed over llvm: it has {reason}" in automatic.explain(array)
    windows = np.lib.stride_tricks.sliding_window_view(array, 3)
    np.testing.assert_allclose(automatic(array), jax.jit(jax.vmap(fun))(windows), rtol=1e-6)
    with pytest.raises(Unsupported, match=f"backend='llvm' cannot run .*{reason}.*backend='auto'"):
        stencil(lambda a: fun(a[0:3]), backend="llvm")(array)
