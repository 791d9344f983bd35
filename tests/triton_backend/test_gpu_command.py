"""`python -m benchmarks.gpu`, as far as it runs without a card."""

import json

import pytest

from benchmarks import gpu, harness

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def results(monkeypatch, tmp_path):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    return tmp_path


def test_a_dry_run_passes_and_saves_nothing(results, capsys):
    assert gpu.main(["--dry-run"]) == 0
    assert "% of a copy's" in capsys.readouterr().out
    assert not list(results.iterdir())


def test_it_refuses_to_time_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu.registry, "default_platform", lambda: "cpu")
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert "no NVIDIA card" in capsys.readouterr().err


def test_failures_and_jobs_left_out_are_recorded(monkeypatch, results):
    def wrong(run):
        run.check_each("sums", {"nan": lambda: gpu.assert_agree(float("nan"), 1.0), "none": list})

    def slow(run):
        monkeypatch.setattr(gpu, "LAST_START_SECONDS", -1)

    monkeypatch.setattr(gpu.registry, "default_platform", lambda: "cuda")
    monkeypatch.setattr(gpu, "JOBS", [wrong, slow, gpu.tiles])
    assert gpu.main([]) == 1
    (record,) = [json.loads(path.read_text()) for path in results.glob("gpu-*.json")]
    assert "nan: The results differ" in record["jobs"].pop("wrong")
    assert record["jobs"] == {"slow": "passed", "tiles": "not run"}
    assert record["rows"] == [{"job": "sums passed", "value": 1, "unit": "of 2"}]
