"""A request in, a reply out. Every frontend calls this, and it knows none of them."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from evenstep_client.protocol.labels import Labels
from evenstep_client.protocol.messages import InputError, Reply, Request, Sample
from evenstep_policy.errors import NonFiniteOutput
from evenstep_policy.robots.warnings import observation_warnings
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError, describe, out_of_time
from evenstep_service.messages import observation_of, reply_columns, sampling_of
from evenstep_service.observability.metrics import STAGES, Metrics
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.action_limits import check_samples, spread_of
from evenstep_service.runtime.admission import Admission, QueueSlot
from evenstep_service.runtime.batching import ScheduledRequest, fail
from evenstep_service.runtime.models import Routes, ServedModels, ServedPolicy
from evenstep_service.runtime.priority import robots
from evenstep_service.runtime.rollout import check_rollout, decode_rollout
from evenstep_service.runtime.scheduler import Scheduler
from evenstep_service.runtime.seeds import Seeds
from evenstep_service.storage.recording.messages import Exchange
from evenstep_service.storage.recording.recorder import Recorder

logger = logging.getLogger(__name__)

_PREPARE_THREADS = 2
_DEADLINE_SKEW_SECONDS = 0.05  # a client's clock started before ours, so it hangs up a little before our deadline
_DEFAULT_OPTIONS = ServingOptions()
_NO_LABELS = Labels()
_IDS = random.Random()  # its own, which nobody seeds; `secrets` would cost a system call

Read = Callable[[], Request]  # decodes a request; called off the event loop
Outcome = Reply | ServingError


def new_request_id() -> str:
    return f"{_IDS.getrandbits(64):016x}"


class _Postponed(Exception):
    """A request has been read, and its policy has yet to be made, or it needs more room than it was admitted with."""


class _Call:
    """One request on its way through the service. Times are time.monotonic()'s."""

    def __init__(self, read: Read, timeout: float | None, connection: robots.Connection, batched: bool = False) -> None:
        self.read, self.connection, self.batched = read, connection, batched
        self.arrived, self.request_id = time.monotonic(), new_request_id()
        self.deadline = math.inf if timeout is None else self.arrived + timeout
        self.stream: Hashable = None
        self.settled: asyncio.Event | None = None
        self.robot_id: Hashable = None  # set for as long as it seems default-sized
        self.request: Request | None = None  # while it is postponed
        self.policy: ServedPolicy | Future[ServedPolicy] | None = None  # once it is read
        self.name, self.labels = "", _NO_LABELS  # that policy's, and the request's
        self.sample_bytes = 0  # of its samples after the first, once it is read
        self.result: Future[ScheduledRequest] = Future()
        self.timer: asyncio.TimerHandle | None = None

    def on_queued(self) -> None:
        if self.result.done():
            return
        if self.settled is not None:
            self.settled.set()
        if self.deadline != math.inf:  # the scheduler looks only between steps, and the client should not wait for that
            delay = self.deadline - time.monotonic()
            self.timer = asyncio.get_running_loop().call_later(delay, fail, self.result, out_of_time())


class InferenceService:
    """Use it from one event loop. It refuses requests until a policy is installed in `models`."""

    def __init__(self, metrics: Metrics, options: ServingOptions = _DEFAULT_OPTIONS) -> None:
        self.metrics, self.options, self.scheduler = metrics, options, Scheduler(metrics.count_call)
        self.models = ServedModels(self.scheduler, metrics, options)
        self.stopping = self.models.stopping
        self.admission = Admission(options.max_queued_requests, options.max_queued_bytes)
        self._recorder = None if options.record is None else Recorder(options, metrics)
        self._video_turn = asyncio.Lock()
        self._seeds = Seeds(options.seed, options.deterministic_seed)
        self._pool = ThreadPoolExecutor(_PREPARE_THREADS, thread_name_prefix="prepare")
        self._bulk_pool = ThreadPoolExecutor(robots.BULK_THREADS, thread_name_prefix="prepare-bulk")
        self._connections: WeakValueDictionary[Hashable, robots.Connection] = WeakValueDictionary()
        metrics.ready.set_function(lambda: self.ready)
        metrics.queued_requests.set_function(lambda: self.admission.requests)
        metrics.queued_bytes.set_function(lambda: self.admission.bytes)

    @property
    def ready(self) -> bool:
        return self.models.started.is_set() and not self.stopping.is_set() and not self.scheduler.device_lost.done()

    async def infer(
        self,
        read: Read,
        size: int = 0,
        timeout: float | None = None,
        wait: bool = False,
        connection: Hashable = None,
        stream: Hashable = None,
        settled: asyncio.Event | None = None,
        is_bulk: bool = False,
    ) -> Reply:
        """Answers one request. Raises only `ServingError`, or is cancelled, which drops its work.

        `size` is the message's bytes, `timeout` the transport's own deadline in seconds from now, and `wait` says to
        wait in a full queue rather than fail. `connection` is equal for all requests on one connection, which is how
        robots are told from a client that sends many at once; None is a connection of its own. Likewise `stream`, whose
        next request must wait until this one has `settled`: it is queued, or has failed. `is_bulk` is for a request
        whose `read` alone is more work than a robot's.
        """
        identity = connection or stream or object()
        call = _Call(read, timeout, self._connections.setdefault(identity, robots.Connection(identity)))
        call.stream, call.settled = stream, settled
        is_bulk = is_bulk or size > robots.MAX_ROBOT_MESSAGE_BYTES
        return await self._serve(call, is_bulk, partial(self._admit, 1, size, wait))

    async def infer_batch(self, reads: Sequence[Read], size: int, timeout: float | None) -> list[Outcome]:
        """Answers each request as bulk work. The batch is admitted or refused whole; after that each ends alone."""
        # Not the connection that it came on: a robot in the same process may share that, and stays a robot.
        connection = robots.Connection()

        async def outcome(read: Read) -> Outcome:
            call = _Call(read, timeout, connection, batched=True)
            try:
                return await self._serve(call, True, lambda _: nullcontext(slot))
            except ServingError as failure:
                return failure

        try:
            async with self._admit(len(reads), size, wait=False, is_robot=False) as slot:
                return await asyncio.gather(*map(outcome, reads))
        except ServingError as failure:
            self.metrics.count_request(failure.reason, count=len(reads))
            raise

    def refusal(
        self, error: Exception, request_id: str = "", labels: Labels = _NO_LABELS, policy: str = ""
    ) -> ServingError:
        """Counts and logs a request that failed. Frontends call it for those that never reach `infer`."""
        request_id = request_id or new_request_id()
        failure = describe(error, request_id)
        self.metrics.count_request(failure.reason, policy)
        extra = {"facts": {"request_id": request_id, "reason": failure.reason} | labels.given()}
        if failure.code == "INTERNAL":
            logger.error("request %s failed%s", request_id, labels, exc_info=error, extra=extra)
        else:  # overload must not flood the log too
            level = logging.INFO if failure.code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION") else logging.DEBUG
            logger.log(level, "request %s refused: %s%s", request_id, one_line(str(failure)), labels, extra=extra)
        return failure

    def stop_admitting(self) -> None:
        """Refuses new requests. Those that have already arrived go on."""
        self.stopping.set()
        self.models.started.set()

    def close(self, timeout: float | None = None) -> bool:
        """Stops all work. Returns False, and leaves the models open, if the device is lost or busy after `timeout`."""
        self.stop_admitting()
        for pool in (self._pool, self._bulk_pool):
            pool.shutdown(wait=False, cancel_futures=True)
        # Freeing anything on a lost device can hang or abort.
        is_idle = not self.scheduler.device_lost.done() and self.scheduler.close(timeout)
        if self._recorder is not None:
            self._recorder.close()
        for model in self.models.current.values() if is_idle else ():
            model.close()
        return is_idle

    def _admit(self, requests: int, size: int, wait: bool, is_robot: bool) -> AbstractAsyncContextManager[QueueSlot]:
        # A small JPEG becomes a model's input and a block of noise, of several megabytes.
        job_bytes = max((each.loaded.policy.job_bytes for each in self.models.policies()), default=0)
        return self.admission.hold(requests, size + requests * job_bytes, wait, is_robot)

    async def _serve(
        self, call: _Call, is_bulk: bool, admit: Callable[[bool], AbstractAsyncContextManager[QueueSlot]]
    ) -> Reply:
        """A request's whole story."""
        as_robot = ExitStack()  # counts it among its connection's robots, until it is known to be too large
        try:
            if not is_bulk:
                call.robot_id = as_robot.enter_context(call.connection.sending(call.stream or call))
            # Admit: take a slot in the queue, and hold the models, one of which will answer.
            async with admit(not is_bulk and not call.connection.is_crowded) as slot, AsyncExitStack() as room:
                with self.models.hold() as models:
                    # Prepare on a worker thread, and schedule: the device's thread runs its steps among others'.
                    work = await self._compute(models, call, slot, as_robot, room)
                    work.ran_as_bulk |= not slot.is_robot
                    # Check the actions against the robot's limits, and reply.
                    assert isinstance(served := call.policy, ServedPolicy)
                    checked = self._check(call, work, served)
                    video = await decode_rollout(work, self.scheduler, self._video_turn)
                    reply = self._reply(call, work, served, checked)
                    return reply if video is None else replace(reply, video=video)
        except asyncio.CancelledError:
            expired = time.monotonic() >= call.deadline - _DEADLINE_SKEW_SECONDS
            self.metrics.count_request("BUDGET_EXPIRED" if expired else "CANCELLED", call.name)
            raise
        except Exception as error:
            raise self.refusal(error, call.request_id, call.labels, call.name) from None
        finally:
            self.metrics.count_robot(call.name, call.robot_id)
            as_robot.close()
            call.result.cancel()
            if call.timer is not None:
                call.timer.cancel()
            if call.settled is not None:
                call.settled.set()

    async def _compute(
        self, models: Routes, call: _Call, slot: QueueSlot, as_robot: ExitStack, room: AsyncExitStack
    ) -> ScheduledRequest:
        """Robots and bulk work have threads of their own, and a request's size shows only once it has been read."""
        loop = asyncio.get_running_loop()
        while True:
            if slot.is_robot:
                self._pool.submit(self._schedule, models, call, loop, True)
            else:
                async with call.connection.preparing:
                    await loop.run_in_executor(self._bulk_pool, self._schedule, models, call, loop, False)
                if call.robot_id is None:
                    as_robot.close()
            try:
                return await asyncio.wrap_future(call.result)
            except _Postponed:
                call.result = Future()
            if isinstance(call.policy, Future):
                call.policy = await asyncio.wrap_future(call.policy)
                continue
            as_robot.close()
            if slot.is_robot:
                await self.admission.move_to_bulk(slot)
            if call.sample_bytes:
                await room.enter_async_context(self.admission.sampling(call.sample_bytes))

    def _schedule(self, models: Routes, call: _Call, loop: asyncio.AbstractEventLoop, as_robot: bool) -> None:
        """Reads, prepares and queues. A detour through the event loop between them would cost a thread's waking."""
        try:
            if call.result.cancelled():
                return
            self.scheduler.submit(work := self._prepare(models, call, as_robot))
            if work.request.seed is None:
                work.policy.expect_seed(self._seeds.following)
            if call.stream is not None or call.deadline != math.inf:
                loop.call_soon_threadsafe(call.on_queued)
        except Exception as error:
            fail(call.result, error)

    def _prepare(self, models: Routes, call: _Call, as_robot: bool) -> ScheduledRequest:
        started = time.monotonic()
        request = call.request = call.request or call.read()
        call.labels = request.labels
        call.name = (model := models.claim(request.policy)).name
        served = call.policy = call.policy or model.policy_for(request)
        if isinstance(served, Future):
            raise _Postponed
        _check_request(call, request, served)
        policy, sampling = served.loaded.policy, sampling_of(request, served.loaded.policy)
        if (others := (sampling.num_samples or 1) - 1) and not call.sample_bytes:
            call.robot_id, call.sample_bytes = None, others * policy.job_bytes
            raise _Postponed
        pixels = [robots.count_pixels(image) for image in request.all_images().values()]
        if served.is_eager or not robots.is_default_sized(request, pixels, policy.settings):
            call.robot_id = None
            if as_robot:
                raise _Postponed
        call.request, cameras = None, policy.robot.spec.cameras
        if served.is_eager:
            self.metrics.eager_requests.inc()
        seed = self._seeds.take() if request.seed is None else request.seed
        with self.admission.decoding(pixels):
            observation = observation_of(request, policy.robot.spec)
            job = policy.prepare(observation, seed, sampling, not request.return_video)
            warnings = observation_warnings(observation, cameras, policy.settings, request.stacked_frames)
            del observation
        work = ScheduledRequest(
            request if self._recorder else request.without_images(),  # only the model's input counts as queued
            policy,
            served.loaded.graphs.engine,
            served.estimates,
            job,
            call.result,
            call.connection,
            call.arrived,
            call.deadline,
            call.stream,
            call.robot_id,
            warnings,
        )
        work.seconds["prepare"] = time.monotonic() - started
        return work

    def _check(self, call: _Call, work: ScheduledRequest, served: ServedPolicy) -> tuple[Sample, ...]:
        count = partial(self.metrics.count_violation, served.name)
        try:
            return check_samples(work.chunk, work.request, served.robot, served.on_limit, count)
        except (ServingError, NonFiniteOutput) as error:
            failure = describe(error, call.request_id)  # a copy, without the traceback's policy
            self._record(call, work, served, failure, {**work.seconds, "total": time.monotonic() - call.arrived})
            raise

    def _reply(self, call: _Call, work: ScheduledRequest, served: ServedPolicy, checked: tuple[Sample, ...]) -> Reply:
        chunk, (actions, violations, clamped) = work.chunk, checked[0]
        total = time.monotonic() - call.arrived
        timings = dict.fromkeys(STAGES, 0.0) | work.seconds
        timings |= {"queue": max(0.0, total - sum(timings.values())), "total": total}
        self.metrics.count_reply(served.name, timings, work.job.prompt_tokens, work.job.prompt_cached, work.warnings)
        if logger.isEnabledFor(logging.DEBUG):
            facts = {"request_id": call.request_id, "reason": "OK", "seed": chunk.seed, "timings_s": timings}
            extra = {"facts": facts | call.labels.given()}
            logger.debug("request %s answered in %.1f ms%s", call.request_id, total * 1000, call.labels, extra=extra)
        crowded = [robots.CROWDED_WARNING] if work.robot_id is not None and work.ran_as_bulk else []
        reply = Reply(
            actions=actions,
            action_space=chunk.action_space,
            rate_hz=chunk.rate_hz,
            seed=chunk.seed,
            timings_s=timings,
            prompt_tokens=work.job.prompt_tokens,
            forward_passes=work.job.forward_passes,
            policy_fingerprint=served.loaded.fingerprint,
            policy=served.name,
            policy_id=served.loaded.policy_id,
            columns=reply_columns(served.robot.columns),
            request_id=call.request_id,
            violations=violations,
            clamped=clamped,
            warnings=(*chunk.warnings, *work.warnings.values(), *crowded),
        )
        if work.request.num_samples:
            reply = replace(reply, samples=checked, spread=spread_of(chunk, served.robot))
        self._record(call, work, served, reply, timings)
        return reply

    def _record(
        self, call: _Call, work: ScheduledRequest, served: ServedPolicy, outcome: Outcome, timings: dict[str, float]
    ) -> None:
        if self._recorder is not None:
            exchange = Exchange(call.request_id, work.request, work.chunk, outcome, timings, work.shared_call)
            self._recorder.record(served.name, served.loaded, served.robot, served.on_limit, exchange)


def _check_request(call: _Call, request: Request, served: ServedPolicy) -> None:
    """Refuses what it can before any image is decoded, and gives the call the request's own deadline."""
    pinned, own = request.pinned_policy_id, served.loaded.policy_id
    if pinned is not None and pinned != own:
        raise ServingError("POLICY_MISMATCH", f"the request is pinned to policy {pinned}, and the server has {own}")
    if request.return_video:
        if call.stream is not None or call.batched:
            raise InputError("return_video", "only Infer returns video, not a batch or a stream")
        check_rollout(served.loaded.policy)
    if request.time_budget_s is not None:
        call.deadline = min(call.deadline, call.arrived + request.time_budget_s)
    if time.monotonic() >= call.deadline:
        raise out_of_time()
