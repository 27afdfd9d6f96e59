"""The flight recorder, and what reads its files."""

import asyncio
import json
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from google.protobuf import descriptor_pb2, message_factory
from mcap.reader import make_reader
from mcap.writer import Writer
from openpi_client import msgpack_numpy
from typer.testing import CliRunner
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, Request
from evenstep_client.protocol.proto import reply_from_proto
from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_engines.cosmos3.plan import Cosmos3Plan
from evenstep_policy.errors import SettingsError
from evenstep_service.commands import app
from evenstep_service.config.options import ServingOptions
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.service import InferenceService
from evenstep_service.storage.observations import MAX_RECORDED_SAMPLES, read_calibration
from evenstep_service.storage.recording import recorder
from evenstep_service.storage.recording.files import OverSizeCap, RotatingFiles
from evenstep_service.storage.recording.reading import Recording, open_recordings
from tests.support.cases import TINY_EDGE
from tests.support.server import QUICK_TORCH, Server
from tests.support.sleeping import POSE, SleepingPolicy, until
from tests.support.weights import nudged_copy

SMALL = ["--resolution", "128x96", "--image-height", "96", "--image-width", "128", "--num-steps", "2"]
TOKEN = "a-token-that-is-never-recorded"
MIB = 2**20
POLICY = RecordedPolicy(info={"policy_fingerprint": "f"})


def observation(index):
    image = np.random.default_rng(index).integers(0, 256, (48, 64, 3), np.uint8)
    return {"prompt": f"lift block {index}", IMAGE: image, JOINTS: np.array(POSE), GRIPPER: 0.25}


def wait_for_count(server, name, count):
    deadline = time.monotonic() + 60
    while server.metrics().total(name) < count:
        assert time.monotonic() < deadline, server.log
        time.sleep(0.02)


def records(*paths):
    return [record for recording in open_recordings(paths) for _, record in recording.entries()]


def replay(*arguments, checkpoint=TINY_EDGE):
    words = ["replay", *arguments, "--checkpoint", checkpoint, "--backend", "torch"]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENSTEP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    """One server's life: five requests, a full disk, one more, a swap, another, and SIGKILL."""
    root = tmp_path_factory.mktemp("flight")
    folder, link, other = root / "recordings", root / "current", nudged_copy(TINY_EDGE, root / "other")
    link.symlink_to(TINY_EDGE)
    flags = "--checkpoint", link, *QUICK_TORCH, *SMALL, "--record", folder, "--token", TOKEN
    with Server(*flags) as server, PolicyClient(server.grpc_address, token=TOKEN) as client:
        committed = {"committed_actions": np.tile([*POSE, 0.25], (3, 1))}
        replies = [client.infer(observation(0)), client.infer(observation(1) | committed, seed=0, num_steps=3)]
        replies.append(client.infer(observation(2), on_limit="clamp"))
        with pytest.raises(PolicyError, match="refused"):
            client.infer(observation(3), on_limit="refuse")
        with connect(f"ws://{server.openpi_address}", additional_headers={"Authorization": f"Bearer {TOKEN}"}) as ws:
            ws.recv()
            ws.send(msgpack_numpy.packb(observation(4)))
            replies.append(msgpack_numpy.unpackb(ws.recv()))
        wait_for_count(server, "evenstep_recorded_requests_total", 5)

        process = psutil.Process(server.process.pid)
        usual = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (100, usual[1]))
        unrecorded = [client.infer(observation(index)) for index in (5, 6)]
        wait_for_count(server, "evenstep_dropped_records_total", 2)
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
        replies.append(client.infer(observation(7)))

        link.unlink()
        link.symlink_to(other)
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log("swapped from")
        replies.append(client.infer(observation(8)))
        wait_for_count(server, "evenstep_recorded_requests_total", 7)
        metrics = server.metrics()
        server.process.kill()
    files = sorted(folder.iterdir())
    return SimpleNamespace(
        folder=folder, files=files, replies=replies, unrecorded=unrecorded, metrics=metrics, other=other
    )


@pytest.mark.slow
def test_a_killed_servers_recording_holds_what_was_asked_and_answered(flight):
    found = records(*flight.files)
    assert [each.request.observation.prompt for each in found] == [f"lift block {i}" for i in (0, 1, 2, 3, 4, 7, 8)]
    assert found[4].request.observation.composite_image.raw.rgb == observation(4)[IMAGE].tobytes()
    assert not found[0].request.HasField("seed")
    assert (found[1].request.sampling.num_steps, len(found[1].request.committed_actions)) == (3, 3)
    refused = found.pop(3)
    assert refused.result.error.reason == "LIMIT_EXCEEDED" and len(refused.model_actions) == 32
    for record, reply in zip(found, flight.replies, strict=True):
        assert (record.request_id, record.seed) == (reply["request_id"], reply["seed"])
        assert record.policy_fingerprint == reply["policy_fingerprint"]
        assert np.array_equal(reply_from_proto(record.result.response).actions, reply["actions"])
        assert (list(record.model_actions) != list(record.result.response.actions)) == reply["clamped"]
        assert record.timings.denoise.ToNanoseconds() > 0 and not record.shared_call
    assert flight.replies[2]["clamped"]
    for policy, record in (entry for path in flight.files for entry in Recording(path).entries()):
        assert TOKEN.encode() not in policy.SerializeToString() + record.SerializeToString()


@pytest.mark.slow
def test_a_full_disk_drops_records_but_not_requests_and_recording_resumes(flight):
    assert [reply["actions"].shape for reply in flight.unrecorded] == [(32, 8)] * 2
    assert flight.metrics.total("evenstep_dropped_records_total", reason="disk_full") == 2
    assert [len(records(path)) for path in flight.files] == [5, 2]


@pytest.mark.slow
def test_replay_is_exact_on_the_same_identity_and_tells_other_weights_apart(flight):
    result = replay(flight.folder, "--json", "--tolerance", "0")
    report = json.loads(result.stdout)
    *same, swapped = report["requests"]
    assert [(each["arm_difference"], each["gripper_difference"]) for each in same] == [(0, 0)] * 6
    assert [each["replayed_outcome"] for each in same] == ["sent", "sent", "clamped", "refused", "sent", "sent"]
    assert swapped["arm_difference"] > 1e-3 and not swapped["passed"]
    assert result.exit_code == 1 and not report["passed"]
    first, second = report["policies"]
    assert first["recorded_fingerprint"] == first["replayed_fingerprint"] and not first["changes"]
    assert [change.split(":")[0] for change in second["changes"]] == ["weights"]


@pytest.mark.slow
def test_replay_passes_on_the_weights_that_answered(flight, tmp_path):
    only = "--fingerprint", flight.replies[-1]["policy_fingerprint"]
    result = replay(*flight.files, *only, "--tolerance", "0", "--plot", tmp_path / "a.png", checkpoint=flight.other)
    assert result.exit_code == 0 and "same identity" in result.stdout and "1 of 1 requests" in result.stdout
    assert "read 2 requests; cut off" in result.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--shift", "1"], "shift: 5.0 -> 1.0"), (["--action-chunk-size", "8"], "cannot compare 8 joint_pos actions")],
)
def test_flags_override_the_recorded_settings(flight, flags, words):
    result = replay(flight.files[1], *flags)
    assert result.exit_code == 1 and "identities differ" in result.stdout and words in result.stdout
    assert "0 of 2 requests" in result.stdout


@pytest.mark.slow
def test_a_file_cut_anywhere_gives_the_requests_before_the_cut(flight, tmp_path):
    content, whole, path = flight.files[0].read_bytes(), records(flight.files[0]), tmp_path / "cut.mcap"
    counts = set()
    for size in (*range(130), *range(130, len(content), 997)):
        path.write_bytes(content[:size])
        found = records(path)
        assert found == whole[: len(found)]
        counts.add(len(found))
    assert counts >= {0, 1, 2, 3, 4}


@pytest.mark.slow
def test_a_damaged_request_is_skipped_and_counted(flight, tmp_path):
    content, path = bytearray(flight.files[0].read_bytes()), tmp_path / "damaged.mcap"
    content[content.index(observation(2)[IMAGE].tobytes()[500:516])] ^= 1
    path.write_bytes(content)
    recording, whole = Recording(path), records(flight.files[0])
    assert [record for _, record in recording.entries()] == whole[:2] + whole[3:]
    assert "read 4 requests; skipped 1 damaged" in recording.problem


@pytest.mark.parametrize(
    ("name", "words"), [("evenstep.recording", "version '3'.*upgrade"), ("other", "does not begin as an evenstep")]
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, name, words):
    writer = Writer(str(tmp_path / "a.mcap"))
    writer.start()
    writer.add_metadata(name, {"format_version": "3"})
    writer.finish()
    for read in (replay, read_calibration):
        with pytest.raises(SettingsError, match=words):
            read(tmp_path)


def write(files, index, size=20_000):
    image = {"encoded": np.random.default_rng(index).bytes(size)}
    record = RecordedRequest(policy_fingerprint="f", seed=index, request={"observation": {"composite_image": image}})
    files.write(POLICY, record.SerializeToString(), index, index)


def test_the_cap_deletes_only_the_oldest_finished_recordings(tmp_path):
    idle, busy = RotatingFiles(tmp_path, MIB), RotatingFiles(tmp_path, MIB)
    write(idle, 1000)
    (being_written,) = tmp_path.iterdir()
    impostor, kept = tmp_path / "evenstep-20200101T000000.000000Z-00000000.mcap", tmp_path / "incident.mcap"
    impostor.write_text("not a recording")
    shutil.copy(being_written, kept)
    for index in range(150):
        write(busy, index)
        assert sum(path.stat().st_size for path in tmp_path.glob("evenstep-*")) <= MIB
    with pytest.raises(OverSizeCap):
        write(busy, 150, size=MIB)
    idle.close()
    busy.close()
    assert impostor.exists() and kept.exists()
    first, *rest = (each.seed for each in records(*sorted(set(tmp_path.iterdir()) - {impostor, kept})))
    assert first == 1000 and len(rest) > 30 and rest == list(range(150 - len(rest), 150))


def test_recording_goes_on_when_its_folder_is_deleted(tmp_path):
    files = RotatingFiles(tmp_path / "a", 100 * MIB)
    write(files, 0)
    shutil.rmtree(tmp_path / "a")
    write(files, 1)
    files.close()
    assert [each.seed for each in records(*(tmp_path / "a").iterdir())] == [1]


@contextmanager
def recording_service(folder):
    metrics, loaded = Metrics(), SleepingPolicy(20, 0.001, max_rows=2).loaded()
    loaded.identities, loaded.graphs.plan = {}, Cosmos3Plan()
    service = InferenceService(metrics, ServingOptions(record=folder))
    service.models.install(loaded)
    try:
        yield service, metrics.registry.get_sample_value
    finally:
        service.close()


def ask(service, index):
    return service.infer(lambda: Request(str(index), observation(index)[IMAGE]))


def test_a_stalled_disk_drops_records_while_requests_are_answered(tmp_path, monkeypatch):
    released, real_write = threading.Event(), RotatingFiles.write
    monkeypatch.setattr(RotatingFiles, "write", lambda *arguments: released.wait() and real_write(*arguments))
    monkeypatch.setattr(recorder, "MAX_WAITING_BYTES", 100_000)  # two of these requests

    async def run(service, sample):
        for index in range(5):
            await ask(service, index)
        assert sample("evenstep_dropped_records_total", {"reason": "queue_full"}) == 3
        released.set()
        await until(lambda: sample("evenstep_recorded_requests_total") == 2)
        await ask(service, 5)

    with recording_service(tmp_path) as parts:
        asyncio.run(run(*parts))
    assert [each.request.observation.prompt for each in records(*tmp_path.iterdir())] == ["0", "1", "5"]


def test_a_standard_reader_decodes_a_closed_file_with_its_own_schemas(tmp_path):
    async def run(service):
        await ask(service, 0)
        await asyncio.gather(ask(service, 1), ask(service, 2))

    with recording_service(tmp_path) as (service, _):
        asyncio.run(run(service))
        calls = service.models.get().loaded.policy.calls
    (path,) = tmp_path.iterdir()
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert reader.get_summary().statistics.message_count == 4
        found = list(reader.iter_messages(topics=["/evenstep/requests"]))
    schema = found[0][0]
    kind = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(schema.data).file)[schema.name]
    decoded = [kind.FromString(message.data) for *_, message in found]
    shared = {each.request.observation.prompt: each.shared_call for each in decoded}
    assert any(len(call) == 2 for call in calls) and shared == {"0": False, "1": True, "2": True}
    recording = Recording(path)
    assert len(list(recording.entries())) == 3 and recording.problem is None


@pytest.mark.slow
def test_recordings_are_calibration_data(flight):
    samples = read_calibration(flight.folder)
    assert len(samples) == 7 and len(read_calibration(flight.files[0])) == 5
    assert np.array_equal(samples[4].image, observation(4)[IMAGE])
    assert samples[4].state["joint_position"].tolist() == [POSE] and samples[4].prompt == "lift block 4"


def test_a_long_recording_is_sampled_evenly(tmp_path):
    files = RotatingFiles(tmp_path, 4 * MIB)
    for index in range(1000):
        record = RecordedRequest(policy_fingerprint="f", request={"observation": {"prompt": str(index)}})
        files.write(POLICY, record.SerializeToString(), index, index)
    files.close()
    chosen = [int(sample.prompt) for sample in read_calibration(tmp_path)]
    gaps = np.diff([0, *chosen, 1000])
    assert len(set(chosen)) == MAX_RECORDED_SAMPLES and gaps.min() >= 0 and gaps.max() <= 2 * 1000 / len(chosen)


def test_a_folder_that_cannot_be_made_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="--record: cannot make"):
        InferenceService(Metrics(), ServingOptions(record=tmp_path / "file"))


def test_reading_ends_where_the_file_ended_when_it_began(tmp_path):
    files = RotatingFiles(tmp_path, 100 * MIB)
    write(files, 0), write(files, 1)
    seeds = []
    for _, record in Recording(next(tmp_path.iterdir())).entries():
        seeds.append(record.seed)
        if len(seeds) < 10:
            write(files, 1 + len(seeds))
    files.close()
    assert seeds == [0, 1]
