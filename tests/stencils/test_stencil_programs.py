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


def smoothed_once(array, folder):
    np.save(folder / "in.npy", array)
    assert command.main([str(folder / "in.npy"), "--steps", "1", "-o", str(folder / "o.npy")]) == 0
    return np.load(folder / "o.npy")


def test_colours_are_smoothed_but_not_mixed(tmp_path):
    array = np.uint8(noise(5, 7, 3) * 9 + [0, 20, 40])
    smoothed = smoothed_once(array, tmp_path)
    np.testing.assert_allclose(smoothed.mean((0, 1)), array.mean((0, 1)), rtol=1e-5)
    assert (smoothed.std((0, 1)) < 0.9 * array.std((0, 1))).all()


def test_a_gap_in_a_flat_file_reaches_only_its_neighbours(tmp_path):
    smoothed = smoothed_once(np.array([1, 1, np.nan, 1, 1, 1, 1, 1], ">f8"), tmp_path)
    np.testing.assert_array_equal(smoothed, [1, np.nan, np.nan, np.nan, 1, 1, 1, 1])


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
