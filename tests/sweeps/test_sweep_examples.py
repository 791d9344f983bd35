import jax
import numpy as np

from examples import time_warping, travel_times


def test_travel_times_are_distances_and_the_medium_is_recovered(tmp_path):
    distances = np.hypot(*(np.mgrid[:24, :24] - np.array([5, 9])[:, None, None]))
    times = travel_times.travel_times(np.full((24, 24), 2, np.float32), (5, 9))
    # The scheme is of first order, and exact along the axes.
    np.testing.assert_allclose(times, 2 * distances, atol=2)
    np.testing.assert_allclose(times[5], 2 * distances[5])
    before, after = travel_times.main(tmp_path / "picture.png", size=24, descents=20)
    assert after < before / 10


def test_the_mean_under_warping_keeps_its_peak(tmp_path):
    plain, warped = time_warping.main(tmp_path / "picture.png", count=6, length=64, descents=60)
    assert plain.max() < 0.6 < 0.85 < warped.max()
    matches = jax.jit(time_warping.alignment)(np.float32([0, 1, 0]), np.float32([0, 0, 1, 0]))
    np.testing.assert_allclose(matches, [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], atol=1e-5)
