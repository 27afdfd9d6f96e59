"""Real-time chunking: the rows that the robot has already decided on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.errors import InvalidInput
from tests.support.cases import case, relative_error


def load(example, cache):
    return load_policy(example.checkpoint, example.settings, EngineOptions("torch", None, cache), warm=False).policy


@pytest.mark.parametrize("name", ["edge-small", "edge-small-history", "edge-small-eef"])
def test_the_chunk_begins_with_them_and_the_rest_responds(name, engine_cache):
    example = case(name)
    policy, observation = load(example, engine_cache), example.typed_observation
    committed = policy.infer(observation, example.seed + 1).actions[:9].astype(np.float64)
    pinned = replace(observation, committed_actions=committed, committed_action_space=policy.settings.action_space)
    actions = policy.infer(pinned, example.seed).actions
    np.testing.assert_allclose(actions[:9], committed, atol=1e-4)
    assert relative_error(actions[9:, -1], np.array(example.expected["actions"])[9:, -1]) > 1e-3


def test_at_every_step_the_model_sees_their_noised_values(engine_cache):
    example = case("edge-small")
    policy, committed = load(example, engine_cache), np.full((4, 8), 0.25)
    job = policy.prepare(replace(example.typed_observation, committed_actions=committed), 3)
    noise = torch.from_numpy(np.random.RandomState(3).standard_normal((33, 64))[1:5, :8]).float()
    target = torch.tensor([0.25] * 7 + [0.75])  # the model's gripper runs the other way
    plain = np.linspace(0.999, 0, 5)
    for step, sigma in enumerate(5 * plain / (1 + 4 * plain)):
        while job.canvas is not None or job.trajectory.step < step:
            policy.step([job])
        rows = policy.layout.split(job.trajectory.state)["action"][1:5, :8]
        torch.testing.assert_close(rows, (1 - sigma) * target + sigma * noise, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("rows", "space", "cause"),
    [
        (np.zeros((32, 8)), "joint_pos", "fewer than a chunk"),
        (np.full((2, 8), np.nan), "joint_pos", "NaN"),
        (np.full((2, 8), 90.0), "joint_pos", "beyond"),
        (np.zeros((2, 8)), "midtrain", "action space is joint_pos"),
    ],
)
def test_unusable_rows_are_refused(rows, space, cause, engine_cache):
    example = case("edge-small")
    observation = replace(example.typed_observation, committed_actions=rows, committed_action_space=space)
    with pytest.raises(InvalidInput, match=f"committed_actions: .*{cause}"):
        load(example, engine_cache).prepare(observation, 0)
