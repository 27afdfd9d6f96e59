"""The part of the plug-in that needs no LeRobot. tests/integrations has the rest."""

import json
import runpy

import numpy as np
import pytest

from evenstep_client import PolicyError
from evenstep_client.protocol.messages import ALL_BLANK
from evenstep_policy.pi05.settings import ASSUMED_RATE_WARNING
from tests.support.cases import ROOT

rows_to_execute = runpy.run_path(ROOT / "clients/lerobot_policy_evenstep/limits.py")["rows_to_execute"]
JAW = {"name": "jaw", "start": 0, "width": 1, "unit": "percent", "lowest": [0], "highest": [100], "max_velocity": [100]}


def execute(targets, state, last=None, **stated):
    """At 10 Hz, so that a step is 10."""
    reply = {"actions": np.float32(targets)[:, None], "action_space": "absolute", "rate_hz": 10.0, "policy_id": "abc"}
    reply |= {"columns": json.dumps([JAW])} | stated
    return rows_to_execute(reply, {"observation.state": np.ravel(state)}, last and np.float32([last]))[:, 0]


def test_rows_within_the_limits_are_unchanged():
    assert execute([55, 60, 52], 50).tolist() == execute([55, 60, 52], 50, last=58).tolist() == [55, 60, 52]


def test_targets_keep_to_range_and_speed():
    assert execute([150] * 4, 75) == pytest.approx([85, 95, 100, 100], abs=0.01)
    assert execute([0] * 2, 75, last=90) == pytest.approx([65, 55], abs=0.01)


def test_a_state_of_its_own_width_leaves_the_last_row_as_the_start():
    assert execute([0] * 2, [1, 2, 3], last=90) == pytest.approx([80, 70], abs=0.01)


def test_motions_keep_to_their_range():
    columns = json.dumps([JAW | {"lowest": [-1], "highest": [1], "max_velocity": []}])
    assert execute([3, 0.5, -2], 75, last=1, action_space="relative", columns=columns).tolist() == [1, 0.5, -1]


def test_a_grip_on_an_object_stays_closed_from_one_chunk_to_the_next():
    assert execute([100] * 2, 40, last=100).tolist() == [100, 100]


def test_a_runner_that_is_told_the_rate_takes_a_guessed_one():
    assert execute([55], 50, warnings=ASSUMED_RATE_WARNING).tolist() == [55]


def test_blank_cameras_end_the_run():
    with pytest.raises(PolicyError, match=ALL_BLANK):
        execute([50], 50, warnings=ALL_BLANK)
