"""The policy: one request for each environment of a batch, and a queue of the rows that come back."""

import itertools
import json
import logging
import sys
import weakref
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import yaml
from lerobot.configs import parser
from lerobot.policies.pretrained import PreTrainedPolicy
from lerobot.utils.constants import OBS_STATE

from evenstep_client import PolicyError
from lerobot_policy_evenstep.configuration_evenstep import CANNOT_TRAIN, EvenstepConfig
from lerobot_policy_evenstep.limits import rows_to_execute

_log = logging.getLogger(__name__)

_ROLLOUT_FPS = 30.0  # lerobot-rollout's default
_RATE_GUESSED = "rate_hz is a guess"  # the server's words, in a warning

Batch = dict[str, Any]


class EvenstepPolicy(PreTrainedPolicy):
    config_class = EvenstepConfig
    name = "evenstep"

    def __init__(self, config: EvenstepConfig, **_: Any) -> None:
        super().__init__(config)
        self._robot, self._settings = config.info["robot"], config.info["settings"]
        is_rollout = Path(sys.argv[0]).stem.replace("_", "-") == "lerobot-rollout"
        self._has_default_fps = is_rollout and _check_rollout(config) is None
        self._client = config.client()
        weakref.finalize(self, self._client.close)
        self._seeds = None if config.seed is None else itertools.count(config.seed)
        self._action_queue: deque[torch.Tensor] = deque()  # LeRobot knows it by this name
        self._states: deque[torch.Tensor] = deque(maxlen=config.n_obs_steps)
        self._last: torch.Tensor | None = None  # [environments, width]: the latest rows known to have gone out
        self._tasks: list[str] = []
        self._warned: set[str] = set()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: EvenstepConfig | None = None, **_: Any
    ) -> "EvenstepPolicy":
        """There are no weights to load."""
        return cls(config or EvenstepConfig.from_pretrained(pretrained_name_or_path)).eval()

    def _save_pretrained(self, save_directory: Path) -> None:
        self.config._save_pretrained(save_directory)

    def reset(self) -> None:
        self._action_queue.clear()
        self._states.clear()
        self._last = None

    def select_action(self, batch: Batch, **options: Any) -> torch.Tensor:
        """[environments, width]. The environments share one queue, so a new task in any of them renews all."""
        if (tasks := self._tasks_of(batch)) != self._tasks:
            self._tasks = tasks
            self._action_queue.clear()
        if self.config.n_obs_steps > 1 and OBS_STATE in batch:
            copies = 1 if self._states else self.config.n_obs_steps  # before its episode, the robot stood still
            self._states.extend([batch[OBS_STATE].clone()] * copies)
            batch = batch | {OBS_STATE: torch.stack(list(self._states), 1)}
        if not self._action_queue:
            chunk = self.predict_action_chunk(batch, **options)
            self._action_queue.extend(chunk[:, : self.config.n_action_steps].unbind(1))
        self._last = self._action_queue.popleft()
        return self._last.clone()

    def predict_action_chunk(
        self,
        batch: Batch,
        noise: torch.Tensor | None = None,
        inference_delay: int | None = None,
        prev_chunk_left_over: torch.Tensor | None = None,
        execution_horizon: int | None = None,
    ) -> torch.Tensor:
        """[environments, chunk, width], in the robot's units. The rows that run during the wait are committed."""
        observations = [self._observation(batch, index, task) for index, task in enumerate(self._tasks_of(batch))]
        if noise is not None:
            if len(noise) != len(observations) or not self.config.info["noise_shape"]:  # an old server ignores it
                need = "need the noise_shape that the server states, for each environment"
                raise ValueError(f"noise: got shape {tuple(noise.shape)}, {need}")
            observations = [each | {"noise": own} for each, own in zip(observations, _array(noise), strict=True)]
        if prev_chunk_left_over is not None and prev_chunk_left_over.numel():
            self._last = prev_chunk_left_over.expand(len(observations), -1, -1)[:, 0].clone()
        if inference_delay and prev_chunk_left_over is not None:
            rows = prev_chunk_left_over.expand(len(observations), -1, -1)
            rows = rows[:, : min(inference_delay, self.config.chunk_size - 1)]
            for observation, committed in zip(observations, _array(rows), strict=True):
                observation["committed_actions"] = committed
                observation["committed_action_space"] = self._settings["action_space"]
        chunks, is_known = [], self._last is not None and len(self._last) == len(observations)
        for index, (observation, reply) in enumerate(zip(observations, self._ask(observations), strict=True)):
            if self._has_default_fps and _RATE_GUESSED in reply["warnings"]:
                raise ValueError(f"fps: missing, and {reply['warnings']}, or pass that as --fps")
            self._warn("the server warns: %s", reply["warnings"])
            if reply["limit_violations"]:
                self._warn("%s", "the policy's actions are beyond the robot's limits, and are kept within them")
            last = _array(self._last[index]) if self._last is not None and is_known else None
            chunks.append(rows_to_execute(reply, observation, last))
        return torch.from_numpy(np.stack(chunks)).to(self.config.device)

    def supports_rtc(self) -> bool:
        """LeRobot pads the rows left over by repeating the last, which holds a target but goes on with a motion."""
        return bool(self._robot["absolute"])

    def forward(self, batch: Batch) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def _tasks_of(self, batch: Batch) -> list[str]:
        cameras = self._cameras_in(batch) or list(self.config.camera_keys)  # even if all are optional, one must come
        if missing := [key for key in (*self.config.input_features, cameras[0], "task") if batch.get(key) is None]:
            got = ", ".join(key for key in batch if key.startswith("observation."))
            raise ValueError(f"{missing[0]}: missing from a batch with {got}; --rename_map gives keys other names")
        count, task = len(batch[cameras[0]]), batch["task"]
        tasks = [task] * count if isinstance(task, str) else list(task)
        if len(tasks) != count:
            raise ValueError(f"task: got {len(tasks)} for a batch of {count}, need one for each environment")
        if not all(tasks):
            raise ValueError("task: got an empty one, so the robot would move with no instruction; pass --task")
        return tasks

    def _cameras_in(self, batch: Batch) -> list[str]:
        return [key for key in self.config.camera_keys if batch.get(key) is not None]

    def _observation(self, batch: Batch, index: int, task: str) -> dict[str, Any]:
        keys = {*self._cameras_in(batch), *self.config.input_features}
        # A policy that is shown no state still has its first target checked against one.
        if self._robot["absolute"] and OBS_STATE in batch and batch[OBS_STATE].shape[-1] == self._robot["width"]:
            keys.add(OBS_STATE)
        seed = None if self._seeds is None else next(self._seeds) % 2**32
        arrays = {self.config.camera_keys.get(key, key): _array(batch[key][index]) for key in sorted(keys)}
        return arrays | {"task": task, "seed": seed}

    def _ask(self, observations: list[dict[str, Any]]) -> list[dict[str, Any]]:
        options: Any = {name: getattr(self.config, name) for name in ("num_steps", "guidance", "shift", "on_limit")}
        options["pinned_policy_id"] = self.config.info["policy_id"]  # the features hold for this policy alone
        if len(observations) == 1:  # a robot, which the server puts before any batch
            return [self._client.infer(observations[0], **options)]
        replies: list[dict[str, Any]] = []
        for outcome in self._client.infer_batch(observations, **options):
            if isinstance(outcome, PolicyError):
                outcome.add_note(f"in environment {len(replies)} of the batch")
                raise outcome
            replies.append(outcome)
        return replies

    def _warn(self, template: str, text: str) -> None:
        if text and text not in self._warned:
            self._warned.add(text)
            _log.warning(template, text)


def _array(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _check_rollout(config: EvenstepConfig) -> float | None:
    """Gives the fps that the user stated, if any.

    lerobot-rollout tells its policy neither how fast nor on what it executes rows, so this reads its arguments.
    """
    stored = {}
    if path := parser.parse_arg("config_path"):
        stored = (json.loads if path.lower().endswith(".json") else yaml.safe_load)(Path(path).read_bytes())
    stated = parser.parse_arg("fps") or stored.get("fps")
    fps = float(stated or _ROLLOUT_FPS)
    if fps > (rate_hz := config.info["settings"]["rate_hz"]) * 1.01:
        raise ValueError(f"fps: at {fps:g} the robot would move faster than the policy means; pass --fps={rate_hz:g}")
    is_real = (parser.parse_arg("robot.type") or stored.get("robot", {}).get("type")) != "sim"
    if is_real and config.info["robot"]["absolute"] is False and not config.action_feature_names:
        problem = "the policy gives motions, and an arm's .pos motors would take them for positions"
        raise ValueError(f"action_feature_names: missing; {problem}. If this robot's take motions, name them")
    return fps if stated else None
