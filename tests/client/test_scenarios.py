"""Python's runner plays the scenarios that it shares with the C++ one."""

import pytest

from evenstep_client import ChunkRunner
from tests.support.scenarios import assert_same, play_in_python, stored_scenarios


@pytest.mark.parametrize("scenario", stored_scenarios(), ids=lambda scenario: scenario.name)
def test_the_python_runner_does_as_scripted(scenario):
    assert_same(play_in_python(scenario), scenario.expected, scenario.name)


def test_rows_are_not_both_committed_and_guides():
    with pytest.raises(ValueError, match="guide: got it and commit"):
        ChunkRunner(None, commit=True, guide=True)
