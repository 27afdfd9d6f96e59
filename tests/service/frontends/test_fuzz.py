"""Malformed and oversized messages, against a server that cannot grow by more than 512 MiB."""

import io
import pickle
import struct
import zlib

import grpc
import msgpack
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpi_client.msgpack_numpy import packb, unpackb
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import COMMITTED, IMAGE, MAX_MESSAGE_BYTES
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_service.frontends.openpi.codec import Budget, unpack
from tests.support.cases import TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server

SMALL = case("edge-small")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TINY = SMALL.observation | {IMAGE: PIXELS, "sampling_params": {"num_inference_steps": 1}}
TIMEOUT_S, MANY = 30, 60_000_000
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def server():
    with Server("--checkpoint", SMALL.checkpoint, *SMALL.flags, *QUICK_TORCH) as server:
        with dial(server) as connection:
            connection.recv(TIMEOUT_S)
            assert_serving(connection)
        if hasattr(process := psutil.Process(server.process.pid), "rlimit"):  # not on macOS
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**29,) * 2)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connection(server):
    with dial(server) as connection:
        connection.recv(TIMEOUT_S)
        yield connection
        assert_serving(connection)


@pytest.fixture
def call(server, connection):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield lambda method, data: channel.unary_unary(f"/evenstep.v1.PolicyService/{method}")(data, timeout=TIMEOUT_S)


def dial(server):
    return connect(f"ws://{server.openpi_address}", proxy=None)


def ask(connection, frame):
    connection.send(frame)
    return connection.recv(TIMEOUT_S)


def assert_serving(connection):
    reply = unpackb(ask(connection, packb(SMALL.observation | {"seed": SMALL.seed})))
    assert relative_error(reply["actions"], SMALL.expected["actions"]) <= TOLERANCE


def assert_clean(frame):
    """Damage may leave a valid request; anything else must be explained as the client's mistake."""
    if isinstance(frame, str):
        assert "need" in frame and "the server failed" not in frame and ".py" not in frame and len(frame) < 1000
    else:
        assert np.isfinite(unpackb(frame)["actions"]).all()


def proto(**changes):
    return request_to_proto(request_from_dict(TINY | changes))


def encoded(kind):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, kind)
    return file.getvalue()


def png_claiming(width, height):
    png = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def array(dtype, shape, data):
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}


def with_raw(key, raw):
    return b"\x81" + packb(key) + raw


def list_of(count, item):
    return b"\xdd" + count.to_bytes(4) + item * count


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        start, patch = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        data[start : start + draw(st.sampled_from([len(patch), len(patch), 0, 1, len(data)]))] = patch
    return bytes(data)


PLAIN = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text(max_size=40)
DTYPES = st.sampled_from(["|u1", "<f4", ">f8", "<f2", "|b1", "<U1", "<U0", "|S2", "|O", "<c8", "i3", "f4,f4", 5, None])
SHAPES = st.lists(st.sampled_from([0, 1, 2, 7, -1, 2**40, 2**64 - 1, 1.0]), max_size=3)
ARRAYS = st.builds(array, DTYPES, SHAPES, st.sampled_from([0, 1, 2, 4, 8, 28]).map(lambda size: b"\xff" * size))


def nested(leaves):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=10)


def test_damaged_msgpack_gets_a_clean_answer(connection):
    @seeded
    @given(damaged(packb(TINY)) | st.binary(max_size=30))
    def check(frame):
        assert_clean(ask(connection, frame))

    check()


def test_any_value_under_any_key_gets_a_clean_answer(connection):
    keys = [IMAGE, JOINTS, GRIPPER, COMMITTED, "prompt", "seed", "sampling_params", "endpoint", "on_limit"]

    @settings(seeded, max_examples=150)
    @given(st.sampled_from(keys), ARRAYS | nested(PLAIN | ARRAYS | st.binary() | st.just(msgpack.ExtType(1, b"x"))))
    def check(key, value):
        assert_clean(ask(connection, packb(TINY | {key: value})))

    check()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_damaged_image_file_gets_a_clean_answer(connection, kind):
    @settings(seeded, max_examples=60)
    @given(damaged(encoded(kind)))
    def check(file):
        assert_clean(ask(connection, packb(TINY | {IMAGE: file})))

    check()


@pytest.mark.parametrize("method", ["Infer", "InferBatch"])
def test_damaged_protobuf_gets_a_clean_answer(call, method):
    message = proto() if method == "Infer" else pb.InferBatchRequest(requests=[proto()])

    @seeded
    @given(damaged(message.SerializeToString()) | st.binary(max_size=30))
    def check(data):
        try:
            reply = call(method, data)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert_clean(error.details())
        else:
            assert b"INTERNAL" not in reply

    check()


@seeded
@given(nested(PLAIN | st.binary(max_size=300)))
def test_the_reader_agrees_with_the_msgpack_library(value):
    np.testing.assert_equal(unpack(msgpack.packb({"key": value}), Budget()), {"key": value})


def test_long_lists_are_read_alike_whether_regular_or_not():
    message = {"regular": [[index, -0.5] for index in range(40)], "ragged": [[1, 2]] * 40 + [[3]], "after": [7] * 40}
    read = unpack(msgpack.packb(message), Budget())
    assert read | {"regular": read["regular"].tolist()} == message


REFUSED_FRAMES = {
    "text": (lambda: '{"prompt": "go"}', "binary frame"),
    "two maps": (lambda: packb(TINY) * 2, "one msgpack map"),
    "a key twice": (lambda: packb(TINY | {b"prompt": "stop"}), "twice"),
    "pickle": (lambda: packb({IMAGE: {b"nd": True, b"type": "|O", b"shape": [1], b"data": pickle.dumps(1)}}), "dtype"),
    "a shape without its bytes": (lambda: packb({IMAGE: array("|u1", [10**5, 10**5, 3], b"")}), "got 0 bytes"),
    "megapixels": (lambda: packb(TINY | {IMAGE: png_claiming(8000, 4001)}), "32 megapixels"),
    "gigapixels": (lambda: packb(TINY | {IMAGE: png_claiming(60000, 60000)}), "32 megapixels"),
    "prompt": (lambda: packb(TINY | {"prompt": "a" * (2**18 + 1)}), "at most 262144"),
    "huge prompt": (lambda: packb(TINY | {"prompt": "a" * MANY}), "at most 262144"),
    "steps": (lambda: packb(TINY | {"sampling_params": {"num_inference_steps": 101}}), "num_inference_steps: got 101"),
    "nesting": (lambda: with_raw("extra", b"\x91" * 10**6 + b"\x00"), "nesting"),
    "empty lists": (lambda: with_raw("extra", list_of(MANY, b"\x90")), "more than"),
    "empty maps in lists": (lambda: with_raw("extra", list_of(7000, list_of(7000, b"\x80"))), "more than"),
    "numbers": (lambda: with_raw(IMAGE, list_of(7000, list_of(7000, b"\x01"))), "more than"),
    "one long string among short": (lambda: packb(TINY | {JOINTS: ["a" * 10**5] + ["b"] * 50_000}), "text"),
    "one wide row": (lambda: packb(TINY | {IMAGE: [np.zeros(10**4)] + [np.zeros(10**4, np.uint8)] * 5000}), "mixed"),
}


@pytest.mark.parametrize("name", REFUSED_FRAMES)
def test_a_frame_beyond_a_limit_is_refused(connection, name):
    build, cause = REFUSED_FRAMES[name]
    error = ask(connection, build())
    assert isinstance(error, str) and cause in error


def test_a_frame_over_64_mib_is_refused_from_its_header(server, connection):
    with dial(server) as other:
        other.recv(TIMEOUT_S)
        other.socket.sendall(b"\x82\xff" + (MAX_MESSAGE_BYTES + 1).to_bytes(8) + bytes(4))
        with pytest.raises(ConnectionClosed, match="1009"):
            other.recv(TIMEOUT_S)


def test_endless_empty_fragments_end_the_connection(server, connection):
    with dial(server) as other:
        other.recv(TIMEOUT_S)
        other.socket.sendall(b"\x02\x80" + bytes(4) + (b"\x00\x80" + bytes(4)) * 2**16)
        with pytest.raises(ConnectionClosed):
            other.recv(TIMEOUT_S)


def long_prompt():
    message = proto()
    message.observation.prompt = "a" * (2**18 + 1)
    return message


def packed_joints():
    message = proto()
    message.observation.state.joint_positions_rad.extend([0.0] * 10**6)
    return message


REFUSED_CALLS = {
    "message": ("Infer", lambda: bytes(MAX_MESSAGE_BYTES + 1), "larger than max"),
    "megapixels": ("Infer", lambda: proto(**{IMAGE: png_claiming(8000, 4001)}), "32 megapixels"),
    "prompt": ("Infer", long_prompt, "at most 262144"),
    "steps": ("Infer", lambda: proto(sampling_params={"num_inference_steps": 101}), "got 101"),
    "joints": ("Infer", packed_joints, "got 1000007 values in one state, need at most 256"),
    "nesting": ("Infer", lambda: b"\x7b" * 10**5, "do not parse"),
    "batch": ("InferBatch", lambda: pb.InferBatchRequest(requests=[proto()] * 65), "got 65"),
    "empty requests": ("InferBatch", lambda: b"\x0a\x00" * (MANY // 2), "fields"),
}


@pytest.mark.parametrize("name", REFUSED_CALLS)
def test_a_call_beyond_a_limit_is_refused(call, name):
    method, build, cause = REFUSED_CALLS[name]
    message = build()
    with pytest.raises(grpc.RpcError) as refusal:
        call(method, message if isinstance(message, bytes) else message.SerializeToString())
    assert cause in refusal.value.details()
