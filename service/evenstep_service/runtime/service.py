"""A request in, a reply out. Every frontend calls this, and it knows none of them."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING

from evenstep_client.protocol.labels import Labels
from evenstep_client.protocol.messages import InputError, Reply, Request
from evenstep_policy.errors import NonFiniteOutput
from evenstep_policy.robots.warnings import observation_warnings
from evenstep_policy.settings import Sampling
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError, describe, out_of_time, shutting_down
from evenstep_service.messages import observation_of, reply_columns
from evenstep_service.observability.metrics import STAGES, Metrics
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.action_limits import CheckedActions, check_actions
from evenstep_service.runtime.admission import Admission, QueueSlot
from evenstep_service.runtime.allocator import return_freed_memory
from evenstep_service.runtime.batching import ScheduledRequest, fail
from evenstep_service.runtime.http_policies import HttpPolicies
from evenstep_service.runtime.models import ServedModel, ServedModels
from evenstep_service.runtime.priority.robots import (
    BULK_THREADS,
    MAX_ROBOT_MESSAGE_BYTES,
    Connection,
    Connections,
    is_default_sized,
)
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.rollout import Rollouts, check_rollout
from evenstep_service.runtime.scheduler import Scheduler
from evenstep_service.runtime.seeds import Seeds
from evenstep_service.storage.recording.messages import Exchange
from evenstep_service.storage.recording.recorder import Recorder

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy

logger = logging.getLogger(__name__)

_PREPARE_THREADS = 2
_DEADLINE_SKEW_SECONDS = 0.05  # a client's clock started before ours, so it hangs up a little before our deadline
_DEFAULT_OPTIONS = ServingOptions()
_NO_LABELS = Labels()

Read = Callable[[], Request]  # decodes a request; called off the event loop
Choose = Callable[[ServedModel], Awaitable[ServedModel]]  # another policy on the same weights; awaited before `Read`


@dataclass(eq=False)
class StreamState:
    """One robot's stream. Give each request a new `settled`, and wait for that before giving the next."""

    settled: asyncio.Event = field(default_factory=asyncio.Event)  # the latest is queued, or has failed


class _NotARobot(Exception):
    """A request has been read in the robots' threads, and is too large to be prepared there."""


@dataclass(eq=False)
class _Call:
    read: Read
    arrived: float  # this and `deadline` are on the time.monotonic() clock
    deadline: float
    connection: Connection
    stream: StreamState | None = None
    settled: asyncio.Event | None = None  # its own: by the time it ends, the stream has the next request's
    batched: bool = False
    choose: Choose | None = None
    default_sized: bool = True  # as far as is known yet
    request: Request | None = None  # once read, while it waits for the bulk threads
    labels: Labels = _NO_LABELS  # once it is read
    request_id: str = field(default_factory=lambda: secrets.token_hex(8))
    result: Future[ScheduledRequest] = field(default_factory=Future)  # once it is finished
    timer: asyncio.TimerHandle | None = None


class InferenceService:
    """Use it from one event loop. It refuses requests until a policy is installed."""

    def __init__(self, metrics: Metrics, options: ServingOptions = _DEFAULT_OPTIONS) -> None:
        self.metrics, self.scheduler = metrics, Scheduler(metrics)
        self.stopping = asyncio.Event()
        self.options, self.limits = options, LimitChoice(options)
        self._recorder = None if options.record is None else Recorder(options, metrics)
        self._admission = Admission(options.max_queued_requests, options.max_queued_bytes)
        self.no_robot_waits = self._admission.empty  # not even for its preparation or its rollout
        self._rollouts = Rollouts(self.scheduler)
        self._seeds = Seeds(options.seed, options.deterministic_seed)
        self._pool = ThreadPoolExecutor(_PREPARE_THREADS, thread_name_prefix="prepare")
        self._bulk_pool = ThreadPoolExecutor(BULK_THREADS, thread_name_prefix="prepare-bulk")
        self._connections = Connections()
        self._models = ServedModels(self._retire)
        self._started = asyncio.Event()
        metrics.ready.set_function(lambda: self.ready)
        metrics.queued_requests.set_function(lambda: self._admission.requests)
        metrics.queued_bytes.set_function(lambda: self._admission.bytes)

    @property
    def ready(self) -> bool:
        return self._models.current is not None and not self.stopping.is_set() and not self.scheduler.device_lost.done()

    @property
    def loaded_policy(self) -> "LoadedPolicy | None":
        """Also while the server drains."""
        return None if self._models.current is None else self._models.current.loaded

    async def wait_until_started(self) -> None:
        """Until the first policy is installed, or the server gives up on that."""
        await self._started.wait()

    def install(
        self, loaded: "LoadedPolicy | None", world: "LoadedWorld | None" = None, http: HttpPolicies | None = None
    ) -> None:
        """Later requests go to these, which must be warm. The service closes them."""
        robot = None
        if loaded is not None:
            robot = self.limits.apply(loaded.policy.robot.spec, loaded.policy.settings)
            self.metrics.describe_policy(loaded)
        self._models.install(ServedModel(loaded, world, robot, http))
        self._started.set()

    def model(self) -> ServedModel:
        """Raises `ServingError` unless the server is ready."""
        if self.stopping.is_set():
            raise shutting_down()
        if self._models.current is None:
            raise ServingError("NOT_READY", "the server is still loading the policy; wait for health to report SERVING")
        return self._models.current

    def current(self) -> "LoadedPolicy":
        return self.model().as_policy()

    @contextmanager
    def world(self) -> Iterator["LoadedWorld"]:
        """A swap leaves it open until the block ends."""
        self.model()
        with self._models.hold() as model:
            assert model.world is not None
            yield model.world

    async def infer(
        self,
        read: Read,
        size: int = 0,
        timeout: float | None = None,
        wait: bool = False,
        stream: StreamState | None = None,
        choose: Choose | None = None,
        connection: Hashable = None,
    ) -> Reply:
        """Raises only `ServingError`, or is cancelled, which drops its work.

        `size` is the message's bytes, `timeout` the transport's own deadline in seconds from now, and `wait` says to
        wait for room in a full queue rather than fail. `connection` is equal for all requests on one connection, which
        is how a robot is told from a client that sends many at once; None is a connection of its own.
        """
        call = _call(read, timeout, self._connections.get(stream if connection is None else connection), stream)
        call.choose, call.default_sized = choose, size <= MAX_ROBOT_MESSAGE_BYTES
        try:
            return await self._serve(call, lambda is_robot: self._admit(1, size, wait, is_robot))
        finally:
            if call.settled is not None:
                call.settled.set()

    async def infer_batch(
        self, reads: Sequence[Read], size: int, timeout: float | None, choices: Sequence[Choose] = ()
    ) -> list[Reply | ServingError]:
        """The batch is admitted whole or refused whole; after that each request ends alone."""
        # Not the connection that it came on: a robot in the same process may share that, and stays a robot.
        connection = Connection()

        async def outcome(read: Read, choose: Choose | None) -> Reply | ServingError:
            call = replace(_call(read, timeout, connection), batched=True, default_sized=False, choose=choose)
            try:
                return await self._serve(call, lambda _: nullcontext(slot))
            except ServingError as failure:
                return failure

        try:
            async with self._admit(len(reads), size, wait=False, is_robot=False) as slot:
                return await asyncio.gather(*starmap(outcome, zip_longest(reads, choices)))
        except ServingError as failure:
            self.metrics.count_request(failure.reason, len(reads))
            raise

    def refusal(self, error: Exception, request_id: str = "", labels: Labels = _NO_LABELS) -> ServingError:
        """Counts and logs a request that failed. Frontends call it for those that never reach `infer`."""
        request_id = request_id or secrets.token_hex(8)
        failure = describe(error, request_id)
        self.metrics.count_request(failure.reason)
        extra = {"facts": {"request_id": request_id, "reason": failure.reason} | labels.given()}
        if failure.code == "INTERNAL":
            logger.error("request %s failed%s", request_id, labels, exc_info=error, extra=extra)
        else:  # overload must not flood the log too
            level = logging.INFO if failure.code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION") else logging.DEBUG
            logger.log(level, "request %s refused: %s%s", request_id, one_line(str(failure)), labels, extra=extra)
        return failure

    def stop_admitting(self) -> None:
        """Requests that have already arrived go on."""
        self.stopping.set()
        self._started.set()

    def close(self, timeout: float | None = None) -> bool:
        """False if the device is still busy after `timeout` seconds, in which case the policy stays open."""
        self.stop_admitting()
        for pool in (self._pool, self._bulk_pool):
            pool.shutdown(wait=False, cancel_futures=True)
        idle = self.scheduler.close(timeout)
        if self._recorder is not None:
            self._recorder.close()
        if idle and self._models.current is not None:
            self._models.current.close()
        return idle

    def _admit(self, requests: int, size: int, wait: bool, is_robot: bool) -> AbstractAsyncContextManager[QueueSlot]:
        # A small JPEG becomes a canvas and a block of noise of several megabytes.
        return self._admission.hold(requests, size + requests * self.current().policy.job_bytes, wait, is_robot)

    async def _serve(self, call: _Call, admit: Callable[[bool], AbstractAsyncContextManager[QueueSlot]]) -> Reply:
        """A request's whole story."""
        claim = ExitStack()  # to be its connection's one request, given up as soon as it is known to be too large
        try:
            if call.default_sized:
                claim.enter_context(call.connection.sending(call.stream or call))
            # Admit: take room in the queue, and hold the model that will answer.
            async with admit(call.default_sized and not call.connection.is_crowded) as slot:
                with self._models.hold() as held:
                    model = held.answering_itself() if call.choose is None else await call.choose(held)
                    # Prepare on a worker thread, and schedule: the device's thread runs its steps among others'.
                    work, loaded = await self._compute(model, call, slot, claim), model.as_policy()
                    # Check the actions against the robot's limits, and reply.
                    checked = self._check(call, work, model)
                    video = await self._rollouts.decode(loaded, work) if work.request.return_video else None
                    reply = self._reply(call, work, model, checked)
                    return reply if video is None else replace(reply, video=video)
        except asyncio.CancelledError:
            expired = time.monotonic() >= call.deadline - _DEADLINE_SKEW_SECONDS
            self.metrics.count_request("BUDGET_EXPIRED" if expired else "CANCELLED")
            raise
        except Exception as error:
            raise self.refusal(error, call.request_id, call.labels) from None
        finally:
            claim.close()
            call.result.cancel()
            if call.timer is not None:
                call.timer.cancel()

    async def _compute(self, model: ServedModel, call: _Call, slot: QueueSlot, claim: ExitStack) -> ScheduledRequest:
        """Robots and bulk work have threads of their own, and a request's size shows only once it has been read."""
        loop = asyncio.get_running_loop()
        call.default_sized &= not model.is_eager
        if slot.is_robot and call.default_sized:
            self._pool.submit(self._prepare_and_schedule, model, call, loop, True)
            try:
                return await asyncio.wrap_future(call.result)
            except _NotARobot:
                call.result = Future()
        if slot.is_robot:
            claim.close()
            await self._admission.move_to_bulk(slot)
        async with call.connection.preparing:
            await loop.run_in_executor(self._bulk_pool, self._prepare_and_schedule, model, call, loop, False)
        if not call.default_sized:
            claim.close()
        return await asyncio.wrap_future(call.result)

    def _prepare_and_schedule(
        self, model: ServedModel, call: _Call, loop: asyncio.AbstractEventLoop, as_robot: bool
    ) -> None:
        """A detour through the event loop between the two would cost another thread's waking."""
        try:
            if call.result.cancelled():
                return
            self.scheduler.submit(work := self._prepare(model, call, as_robot))
            if work.request.seed is None:
                work.policy.expect_seed(self._seeds.following)
            if call.stream is not None or call.deadline != math.inf:
                loop.call_soon_threadsafe(_on_queued, call)
        except Exception as error:
            fail(call.result, error)

    def _prepare(self, model: ServedModel, call: _Call, as_robot: bool) -> ScheduledRequest:
        started, request, policy = time.monotonic(), call.request or call.read(), model.as_policy().policy
        call.request, call.labels = None, request.labels
        model.check_pin(request.pinned_policy_id)
        if request.return_video:
            if call.stream is not None or call.batched:
                raise InputError("return_video", "only Infer returns video, not a batch or a stream")
            check_rollout(policy)
        if request.time_budget_s is not None:
            call.deadline = min(call.deadline, call.arrived + request.time_budget_s)
        if started >= call.deadline:
            raise out_of_time()
        sampling = Sampling(request.num_steps, request.guidance, request.shift)
        call.default_sized = call.default_sized and is_default_sized(request, policy.settings)
        if as_robot and not call.default_sized:
            call.request = request
            raise _NotARobot
        seed = self._seeds.take() if request.seed is None else request.seed
        observation = observation_of(request, policy.robot.spec.cameras.names)
        actions_only = not request.return_video
        job = policy.prepare(observation, seed, sampling, actions_only)
        due = min(call.arrived + policy.settings.chunk_seconds, call.deadline)  # a generous timeout is as good as none
        if self._recorder is None:  # only the canvas counts as queued
            request = request.without_images()
        engine = model.as_policy().graphs.engine
        work = ScheduledRequest(
            request,
            policy,
            engine,
            model.estimates,
            job,
            call.result,
            call.connection,
            call.arrived,
            due,
            call.deadline,
            call.stream,
            call.default_sized,
        )
        work.warnings = observation_warnings(
            observation, policy.robot.spec.cameras, policy.settings, request.stacked_frames
        )
        work.seconds["prepare"] = time.monotonic() - started
        return work

    def _check(self, call: _Call, work: ScheduledRequest, model: ServedModel) -> CheckedActions:
        assert model.robot is not None
        try:
            return check_actions(
                work.chunk, work.request, model.robot, self.options.on_limit, self.metrics.count_violation
            )
        except (ServingError, NonFiniteOutput) as error:
            timings = {**work.seconds, "total": time.monotonic() - call.arrived}
            failure = describe(error, call.request_id)  # a copy, without the traceback's policy
            self._record(call, work, model, failure, timings)
            raise

    def _reply(self, call: _Call, work: ScheduledRequest, model: ServedModel, checked: CheckedActions) -> Reply:
        chunk, (actions, violations, clamped) = work.chunk, checked
        total = time.monotonic() - call.arrived
        timings = dict.fromkeys(STAGES, 0.0) | work.seconds
        timings |= {"queue": max(0.0, total - sum(timings.values())), "total": total}
        self.metrics.count_request("OK")
        for kind in work.warnings:
            self.metrics.observation_warnings.labels(kind).inc()
        self.metrics.time_request(timings, work.job.prompt_tokens, work.job.prompt_cached)
        facts = {"request_id": call.request_id, "reason": "OK", "seed": chunk.seed, "timings_s": timings}
        extra = {"facts": facts | call.labels.given()}
        logger.debug("request %s answered in %.1f ms%s", call.request_id, total * 1000, call.labels, extra=extra)
        reply = Reply(
            actions=actions,
            action_space=chunk.action_space,
            rate_hz=chunk.rate_hz,
            seed=chunk.seed,
            timings_s=timings,
            prompt_tokens=work.job.prompt_tokens,
            forward_passes=work.job.forward_passes,
            policy_fingerprint=model.as_policy().fingerprint,
            policy_id=model.as_policy().policy_id,
            columns=() if model.robot is None else reply_columns(model.robot),
            request_id=call.request_id,
            violations=violations,
            clamped=clamped,
            warnings=(*chunk.warnings, *work.warnings.values()),
        )
        self._record(call, work, model, reply, timings)
        return reply

    def _record(
        self,
        call: _Call,
        work: ScheduledRequest,
        model: ServedModel,
        outcome: Reply | ServingError,
        timings: dict[str, float],
    ) -> None:
        if self._recorder is not None and model.robot is not None:
            exchange = Exchange(call.request_id, work.request, work.chunk, outcome, timings, work.shared_call)
            self._recorder.record(model.as_policy(), model.robot, exchange)

    def _retire(self, model: ServedModel) -> None:
        if self.ready:
            self.scheduler.call_when_idle(model.close)
            self.scheduler.call_when_idle(return_freed_memory)


def _call(read: Read, timeout: float | None, connection: Connection, stream: StreamState | None = None) -> _Call:
    now = time.monotonic()
    deadline = math.inf if timeout is None else now + timeout
    return _Call(read, now, deadline, connection, stream, stream.settled if stream else None)


def _on_queued(call: _Call) -> None:
    if call.result.done():
        return
    if call.settled is not None:
        call.settled.set()
    if call.deadline != math.inf:  # the scheduler looks only between steps, and the client should not wait for that
        delay = call.deadline - time.monotonic()
        call.timer = asyncio.get_running_loop().call_later(delay, fail, call.result, out_of_time())
