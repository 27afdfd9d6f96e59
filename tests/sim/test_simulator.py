"""The arm, the task's rule, and the controllers against a scripted expert."""

import math
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from evenstep_sim import panda
from evenstep_sim.cameras import VIEW_KEYS
from evenstep_sim.env import DWELL_TICKS, ENV_ID, MAX_TICKS, ReachEnv
from evenstep_sim.episodes import Conditions, Episode, run_episode
from evenstep_sim.scene import COLOURS

READY = np.array([0, -1, 0, -3, 0, 2, 1]) * math.pi / 4
FLANGE_TO_TIP = 0.1034


@pytest.mark.parametrize(
    ("joints", "flange"),
    [
        (np.zeros(7), (0.088, 0, 0.926)),
        (READY, (0.30689, 0, 0.59028)),
        (READY + [math.pi / 2, 0, 0, 0, 0, 0, 0], (0, 0.30689, 0.59028)),
        (np.array([0, 0, 0, -2, 0, 2, 1]) * math.pi / 4, (0.5545, 0, 0.6245)),
    ],
)
def test_known_poses_of_a_panda(joints, flange):
    np.testing.assert_allclose(panda.fingertip(joints), np.subtract(flange, (0, 0, FLANGE_TO_TIP)), atol=1e-5)


def test_inverse_kinematics_points_down_within_the_joint_limits():
    for point in np.random.default_rng(0).uniform((0.35, -0.25, 0.05), (0.65, 0.25, 0.3), (50, 3)):
        joints = panda.pointing_down_at(point)
        np.testing.assert_allclose(panda.frames(joints)[-1, :3, 2:].T, [(0, 0, -1), point], atol=1e-9)
        assert (joints > panda.LOWEST).all() and (joints < panda.HIGHEST).all()


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")  # actions are joint angles, as on the robot
def test_it_follows_gymnasiums_interface():
    check_env(gymnasium.make(ENV_ID, render_mode="rgb_array").unwrapped)


def test_the_cameras_see_every_block():
    observation, _ = ReachEnv().reset(seed=0)
    pixels = np.concatenate([observation[key].reshape(-1, 3) for key in VIEW_KEYS]).astype(int)
    second, strongest = np.sort(pixels)[:, 1:].T
    assert set(pixels[strongest > 2 * second].argmax(1)) == {0, 1, 2}


@pytest.mark.parametrize("colour", COLOURS)
def test_only_staying_at_the_named_block_succeeds(colour):
    env = ReachEnv()
    env.reset(seed=3, options={"prompt": "Touch the RED one"})
    goal = np.append(panda.pointing_down_at(env.scene.top_of(colour)), 1)
    outcomes = [env.advance(goal)]
    while not any(outcomes[-1]):
        outcomes.append(env.advance(goal))
    assert outcomes[-1] == (colour == "red", colour != "red")
    assert DWELL_TICKS < len(outcomes) < MAX_TICKS if colour == "red" else len(outcomes) == MAX_TICKS


class Expert:
    def __init__(self, seed):
        env = ReachEnv()
        env.reset(seed=seed)
        self.goal, self.asked = panda.pointing_down_at(env.scene.top_of(env.target)), []

    def infer(self, observation):
        self.asked.append(observation)
        left = np.exp(-np.arange(1, 33) / 20)[:, None]
        joints = self.goal + left * (observation["observation/joint_position"] - self.goal)
        return {"actions": np.c_[joints, np.ones(32)]}


@pytest.mark.parametrize(("delay_ms", "ticks"), [(0, 0), (1, 1), (200, 3), (600, 9)])
def test_waiting_idles_for_the_delay_at_each_seam(delay_ms, ticks):
    episode = run_episode(Expert(0), 0, Conditions("wait", delay_ms))
    assert episode.success and len(episode.calls) > 1
    assert episode.idle_ticks == ticks * (len(episode.calls) - 1)


@pytest.mark.parametrize("controller", ["runner", "committed", "guided"])
def test_the_runner_never_idles_and_commits_or_guides_only_when_told(controller):
    expert = Expert(0)
    episode = run_episode(expert, 0, Conditions(controller, 600))
    assert episode.success and episode.idle_ticks == 0
    assert len(expert.asked[1].get("committed_actions", ())) == (9 if controller == "committed" else 0)
    assert len(expert.asked[1].get("previous_actions", ())) == (9 + 2 + 4 if controller == "guided" else 0)


def test_a_jump_between_chunks_is_measured():
    class Jumping(Expert):
        def infer(self, observation):
            self.asked.append(observation)
            return {"actions": np.tile(np.append(READY + 0.25 * (len(self.asked) > 1), 0), (32, 1))}

    assert run_episode(Jumping(0), 0, Conditions("wait")).seam_jump_rad == pytest.approx(0.25)
    assert 0.25 / 5 - 1e-6 < run_episode(Jumping(0), 0, Conditions("runner")).seam_jump_rad < 0.25 / 2


def test_jerk_counts_only_at_a_seam():
    """A step of 0.01 has the third differences 0.01, -0.02 and 0.01."""
    poses = [np.full(8, 0.01 * (tick >= 10) + (tick >= 25)) for tick in range(50)]
    episode = Episode(0, "", None, poses=poses, seams=[10, 40])
    assert episode.seam_jerks() == pytest.approx([0.02 * 15**3, 0])


def test_a_slow_server_does_not_change_simulated_time():
    class Slow(Expert):
        def infer(self, observation):
            time.sleep(0.15)
            return super().infer(observation)

    slow, quick = (run_episode(kind(0), 0, Conditions("wait", 200)) for kind in (Slow, Expert))
    np.testing.assert_array_equal(slow.poses, quick.poses)
