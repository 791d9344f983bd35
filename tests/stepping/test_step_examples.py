import jax
import numpy as np
import pytest
from matplotlib.axes import Axes

from examples import gray_scott, heated_channel, seismic_inversion, staggered_wave
from jaxstencil.lowering import registry


def test_the_heated_channel_converges_at_second_order(tmp_path):
    orders = heated_channel.main(tmp_path / "picture.png", sizes=(8, 16, 32))
    np.testing.assert_allclose(orders, 2, atol=0.05)


def test_gray_scott_matches_numpy(tmp_path):
    grown = gray_scott.main(tmp_path / "picture.png", size=48, steps=100)
    (u, v), (feed, kill) = gray_scott.seeded(48), gray_scott.PATTERNS["coral"]
    spread = lambda f: sum(np.roll(f, k, axis) for axis in (0, 1) for k in (1, -1)) - 4 * f
    for _ in range(100):
        made = u * v * v
        u, v = (
            u + 0.16 * spread(u) - made + feed * (1 - u),
            v + 0.08 * spread(v) + made - (feed + kill) * v,
        )
    np.testing.assert_allclose(grown[1], v, atol=1e-5)


def test_the_staggered_wave_keeps_its_energy(tmp_path, monkeypatch):
    pictures = []
    monkeypatch.setattr(Axes, "imshow", lambda _, picture, *__, **___: pictures.append(picture))
    energies = staggered_wave.main(tmp_path / "picture.png", size=96)
    np.testing.assert_allclose(energies, energies[0], rtol=1e-5)
    # A pulse that stood still would keep its energy too. In 36 steps, this one goes 18 cells.
    distances = np.hypot(*(np.indices((96, 96)) - np.reshape([47.5, 23.75], (2, 1, 1))))
    assert np.average(distances, weights=np.square(pictures[0])) == pytest.approx(18, abs=2)


def test_the_inversion_recovers_the_anomaly_on_fused_steps(tmp_path):
    with registry.collect_notes() as notes:
        left = seismic_inversion.main(tmp_path / "picture.png", size=60, shots=4, iterations=15)
    assert left < 0.6
    assert notes, "nothing ran as native code"
    assert not [note for note in notes if "per pass" not in note], "a stencil ran on its own"


def test_the_seismic_traces_are_devitos():
    devito = pytest.importorskip("devito")
    survey = seismic_inversion.Survey(60, layer=10)
    speed, source, steps = survey.true_speed(), survey.ring(4)[1], len(survey.wavelet)
    grid = devito.Grid(speed.shape, extent=(59.0, 59.0))
    u = devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=4)
    c, damping = (devito.Function(name=name, grid=grid) for name in ("c", "damping"))
    c.data[:], damping.data[:] = np.asarray(speed), survey.damping
    shot, heard = (
        devito.SparseTimeFunction(name=name, grid=grid, npoint=len(at), nt=steps, coordinates=at)
        for name, at in [("shot", source[None]), ("heard", survey.receivers)]
    )
    shot.data[:, 0] = survey.wavelet
    equation = u.dt2 / c**2 + damping * u.dtc - u.laplace
    operator = devito.Operator(
        [
            devito.Eq(u.forward, devito.solve(equation, u.forward)),
            shot.inject(u.forward, shot / (1 / c**2 + damping / 2)),
            heard.interpolate(u),
        ]
    )
    operator.apply(time_m=0, time_M=steps - 1, dt=1)
    traces = jax.jit(survey.record)(speed, source)
    np.testing.assert_allclose(traces, heard.data, atol=1e-4 * np.abs(heard.data).max())
