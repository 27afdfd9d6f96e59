"""A short run of `benchmarks.gate_rates`: the gate on SmolLM2's trained weights."""

import pytest

from benchmarks import gate_rates
from tests.support.trained import trained_checkpoint

pytestmark = pytest.mark.system


@pytest.mark.parametrize("precision", gate_rates.PRECISIONS)
def test_a_correct_engine_that_rounds_differently_passes_and_every_fault_fails(precision, tmp_path):
    with gate_rates.surroundings():
        study = gate_rates.Study(trained_checkpoint(layers=3), precision, tmp_path)
        sound = [check for seed in (0, 1) for check in study.sound(seed)]
        faulty = study.faulty(0)
    assert [check for check in sound if not check.passed] == [] and min(check.error for check in sound) > 1e-3
    assert [name for name, checks in faulty.items() if all(check.passed for check in checks)] == []
    blamed = {check.shape for check in faulty["one shape 30% too large"] if not check.passed}
    assert blamed == {str(gate_rates.ONE_SHAPE)}
