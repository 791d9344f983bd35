import numpy as np
import pytest

from examples import delay_line


def test_the_echo_is_recovered():
    assert delay_line.main(samples=1000) == pytest.approx((0.6, 100.4), abs=0.01)


def test_the_agent_trains():
    pytest.importorskip("gymnasium")
    from examples import cartpole_dqn

    # Rounding changes the course of a run, and a trained agent has lapses, so this takes its best
    # five episodes in a row. Those average over 150 steps, and under 50 if nothing is learned.
    lengths = cartpole_dqn.main(steps=4000)
    assert np.convolve(lengths, np.ones(5) / 5, "valid").max() > 100
