"""`python -m benchmarks.gpu` and its record, as far as they run without a card."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstencil
from benchmarks import gpu, gpu_jobs, harness
from jaxstencil.lowering import records, registry
from jaxstencil.lowering.records import Work
from tests import no_gpu

pytestmark = pytest.mark.triton
STENCILS, PROGRAMS = "stencils on 1 or 2 axes", "programs on 1 or 2 axes"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setenv("JAXSTENCIL_GPU_RECORDS", str(tmp_path))
    return tmp_path


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(records, "card", lambda: "Some Card")
    return "Some Card"


def test_a_dry_run_passes_and_saves_nothing(folder, capsys):
    assert gpu.main(["--dry-run"]) == 0
    assert "% of a copy's" in capsys.readouterr().out
    assert not list(folder.iterdir())


def test_it_refuses_to_time_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(records, "card", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "no NVIDIA card" in capsys.readouterr().err


def test_triton_is_turned_on_only_once_every_job_has_passed(monkeypatch, folder, card):
    values, timed = [float("nan"), 1.0], []

    def check(run):
        run.check_each("sums", {"sum": lambda: gpu_jobs.assert_agree(values.pop(0), 1.0)})

    def timing(run):
        timed.append(run.gains.append((STENCILS, 100, 2.0)))

    for name, jobs in {"CHECKS": [check], "TIMINGS": [timing], "TUNINGS": []}.items():
        monkeypatch.setattr(gpu_jobs, name, jobs)
    read = lambda name: json.loads((folder / name).read_text())
    assert gpu.main([]) == 1
    assert "sum: The results differ" in read("gpu-some-card.json")["jobs"]["check"]["outcome"]
    assert read("some-card.json")["least sizes"] == {}
    assert gpu.main(["--resume"]) == 0
    assert (read("some-card.json")["least sizes"], len(timed)) == ({STENCILS: 100}, 1)


def test_a_kind_is_on_from_the_size_past_its_last_loss():
    gains = {"a": [(1, 2), (10, 0.9), (100, 1.5), (1000, 3)], "b": [(1, 2), (10, 1.01)]}
    gains |= {"c": [(5, 2), (5, float("nan"))], "d": [(7, 2)]}
    timed = [(Work(kind, size), gain) for kind, each in gains.items() for size, gain in each]
    assert records.least_sizes(timed) == {"a": 100, "d": 7}


def chosen(fun, *shape):
    with registry.collect_reports() as reports:
        no_gpu.lowered_for_cuda(fun, jax.ShapeDtypeStruct(shape, np.float32))
    return [report.backend for report in reports]


def test_auto_follows_the_record(card, monkeypatch):
    small = lambda x: jaxstencil.stencil(lambda a: a[0, 1] - a[0, 0], axes=(0, 1))(x)
    large = lambda x: jaxstencil.stencil(lambda a: a[0:9, 0:9].sum())(x)
    assert chosen(small, 64, 64) == ["xla"]
    records.save(card, {STENCILS: 64 * 65})
    assert chosen(small, 64, 65) == ["triton"]
    assert chosen(small, 64, 63) == chosen(large, 64, 65) == chosen(small, 2, 64, 65) == ["xla"]
    monkeypatch.setenv("JAXSTENCIL_NATIVE", "0")
    assert chosen(small, 64, 66) == ["xla"]


def test_fuse_lifts_on_a_card_only_with_a_record(card, monkeypatch):
    monkeypatch.setattr(registry, "default_platform", lambda: "cuda")
    fused = lambda x: jaxstencil.fuse(lambda x: jnp.roll(x, 1, 0) * x + jnp.roll(x, 1, 1))(x)
    assert chosen(fused, 80, 80) == []
    records.save(card, {PROGRAMS: 100})
    assert chosen(fused, 80, 81) == ["triton"]


def test_a_record_of_another_triton_or_card_changes_nothing(card, monkeypatch):
    records.save("Another Card", {PROGRAMS: 1})
    assert not records.favours_lifting()
    records.save(card, {PROGRAMS: 1})
    monkeypatch.setattr(records, "_triton_version", lambda: "0.1")
    assert not records.favours_lifting()


@pytest.mark.parametrize("text", ["", "[]", '{"least sizes": {"sweeps": "many"}}'])
def test_a_damaged_record_is_named(card, text):
    records.path_for(card).write_text(text)
    with pytest.raises(ValueError, match=r"some-card\.json is not a record"):
        records.favours_lifting()
