"""What happens when native code is switched off, or cannot be built or loaded."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import llvmlite.binding
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import jaxstencil
from jaxstencil import extend, stencil
from jaxstencil.lowering import registry
from jaxstencil.lowering.llvm import abi, compiler

X = np.arange(1, 42, dtype=np.float32)


def halvings(x):
    step = lambda state: (state[0] / 2, state[1] + 1)
    return jaxstencil.masked_while(lambda state: state[0] > 1, step, (x, 0))[1]


def everything(x):
    """Each of these is native code under "auto"."""
    shift = stencil(lambda a: a[1], boundary="wrap")
    return [
        shift(x),
        jaxstencil.iterate(shift, x, 3),
        jaxstencil.rolling.sum(x, 2, min_count=1),
        jaxstencil.sliding_window_view(x, 3),
        jaxstencil.scan_along_axis(lambda total, x: (total + x,) * 2, 0, x)[1],
        jax.vmap(halvings)(x),
    ]


EXPECTED = [
    np.roll(X, -1),
    np.roll(X, -3),
    2 * X - 1,
    np.lib.stride_tricks.sliding_window_view(X, 3),
    X.cumsum(),
    np.ceil(np.log2(X)),
]


def native_calls():
    """Lowers `everything` afresh, checks its values, and counts its calls to native code."""
    lowered = jax.jit(lambda x: everything(x)).lower(X)
    for got, expected in zip(lowered.compile()(X), EXPECTED, strict=True):
        np.testing.assert_array_equal(got, expected)
    return lowered.as_text().count("custom_call @jaxstencil_")


def fail(*args, **kwargs):
    raise RuntimeError("out of order")


@pytest.fixture(autouse=True)
def _as_if_in_a_new_process(monkeypatch):
    monkeypatch.setattr(registry, "_warned_of", set())


@pytest.mark.parametrize(
    "owner, name, replacement, reason",
    [
        (llvmlite.binding, "parse_assembly", fail, "out of order"),
        (llvmlite.binding.ExecutionEngine, "add_object_file", fail, "out of order"),
        (abi, "version", lambda: abi.parse(""), "unknown layout"),
    ],
    ids=["building", "loading", "header"],
)
def test_auto_warns_once_and_uses_xla(owner, name, replacement, reason, monkeypatch):
    monkeypatch.setattr(compiler, "_registered", set())
    monkeypatch.setattr(owner, name, replacement)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert native_calls() == 0
        assert reason in stencil(lambda a: a[1]).explain(X)
    (warning,) = caught
    assert reason in str(warning.message) and "JAXSTENCIL_NATIVE=0" in str(warning.message)
    with pytest.raises(extend.Unsupported, match=f"backend='llvm' cannot run.*{reason}"):
        stencil(lambda a: a[1], backend="llvm")(X)


def test_a_missing_c_function_is_reported_and_harms_no_other_kernel():
    copy_p = Primitive("copy_in_c")
    copy_p.def_abstract_eval(lambda x: x)
    batching.defvectorized(copy_p)
    mlir.register_lowering(copy_p, lambda ctx, x: [x])
    extend.register_op("llvm", copy_p, lambda site, x: site.builder.external("nowhere", x.type, x))
    with pytest.warns(RuntimeWarning, match="no function called nowhere"):
        assert stencil(lambda a: copy_p.bind(a[0]))(X).tolist() == X.tolist()
    assert stencil(lambda a: jnp.arctan(0 * a[0]), backend="llvm")(X).tolist() == [0] * len(X)


@pytest.mark.filterwarnings("error")
def test_the_switch_makes_auto_mean_xla_and_leaves_a_named_back_end(monkeypatch):
    assert native_calls() == len(EXPECTED)
    monkeypatch.setenv("JAXSTENCIL_NATIVE", "0")
    assert native_calls() == 0
    assert "passed over llvm: JAXSTENCIL_NATIVE is 0" in stencil(lambda a: a[1]).explain(X)
    assert "backend: llvm" in stencil(lambda a: a[1], backend="llvm").explain(X)


WITHOUT_LLVMLITE = """
import sys
sys.modules["llvmlite"] = None
import jaxstencil
print(jaxstencil.stencil(lambda a: a[1])([1, 2, 3]), jaxstencil.rolling.max([1, 3, 2], 2))
"""


@pytest.mark.parametrize("switch, warned", [("1", 1), ("0", 0)])
def test_without_llvmlite(switch, warned):
    done = subprocess.run(
        [sys.executable, "-W", "always::RuntimeWarning", "-c", WITHOUT_LLVMLITE],
        env={**os.environ, "JAXSTENCIL_NATIVE": switch},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "[2 3 0] [nan  3.  3.]\n"
    assert done.stderr.count("llvmlite could not be loaded") == warned
