"""`evenstep.v1.WorldModelService`. Jobs run one at a time, on the device only while no robot wants it."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_service.config.options import WorldOptions
from evenstep_service.errors import ServingError, describe
from evenstep_service.frontends.grpc.outbox import Outbox
from evenstep_service.frontends.grpc.parsing import parse
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.background import in_thread, start_thread
from evenstep_service.runtime.guardrails import Guardrail, load_guardrail
from evenstep_service.runtime.models import ServedModel
from evenstep_service.runtime.service import InferenceService, new_request_id
from evenstep_service.runtime.world_jobs import WorldJob

logger = logging.getLogger(__name__)

RPCS = {
    "Generate": (pb.GenerateRequest, pb.GenerateResponse),
    "ForwardDynamics": (pb.ForwardDynamicsRequest, pb.ForwardDynamicsResponse),
    "InverseDynamics": (pb.InverseDynamicsRequest, pb.InverseDynamicsResponse),
    "PredictActions": (pb.PredictActionsRequest, pb.PredictActionsResponse),
}


class WorldRpcs:
    def __init__(self, service: InferenceService, options: WorldOptions) -> None:
        self._service, self._options = service, options
        self._guardrail: Guardrail | None = None
        self._running = asyncio.Lock()  # first come, first served
        self._jobs = 0
        self._in_line = 0  # the running one, and those that wait for it
        service.metrics.queued_jobs.set_function(lambda: self._jobs)

    async def load_guardrail(self) -> None:
        """Before a world model is installed. It may download weights."""
        assert self._options.guardrail is not None
        self._guardrail = await start_thread(partial(load_guardrail, self._options.guardrail))

    async def serve(self, rpc: str, message: bytes) -> AsyncIterator[Any]:
        request_id, reason = new_request_id(), "CANCELLED"
        try:
            if self._jobs >= self._options.max_queued_jobs:
                raise ServingError("QUEUE_FULL", f"{self._jobs} jobs are waiting or running; try again later")
            self._jobs += 1  # until the last piece is sent, since a result that waits for its reader holds memory
            outbox = Outbox(lambda: self._in_line > 1)
            work = asyncio.create_task(self._work(rpc, message, request_id, outbox))
            work.add_done_callback(lambda _: outbox.end())
            try:
                while (event := await outbox.next_event()) is not None:
                    yield RPCS[rpc][1](event=event)
                work.result()
                reason = "OK"
            finally:
                work.cancel()
                work.add_done_callback(partial(self._release, outbox))
        except Exception as error:
            failure = describe(error, request_id)
            reason, is_ours = failure.reason, failure.code == "INTERNAL"
            level = logging.ERROR if is_ours else logging.INFO
            logger.log(level, "job %s failed: %s", request_id, one_line(str(failure)), exc_info=is_ours)
            raise failure from None
        finally:
            self._service.metrics.jobs.labels(reason).inc()

    def _release(self, outbox: Outbox, work: "asyncio.Task[None]") -> None:
        self._jobs -= 1
        outbox.close()
        if not work.cancelled():
            work.exception()  # or asyncio logs a failure that its client left before hearing of

    async def _work(self, rpc: str, message: bytes, request_id: str, outbox: Outbox) -> None:
        self._service.models.require_ready()
        with self._service.models.hold() as models:
            stopped, model = threading.Event(), models.claim(None)
            job = await in_thread(partial(self._accept, rpc, message, model, stopped), stopped.set)
            if self._running.locked():
                outbox.report("queued", 0, 1)
            self._in_line += 1
            try:
                async with self._running:
                    fill = partial(outbox.fill, job)
                    await job.run_beside_robots(self._service, model.loaded, request_id, outbox.report, fill)
            finally:
                self._in_line -= 1

    def _accept(self, rpc: str, message: bytes, model: ServedModel, stopped: threading.Event) -> WorldJob:
        assert model.world is not None
        request: Any = parse(RPCS[rpc][0], message)
        return WorldJob(rpc, request.task, model.world, self._options, self._guardrail, stopped)
