"""The video that a policy expects to see while its actions run."""

import asyncio
import math
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, InputError
from evenstep_service.errors import out_of_time
from evenstep_service.runtime.background import DeviceTurns, in_thread
from evenstep_service.runtime.batching import ScheduledRequest
from evenstep_service.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from evenstep_policy.policy import Policy

_MAX_VIDEO_BYTES = MAX_MESSAGE_BYTES - 2**20  # the rest is for the actions


def check_rollout(policy: "Policy") -> None:
    if (size := policy.video_bytes()) > _MAX_VIDEO_BYTES:
        raise InputError("return_video", f"this policy's video has {size} bytes, and a reply holds {_MAX_VIDEO_BYTES}")


class Rollouts:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._decoding = asyncio.Lock()  # one at a time bounds the decoder's memory

    async def decode(self, work: ScheduledRequest) -> NDArray[Any]:
        """Decodes the video of a request whose actions are finished."""
        turns, started = DeviceTurns(self._scheduler, work.engine), time.monotonic()
        decode = partial(work.policy.predicted_video, work.job, turns.take)
        try:
            async with asyncio.timeout(None if work.deadline == math.inf else work.deadline - started), self._decoding:
                return await in_thread(decode, turns.stop)
        except TimeoutError:
            raise out_of_time() from None
        finally:
            work.seconds["finish"] += time.monotonic() - started
