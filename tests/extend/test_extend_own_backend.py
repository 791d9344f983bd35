"""The example back end, which generates C from the public scalar program."""

import ast
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import jaxstencil
from examples import own_backend
from jaxstencil import extend, stencil
from jaxstencil._api.conformance.check import all_cases, check_case
from jaxstencil._compiler.parts import half
from jaxstencil._ir import tables
from tests.reference import noise
from tests.stencils import operations


def test_it_declines_no_conformance_case():
    assert extend.check_backend("own") == {}


def test_it_uses_only_public_names_and_no_other_rule():
    source = pathlib.Path(own_backend.__file__).read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imports = [ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "jaxstencil" in line] == ["from jaxstencil import extend"]
    used = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    assert not [name for name in used if name.startswith("_") or name == "get_lowering"]
    assert len(source.splitlines()) <= 300


@pytest.mark.parametrize("name", operations.OPERATIONS)
def test_its_operations_agree_with_jax_on_awkward_values(name):
    operations.check(name, "own")


def test_f16_is_converted_exactly_without_an_instruction():
    every = np.arange(2**16, dtype=np.uint16)
    values = every.view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(tables.STAND_INS[half.from_f16_p.name])(every), values)
    finite = np.sort(values[np.isfinite(values)])
    ties = np.float32([*(finite[1:] + finite[:-1]) / 2, 65520, 1e30, np.inf, np.nan, 1e-30])
    x = np.concatenate([finite, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).view(np.uint16)
    np.testing.assert_array_equal(jax.jit(tables.STAND_INS[half.to_f16_p.name])(x), expected)


def test_it_can_be_taught_a_users_primitive_which_fuse_then_hands_it():
    twice = Primitive("twice")
    twice.def_abstract_eval(lambda x, *, plus: x)
    extend.register_op("own", twice, lambda op, x, *, plus: f"2 * {x} + {plus}")
    run = jaxstencil.fuse(lambda x: twice.bind(jnp.roll(x, 1), plus=3) - x, backend="own")
    assert run(np.float32([1, 2, 4])).tolist() == [10, 3, 3]


def test_no_lanes_and_no_batch():
    halve = lambda y: jaxstencil.masked_while(lambda y: y > 1, lambda y: y / 2, y, backend="own")
    assert halve(np.float32(12)) == 0.75
    assert jax.vmap(halve)(np.zeros(0, np.float32)).shape == (0,)


def test_a_missing_operation_is_named():
    def rule(*arrays, kernel):
        extend.Program(kernel, arrays, "bare").emit(own_backend.Writer([np.dtype("f")] * 2), ["i"])

    extend.register_lowering(extend.stencil_p, "bare", rule)
    with pytest.raises(extend.Unsupported, match=r"no rule for the primitive `\w+`.*register_op"):
        stencil(lambda a: a[1], backend="bare")(noise(5))


def test_an_array_that_is_too_large_is_refused():
    huge = jax.ShapeDtypeStruct((2**16, 2**15), np.float32)
    with pytest.raises(extend.Unsupported, match="2147483648 elements"):
        jax.jit(stencil(lambda a: a[1, 0], backend="own")).lower(huge)


def test_effects_are_declined():
    def body(y):
        jax.debug.print("{}", y)
        return y / 2

    with pytest.raises(extend.Unsupported, match="effects"):
        jaxstencil.masked_while(lambda y: y > 1, body, 3.0, backend="own")


def test_it_runs_on_shards():
    mesh, x = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)), noise(8, 6)
    step = stencil(lambda a: a[-1, 0] - a[1, 1], boundary="wrap", backend="own")
    run = jaxstencil.shard(
        lambda x: jaxstencil.iterate(step, x, 2, backend="own"), mesh, jax.P("rows")
    )
    plain = lambda _, x: jnp.roll(x, 1, 0) - jnp.roll(x, (-1, -1), (0, 1))
    np.testing.assert_allclose(run(x), lax.fori_loop(0, 2, plain, x), atol=1e-6)


@pytest.mark.parametrize("name", ["le", "sin", "rem", "shift_left"])
def test_the_conformance_cases_notice_a_wrong_operation(name, monkeypatch):
    other = {"le": "lt", "sin": "tan", "rem": "div", "shift_left": "shift_right_logical"}[name]
    monkeypatch.setitem(tables.OPS["own"], name, tables.OPS["own"][other])
    with pytest.raises(AssertionError, match="in result"):
        for case in "functions", "operations on floats", "operations on integers":
            check_case(all_cases()[f"stencil/{case}"], "own")


def test_lifted_code_may_hold_tables_loops_and_casts():
    def kernel(a):
        return lax.while_loop(lambda y: y > 1, lambda y: y / 2, 9 * abs(a[1]))

    def program(backend, x, table):
        halved = stencil(kernel, boundary="wrap", backend=backend)(x)
        return table[(jnp.roll(halved, 2) * 299).astype(int)] + x

    arguments, ours = (noise(70), noise(300)), lambda *xs: program("own", *xs)
    fused = jaxstencil.fuse(ours, backend="own")
    assert "a pass, of 1 stencil" in jaxstencil.explain(fused, *arguments)
    np.testing.assert_array_equal(fused(*arguments), program("xla", *arguments))
