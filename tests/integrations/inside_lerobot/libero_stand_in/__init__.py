"""Puts a still scene with LIBERO's cameras, state and action behind `--env.type=libero`. It notes its actions."""

import json

import gymnasium
import numpy as np
from gymnasium import spaces
from lerobot.envs.configs import LiberoEnvConfig

PIXELS = dict(
    zip(("image", "image2"), np.random.default_rng(0).integers(0, 255, (2, 360, 360, 3), np.uint8), strict=True)
)
TASK, STATE = "open the drawer", np.float32([-0.11, 0.07, 0.93, 0.98, -0.31, -0.05, 0.036, -0.036])


class Scene(gymnasium.Env):
    _max_episode_steps, task_description = 3, TASK
    action_space = spaces.Box(-np.inf, np.inf, (7,))
    observation_space = spaces.Dict(
        pixels=spaces.Dict({name: spaces.Box(0, 255, (360, 360, 3), np.uint8) for name in PIXELS}),
        agent_pos=spaces.Box(-1, 1, (8,)),
    )

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return {"pixels": PIXELS, "agent_pos": STATE}, {"is_success": False}

    def step(self, action):
        with open("results", "a") as file:
            print(json.dumps(action.tolist()), file=file)
        self._steps += 1
        seen = {"pixels": PIXELS, "agent_pos": STATE}
        return seen, 0.0, False, self._steps == self._max_episode_steps, {"is_success": False}


def sim_settings(config):
    names = {"state_names": [f"state_{i}" for i in range(8)], "action_names": [f"action_{i}" for i in range(7)]}
    return {
        "type": "gym",
        "task": config.task,
        "fps": config.fps,
        "control_mode": "position",
        "kwargs": {"gym_id": "libero/scene"},
    } | names


gymnasium.register("libero/scene", Scene, order_enforce=False)
LiberoEnvConfig.sim_settings = sim_settings
