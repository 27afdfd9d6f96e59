"""A gRPC server with no model, which records what clients send."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2_grpc

from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, MAX_MESSAGE_BYTES, Reply
from evenstep_client.protocol.proto import reply_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1 import policy_pb2_grpc

ACTIONS = np.arange(16, dtype=np.float32).reshape(2, 8)
OBSERVATION = {"prompt": "wave", IMAGE: np.zeros((5, 6, 3), np.uint8), JOINTS: [0] * 7, GRIPPER: 0}


class Recorder(policy_pb2_grpc.PolicyServiceServicer):
    """Echoes the seed. In a batch or a stream, a prompt of "full" is refused."""

    def __init__(self):
        self.health = health.HealthServicer()
        self.name = ""  # of its policy; the released servers give none
        self.robot = None
        self.requests, self.deadlines, self.metadata = [], [], {}
        self.failure, self.failures_left = None, float("inf")
        self.reading = threading.Event()
        self.reading.set()

    def fail(self, code, reason=None, times=float("inf")):
        self.failure = (grpc.StatusCode[code], "refused", [("evenstep-reason", reason)] if reason else [])
        self.failures_left = times

    def Infer(self, request, context):
        self.reading.wait(60)
        response = self._answer(request, context)
        self._abort_if_failing(context)
        return response

    def InferBatch(self, request, context):
        return pb.InferBatchResponse(results=[self._outcome(each, context) for each in request.requests])

    def Stream(self, messages, context):
        self.reading.wait(60)
        for message in messages:
            self._abort_if_failing(context)
            yield pb.StreamResponse(step=message.step, **self._outcome(message.request, context))

    def GetPolicyInfo(self, request, context):
        settings = {"action_space": pb.ACTION_SPACE_END_EFFECTOR_POSE}
        return pb.GetPolicyInfoResponse(family="edge", settings=settings, robot=self.robot)

    def _answer(self, request, context):
        self.requests.append(request)
        self.deadlines.append(context.time_remaining())
        self.metadata = dict(context.invocation_metadata())
        seed = request.seed if request.HasField("seed") else 7
        return reply_to_proto(
            Reply(ACTIONS, "joint_pos", 15.0, seed, {"total": 0.5}, 40, 8, "print", "id", policy=self.name)
        )

    def _outcome(self, request, context):
        if request.observation.prompt == "full":
            return {"error": pb.RequestError(code=8, reason="QUEUE_FULL", message="no room")}
        return {"response": self._answer(request, context)}

    def _abort_if_failing(self, context):
        if self.failure and self.failures_left:
            self.failures_left -= 1
            code, details, metadata = self.failure
            context.set_trailing_metadata(metadata)
            context.abort(code, details)


@contextmanager
def recording(credentials=None):
    """A `Recorder` that has `address` and `server` too."""
    servicer = Recorder()
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)])
    policy_pb2_grpc.add_PolicyServiceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(servicer.health, server)
    port = (
        server.add_secure_port("127.0.0.1:0", credentials) if credentials else server.add_insecure_port("127.0.0.1:0")
    )
    servicer.address, servicer.server = f"127.0.0.1:{port}", server
    server.start()
    try:
        yield servicer
    finally:
        servicer.reading.set()
        server.stop(None).wait()
