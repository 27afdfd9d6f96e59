"""The options under `--policy.`, and the features that the server's robot description gives."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies import Cosmos3Config
from lerobot.utils.constants import ACTION, OBS_IMAGES, OBS_STATE

from evenstep_client import PolicyClient

CANNOT_TRAIN = "an evenstep policy has no weights to train; train the checkpoint that the server loads"
_HAND_WIDTH = 10  # a motion, two columns of a rotation, and the gripper
# For robots that LeRobot did not train: their cameras, as its simulator names them.
_SIMULATED_CAMERAS = {"libero": {"agentview": "image", "wrist": "image2"}, "pi05_libero": {"wrist_image": "image2"}}


@PreTrainedConfig.register_subclass("evenstep")
@dataclass
class EvenstepConfig(PreTrainedConfig):
    """Making one asks the server, because LeRobot compares features with an environment's before it makes a policy.

    LeRobot logs and saves every field, so the token is none of them: it comes from `token_file` or EVENSTEP_TOKEN.
    """

    address: str = "127.0.0.1:50051"  # several servers are joined by commas
    timeout: float = 60.0  # seconds for each call, and to wait for a server that is starting
    token_file: str | None = None
    tls: bool = False
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_server_name: str | None = None
    policy: str | None = None  # its name, on a server that has several
    pinned_policy_id: str | None = None
    jpeg_quality: int | None = None

    seed: int | None = None  # of the first request; each later one, in a batch too, takes the next number
    num_steps: int | None = None
    guidance: float | None = None
    shift: float | None = None
    on_limit: str | None = None
    n_action_steps: int | None = None  # rows of each chunk to execute; by default all
    # The policy's motors in the order of its rows, into which lerobot-rollout then puts the robot's.
    action_feature_names: list[str] | None = None

    device: str | None = "cpu"
    push_to_hub: bool = False
    normalization_mapping: dict[str, NormalizationMode] = field(default_factory=dict)  # the server normalises

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.client() as client:
            client.wait_until_ready(self.timeout)
            self.info = client.info()
        if not (robot := self.info["robot"]):
            raise ValueError(f"address: the server at {self.address} describes no robot; need one that serves a policy")
        if self.pinned_policy_id not in (None, policy_id := self.info["policy_id"]):
            raise ValueError(f"pinned_policy_id: got {self.pinned_policy_id}, and the server has {policy_id}")
        self.chunk_size: int = self.info["settings"]["action_chunk_size"]
        self.n_obs_steps = max(robot["state_rows"], 1)
        self.n_action_steps = self.chunk_size if self.n_action_steps is None else self.n_action_steps
        self.camera_keys = _camera_keys(self.info)
        self.input_features = _input_features(robot, self.info["settings"])
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (robot["width"],))}
        self.action_feature_names = _motors(self.action_feature_names, robot)
        self.validate_features()
        if robot["width"] == _HAND_WIDTH and self.info["family"] in ("edge", "nano"):
            self.__class__ = _Cosmos3HandConfig

    def client(self) -> PolicyClient:
        token = os.environ.get("EVENSTEP_TOKEN")
        if self.token_file:
            token = Path(self.token_file).expanduser().read_text(encoding="utf-8-sig").strip()
        tls = {name: getattr(self, name) for name in ("tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name")}
        addresses = [each.strip() for each in self.address.split(",")]
        options = {name: getattr(self, name) for name in ("policy", "timeout", "jpeg_quality")}
        return PolicyClient(addresses, token=token or None, **options, **tls)

    def validate_features(self) -> None:
        if not 1 <= (self.n_action_steps or 0) <= self.chunk_size:
            raise ValueError(f"n_action_steps: got {self.n_action_steps}, need 1 to the server's {self.chunk_size}")

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> list[int]:
        return list(range(self.chunk_size))

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def get_scheduler_preset(self) -> None:
        return None


@Cosmos3Config.register
class _Cosmos3HandConfig(EvenstepConfig):
    """Counts as a `Cosmos3Config`, for which alone LeRobot turns 10 values into LIBERO's 7, and only in LIBERO."""

    @classmethod
    def get_choice_name(cls, subcls: type) -> str:
        return "evenstep"


def _camera_keys(info: dict[str, Any]) -> dict[str, str]:
    """Maps LeRobot's key to the server's, for every image that the server reads if it comes."""
    robot, described = info["robot"], json.loads(info["robot_json"] or "{}").get("cameras", {})
    names = [*(each["name"] for each in robot["cameras"]), *described.get("spare", ()), *described.get("aliases", ())]
    return {_key_in_lerobot(robot, name): f"{OBS_IMAGES}.{name}" for name in names}


def _key_in_lerobot(robot: dict[str, Any], camera: str) -> str:
    return f"{OBS_IMAGES}.{_SIMULATED_CAMERAS.get(robot['name'], {}).get(camera, camera)}"


def _input_features(robot: dict[str, Any], settings: dict[str, Any]) -> dict[str, PolicyFeature]:
    """LeRobot requires each, so an optional camera is none. It compares only an image's channels, not its size."""
    shape = (3, *(robot[f"view_{side}_px"] or settings[f"image_{side}_px"] for side in ("height", "width")))
    required = [_key_in_lerobot(robot, each["name"]) for each in robot["cameras"] if not each["optional"]]
    features = {key: PolicyFeature(FeatureType.VISUAL, shape) for key in required}
    if robot["state_rows"]:
        features[OBS_STATE] = PolicyFeature(FeatureType.STATE, (robot["state_width"] or robot["width"],))
    return features


def _motors(given: list[str] | None, robot: dict[str, Any]) -> list[str] | None:
    """A checkpoint that knows its motors' names is served with a column for each."""
    stated = [each["name"] for each in robot["columns"]]
    if given is None:
        return stated if len(stated) == robot["width"] else None
    if len(given) != robot["width"] or len(set(given)) != len(given):
        raise ValueError(f"action_feature_names: got {given}, need {robot['width']} different names")
    if any(name in stated and stated.index(name) != i for i, name in enumerate(given)) and len(stated) == len(given):
        raise ValueError(f"action_feature_names: got {given}, but the server's order is {stated}")
    return given
