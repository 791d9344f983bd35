"""A short run of random programs. `python -m tests.fuzz` does a long one."""

import dataclasses

import pytest

from tests.fuzz.check import BATCH, FAMILIES, Trial, outcomes


@pytest.mark.parametrize("batch", range(2))
def test_a_batch_of_seeds(batch):
    trials = [Trial.of(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    for trial, found in zip(trials, outcomes(trials)):
        assert set(found.values()) == {"agrees"}, f"seed {trial.seed}, {trial}: {found}"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    trial = Trial.of(100 + list(FAMILIES).index(family), family)
    assert all(trial.check(name) for name in trial.backends if "triton" not in name), trial


@pytest.mark.triton
@pytest.mark.parametrize(
    "family", ["stencil", "plain", "plain loop", "strided", "ring", "masked", "recurrence", "sweep"]
)
def test_each_primitive_in_the_interpreter(family):
    assert Trial.of(200, family).check("triton_interpreter")


def test_a_wrong_derivative_is_noticed():
    trials = (Trial.of(seed, "strided") for seed in range(BATCH, 1000))
    trial = next(x for x in trials if x.stack == ["grad"] and x.dtype == "float64")

    def slightly_wrong(*arguments):
        *values, slope = trial.program.ours(*arguments)
        return [*values, slope + 1e-4]

    program = dataclasses.replace(trial.program, ours=slightly_wrong)
    with pytest.raises(AssertionError, match="result 1 differs"):
        dataclasses.replace(trial, program=program).check("xla")
