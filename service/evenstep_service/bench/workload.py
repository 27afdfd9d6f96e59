"""What is asked of the policy: observations, and tasks of chosen lengths."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from evenstep_policy.checkpoint.base import Checkpoint
from evenstep_policy.cosmos3.captions import robot_caption
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint, as_cosmos3
from evenstep_policy.cosmos3.policy import policy_canvas
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.tokenizer import Tokenizer, load_tokenizer
from evenstep_policy.errors import InvalidInput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.robots.registry import robot_for
from evenstep_policy.settings import MAX_PROMPT_TOKENS, PolicySettings
from evenstep_service.config.source import PolicySource
from evenstep_service.storage.observations import as_request, read_calibration

_TASK = "Put the banana in the bowl"
_FILLER = " a"  # a token or two in any vocabulary


@dataclass(frozen=True)
class Workload:
    checkpoint: Checkpoint
    settings: PolicySettings
    observations: Sequence[Observation]

    @property
    def task(self) -> str:
        return self.observations[0].prompt

    def request(self, index: int = 0, task: str | None = None) -> dict[str, Any]:
        """Returns an observation as a robot hands it to the client. The observations repeat."""
        request = as_request(self.observations[index % len(self.observations)])
        return request if task is None else request | {"prompt": task}

    def for_cosmos3(self, feature: str) -> "Cosmos3Workload":
        """Adds the tokenizer, or refuses `feature` for another family."""
        checkpoint = as_cosmos3(self.checkpoint, feature)
        assert isinstance(self.settings, Cosmos3Settings)
        return Cosmos3Workload(checkpoint, self.settings, self.observations, load_tokenizer(checkpoint))


@dataclass(frozen=True)
class Cosmos3Workload(Workload):
    checkpoint: Cosmos3Checkpoint
    settings: Cosmos3Settings
    tokenizer: Tokenizer

    def tokens(self, task: str) -> int:
        """Counts a task's tokens, with its caption. Any that is too long counts as one more than the limit."""
        caption = robot_caption(
            task, robot_for(self.settings).spec.caption, self.settings, policy_canvas(self.settings)
        )
        try:
            return len(self.tokenizer.encode(caption))
        except InvalidInput:
            return MAX_PROMPT_TOKENS + 1

    def task_of(self, tokens: int, opening: str) -> str:
        """Makes the longest task that begins with `opening` and has at most `tokens`, or else `opening` itself."""
        limit = min(tokens, MAX_PROMPT_TOKENS)
        too_many = bisect_left(range(limit + 1), True, key=lambda count: self.tokens(opening + _FILLER * count) > limit)
        return opening + _FILLER * max(too_many - 1, 0)

    def tasks_in_one_bucket(self, count: int, buckets: Sequence[int]) -> list[str]:
        """Makes tasks of lengths that differ from each other and the observations', in the first bucket with room."""
        seen = {self.tokens(observation.prompt) for observation in self.observations}
        by_bucket: dict[int, list[str]] = {}
        task = "Lift"
        while (tokens := self.tokens(task)) <= MAX_PROMPT_TOKENS:
            tasks = by_bucket.setdefault(bisect_left(buckets, tokens), [])
            if tokens not in seen:
                seen.add(tokens)
                tasks.append(task)
            if len(tasks) == count:
                return tasks
            task += _FILLER
        raise SettingsError(f"--prompt-buckets: no bucket has room for {count} task lengths")


def open_workload(source: PolicySource, observations: Path | None) -> Workload:
    settings = (checkpoint := source.open()).resolve_settings(source.settings)
    opened = replace(source, checkpoint=checkpoint)
    chosen = [_made_up(settings)] if observations is None else read_calibration(observations, opened, "--observations")
    return Workload(checkpoint, settings, chosen)


def _made_up(settings: PolicySettings) -> Observation:
    """An image of noise at the policy's own size, tiled or for each camera, and a robot at rest."""
    image = np.random.default_rng(0).integers(0, 256, (settings.image_height, settings.image_width, 3), np.uint8)
    state, cameras = robot_for(settings).resting_state(), settings.robot.cameras
    if cameras.resize == "letterbox":
        return Observation(_TASK, None, dict.fromkeys(cameras.names, image), state)
    return Observation(_TASK, image, state=state)
