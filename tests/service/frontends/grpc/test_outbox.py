"""A result on its way out: in segments or under one header, past the guardrail, to readers that are slow or leave."""

import asyncio
import threading
import tracemalloc
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest

from evenstep_client import Generation, PolicyError
from evenstep_client._world_calls import Receiver
from evenstep_client.protocol.generation import joined
from evenstep_client.protocol.world import result_events
from evenstep_client.v1 import world_model_pb2 as pb
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.outbox import Outbox
from evenstep_service.runtime.background import start_thread
from evenstep_service.runtime.guardrails import checked
from tests.support import sleeping
from tests.support.held_service import in_loop

FRAME = (512, 512, 3)


def segments(count, made=None, index=0, frame=FRAME):
    """Of two frames, which hold their segment's number."""
    for number in range(count):
        if made is not None:
            made.append(number)
        yield Generation("transfer", 1, 24.0, number, "", np.full((2, *frame), number, np.uint8), index=index)


def filled(outbox, result, in_stretches, check=lambda: None):
    job = SimpleNamespace(in_stretches=in_stretches, output_count=1, check=check)
    work = start_thread(lambda: outbox.fill(job, result))
    work.add_done_callback(lambda _: outbox.end())
    return work


def response(event):
    return pb.GenerateResponse(event=event).SerializeToString()


async def read_all(outbox):
    receiver, read = Receiver(None), []
    while (event := await outbox.next_event()) is not None:
        read += filter(None, [receiver.take(response(event))])
    receiver.check_end()
    outbox.close()
    return read


@in_loop
async def test_a_job_waits_for_its_reader_until_another_job_waits_for_it():
    others, made, checks = threading.Event(), [], []
    outbox = Outbox(others.is_set)
    work = filled(outbox, segments(12, made), True, lambda: checks.append(len(made)))
    await sleeping.until(lambda: len(checks) > 1)
    assert made == [0, 1, 2]
    others.set()
    await work  # with nothing read
    assert np.array_equal(joined(await read_all(outbox)).video, joined(segments(12)).video)


@in_loop
async def test_a_job_that_waits_for_its_reader_can_be_cancelled():
    def check():
        raise CancelledError

    with pytest.raises((CancelledError, asyncio.CancelledError)):
        await filled(Outbox(lambda: False), segments(12), True, check)


@in_loop
async def test_one_header_has_the_whole_shape_of_a_result_that_was_never_in_memory():
    outbox = Outbox(lambda: False)
    tracemalloc.start()
    try:
        await filled(outbox, segments(60), False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (whole,) = await read_all(outbox)
    assert whole.forward_passes == 59 and np.array_equal(whole.video, joined(segments(60)).video)
    assert peak < whole.video.nbytes / 4


@in_loop
async def test_a_result_that_the_disk_cannot_take_is_refused_with_the_cause(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(ServingError, match=r"TMPDIR \(No such file or directory\); take it in segments") as refused:
        await filled(Outbox(lambda: False), segments(8), False)
    assert refused.value.reason == "DOES_NOT_FIT"


def test_the_guardrail_sees_each_frame_once_before_it_leaves_and_never_a_few_alone():
    seen = []

    def filter_frames(frames):
        seen.append(len(frames))
        return frames + 100

    guardrail, small = SimpleNamespace(filter_frames=filter_frames), (2, 2, 3)
    result = [*segments(49, frame=small), *segments(3, index=1, frame=small)]
    passed = joined(checked(guardrail, result))
    assert seen == [32, 32, 34, 6]
    for output, original in zip(passed.outputs, joined(result).outputs, strict=True):
        assert np.array_equal(output.video, original.video + 100)
    with pytest.raises(ServingError, match="refused the generated frames"):
        next(checked(SimpleNamespace(filter_frames=lambda _: None), result))


@pytest.mark.parametrize(("output_count", "events"), [(1, 0), (1, 2), (2, 3)])
def test_a_result_that_ends_early_is_no_result(output_count, events):
    receiver = Receiver(None)
    for event in list(result_events(next(segments(1)), output_count))[:events]:
        receiver.take(response(event))
    with pytest.raises(PolicyError, match="ended before it was whole"):
        receiver.check_end()
