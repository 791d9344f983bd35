"""`python -m jaxstencil`, and the example."""

import numpy as np
import pytest

from examples import photograph
from jaxstencil import __main__ as command
from tests.reference import noise


def test_the_default_picture_loses_noise_and_keeps_edges(monkeypatch, tmp_path, capsys):
    noisy = command.picture(64)
    monkeypatch.setattr(command, "picture", lambda size: noisy)
    assert command.main(["--steps", "2", "-o", str(tmp_path / "out.npy")]) == 0
    assert "backend: llvm" in capsys.readouterr().out
    clean = np.round(2 * noisy) / 2
    assert np.std(np.load(tmp_path / "out.npy") - clean) < 0.7 * np.std(noisy - clean)


@pytest.mark.parametrize(
    "array",
    [np.uint8(noise(5, 7, 3) * 99), np.array([1, 1, np.nan, 1, 1, 1, 1, 1], ">f8")],
    ids=["colour", "flat with a gap"],
)
def test_a_file(array, tmp_path):
    np.save(tmp_path / "in.npy", array)
    assert command.main([str(tmp_path / "in.npy"), "--steps", "1"]) == 0


def test_bad_files(tmp_path, capsys):
    (tmp_path / "text.npy").write_text("1 2 3 4 5 6 7 8")
    np.save(tmp_path / "objects.npy", np.array([None]))
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))
    for name in "missing", "text", "objects", "empty":
        with pytest.raises(SystemExit, match="2"):
            command.main([str(tmp_path / f"{name}.npy")])
        assert f"cannot read {tmp_path / name}.npy" in capsys.readouterr().err


def test_a_disagreement_is_seen():
    assert command.difference([1.0, 2.0], [1.0, 4.0]) == 0.5
    assert command.difference([np.nan, 2.0], [1.0, 2.0]) == np.inf


def test_photograph(tmp_path):
    quality = photograph.main(tmp_path / "picture.png", size=48, steps=20)
    assert quality["noisy"] + 2 < quality["bilateral filter"] < quality["learned filter"]
    assert (tmp_path / "picture.png").exists()
