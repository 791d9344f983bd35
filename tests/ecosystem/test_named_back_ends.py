"""A back end that is named is the one that runs.

All back ends give the same values, so the tests of values pass just as well if the name is lost.
"""

import jax
import jax.numpy as jnp
import pytest

from jaxstencil import rolling, signal
from jaxstencil._api.views.rolling import roll
from jaxstencil._ir import jaxprs
from jaxstencil._ir.placement import backend_name
from jaxstencil.primitives.steps.primitive import steps_p
from tests.ecosystem.primitives import USES, X

CALLS = USES | {
    "lfilter": lambda x, backend: signal.lfilter([1, 2], [2, 1], x, backend=backend),
    "sosfilt": lambda x, backend: signal.sosfilt([[1, 2, 3, 1, 0.5, 0]], x, backend=backend),
    "rolling": lambda x, backend: rolling.std(x, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_batches_and_derivatives_keep_the_name(name, backend, monkeypatch):
    monkeypatch.setattr(rolling, "roll", lambda *args: roll(*args, backend=backend))

    def everything(x):
        fun = lambda x: CALLS[name](x, backend)
        value, tangent = jax.jvp(fun, (x,), (x,))
        return value, tangent, jax.vjp(fun, x)[1](value)

    traced = jax.jit(jax.vmap(everything)).trace(jnp.stack([X, X]))
    # A loop of steps takes no name. It goes by those of its stencils.
    params = [eqn.params for eqn in jaxprs.equations([traced.jaxpr]) if eqn.primitive != steps_p]
    assert {backend_name(each["backend"]) for each in params if "backend" in each} == {backend}
    assert ("custom_call @jaxstencil_" in traced.lower().as_text()) == (backend == "llvm")
