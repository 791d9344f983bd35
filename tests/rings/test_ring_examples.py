import jax
import numpy as np
import pytest

from examples import cartpole_dqn, delay_line


def test_the_echo_is_recovered():
    assert delay_line.main(samples=1000) == pytest.approx((0.6, 100.4), abs=0.01)


def test_the_cart_and_pole_are_gymnasium_s():
    theirs = pytest.importorskip("gymnasium").make("CartPole-v1")
    state, fell, pushed = theirs.reset(seed=0)[0], False, jax.jit(cartpole_dqn.pushed)
    for action in np.random.default_rng(0).integers(2, size=200).tolist():
        (state, fell), (expected, _, ended, *_) = pushed(state, action), theirs.step(action)
        np.testing.assert_allclose(state, expected, atol=1e-4)
        assert fell == ended
        if fell:
            break
    assert fell


def test_the_agent_learns(tmp_path):
    # Rounding changes the course of a run, and a trained agent has lapses, so this takes its best
    # 500 steps. Random actions last 22.
    (curve,) = cartpole_dqn.main(tmp_path / "curve.png", steps=3000, seeds=1)
    assert curve[0] < 60 and curve.max() > 100
