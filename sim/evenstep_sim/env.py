"""The reaching task as a Gymnasium environment. Kinematic: joints follow their targets, and nothing collides."""

import math
import re
import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from evenstep_sim import cameras, panda
from evenstep_sim.panda import Array
from evenstep_sim.scene import COLOURS, RATE_HZ, random_scene, random_sentence

ENV_ID = "evenstep/Reach-v0"
REACHED_METRES = 0.05  # from the centre of the block's top face
DWELL_TICKS = 15  # so that passing by does not count
MAX_TICKS = 150


class ReachEnv(gymnasium.Env[dict[str, Any], Array]):
    """Observations have OpenPI's keys. An action is 7 joint angles in radians, then the gripper from 0 (open) to 1.

    `reset(options={"prompt": ...})` replaces the sentence; it must name one colour, which becomes the target.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": RATE_HZ}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        image = spaces.Box(0, 255, (cameras.VIEW_HEIGHT, cameras.VIEW_WIDTH, 3), np.uint8)
        self.action_space = spaces.Box(np.append(panda.LOWEST, 0), np.append(panda.HIGHEST, 1), dtype=np.float64)
        self.observation_space = spaces.Dict(
            {
                "prompt": spaces.Text(1000, charset=string.printable),
                "observation/joint_position": spaces.Box(panda.LOWEST, panda.HIGHEST, dtype=np.float64),
                "observation/gripper_position": spaces.Box(0, 1, (1,), np.float64),
                **dict.fromkeys(cameras.VIEW_KEYS, image),
            }
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.scene = random_scene(self.np_random)
        colour = str(self.np_random.choice(list(COLOURS)))
        self.prompt = (options or {}).get("prompt") or random_sentence(self.np_random, colour)
        self.target = named_colour(self.prompt)
        self.joints, self.gripper = self.scene.start, 0.0
        self._ticks = self._dwell = 0
        return self.observe(), self._info()

    def step(self, action: Array) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        success, out_of_time = self.advance(action)
        return self.observe(), float(success), success, out_of_time, self._info()

    def advance(self, action: Array) -> tuple[bool, bool]:
        """`step` without the cameras, which are most of its cost. Returns `terminated` and `truncated`."""
        action = np.asarray(action, np.float64)
        if action.shape != (8,) or not np.isfinite(action).all():
            raise ValueError(f"action: got {action!r:.100}, need 8 finite numbers")
        most = panda.TOP_SPEED / RATE_HZ
        self.joints = (self.joints + (action[:7] - self.joints).clip(-most, most)).clip(panda.LOWEST, panda.HIGHEST)
        self.gripper = float(action[7].clip(0, 1))
        self._ticks += 1
        self._dwell = self._dwell + 1 if self._distance() <= REACHED_METRES else 0
        success = self._dwell >= DWELL_TICKS
        return success, not success and self._ticks >= MAX_TICKS

    def render(self) -> Any:
        return cameras.spectator_view(self.scene, self.joints, self.gripper, 288, 384)

    def _distance(self) -> float:
        return math.dist(panda.fingertip(self.joints), self.scene.top_of(self.target))

    def _info(self) -> dict[str, Any]:
        return {"target": self.target, "distance_m": self._distance(), "is_success": self._dwell >= DWELL_TICKS}

    def observe(self) -> dict[str, Any]:
        return {
            "prompt": self.prompt,
            "observation/joint_position": self.joints.copy(),
            "observation/gripper_position": np.array([self.gripper]),
            **dict(zip(cameras.VIEW_KEYS, cameras.views(self.scene, self.joints, self.gripper), strict=True)),
        }


def named_colour(prompt: str) -> str:
    named = [colour for colour in COLOURS if re.search(rf"\b{colour}\b", prompt, re.IGNORECASE)]
    if len(named) != 1:
        raise ValueError(f"prompt: got {len(named)} colours, need exactly one of {', '.join(COLOURS)}")
    return named[0]


gymnasium.register(ENV_ID, f"{__name__}:ReachEnv")
