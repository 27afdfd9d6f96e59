"""Loading, swapping and unloading by name, and one scheduler for all, with policies that only sleep."""

import asyncio
import gc
import threading
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from evenstep_client.v1.admin_pb2 import LoadPolicyRequest
from evenstep_engines.options import EngineOptions
from evenstep_policy.errors import CheckpointError, SettingsError
from evenstep_policy.fence import Fence
from evenstep_service.config.access import Access
from evenstep_service.config.options import HttpOptions
from evenstep_service.config.source import PolicySet, PolicySource
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.admin import AdminRpcs
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime import loader as loading
from evenstep_service.runtime.service import InferenceService
from tests.support.held_service import in_loop, plain, running
from tests.support.sleeping import SleepingPolicy, until


def source(checkpoint, **more):
    return PolicySource(checkpoint, None, {}, EngineOptions(), **more)


@asynccontextmanager
async def serving(monkeypatch, *names, default=None):
    """Each policy's id is its checkpoint. Loads and steps wait while `rig.loads` and `rig.steps` are clear."""
    service = InferenceService(Metrics())
    rig = SimpleNamespace(service=service, closed=[], loads=threading.Event(), steps=threading.Event())

    rig.opened = []

    def load_source(source, *_, **__):
        rig.loads.wait()
        rig.opened.append(source)
        if source.checkpoint.endswith("broken"):
            raise CheckpointError("it is broken")
        loaded = SleepingPolicy(1, 0.001, 1, lambda _: rig.steps.wait()).loaded()
        loaded.policy_id, loaded.close = source.checkpoint, lambda: rig.closed.append(source.checkpoint)
        return loaded

    async def ask(policy=None):
        try:
            return (await service.infer(lambda: plain("task", policy=policy))).policy_id
        except ServingError as failure:
            return failure.reason

    monkeypatch.setattr(loading, "load_source", load_source)
    monkeypatch.setattr(loading, "_as_successor", lambda old, source: source)
    rig.ask, policies = ask, PolicySet({name: source(name) for name in names}, default, source(""))
    rig.loader = loading.Loader(service, policies)
    try:
        rig.loads.set(), rig.steps.set()
        await rig.loader.load_first()
        yield rig
    finally:
        rig.loads.set(), rig.steps.set()
        service.close()


@pytest.mark.parametrize(
    ("default", "answers"), [(None, ["a", "INVALID_INPUT", "INVALID_INPUT"]), ("a", ["a", "a", "UNKNOWN_POLICY"])]
)
@in_loop
async def test_no_other_policy_ever_takes_the_defaults_place(monkeypatch, default, answers):
    async with serving(monkeypatch, "a", default=default) as rig:
        alone = await rig.ask()
        await rig.loader.load("b", source("b"))
        beside_another = await rig.ask()
        await rig.loader.unload("a")
        assert [alone, beside_another, await rig.ask()] == answers and await rig.ask("b") == "b"


@in_loop
async def test_an_unload_answers_the_request_in_flight_before_it_closes(monkeypatch):
    async with serving(monkeypatch, "a", "b") as rig:
        rig.steps.clear()
        in_flight = asyncio.create_task(rig.ask("a"))
        await until(lambda: rig.service.admission.requests)
        unloading = asyncio.create_task(rig.loader.unload("a"))
        await until(lambda: "a" not in rig.service.models.current)
        assert await rig.ask("a") == "UNKNOWN_POLICY" and not unloading.done() and not rig.closed
        rig.steps.set()
        await unloading
        assert rig.closed == ["a"] and [await in_flight, await rig.ask("b")] == ["a", "b"]


@in_loop
async def test_another_policys_long_request_does_not_hold_up_an_unload(monkeypatch):
    async with serving(monkeypatch, "a", "b") as rig:
        (policy := rig.service.models.get("b").loaded.policy)._steps = 10**6
        in_flight = asyncio.create_task(rig.ask("b"))
        await until(lambda: policy.calls)
        await rig.loader.unload("a")
        assert rig.closed == ["a"] and not in_flight.done()
        in_flight.cancel()


@in_loop
async def test_a_load_does_not_wait_for_ever_for_a_replaced_model(monkeypatch):
    monkeypatch.setattr(loading, "_CLOSING_SECONDS", 0.05)
    async with serving(monkeypatch, "a") as rig:
        with rig.service.models.hold():  # as a long job does
            await rig.loader.reload("a")
            await rig.loader.load("b", source("b"))
            assert await rig.ask("b") == "b" and not rig.closed


@in_loop
async def test_an_unload_and_a_load_wait_for_the_model_that_a_swap_replaced(monkeypatch):
    async with serving(monkeypatch, "a") as rig:
        for change in (lambda: rig.loader.load("b", source("b")), lambda: rig.loader.unload("a")):
            with rig.service.models.hold():  # as a request does
                await rig.loader.reload("a")
                changing = asyncio.create_task(change())
                await asyncio.wait([changing], timeout=0.2)
                assert not changing.done()
            await changing
        assert rig.closed == ["a"] * 3


@in_loop
async def test_a_remote_reload_is_fenced_even_behind_the_operators_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    async with serving(monkeypatch, "a") as rig:
        await asyncio.gather(rig.loader.reload("a"), rig.loader.reload("a", Fence(tmp_path, False)))
        assert [each.fence and each.fence.folder for each in rig.opened] == [None, None, tmp_path]


@in_loop
async def test_a_failed_change_gives_its_reason_and_leaves_nothing_behind(monkeypatch):
    async with serving(monkeypatch, "a") as rig:
        failing = [
            (rig.loader.load("b", source("broken")), "LOAD_FAILED", "it is broken"),
            (rig.loader.load("b", source("b", limits="absent.json")), "LOAD_FAILED", "absent.json"),
            (rig.loader.reload("b"), "UNKNOWN_POLICY", "need one of a"),
            (rig.loader.unload("b"), "UNKNOWN_POLICY", "need one of a"),
        ]
        for change, reason, cause in failing:
            with pytest.raises(ServingError, match=cause) as failure:
                await change
            assert failure.value.reason == reason
        assert await rig.ask() == "a" and list(rig.loader.sources) == ["a"]


@in_loop
async def test_changes_take_turns_and_outlast_their_callers(monkeypatch):
    async with serving(monkeypatch, "a") as rig:
        rig.loads.clear()
        changes = [pushed(rig, "lab/b")]
        await until(rig.loader._turn.locked)
        changes.append(asyncio.create_task(rig.loader.unload("b")))
        assert await rig.ask("a") == "a"
        changes[0].cancel()
        rig.loads.set()
        await changes[1]
        assert rig.closed == ["lab/b"]


def pushed(rig, checkpoint):
    request = LoadPolicyRequest(name="b", checkpoint=checkpoint).SerializeToString()
    return asyncio.create_task(AdminRpcs(rig.loader, rig.service.models, Access()).answer("LoadPolicy", request))


@in_loop
async def test_a_load_that_fails_after_its_caller_has_left_is_logged_once(monkeypatch, caplog):
    async with serving(monkeypatch, "a") as rig:
        rig.loads.clear()
        caller = pushed(rig, "lab/broken")
        await until(rig.loader._turn.locked)
        caller.cancel()
        await asyncio.wait([caller])
        del caller
        rig.loads.set()
        await rig.loader.reload("a")
        gc.collect()
    errors = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert errors == ["policy b: loading failed: it is broken"]


@in_loop
async def test_a_stopping_server_tells_a_waiting_trainer_at_once(monkeypatch):
    async with serving(monkeypatch, "a") as rig:
        rig.loads.clear()
        caller = pushed(rig, "lab/b")
        await until(rig.loader._turn.locked)
        rig.service.stop_admitting()
        with pytest.raises(ServingError, match="shutting down"):
            await asyncio.wait_for(caller, 30)


def test_the_http_port_needs_a_default():
    policies = PolicySet({name: source(name) for name in "ab"}, None, source(""))
    with pytest.raises(SettingsError, match="--default-policy with one of a, b"):
        loading.Loader(InferenceService(Metrics()), policies, http=HttpOptions(http_port=0))


@in_loop
async def test_one_policys_robot_comes_before_anothers_bulk_work():
    async with running(steps=3) as rig:
        other = SleepingPolicy(3, 0.001, 1)
        other.calls = rig.policy.calls
        rig.service.models.install(other.loaded("cuda"), name="other")
        calls = [await rig.send("bulk", num_steps=50), await rig.send("robot", policy="other")]
        rig.release()
        assert [reply.policy for reply in await asyncio.gather(*calls)] == ["default", "other"]
        assert rig.order.startswith("bulk robot robot robot bulk")


def test_the_time_to_import_torch_is_taken_before_anything_else_imports_it(monkeypatch):
    events = []

    def load_policy(*_):
        raise CheckpointError("that is far enough")

    monkeypatch.setattr("evenstep_engines.startup.policy.load_policy", load_policy)
    monkeypatch.setattr(loading, "time", SimpleNamespace(perf_counter=lambda: events.append("clock") or 0))
    monkeypatch.setattr(loading.Loader, "_shared", property(lambda _: events.append("import")))
    policies = PolicySet.of(source("any"))
    with closing(InferenceService(Metrics())) as service, pytest.raises(CheckpointError, match="far enough"):
        asyncio.run(loading.Loader(service, policies).load_first())
    assert events == ["clock", "clock", "import"]
