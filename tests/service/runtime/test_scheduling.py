"""The order of work, through a real gRPC socket, with a policy whose every step waits for the test."""

import asyncio
import io
import threading
from functools import partial
from unittest.mock import patch

import grpc
import numpy as np
import pytest
from PIL import Image

from evenstep_client.protocol.messages import REASON_METADATA_KEY
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_policy.graphs import Shape
from evenstep_policy.policy import Policy
from evenstep_service.runtime.background import DeviceTurns, start_thread
from evenstep_service.runtime.priority.robots import CROWDED_WARNING
from tests.support.held_service import in_loop, plain, request, running
from tests.support.sleeping import until

Code = grpc.StatusCode


def photo():
    Image.new("L", (4000, 3000)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


async def reason(call):
    return await call.code(), (await call.trailing_metadata()).get(REASON_METADATA_KEY)


@in_loop
async def test_the_earliest_deadline_goes_first_and_a_generous_one_is_as_good_as_none():
    async with running() as rig:
        calls = [await rig.send(*each) for each in (("held",), ("generous", 5000), ("none",), ("soon", 100))]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "held soon generous none"


@in_loop
async def test_a_more_urgent_request_overtakes_between_steps():
    async with running(steps=2) as rig:
        calls = [await rig.send("slow", 500), await rig.send("urgent", 100)]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "slow urgent urgent slow"


@in_loop
async def test_abandoned_work_is_dropped_before_the_device_and_between_steps():
    async with running(steps=3) as rig:
        *abandoned, live = [await rig.send(name) for name in ("running", "waiting", "live")]
        for call in abandoned:
            call.cancel()
        await until(lambda: rig.count("CANCELLED") == 2)
        rig.release()
        await live
        assert rig.order == "running live live live"


@in_loop
async def test_work_that_cannot_meet_its_deadline_never_reaches_the_device():
    async with running(steps=2, step_seconds=100) as rig:
        rig.release()
        assert await reason(rig.stub.Infer(request("hopeless", 150))) == (Code.DEADLINE_EXCEEDED, "BUDGET_EXPIRED")
        assert await rig.stub.Infer(request("hopeless too"), timeout=150).code() == Code.DEADLINE_EXCEEDED
        await rig.stub.Infer(request("feasible", 250))
        await rig.stub.Infer(request("undated"))  # long past due by these timings, but its client set no deadline
        assert rig.order == "feasible feasible undated undated"


@in_loop
async def test_one_slow_warm_up_does_not_make_an_idle_server_refuse_for_ever():
    async with running(steps=2, step_seconds=100) as rig:
        rig.release()
        codes = [await rig.stub.Infer(request("a", 110)).code() for _ in range(5)]
        assert codes == [Code.DEADLINE_EXCEEDED] * 3 + [Code.OK] * 2


@in_loop
async def test_an_answer_on_a_stream_does_not_let_observations_overtake_each_other():
    async with running() as rig:
        prepare, decoding, decoded = rig.policy.prepare, threading.Event(), threading.Event()

        def slow_for_old(observation, *rest):
            if observation.prompt == "old":
                decoding.set()
                decoded.wait(30)
            return prepare(observation, *rest)

        rig.policy.prepare, stream = slow_for_old, rig.stub.Stream()
        await rig.push(stream, 0, "first")
        for step, name in ((1, "old"), (2, "new")):
            await stream.write(pb.StreamRequest(step=step, request=request(name)))
        await until(decoding.is_set)
        rig.release()
        assert (await stream.read()).step == 0
        await rig.stub.Infer(request("other"))  # long enough for "new" to overtake, if it could
        decoded.set()
        assert [(await stream.read()).step for _ in range(2)] == [1, 2]


@in_loop
async def test_waiting_requests_share_calls_and_none_waits_for_company():
    async with running(steps=2, max_rows=3) as rig:
        calls = [await rig.send(name) for name in "abcd"]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "a a+b+c b+c+d d"


@in_loop
async def test_the_policy_says_which_stages_share_calls_and_whether_it_has_video():
    async with running(max_rows=3) as rig:
        rig.policy.batched, rig.policy.video_bytes = ("prefill",), partial(Policy.video_bytes, rig.policy)
        calls = [await rig.send(name) for name in "abc"]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "a b c"
        assert "predicts no video" in await rig.stub.Infer(request("d", return_video=True)).details()


@in_loop
async def test_sharing_never_breaks_a_deadline():
    async with running(step_seconds=100, max_rows=3) as rig:
        calls = [await rig.send(*each) for each in (("held",), ("tight", 150), ("x", 900), ("y", 901))]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "held tight x+y"


@pytest.mark.parametrize(("two_rows", "order"), [(1.5, "held a+b"), (2.5, "held a b")])
@in_loop
async def test_with_a_cost_table_requests_share_a_call_only_where_that_is_faster(two_rows, order):
    async with running(max_rows=2) as rig:
        rig.service.models.install(rig.policy.loaded("cuda", {Shape("denoise", 1): 1.0, Shape("denoise", 2): two_rows}))
        calls = [await rig.send(name) for name in ("held", "a", "b")]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == order


@in_loop
async def test_a_cost_table_beats_the_warm_ups_timings():
    async with running() as rig:
        rig.service.models.install(rig.policy.loaded("cuda", {Shape("denoise", 1): 100.0}))
        rig.release()
        assert await reason(rig.stub.Infer(request("hopeless", 50))) == (Code.DEADLINE_EXCEEDED, "BUDGET_EXPIRED")
        assert rig.order == ""


@pytest.mark.parametrize("bound", [{"max_queued_requests": 2}, {"max_queued_bytes": 3000}], ids=["count", "bytes"])
@in_loop
async def test_a_full_queue_of_robots_refuses_grpc_at_once_and_lets_others_wait_their_turn(bound):
    async with running(**bound) as rig:
        calls = [await rig.send("a"), await rig.send("b")]
        assert await reason(rig.stub.Infer(request("c"))) == (Code.RESOURCE_EXHAUSTED, "QUEUE_FULL")
        batch = rig.stub.InferBatch(pb.InferBatchRequest(requests=[request("d")] * 2))
        assert await reason(batch) == (Code.RESOURCE_EXHAUSTED, "QUEUE_FULL")
        leaving, staying = (
            asyncio.create_task(rig.service.infer(lambda: plain("e"), 500, wait=True)) for _ in range(2)
        )
        await asyncio.sleep(0)
        leaving.cancel()
        rig.release()
        await asyncio.gather(*calls, staying)
        assert rig.order == "a b e" and rig.count("QUEUE_FULL") == 3
        sample = rig.service.metrics.registry.get_sample_value
        assert sample("evenstep_queued_requests") == sample("evenstep_queued_bytes") == 0


def batch_of(name, size, **fields):
    return pb.InferBatchRequest(requests=[request(name, **fields)] * size)


@pytest.mark.parametrize("bound", [{"max_queued_requests": 4}, {"max_queued_bytes": 6000}], ids=["count", "bytes"])
@in_loop
async def test_bulk_work_that_fills_the_queue_leaves_room_for_robots_and_for_nothing_else(bound):
    async with running(**bound) as rig:
        batch = rig.stub.InferBatch(batch_of("batch", 4))
        await until(lambda: rig.submitted == 4 and rig.policy.calls)
        full = (Code.RESOURCE_EXHAUSTED, "QUEUE_FULL")
        assert await reason(rig.connect().InferBatch(batch_of("more", 1))) == full
        assert await reason(rig.connect().Infer(request("long", num_steps=100))) == full
        robots = [await rig.send("a", on=rig.stub), await rig.send("b")]
        waiting = asyncio.create_task(rig.service.infer(lambda: plain("long", num_steps=100), wait=True))
        with patch("evenstep_service.runtime.priority.robots.MAX_ROBOT_CALLS", 1):
            assert await reason(rig.stub.Infer(request("a's second"))) == full
        rig.release()
        await asyncio.gather(batch, waiting, *robots)
        assert rig.order.startswith("batch a b ") and "long" in rig.order


@pytest.mark.parametrize(
    "large",
    [{"num_steps": 100}, {"guidance": 3.0}, {"image": photo()}, {"prompt": "bulk" * 3000}],
    ids=["steps", "guidance", "image", "prompt"],
)
@in_loop
async def test_a_robot_waits_for_one_step_of_a_large_request_however_urgent_that_is(large):
    async with running(steps=3, max_rows=2) as rig:
        calls = [await rig.send("bulk", 100, **large), await rig.send("robot", 5000)]
        rig.release()
        await asyncio.gather(*calls)
        assert [call[0][:4] for call in rig.policy.calls] == ["bulk", *["robo"] * 3, "bulk", "bulk"]


@in_loop
async def test_a_long_new_prompt_is_bulk_work():
    async with running(steps=2) as rig:
        rig.policy.prompt_calls = lambda job: 3 if job.name == "long" else 2
        calls = [await rig.send("long", 100), await rig.send("robot")]
        rig.release()
        await asyncio.gather(*calls)
        assert rig.order == "long robot robot long"


@in_loop
async def test_a_few_calls_on_one_connection_are_robots():
    async with running(steps=2) as rig:
        calls = [await rig.send(name, 100, on=rig.stub) for name in "abcd"] + [await rig.send("robot")]
        rig.release()
        assert not any(CROWDED_WARNING in reply.warnings for reply in await asyncio.gather(*calls))
        assert rig.order == "a a b b c c d d robot robot"


@in_loop
async def test_more_calls_on_one_connection_are_bulk_work_and_their_replies_say_so():
    async with running(steps=3) as rig:
        calls = [await rig.send(name, 100, on=rig.stub) for name in "abcde"] + [await rig.send("robot")]
        rig.release()
        first, *_, last, robot = [CROWDED_WARNING in reply.warnings for reply in await asyncio.gather(*calls)]
        assert first and last and not robot
        assert rig.order.startswith("a a robot robot robot ")  # one step as a robot, and then the one of bulk work


@in_loop
async def test_large_images_take_turns_in_the_memory_budget_and_one_that_exceeds_it_is_refused():
    async with running(max_queued_bytes=300_000_000) as rig:  # a photo needs 228 MB
        prepare, held, decoded = rig.policy.prepare, [], threading.Event()

        def slow(*arguments):
            held.append(rig.service.admission.bytes)
            decoded.wait(30)
            return prepare(*arguments)

        rig.policy.prepare = slow
        calls = [rig.connect().Infer(request("photo", image=photo())) for _ in range(2)]
        await until(lambda: held and rig.service.admission.requests == 2)
        await asyncio.sleep(0.5)  # time for the second to go ahead, if it could
        decoded.set()
        rig.release()
        await asyncio.gather(*calls)
        assert all(228_000_000 < size < 300_000_000 for size in held) and rig.service.admission.bytes == 0
    async with running(max_queued_bytes=200_000_000) as rig:
        call = rig.stub.Infer(request("photo", image=photo()))
        assert await reason(call) == (Code.INVALID_ARGUMENT, "INVALID_INPUT")
        assert "--max-queued-bytes" in await call.details()


@in_loop
async def test_large_images_are_decoded_apart_from_a_robots():
    async with running() as rig:
        prepare, held, decoded = rig.policy.prepare, [], threading.Event()

        def slow_for_photos(observation, *rest):
            if observation.prompt == "photo":
                held.append(observation.prompt)
                decoded.wait(30)
            return prepare(observation, *rest)

        rig.policy.prepare, large = slow_for_photos, request("photo", image=photo())
        calls = [rig.connect().Infer(large) for _ in range(3)] + [rig.stub.InferBatch(batch_of("photo", 3))]
        await until(lambda: len(held) == 2)
        rig.release()
        await rig.connect().Infer(request("robot"))
        assert rig.order == "robot" and len(held) == 2
        decoded.set()
        await asyncio.gather(*calls)


@in_loop
async def test_a_gpu_is_never_given_a_second_bulk_step_before_it_has_finished_the_first():
    async with running(steps=2) as rig:
        rig.service.models.get().loaded.graphs.engine.synchronize = lambda: rig.policy.calls.append(["wait"])
        rig.release()
        await rig.stub.Infer(request("robot"))
        await rig.stub.InferBatch(batch_of("bulk", 1))
        assert rig.order == "robot robot wait bulk wait bulk wait"


@in_loop
async def test_a_rollout_and_a_batch_take_turns():
    async with running(steps=2) as rig:
        batch = rig.stub.InferBatch(batch_of("batch", 1))
        await until(lambda: rig.policy.calls)
        scheduler, ask, asked = rig.service.scheduler, rig.service.scheduler.call_as_bulk, threading.Event()
        scheduler.call_as_bulk = lambda task: (ask(task), asked.set())[0]
        turns = DeviceTurns(scheduler, rig.service.models.get().loaded.graphs.engine)
        frame = start_thread(lambda: turns.take(lambda: rig.policy.calls.append(["frame"])))
        await until(asked.is_set)
        rig.release()
        await asyncio.gather(batch, frame)
        assert rig.order == "batch frame batch"


@in_loop
async def test_a_newer_observation_takes_the_place_of_a_waiting_one_and_the_robot_is_told():
    async with running(steps=2) as rig:
        stream = rig.stub.Stream()
        await rig.push(stream, 0, "first")
        await rig.push(stream, 5, "stale")
        other = await rig.send("other")
        await rig.push(stream, 9, "newest")
        await stream.write(pb.StreamRequest(step=11))  # a bad one displaces nothing
        told = [await stream.read() for _ in range(2)]
        assert [(each.step, each.error.reason) for each in told] == [(5, "SUPERSEDED"), (11, "INVALID_INPUT")]
        await stream.done_writing()
        rig.release()
        answers = [await stream.read() for _ in range(2)]
        assert [(each.step, len(each.response.actions)) for each in answers] == [(0, 32), (9, 32)]
        assert await stream.code() == Code.OK
        await other
        assert rig.order == "first first other other newest newest"


@in_loop
async def test_one_stream_has_one_observation_on_the_device_at_a_time():
    async with running(steps=2, max_rows=4) as rig:
        stream = rig.stub.Stream()
        await rig.push(stream, 0, "a")
        await rig.push(stream, 1, "b")
        rig.release()
        assert [(await stream.read()).step for _ in range(2)] == [0, 1]
        assert rig.order == "a a b b"


@in_loop
async def test_a_dropped_stream_drops_its_work():
    async with running(steps=2) as rig:
        stream = rig.stub.Stream()
        await rig.push(stream, 0, "a")
        await rig.push(stream, 1, "b")
        stream.cancel()
        await until(lambda: rig.count("CANCELLED") == 2)
        rig.release()
        await rig.stub.Infer(request("live"))
        assert rig.order == "a live live"


@in_loop
async def test_stopping_answers_what_has_arrived_and_refuses_the_rest():
    async with running() as rig:
        stream = rig.stub.Stream()
        await rig.push(stream, 3, "streamed")
        queued = await rig.send("queued")
        rig.service.stop_admitting()
        assert await reason(rig.stub.Infer(request("new"))) == (Code.UNAVAILABLE, "NOT_READY")
        rig.release()
        assert len((await queued).actions) == len((await stream.read()).response.actions) == 32
        assert await reason(stream) == (Code.UNAVAILABLE, "NOT_READY")


@pytest.mark.parametrize("deterministic", [False, True])
@in_loop
async def test_requests_without_a_seed_get_those_of_nvidias_server(deterministic):
    async with running(seed=7, deterministic_seed=deterministic) as rig:
        rig.release()
        seeds, sequence = [(await rig.stub.Infer(request("a"))).seed for _ in range(3)], np.random.default_rng(7)
        assert seeds == [7 if deterministic else sequence.integers(0, 2**31) for _ in range(3)]
