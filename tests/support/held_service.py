"""A service behind a real gRPC socket, with a policy whose every step waits for the test."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import wraps

import grpc
import numpy as np

from evenstep_client.protocol.droid import JOINTS
from evenstep_client.protocol.messages import Request
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1 import policy_pb2_grpc
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_service.config.access import Access
from evenstep_service.config.options import ServingOptions
from evenstep_service.frontends.grpc.server import GrpcFrontend
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from tests.support.sleeping import POSE, SleepingPolicy, until


def in_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 120)))


def plain(name, budget=None, side=8, **fields):
    image = np.zeros((side, side, 3), np.uint8)
    return replace(Request(name, image, state={JOINTS: np.array([POSE])}, time_budget_s=budget), **fields)


def request(*arguments, **options):
    return request_to_proto(plain(*arguments, **options))


class Rig:
    def __init__(self, steps, step_seconds, max_rows, options):
        self._permits, self.submitted = threading.Semaphore(0), 0
        self.policy = SleepingPolicy(steps, step_seconds, max_rows, lambda _: self._permits.acquire())
        self.policy.settings = Cosmos3Settings(action_chunk_size=256, conditioning_fps=1, guidance=1)  # 256 s a chunk
        self.service = InferenceService(Metrics(), ServingOptions(**options))
        self.service.models.install(
            self.policy.loaded("cuda")
        )  # so that estimates ignore how long the test holds a step
        submit = self.service.scheduler.submit

        def count(*arguments):
            submit(*arguments)
            self.submitted += 1

        self.service.scheduler.submit = count

    def connect(self):
        """Channels with equal options would otherwise share one connection."""
        channel = grpc.aio.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)])
        self.channels.push_async_callback(channel.close)
        return policy_pb2_grpc.PolicyServiceStub(channel)

    async def send(self, name, budget=None, on=None, **fields):
        """From a new connection, or `on` one. Returns once it is queued and the device is held in some step."""
        before, call = self.submitted, (on or self.connect()).Infer(request(name, budget, **fields))
        await until(lambda: self.submitted > before and self.policy.calls)
        return call

    async def push(self, stream, step, name):
        before = self.submitted
        await stream.write(pb.StreamRequest(step=step, request=request(name)))
        await until(lambda: self.submitted > before and self.policy.calls)

    def release(self):
        self._permits.release(10_000)

    def count(self, reason):
        samples = next(
            each for each in self.service.metrics.registry.collect() if each.name == "evenstep_requests"
        ).samples
        return sum(each.value for each in samples if each.name.endswith("_total") and each.labels["reason"] == reason)

    @property
    def order(self):
        return " ".join("+".join(call) for call in self.policy.calls)


@asynccontextmanager
async def running(steps=1, step_seconds=0.001, max_rows=1, **options):
    rig = Rig(steps, step_seconds, max_rows, options)
    frontend = GrpcFrontend(rig.service, Access())
    rig.address = f"127.0.0.1:{await frontend.start('127.0.0.1', 0)}"
    async with AsyncExitStack() as rig.channels:
        rig.stub = rig.connect()
        try:
            yield rig
        finally:
            rig.release()
    await frontend.stop(0)
    rig.service.close()
