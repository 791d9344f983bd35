"""What differs between processors and systems. CI runs those marked `arm` on aarch64 too."""

import platform
import re
import subprocess

import jax
import numpy as np
import pytest
import scipy.signal

import jaxstencil
from jaxstencil._api.conformance.check import all_cases, check_case
from jaxstencil.lowering.llvm import compiler, host, launcher
from tests.reference import noise

# Each primitive, and the operations whose instructions differ most. An emulator takes 6 s for each.
ON_ARM = """as_strided/diagonals, masked_while/masked and limited, programs/a pullback,
    ring_insert/one item, scan_along_axis/last axis, sweep/with a source, stencil/walls,
    stencil/operations on floats, stencil/operations on integers, stencil/table and f16,
    stencil/large window, stencil/f64"""
ON_ARM = {name.strip() for name in ON_ARM.split(",")}
assert set(all_cases()) >= ON_ARM


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.arm] * (name in ON_ARM))
        for name, case in all_cases().items()
    ],
)
def test_conformance(case):
    check_case(case, "llvm")


def assembly(folder):
    return "".join(path.read_text() for path in folder.glob("*.s"))


def check_ordered(text, *, additions):
    """x86 orders every load and store. ARM orders only those that ask, as these do."""
    if platform.machine() == "x86_64":
        assert len(re.findall(r"\block\b", text)) >= additions
        return
    assert re.search(r"\b(ldar|ldapr|ldapur)\b", text), "no wait acquires"
    assert len(re.findall(r"\b(stlxr|ldaddal)\b", text)) >= additions, "a count does not release"


@pytest.mark.arm
def test_tasks_hand_their_results_to_the_caller_in_order(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTENCIL_DUMP_TO", str(tmp_path))
    compiler._object_code(str(launcher.build()), host.Target("", "", 128), launcher.NAME, "copy")
    check_ordered(assembly(tmp_path), additions=3)


@pytest.mark.arm
def test_the_bands_of_a_sweep_hand_their_rows_on_in_order(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTENCIL_DUMP_TO", str(tmp_path))
    monkeypatch.setattr(host, "cores", lambda: 2)
    x = np.int32(noise(1201, 1203) * 9)
    kernel = lambda a: a[0, 0] + a[-1, 0] + a[0, -1] - a[-1, -1]
    run = jax.jit(jaxstencil.sweep(kernel, boundary="constant", backend="llvm"))
    for _ in range(3):
        np.testing.assert_array_equal(run(x), x.cumsum(0, "i4").cumsum(1, "i4"))
    (text,) = [x.read_text() for x in tmp_path.glob("*.s") if x.stem != launcher.NAME]
    check_ordered(text, additions=2)


@pytest.mark.arm
def test_steps_on_several_threads():
    x, weights = noise(300, 401), np.float32([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
    step = jaxstencil.stencil(lambda a: (a[-1:2, -1:2] * weights).sum(), boundary="wrap")
    found = jaxstencil.iterate(step, x, 20, backend="llvm")
    for _ in range(20):
        x = scipy.signal.convolve2d(x, weights, "same", "wrap")
    np.testing.assert_allclose(found, x, atol=1e-6)


M1_PRO = """hw.l1dcachesize: 65536
hw.l2cachesize: 4194304
hw.perflevel0.l1dcachesize: 131072
hw.perflevel0.l2cachesize: 12582912
hw.perflevel0.cpusperl2: 4
hw.machine: arm64
"""
INTEL_MAC = "hw.l1dcachesize: 32768\nhw.l2cachesize: 262144\nhw.l3cachesize: 12582912\n"


@pytest.mark.parametrize(
    "report, kibibytes",
    [(M1_PRO, [128, 3072, 12288]), (INTEL_MAC, [32, 256, 12288]), ("", [32, 512, 8192])],
)
def test_the_caches_of_a_mac(report, kibibytes, monkeypatch):
    done = subprocess.CompletedProcess([], 0, report)
    monkeypatch.setattr(host.subprocess, "run", lambda *_, **__: done)
    monkeypatch.setattr(host, "_reported_bytes", host._on_macos)
    assert [host.cache_bytes(level) >> 10 for level in (1, 2, 3)] == kibibytes


def test_cores_are_counted_without_affinity(monkeypatch):
    monkeypatch.delattr(host.os, "sched_getaffinity", raising=False)
    assert host.cores() == host.os.cpu_count()


def test_a_near_last_cache_holds_more_steps_of_a_wide_wave(monkeypatch):
    monkeypatch.setattr(host, "_reported_bytes", lambda: {1: 32 << 10, 2: 512 << 10, 3: 32 << 20})
    monkeypatch.setattr(host, "cores", lambda: 2)
    grid = jax.numpy.zeros((192, 192, 256))
    star = lambda a: a[-4:5, 0, 0].sum() + a[0, -4:5, 0].sum() + a[0, 0, -4:5].sum()

    def depth(cpu):
        spread = jaxstencil.stencil(star, boundary="constant")
        with host.generating_for(host.Target(cpu, "", 256)):
            text = jaxstencil.explain_steps(lambda s: (spread(s[0]) - s[1], s[0]), (grid, grid))
        return int(re.search(r"(\d+) steps? per pass", text)[1])

    assert depth("znver3") > depth("skylake")
