from dataclasses import dataclass

from evenstep_policy.robots.base import RobotSpec
from evenstep_policy.robots.description import describe_robot
from evenstep_policy.settings import PolicySettings
from evenstep_policy.values import setting

CHUNK, WIDTH, HIDDEN, SIDE = 5, 3, 8, 16


@dataclass(frozen=True)
class ToySettings(PolicySettings):
    robot: RobotSpec
    toy_gain: float = setting(1.0, "Multiplies the actions.")
    num_steps, action_chunk_size, conditioning_fps, action_space = 2, CHUNK, 10.0, "relative"
    use_state, history_length, image_height, image_width = False, 0, SIDE, SIDE

    def as_json(self):
        return {"toy_gain": self.toy_gain, "robot": describe_robot(self.robot)}


SETTINGS = ToySettings
