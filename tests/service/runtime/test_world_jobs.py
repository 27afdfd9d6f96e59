"""The service around the modes: guardrails, the queue, cancelling, swapping, and giving way to robots."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from evenstep_client import AsyncPolicyClient, PolicyClient, PolicyError
from evenstep_client.protocol.generation import joined
from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_client.v1.world_model_pb2_grpc import WorldModelServiceStub
from evenstep_policy.errors import SettingsError
from evenstep_service.config.options import WorldOptions
from evenstep_service.runtime.background import JobTurns, start_thread
from evenstep_service.runtime.guardrails import load_guardrail
from evenstep_service.runtime.priority import order
from evenstep_service.runtime.world_jobs import planned_geometries
from tests.support import sleeping
from tests.support.cases import TINY_EDGE, case
from tests.support.held_service import in_loop, running
from tests.support.server import QUICK_TORCH, Server
from tests.support.world import SIZE, SMALL_POLICY

TOKEN, QUICK = "letmein", {"num_steps": 1, **SIZE}
ENDLESS = {"width": 320, "height": 192, "frames": 33, "num_steps": 100}


@pytest.fixture(scope="module")
def server():
    flags = ["--world-model", "--guardrail", "tests.support.guardrail:RefusesEmptyPrompts", "--max-queued-jobs", 2]
    flags += ["--no-unplanned-geometries", "--geometries", "video:80x48x9 image:80x48 video:320x192x33 video:320x192x9"]
    environment = {"EVENSTEP_TOKEN": TOKEN}
    with Server("--checkpoint", TINY_EDGE, *QUICK_TORCH, *SMALL_POLICY, *flags, env=environment) as server:
        yield server


@pytest.fixture
def client(server):
    with PolicyClient(server.grpc_address, token=TOKEN) as client:
        yield client


@contextmanager
def job_held_at(stage, client):
    """A long job that has reached `stage`, and is cancelled at the end of the block."""
    reached, leave = threading.Event(), threading.Event()

    def progress(current, done, total):
        if current == stage:
            reached.set()
            leave.wait(60)
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(client.generate, "wait", progress=progress, **ENDLESS)
        assert reached.wait(60)
        yield
        leave.set()
        assert isinstance(job.exception(), InterruptedError)


def wait_until_no_jobs(server):
    asyncio.run(sleeping.until(lambda: server.metrics().total("evenstep_queued_generation_jobs") == 0))


def test_progress_comes_first_and_then_the_result_in_pieces(server):
    options = pb.GenerationOptions(width_px=320, height_px=192, frame_count=9, num_steps=1)
    with grpc.insecure_channel(server.grpc_address) as channel:
        request, stub = pb.GenerateRequest(task={"options": options}), WorldModelServiceStub(channel)
        events = [each.event for each in stub.Generate(request, metadata=[("authorization", f"Bearer {TOKEN}")])]
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stub.Generate(request))
    *progress, header, first, second = events
    assert [(each.progress.stage, each.progress.done, each.progress.total) for each in progress] == [
        *(("denoising", done, 2) for done in range(3)),
        *(("decoding", done, 1) for done in range(2)),
    ]
    assert list(header.header.shapes[0].dimensions) == [9, 192, 320, 3]
    assert (len(first.piece.data), len(second.piece.data)) == (2**20, 9 * 192 * 320 * 3 - 2**20)


def test_segments_and_files_hold_what_comes_whole(server, client, tmp_path):
    options = {"seed": 1, "num_outputs": 2, **QUICK}
    whole, segments = client.generate("fine", **options), []

    async def streamed():
        async def on_stretch(segment):
            segments.append(segment)

        async with AsyncPolicyClient(server.grpc_address, token=TOKEN) as other:
            return await other.generate("fine", on_stretch=on_stretch, output=tmp_path / "a.mp4", **options)

    result = asyncio.run(streamed())
    assert (result.video, result.forward_passes, whole.forward_passes, len(result.outputs)) == (None, 4, 4, 2)
    assert not np.array_equal(*(each.video for each in whole.outputs))
    whole.save(tmp_path / "b.mp4")
    for each, output, name in zip(joined(segments).outputs, whole.outputs, ("{}.mp4", "{}-1.mp4"), strict=True):
        assert np.array_equal(each.video, output.video)
        assert (tmp_path / name.format("a")).read_bytes() == (tmp_path / name.format("b")).read_bytes()


def test_a_job_that_fails_halfway_leaves_no_file_and_an_earlier_one_whole(client, tmp_path):
    def on_stretch(segment):
        if segment.index:
            raise InterruptedError

    (earlier := tmp_path / "a.mp4").write_bytes(b"earlier")
    with pytest.raises(InterruptedError):
        client.generate("fine", num_outputs=3, on_stretch=on_stretch, output=earlier, **QUICK)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_bytes() == b"earlier"


def test_a_reader_that_stalls_holds_up_neither_a_robot_nor_the_next_job(server, client):
    wait_until_no_jobs(server)
    options = pb.GenerationOptions(width_px=320, height_px=192, frame_count=9, num_steps=1, output_count=4)
    small_window = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.grpc_address, small_window) as channel:
        request = pb.GenerateRequest(task={"options": options, "in_stretches": True})
        call = WorldModelServiceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {TOKEN}")])
        next(each for each in call if each.event.HasField("header"))
        assert client.infer(case("edge-small").observation)["actions"].size
        assert client.generate("fine", **QUICK).video.shape == (9, 48, 80, 3)
        assert sum(len(each.event.piece.data) for each in call) == 4 * 9 * 192 * 320 * 3


def test_an_option_that_the_server_does_not_know_is_refused(server):
    request = pb.GenerateRequest(task={"options": pb.GenerationOptions.FromString(b"\xf8\x7f\x01")})
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError, match="field 2047"):
        next(WorldModelServiceStub(channel).Generate(request, metadata=[("authorization", f"Bearer {TOKEN}")]))


@pytest.mark.parametrize("prompt", ["", " \n"])
def test_an_empty_prompt_is_not_sent_to_the_guardrail(client, prompt):
    assert client.generate(prompt, guidance=0, **QUICK).video.shape == (9, 48, 80, 3)


def test_the_guardrail_retouches_frames(client, capsys):
    video = client.generate("fine", negative_prompt="forbidden", progress=True, **QUICK).video
    assert not video[:, 0].any() and video[:, 1].any()
    assert "denoising  [##############################] 2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "options", "reason", "message"),
    [
        ("forbidden", {}, "GUARDRAIL_BLOCKED", "prompt: the guardrail refused"),
        ("", {"negative_prompt": "forbidden", "guidance": 0}, "GUARDRAIL_BLOCKED", "negative_prompt: the guardrail"),
        ('{"scene": "f\\u006frbidden"}', {}, "GUARDRAIL_BLOCKED", "prompt: the guardrail refused"),
        ({"scene": "défendu", "half": "\ud800"}, {}, "GUARDRAIL_BLOCKED", "prompt: the guardrail refused"),
        ("fine", {"system_text": "forbidden"}, "GUARDRAIL_BLOCKED", "system_text: the guardrail"),
        ("fine", {"frames": 1}, "GUARDRAIL_BLOCKED", "refused the generated frames"),
        ("crash", {}, "INTERNAL_ERROR", "its log has the cause"),
        ("fine", {"return_latents": True}, "INVALID_INPUT", "cannot check latents"),
        ("fine", {"frames": 5}, "INVALID_INPUT", "got video:80x48x5, and this server runs only its own: video:80x48x9"),
        ("fine", {"seed": "four"}, "INVALID_INPUT", "seed: got text"),
        ("fine", {"image": "nowhere.png"}, "INVALID_INPUT", "image: cannot read nowhere.png"),
    ],
)
def test_nothing_is_sent_that_was_not_allowed(client, prompt, options, reason, message):
    with pytest.raises(PolicyError, match=message) as refused:
        client.generate(prompt, **QUICK | options)
    assert refused.value.reason == reason and "/secret" not in str(refused.value)


def test_a_full_queue_refuses_while_robots_are_answered_and_cancelling_frees_it(server, client):
    wait_until_no_jobs(server)
    observation = case("edge-small").observation
    alone = client.infer(observation, seed=1)["actions"]
    before = server.metrics().total("evenstep_generation_jobs_total", reason="CANCELLED")
    with job_held_at("denoising", client), job_held_at("queued", client):
        with pytest.raises(PolicyError, match="RESOURCE_EXHAUSTED: 2 jobs"):
            client.generate("one too many", **QUICK)
        assert np.array_equal(client.infer(observation, seed=1)["actions"], alone)
    wait_until_no_jobs(server)
    assert server.metrics().total("evenstep_generation_jobs_total", reason="CANCELLED") == before + 2
    assert client.generate("fine", **QUICK).forward_passes == 2


def test_a_job_that_a_swap_interrupts_ends_on_the_old_weights(server, client):
    expected = client.generate("fine", seed=1, **QUICK).video

    async def queued_across_a_swap():
        async with AsyncPolicyClient(server.grpc_address, token=TOKEN) as other:
            stages = []
            with job_held_at("denoising", client):
                job = asyncio.create_task(
                    other.generate("fine", seed=1, progress=lambda *at: stages.append(at), **QUICK)
                )
                await sleeping.until(lambda: stages)
                server.process.send_signal(signal.SIGHUP)
                server.wait_for_log("swapped from")
            return await job

    assert np.array_equal(asyncio.run(queued_across_a_swap()).video, expected)
    assert np.array_equal(client.generate("fine", seed=1, **QUICK).video, expected)


def test_a_job_takes_no_turn_during_a_rollout(server, client):
    wait_until_no_jobs(server)
    observation, passes, leave = case("edge-small").observation, [], threading.Event()
    alone = client.infer(observation, seed=1, return_video=True)["video"]

    def progress(stage, done, total):
        passes.append(done)
        if leave.is_set():
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.generate, "wait", progress=progress, **ENDLESS)
        asyncio.run(sleeping.until(lambda: passes))
        before, video = passes[-1], client.infer(observation, seed=1, return_video=True)["video"]
        during = passes[-1] - before
        leave.set()
    assert np.array_equal(video, alone)
    assert during < 9  # alternating with the rollout would give it a pass for each of 9 latent frames, and more


def test_only_infer_returns_video(client):
    (refused,) = client.infer_batch([case("edge-small").observation], return_video=True)
    assert "return_video: only Infer" in str(refused)


def job_turns(rig, pass_seconds, on_wait=None):
    engine = rig.service.models.get().loaded.graphs.engine
    return JobTurns(rig.service.scheduler, engine, rig.service.admission.empty, pass_seconds, on_wait)


@in_loop
async def test_a_job_whose_pass_would_outlast_a_robots_deadline_waits_until_the_robot_has_gone(monkeypatch):
    monkeypatch.setattr(order, "_ROBOT_MEMORY_SECONDS", 1000)
    async with running() as rig:
        rig.release()
        await (await rig.send("robot", 100))
        waits = []

        def job(name, pass_seconds):
            turns = job_turns(rig, pass_seconds, lambda *seconds: waits.append(seconds))
            return start_thread(lambda: turns.take(lambda: rig.policy.calls.append([name])))

        long = job("long", 150)
        await sleeping.until(lambda: waits)
        await job("short", 50)
        await job("allowed", None)
        assert rig.order == "robot short allowed" and waits == [(150, pytest.approx(100, abs=0.01))]
        monkeypatch.setattr(order, "_ROBOT_MEMORY_SECONDS", 0)
        await long


@in_loop
async def test_a_robot_waits_for_the_pass_in_progress_and_for_no_other():
    async with running(steps=3) as rig:
        turns, in_pass = job_turns(rig, None), threading.Event()

        def one_pass():
            rig.policy.calls.append(["pass"])
            in_pass.wait(30)

        job = start_thread(lambda: [turns.take(one_pass) for _ in range(3)])
        await sleeping.until(lambda: rig.policy.calls)
        calls = [await rig.send(name) for name in "ab"]
        in_pass.set()
        rig.release()
        await asyncio.gather(job, *calls)
        assert rig.order == "pass a a a b b b pass pass"


@pytest.mark.slow
def test_the_service_is_off_unless_enabled():
    with Server(command=sleeping.command(1, 0)) as server, PolicyClient(server.grpc_address) as client:
        with pytest.raises(PolicyError, match="UNIMPLEMENTED: this server was started without --world-model"):
            client.generate("anything")
        assert server.metrics().total("evenstep_generation_jobs_total") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"guardrail": None}, "needs --guardrail"),
        ({"world_model": False}, "add --world-model"),
        ({"geometries": "96x64x9"}, "need image:WxH"),
        ({"geometries": "video:100x64x9"}, "multiples of 16"),
        ({"geometries": "video:96x64x999"}, "beyond --max-pixels or --max-frames"),
    ],
)
def test_flags_that_do_not_fit_together(flags, message):
    with pytest.raises(SettingsError, match=message):
        planned_geometries(WorldOptions(**{"world_model": True, "guardrail": "none"} | flags))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cosmos", "the `guardrail` extra"),
        ("no.such:Thing", "cannot load"),
        ("builtins:dict", "no method allows_prompt"),
    ],
)
def test_a_guardrail_that_cannot_load_stops_the_server(name, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", None)
    with pytest.raises(SettingsError, match=message):
        load_guardrail(name)
