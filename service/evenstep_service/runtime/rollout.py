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


async def decode_rollout(work: ScheduledRequest, scheduler: Scheduler, turn: asyncio.Lock) -> NDArray[Any] | None:
    """Decodes a finished request's video, if it asks for one. One at a time bounds the decoder's memory."""
    if not work.request.return_video:
        return None
    turns, started = DeviceTurns(scheduler, work.engine), time.monotonic()
    try:
        async with asyncio.timeout(None if work.deadline == math.inf else work.deadline - started), turn:
            return await in_thread(partial(work.policy.predicted_video, work.job, turns.take), turns.stop)
    except TimeoutError:
        raise out_of_time() from None
    finally:
        work.seconds["finish"] += time.monotonic() - started
