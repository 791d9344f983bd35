"""The calling convention shared with XLA, and its threads."""

import concurrent.futures
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxstencil import stencil
from jaxstencil.extend import Unsupported
from jaxstencil.lowering.llvm import abi
from tests.reference import noise


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as the oracle")
def test_offsets_agree_with_the_header():
    renamed = "XLA_FFI_Extension_Base" not in abi.header_path().read_text()
    facts = [
        f"offsetof(struct XLA_FFI_{struct}, {member}) == {offset}"
        for struct, members in abi.LAYOUT.items()
        for member, offset in members.items()
    ]
    facts += [f"offsetof(XLA_FFI_Api, XLA_FFI_{f}) == {at}" for f, at in abi.FUNCTIONS.items()]
    facts += [
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {abi.RESOURCE_EXHAUSTED}",
        f"XLA_FFI_API_MAJOR == {abi.version()[0]} && XLA_FFI_API_MINOR == {abi.version()[1]}",
        # The launcher reads both through the offsets of the first.
        "offsetof(XLA_FFI_Args, args) == offsetof(XLA_FFI_Rets, rets)",
    ]
    source = "".join(f'static_assert({fact}, "");\n' for fact in facts)
    if renamed:
        source = source.replace("Extension_Base", "InternalExtension")
    done = subprocess.run(
        ["cc", "-x", "c++", "-fsyntax-only", "-include", abi.header_path(), "-"],
        input=source,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "pattern, replacement",
    [
        (r"(struct XLA_FFI_CallFrame \{)", r"\1 int novelty;"),
        (r"(#define XLA_FFI_API_MAJOR) 0", r"\1 1"),
        (r"(_XLA_FFI_API_STRUCT_FIELD\()(XLA_FFI_Error_Create\);)", r"\1Novelty); \1\2"),
    ],
)
def test_an_unknown_header_is_refused(pattern, replacement):
    header, count = re.subn(pattern, replacement, abi.header_path().read_text())
    assert count == 1
    with pytest.raises(Unsupported, match="unknown layout"):
        abi.parse(header)


def test_python_threads_compile_and_run_at_once():
    array = noise(700, 701)
    shared = stencil(lambda a: a[1, 0] - a[0, -1], boundary="wrap", backend="llvm")
    assert not shared.explain(array).endswith(" 1 task")

    def work(k):
        own = stencil(lambda a: a[0, 0] + a[0, k], boundary="wrap", backend="llvm")
        x = array * np.float32(k)
        wanted = np.roll(x, -1, 0) - np.roll(x, 1, 1)
        for _ in range(10):
            assert np.array_equal(shared(x), wanted)
        assert np.array_equal(own(x), x + np.roll(x, -k, 1))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(1, 7)))


def test_sums_do_not_depend_on_which_thread_took_which_task():
    ours = stencil(lambda a, w: w * a[1, 0] * a[0, 1], backend="llvm")
    gradient = jax.jit(jax.grad(lambda w, a: ours(a, w).sum()))
    array = jax.numpy.asarray(noise(900, 901))
    assert not ours.explain(array, 2.0).endswith(" 1 task")
    (total,) = {float(gradient(2.0, array)) for _ in range(20)}
    assert np.isclose(total, np.sum(np.float64(array[1:, :-1] * array[:-1, 1:])), rtol=1e-5)


ON_ONE_CORE = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.environ["PATH"] = ""
import jax, numpy as np, jaxstencil

shift = jaxstencil.stencil(lambda a: a[1, 0], boundary="wrap", backend="llvm")
assert "llvmlite" not in sys.modules and "triton" not in sys.modules
x = np.arange(2**20, dtype="f").reshape(1024, -1)
assert np.array_equal(shift(x), np.roll(x, -1, 0))
print(jax.jit(shift).lower(x).as_text())
"""


def test_a_process_with_one_thread_and_no_compiler_names_the_same_target():
    """JAX's persistent cache relies on the name."""
    there = subprocess.check_output([sys.executable, "-c", ON_ONE_CORE], text=True, timeout=600)
    shift = stencil(lambda a: a[1, 0], boundary="wrap")
    here = jax.jit(shift).lower(jax.ShapeDtypeStruct((1024, 1024), "f")).as_text()
    assert re.search(r"@jaxstencil_\w+", here)[0] in there


def test_no_python_on_the_hot_path():
    text = jax.jit(stencil(lambda a: a[1])).lower(noise(9)).as_text()
    assert re.findall(r"custom_call @([a-z]+)_", text) == ["jaxstencil"]


def test_generated_code_can_be_read(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTENCIL_DUMP_TO", str(tmp_path))

    def private_name(a):
        return a[3] * 0.8125

    stencil(private_name, backend="llvm")(noise(77))
    (text,) = [path.read_text() for path in tmp_path.glob("jaxstencil_*.ll")]
    assert re.search(r"fmul <\d+ x float>", text) and "private_name" not in text
