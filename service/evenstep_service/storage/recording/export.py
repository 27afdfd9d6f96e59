"""Rewrites recordings as MCAP in the message types that Foxglove and Rerun know how to show."""

import struct
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any, BinaryIO

import numpy as np
from foxglove_schemas_protobuf.Log_pb2 import Log
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from mcap.writer import CompressionType, Writer

from evenstep_client.protocol.messages import DEFAULT_NAME, WHOLE_STATE, Request
from evenstep_client.protocol.proto import reply_from_proto, request_from_proto
from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_policy.observation import Observation
from evenstep_policy.robots.base import Array, RobotSpec
from evenstep_service.messages import observation_of
from evenstep_service.storage.recording import messages
from evenstep_service.storage.recording.files import schema_of

FORMAT_VERSION = "1"
# Rerun makes plots of ROS 2's JointState, and of no type of Foxglove's.
_JOINT_STATE = f"""std_msgs/Header header
string[] name
float64[] position
float64[] velocity
float64[] effort
{"=" * 80}
MSG: std_msgs/Header
builtin_interfaces/Time stamp
string frame_id
{"=" * 80}
MSG: builtin_interfaces/Time
int32 sec
uint32 nanosec
"""


class Export:
    """Holds one request at a time. Each robot id has topics of its own, so that its plots are one line."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = writer = Writer(file, compression=CompressionType.LZ4)
        writer.start()
        writer.add_metadata("evenstep.export", {"format_version": FORMAT_VERSION})
        self._schemas = {
            kind: writer.register_schema(kind.DESCRIPTOR.full_name, "protobuf", schema_of(kind))
            for kind in (RawImage, Log)
        }
        self._joint_schema = writer.register_schema("sensor_msgs/msg/JointState", "ros2msg", _JOINT_STATE.encode())
        self._channels: dict[str, int] = {}
        self._names: dict[str, dict[str, str]] = {}  # by parent topic: what each robot or camera is called under it
        self.requests = 0

    def add(self, policy: RecordedPolicy, record: RecordedRequest, arrived_ns: int) -> None:
        request, robot = request_from_proto(record.request), messages.recorded_robot(policy)
        observation = observation_of(request, robot)
        name = "" if record.policy == DEFAULT_NAME else record.policy  # without ids, all that tells robots apart
        stem = self._topic("", request.labels.robot_id or (name and f"robot {name}"))
        tiled = observation.image
        for camera, pixels in (observation.images if tiled is None else {"tiled": tiled}).items():
            height, width, _ = pixels.shape
            image = RawImage(width=width, height=height, encoding="rgb8", step=3 * width, data=pixels.tobytes())
            self._add_message(self._topic(f"{stem}/images", camera), arrived_ns, image)
        if len(state := _present_state(observation, robot)) == len(robot.state_labels):
            self._add_rows(f"{stem}/state", arrived_ns, robot.state_labels, [state], 1)
        was_sent = record.result.HasField("response")
        sent = reply_from_proto(record.result.response).actions if was_sent else np.zeros((0, robot.width))
        self._add_rows(f"{stem}/first_action", arrived_ns, robot.labels, sent[:1], policy.info.settings.rate_hz)
        self._add_rows(f"{stem}/actions", arrived_ns, robot.labels, sent, policy.info.settings.rate_hz)
        self._add_message(f"{stem}/log", arrived_ns, _log(record, request, name))
        self.requests += 1

    def finish(self) -> None:
        self._writer.finish()

    def _topic(self, parent: str, text: str) -> str:
        """Names the topic of a robot or a camera. Of those whose names come out alike, the later ones get a number."""
        if text not in (names := self._names.setdefault(parent, {})):
            plain = "".join(each if each.isalnum() or each in "-_" else "_" for each in text) or "robot"
            taken, numbered = set(names.values()), (f"{plain}_{number}" for number in count(2))
            names[text] = next(name for name in chain([plain], numbered) if name not in taken)
        return f"{parent}/{names[text]}"

    def _add_message(self, topic: str, time_ns: int, message: Any) -> None:
        message.timestamp.FromNanoseconds(time_ns)
        self._write(topic, "protobuf", self._schemas[type(message)], time_ns, message.SerializeToString())

    def _add_rows(self, topic: str, time_ns: int, labels: Sequence[str], rows: Iterable[Array], rate: float) -> None:
        for tick, row in enumerate(rows):
            due = time_ns + round(tick * 1e9 / rate)
            self._write(topic, "cdr", self._joint_schema, due, _joint_state(due, labels, row))

    def _write(self, topic: str, encoding: str, schema: int, time_ns: int, data: bytes) -> None:
        if topic not in self._channels:
            self._channels[topic] = self._writer.register_channel(topic, encoding, schema)
        self._writer.add_message(self._channels[topic], time_ns, data, time_ns)


def _present_state(observation: Observation, robot: RobotSpec) -> Array:
    given, names = observation.state, robot.openpi_keys.values() if robot.state_width else robot.slices
    parts = [given.get(name) for name in ([WHOLE_STATE] if WHOLE_STATE in given else names)]
    return np.concatenate([[], *(part[-1] for part in parts if part is not None)])


def _log(record: RecordedRequest, request: Request, name: str) -> Log:
    response, line = record.result.response, f"{request.prompt} | request {record.request_id}{request.labels}"
    line += name and f" | policy {name}"
    if record.result.HasField("error"):
        return Log(level=Log.ERROR, message=f"{line} | {record.result.error.message}")
    notes = ["clamped"] if response.clamped else []
    notes += [*map(str, reply_from_proto(response).violations), *response.warnings]
    return Log(level=Log.WARNING if notes else Log.INFO, message=" | ".join([line, *notes]))


def _joint_state(time_ns: int, names: Sequence[str], positions: Array) -> bytes:
    """In little-endian CDR, where every number lies at a multiple of its size."""
    body = bytearray()

    def put(code: str, *values: float) -> None:
        body.extend(bytes(-len(body) % struct.calcsize(code)) + struct.pack(f"<{len(values)}{code}", *values))

    def put_text(text: str) -> None:
        put("I", len(encoded := text.encode() + b"\0"))
        body.extend(encoded)

    put("I", *divmod(time_ns, 10**9))
    put_text("")  # frame_id
    put("I", len(names))
    for name in names:
        put_text(name)
    put("I", len(positions))
    put("d", *positions)
    put("I", 0, 0)  # no velocities and no efforts
    return b"\0\1\0\0" + body
