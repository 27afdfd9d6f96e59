"""A request in, a reply out. Every front door calls this, and it knows none of them."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from evenstep_client._images import decode_image
from evenstep_client._wire import IMAGE_KEYS, Reply, Request
from evenstep_policy.observation import Observation
from evenstep_policy.settings import Sampling
from evenstep_service.failures import BudgetExpired, Failure, NotReady, describe
from evenstep_service.metrics import STAGES, Metrics
from evenstep_service.scheduler import Scheduler, Work
from evenstep_service.terminal import one_line

if TYPE_CHECKING:
    from evenstep_engines.startup import LoadedPolicy

logger = logging.getLogger(__name__)

_PREPARE_THREADS = 2
_DEADLINE_SKEW_SECONDS = 0.05  # a client's clock started before ours, so it hangs up a little before our deadline


@dataclass
class _Call:
    arrived: float  # this and `deadline` are on the time.monotonic() clock
    deadline: float
    request_id: str = field(default_factory=lambda: secrets.token_hex(8))


class Core:
    """Use it from one event loop. It refuses requests until a policy is installed."""

    def __init__(self, metrics: Metrics) -> None:
        self.scheduler = Scheduler()
        self._metrics = metrics
        self._pool = ThreadPoolExecutor(_PREPARE_THREADS, thread_name_prefix="prepare")
        self._loaded: LoadedPolicy | None = None
        self._in_flight: Counter[int] = Counter()  # requests, by the id of the policy that took them
        self._stopping = False
        metrics.ready.set_function(lambda: self.ready)

    @property
    def ready(self) -> bool:
        return self._loaded is not None and not self._stopping and not self.scheduler.device_lost.done()

    def install(self, loaded: "LoadedPolicy") -> None:
        """Later requests go to `loaded`, which must be warm. The core closes it."""
        old, self._loaded = self._loaded, loaded
        self._metrics.describe_policy(loaded)
        if old is not None:
            self._close_if_retired(old)

    def current(self) -> "LoadedPolicy":
        if self._stopping:
            raise NotReady("the server is shutting down")
        if self._loaded is None:
            raise NotReady("the server is still loading and warming the policy; wait for health to report SERVING")
        return self._loaded

    async def infer(self, read: Callable[[], Request], timeout: float | None = None) -> Reply:
        """Answers the request that `read` decodes, off the event loop. Raises only `Failure`, or is cancelled.

        `timeout` is the transport's own deadline, in seconds from now. Cancelling the call drops its work.
        """
        now = time.monotonic()
        call = _Call(now, math.inf if timeout is None else now + timeout)
        try:
            reply = await self._answer(call, read)
        except asyncio.CancelledError:
            expired = time.monotonic() >= call.deadline - _DEADLINE_SKEW_SECONDS
            self._metrics.count_request("BUDGET_EXPIRED" if expired else "CANCELLED")
            raise
        except Exception as error:
            raise self._record_failure(call, error) from None
        self._metrics.count_request("OK")
        self._metrics.time_request(reply.timings_s)
        return reply

    def stop_admitting(self) -> None:
        """Requests that were already admitted go on."""
        self._stopping = True

    def close(self, timeout: float | None = None) -> bool:
        """False if the device is still busy after `timeout` seconds, in which case the policy stays open."""
        self.stop_admitting()
        self._pool.shutdown(wait=False, cancel_futures=True)
        idle = self.scheduler.close(timeout)
        if idle and self._loaded is not None:
            self._loaded.close()
        return idle

    async def _answer(self, call: _Call, read: Callable[[], Request]) -> Reply:
        loaded = self.current()
        self._in_flight[id(loaded)] += 1
        try:
            return await self._answer_with(loaded, call, read)
        finally:
            self._in_flight[id(loaded)] -= 1
            self._close_if_retired(loaded)

    def _close_if_retired(self, loaded: "LoadedPolicy") -> None:
        if loaded is not self._loaded and not self._in_flight[id(loaded)] and self.ready:
            del self._in_flight[id(loaded)]
            self.scheduler.call_when_idle(loaded.close)

    async def _answer_with(self, loaded: "LoadedPolicy", call: _Call, read: Callable[[], Request]) -> Reply:
        work = await asyncio.wrap_future(self._pool.submit(_prepare, loaded, call, read))
        result = asyncio.wrap_future(self.scheduler.submit(work))
        try:
            # The scheduler looks at deadlines only between steps; the client should not wait for that.
            await asyncio.wait(
                [result], timeout=None if work.deadline == math.inf else work.deadline - time.monotonic()
            )
        finally:
            result.cancel()
        if result.cancelled():
            raise BudgetExpired
        chunk = result.result()
        total = time.monotonic() - call.arrived
        timings = dict.fromkeys(STAGES, 0.0) | work.seconds
        return Reply(
            actions=chunk.actions,
            action_space=chunk.action_space,
            rate_hz=chunk.rate_hz,
            seed=chunk.seed,
            timings_s=timings | {"queue": max(0.0, total - sum(timings.values())), "total": total},
            prompt_tokens=work.job.prompt_tokens,
            forward_passes=work.job.forward_passes,
            policy_fingerprint=loaded.fingerprint,
            request_id=call.request_id,
        )

    def _record_failure(self, call: _Call, error: Exception) -> Failure:
        failure = describe(error, call.request_id)
        self._metrics.count_request(failure.reason)
        if failure.code == "INTERNAL":
            logger.error("request %s failed", call.request_id, exc_info=error)
        elif failure.code == "INVALID_ARGUMENT":
            logger.info("request %s refused: %s", call.request_id, one_line(str(failure)))
        return failure


def _prepare(loaded: "LoadedPolicy", call: _Call, read: Callable[[], Request]) -> Work:
    started = time.monotonic()
    request = read()
    if request.time_budget_s is not None:
        call.deadline = min(call.deadline, call.arrived + request.time_budget_s)
    if started >= call.deadline:
        raise BudgetExpired
    sampling = Sampling(request.num_steps, request.guidance, request.shift)
    seed = secrets.randbits(31) if request.seed is None else request.seed
    job = loaded.policy.prepare(_observation(request), seed, sampling)
    work = Work(loaded.policy, loaded.graphs.engine, job, call.deadline)
    work.seconds["prepare"] = time.monotonic() - started
    return work


def _observation(request: Request) -> Observation:
    values = {part.name: getattr(request, part.name) for part in fields(Observation)}
    for name, key in IMAGE_KEYS.items():
        if isinstance(values[name], bytes):
            values[name] = decode_image(key, values[name])
    return Observation(**values)
