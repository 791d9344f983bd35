"""A user's primitive, taught to the code generators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from jaxstencil import scan_along_axis, stencil
from jaxstencil.extend import Unsupported, register_decomposition, register_op
from tests import no_gpu, test_docs

V = np.float32([3, 5, 11, 20])


@pytest.fixture(params=["llvm", pytest.param("triton_interpreter", marks=pytest.mark.triton)])
def generator(request):
    return request.param


def new_primitive(name="mine", result=lambda x, *_, **__: x):
    primitive = Primitive(name)
    primitive.def_abstract_eval(result)
    return primitive


def applied(primitive, backend, **params):
    return stencil(lambda a: primitive.bind(a[1], **params), boundary="valid", backend=backend)(V)


def test_an_operation_serves_stencils_and_recurrences(generator):
    mine = new_primitive()
    register_op(generator, mine, lambda site, x, *, by: site.inline(lambda x: x * by, x))
    assert applied(mine, generator, by=2).tolist() == [10, 22, 40]
    assert applied(mine, generator, by=3).tolist() == [15, 33, 60]
    step = lambda state, x: (state + mine.bind(x, by=2),) * 2
    assert scan_along_axis(step, 0.0, V, backend=generator)[1].tolist() == [6, 16, 38, 78]


def test_inline_takes_values_of_any_type(generator):
    def rule(site, x):
        whole = site.inline(lambda x: x.astype("u4") // 2, x)
        return site.inline(lambda n, x, y: n.astype("f") * y + x, whole, x, site.constant(100))

    register_op(generator, mine := new_primitive(), rule)
    assert applied(mine, generator).tolist() == [205, 511, 1020]


def test_a_decomposition_may_take_arrays_and_give_several_results(generator):
    ends = new_primitive(result=lambda x: [x.update(shape=())] * 2)
    ends.multiple_results = True
    register_decomposition(ends, lambda x: (x.min(), x.max()))
    low, high = stencil(lambda a: ends.bind(a[0:3]), boundary="wrap", backend=generator)(V)
    assert (low.tolist(), high.tolist()) == ([3, 5, 3, 3], [11, 20, 20, 20])


def test_a_primitive_cannot_pass_for_another_of_the_same_name(generator):
    register_decomposition(new_primitive("twin"), lambda x: x)
    for name in "neg", "twin", "cumsum", "copy", "name", "top_k":
        with pytest.raises(Unsupported, match=f"no rule for the primitive `{name}`"):
            applied(new_primitive(name), generator)


def test_a_rule_may_decline(generator):
    def rule(site, x):
        raise Unsupported(f"it dislikes {site.dtype}")

    register_op(generator, mine := new_primitive(), rule)
    with pytest.raises(Unsupported, match="it dislikes float32"):
        applied(mine, generator)


@pytest.mark.parametrize("rule", [lambda site, x: None, lambda site, x: site.constant(1, "i4")])
def test_a_rule_that_returns_the_wrong_thing(rule, generator):
    register_op(generator, mine := new_primitive(), rule)
    with pytest.raises(TypeError, match=r"rule for mine returned .*float32 was expected"):
        applied(mine, generator)


def test_a_wrong_decomposition():
    register_decomposition(circular := new_primitive(), lambda x: circular.bind(x))
    register_decomposition(wide := new_primitive(), lambda x: jnp.stack([x, x]))
    with pytest.raises(TypeError, match="decomposition of mine uses mine"):
        applied(circular, "llvm")
    with pytest.raises(TypeError, match="decomposition of mine returned"):
        applied(wide, "llvm")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: register_op("llvm", lax.add_p, print), "add already has a rule"),
        (lambda: register_op("llvm", lax.sort_p, print), "sort already has a rule"),
        (lambda: register_decomposition(lax.exp_p, print), "already has a decomposition"),
        (lambda: register_op("xla", new_primitive(), print), "must be a code generator"),
        (lambda: register_op("llvm", lax.add, print), "must be a Primitive"),
        (lambda: register_op("llvm", new_primitive(), 1), "must be a function"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.triton
def test_the_documented_primitive_on_triton():
    program = test_docs.program(test_docs.ROOT / "docs" / "extending.md")
    exec(re.sub(r".*\bdeclined\b.*", "", program), page := {})  # The page's own test runs those.
    assert page["backend"] == "triton_interpreter"
    compiled = stencil(page["phase_step"], backend="triton")
    assert "triton_kernel_call" in no_gpu.lowered_for_cuda(jax.vmap(compiled), V[None]).as_text()
