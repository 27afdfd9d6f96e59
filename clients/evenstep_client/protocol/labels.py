"""Says where a request came from, for the log and the recording.

No label changes an action, so none may cost a robot its reply: a long id is cut, and what cannot be read is left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import numpy as np

from evenstep_client.v1 import policy_pb2 as pb

MAX_ID_LENGTH = 128
_LATEST_SECONDS = 2**32  # in 2106; a time in milliseconds is beyond it


@dataclass(frozen=True)
class Labels:
    robot_id: str = ""
    episode_id: str = ""
    capture_time: float | None = None  # of the images: seconds since 1970 on the robot's clock

    @classmethod
    def from_dict(cls, observation: Mapping[str, Any]) -> "Labels":
        episode = _id(observation.get("episode_id")) or _id(observation.get("session_id"))
        return cls(_id(observation.get("robot_id")), episode, _time(observation.get("capture_time")))

    @classmethod
    def from_proto(cls, message: pb.InferRequest) -> "Labels":
        time = message.capture_time
        return cls(_id(message.robot_id), _id(message.episode_id), _time(time.seconds + time.nanos / 1e9))

    def write(self, message: pb.InferRequest) -> None:
        message.robot_id, message.episode_id = self.robot_id, self.episode_id
        if self.capture_time is not None:
            message.capture_time.FromMicroseconds(round(self.capture_time * 1e6))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def __str__(self) -> str:
        """To follow a request's id in a line of the log. `repr` escapes line breaks and control characters."""
        given = ", ".join(f"{name} {value!r}" for name, value in self.given().items())
        return given and f" ({given})"


def _id(value: Any) -> str:
    if isinstance(value, bytes):
        value = value[: 4 * MAX_ID_LENGTH].decode(errors="replace")
    elif isinstance(value, int | np.integer | UUID):
        value = str(value)
    return value[:MAX_ID_LENGTH].encode(errors="replace").decode() if isinstance(value, str) else ""


def _time(value: Any) -> float | None:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return float(value) if is_number and 0 < value < _LATEST_SECONDS else None
