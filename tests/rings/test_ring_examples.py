import pytest

from examples import delay_line


def test_the_echo_is_recovered():
    assert delay_line.main(samples=1000) == pytest.approx((0.6, 100.4), abs=0.01)


def test_the_agent_trains():
    pytest.importorskip("gymnasium")
    from examples import cartpole_dqn

    assert len(cartpole_dqn.main(steps=200)) > 2
