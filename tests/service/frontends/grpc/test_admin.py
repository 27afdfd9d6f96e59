"""`evenstep policies` and its RPCs: who may call them, what they may open, and what robots see meanwhile."""

import asyncio
import json
import shutil
from contextlib import contextmanager

import grpc
import pytest

from evenstep_client import AdminClient, PolicyClient, PolicyError
from evenstep_client.v1 import admin_pb2
from evenstep_engines.options import EngineOptions
from evenstep_policy.checkpoint import hub
from evenstep_policy.errors import EvenstepError, NotAllowed, SettingsError
from evenstep_policy.fence import Fence
from evenstep_service.cluster.options import check_supported
from evenstep_service.config.access import Access
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySet, PolicySource
from evenstep_service.observability import metrics as metrics_module
from tests.support import pi05, sleeping
from tests.support.cases import CONFORMANCE, ROOT, TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.commands import json_of, run_here
from tests.support.server import QUICK_TORCH, Server

TOKEN, ADMIN = "the-robots-token", "the-operators-token"
EDGE, NANO = case("edge-small"), case("nano-small")
SO101 = CONFORMANCE / "robots/checkpoints/tiny-lerobot-so101"


def copy(checkpoint, folder):
    return shutil.copytree(checkpoint, folder, copy_function=shutil.copyfile)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@contextmanager
def refused(reason, words=None):
    with pytest.raises(PolicyError, match=words) as caught:
        yield
    assert caught.value.reason == reason


def each_call(admin):
    calls = [admin.policies, lambda: admin.load("a", "nano"), lambda: admin.reload("default")]
    calls.append(lambda: admin.unload("default"))
    assert len(calls) == len(admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods)
    return calls


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin") / "models"
    copy(TINY_EDGE, folder / "edge")
    copy(TINY_NANO, folder / "nano")
    copy(TINY_NANO, folder.with_name("models-private"))
    point(folder / "live", "edge")
    return folder


@pytest.fixture(scope="module")
def server(models):
    flags = "--checkpoint", models / "live", "--admin-folder", models, *QUICK_TORCH, *EDGE.flags
    with Server(*flags, env={"EVENSTEP_TOKEN": TOKEN, "EVENSTEP_ADMIN_TOKEN": ADMIN, "HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture
def admin(server):
    with AdminClient(server.grpc_address, token=ADMIN, timeout=120) as admin:
        yield admin


def assert_answers(server, example, policy=None):
    with PolicyClient(server.grpc_address, token=TOKEN, policy=policy, timeout=60) as client:
        reply = client.infer(example.observation, seed=example.seed)
    assert relative_error(reply["actions"], example.expected["actions"]) <= TOLERANCE
    return reply["policy_id"]


def labelled(server):
    return {dict(pairs).get("policy", "") for _, pairs in server.metrics()} - {""}


@pytest.mark.slow
def test_management_is_off_without_an_admin_token():
    with Server("--token", TOKEN, command=sleeping.command(1, 0)) as server:
        for token in (None, TOKEN):
            with AdminClient(server.grpc_address, token=token) as admin:
                for call in each_call(admin):
                    with refused("NOT_ALLOWED", "management is off"):
                        call()


@pytest.mark.slow
@pytest.mark.parametrize("token", [None, TOKEN, ADMIN[:-1]])
def test_only_the_admin_token_manages(server, token):
    with AdminClient(server.grpc_address, token=token) as admin:
        for call in each_call(admin):
            with refused("UNAUTHENTICATED", "need the admin token"):
                call()
    assert "asked for" not in server.log


@pytest.mark.slow
def test_a_policy_is_loaded_reloaded_and_unloaded_beside_another(server, models, tmp_path):
    (config := tmp_path / "shared.toml").write_text(f'token = "{TOKEN}"\nadmin-token = "{ADMIN}"\nrevision = "other"')
    flags = "--server", server.grpc_address, "--config", config
    point(models / "latest", "nano")
    assert run_here("policies", "load", "trial", "latest", *flags) == (0, assert_answers(server, NANO, "trial") + "\n")
    listed = json_of("policies", "list", *flags)["policies"]
    assert [(each["name"], each["checkpoint"], each["is_default"]) for each in listed] == [
        ("default", str(models / "edge"), True),
        ("trial", str(models / "nano"), False),
    ]
    assert run_here("policies", "list", *flags)[1].splitlines()[2].split()[:2] == ["trial", listed[1]["policy_id"]]
    metrics = server.metrics()
    assert metrics.total("evenstep_requests_total", policy="trial") == 1
    assert metrics.total("evenstep_connected_robots", policy="trial") == 1

    point(models / "latest", "edge")
    reloaded = json_of("policies", "reload", "trial", *flags)["policy_id"]
    assert assert_answers(server, EDGE, "trial") == reloaded != listed[1]["policy_id"]

    assert labelled(server) == {"default", "trial"}
    assert run_here("policies", "unload", "trial", *flags) == (0, "")
    with refused("UNKNOWN_POLICY"):
        assert_answers(server, EDGE, "trial")
    with pytest.raises(EvenstepError, match="'trial' is not served here; need one of default"):
        run_here("policies", "unload", "trial", *flags)
    assert labelled(server) == {"default"} and ADMIN not in server.log
    assert 'asked for LoadPolicy: name: "trial" checkpoint: "latest" (from' in server.log
    assert_answers(server, EDGE)


@pytest.mark.slow
def test_a_refused_or_failed_load_says_why_and_leaves_the_policy_serving(server, admin, models):
    private, before = models.with_name("models-private"), admin.policies()
    point(models / "escape", private)
    shard = next(copy(TINY_NANO, models / "damaged").glob("transformer/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    for name in ("default", "new"):
        for path in (private, "../models-private", models / "edge/../../models-private", "escape", "/absent"):
            with refused("NOT_ALLOWED", "leads outside"):
                admin.load(name, path)
        with refused("NOT_ALLOWED", "--admin-hub"):
            admin.load(name, "lab/policy")
        with refused("LOAD_FAILED", "damaged"):
            admin.load(name, "damaged")
    for name, path in (("", "edge"), ("a\nb", "edge"), ("new", ""), ("new", "a\0b")):
        with refused("INVALID_INPUT"):
            admin.load(name, path)
    with refused("INVALID_INPUT", "name"):
        admin.unload("")
    point(models / "live", private)  # the operator configured this link, and a trainer can write beside it
    with refused("NOT_ALLOWED", "leads outside"):
        admin.reload("default")
    assert admin.policies() == before and labelled(server) == {"default"} and "Traceback" not in server.log
    assert assert_answers(server, EDGE) == before[0]["policy_id"]
    with refused("UNAUTHENTICATED"), PolicyClient(server.grpc_address, token=ADMIN) as client:
        client.info()


@pytest.mark.slow
def test_a_cause_too_long_for_a_trailer_keeps_its_reason(admin, models):
    edit(pi05.copy_of(pi05.SO101, models / "wordy") / "config.json", n_obs_steps="é" * 9000)
    with refused("LOAD_FAILED", "n_obs_steps is 'ééé"):
        admin.load("new", "wordy")


@pytest.mark.slow
def test_a_deleted_checkpoint_gives_actions_and_says_why_it_has_no_video(server, admin, models):
    folder = copy(TINY_NANO, models / "short-lived")
    admin.load("gone", folder)
    shutil.rmtree(folder)
    assert_answers(server, NANO, "gone")
    with PolicyClient(server.grpc_address, token=TOKEN) as client, refused("INTERNAL_ERROR", "changed, deleted or"):
        client.infer(NANO.observation, policy="gone", return_video=True)
    admin.unload("gone")


def open_within(folder, checkpoint, base=None, allows_hub=False, **settings):
    source = PolicySource(str(checkpoint), None, settings, EngineOptions(), base and str(base))
    with source.within(Fence(folder, allows_hub)).confined() as source:
        return source.open().resolve_settings(source.settings)


def a_linked_shard(folder, outside):
    shard = next(folder.glob("transformer/*.safetensors"))
    shard.symlink_to(shard.replace(outside / "shard"))


def a_link_behind_a_link(folder, outside):
    (folder / "text_tokenizer").symlink_to(shared := (folder / "text_tokenizer").replace(folder.with_name("shared")))
    (shared / "tokenizer.json").symlink_to((shared / "tokenizer.json").replace(outside / "tokenizer.json"))


def a_robot_file(folder, outside):
    (outside / "robot.json").write_text('{"name": "droid"}')
    edit(folder / "checkpoint.json", robot="../../outside/robot.json")


def a_robots_statistics(folder, outside):
    (outside / "stats.json").write_text("{}")
    edit(folder / "checkpoint.json", robot={"actions": {"statistics": str(outside / "stats.json")}})


def a_training_config(folder, outside):
    (outside / "config.yaml").write_text("{}")
    edit(folder / "checkpoint.json", config_file="outside/config.yaml")


def a_vocabulary(folder, outside):
    (outside / "vocab.json").write_text("{}")
    edit(folder / "text_tokenizer/tokenizer_config.json", vocab_file=str(outside / "vocab.json"))


@pytest.mark.parametrize(
    "escape", [a_linked_shard, a_link_behind_a_link, a_robot_file, a_robots_statistics, a_training_config, a_vocabulary]
)
def test_nothing_that_a_checkpoint_names_leads_outside(tmp_path, escape):
    folder = copy(TINY_EDGE, tmp_path / "models/edge")
    (folder / "loop").symlink_to(folder.parent)
    open_within(folder.parent, folder)
    (folder / "loop").unlink()
    (tmp_path / "outside").mkdir()
    escape(folder, tmp_path / "outside")
    with pytest.raises(NotAllowed, match="leads outside"):
        open_within(folder.parent, folder)


def test_an_adapters_base_may_lie_outside_only_if_the_operator_chose_it(tmp_path):
    folder = copy(SO101, tmp_path / "models/adapter")
    (folder / "model.safetensors").unlink()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copyfile(ROOT / "tests/data/peft" / name, folder / name)
    for base, words in ((SO101, "leads outside"), ("lab/base", "--admin-hub")):
        edit(folder / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(NotAllowed, match=words):
            open_within(folder.parent, folder)
    (tmp_path / "robot.json").write_text('{"name": "left"}')
    assert open_within(folder.parent, folder, SO101, robot=str(tmp_path / "robot.json")).robot.name == "left"
    point(tmp_path / "models/base", SO101)
    point(tmp_path / "base", tmp_path / "models/base")
    with pytest.raises(NotAllowed):  # its way passes through the folder
        open_within(folder.parent, folder, tmp_path / "base")


def test_an_allowed_hub_id_opens_its_own_snapshot_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = copy(TINY_EDGE, tmp_path / "models--lab--policy/snapshots/abc")
    monkeypatch.setattr(hub, "_fetch_configs", lambda *_: 1 / 0)  # no Hub answers, so the cached commit serves
    monkeypatch.setattr(hub, "_cached", lambda *_: snapshot)
    assert open_within(None, "lab/policy", allows_hub=True).action_chunk_size == 32
    (tmp_path / "robot.json").write_text("{}")
    edit(snapshot / "checkpoint.json", robot="../../../robot.json")
    with pytest.raises(NotAllowed):
        open_within(None, "lab/policy", allows_hub=True)


def test_replicas_refuse_management_at_the_start_and_a_client_is_told_so():
    with pytest.raises(SettingsError, match="only one replica"):
        check_supported(
            PolicySet.of(PolicySource("a/b", None, {}, EngineOptions())), Access(admin_token=ADMIN), ServingOptions()
        )

    async def ask_a_server_without_it():
        server = grpc.aio.server()
        with AdminClient(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", timeout=30) as admin:
            await server.start()
            with refused("UNIMPLEMENTED", "replicas on Ray Serve"):
                await asyncio.to_thread(admin.policies)
        await server.stop(0)

    asyncio.run(ask_a_server_without_it())


def test_a_robot_counts_once_and_until_it_has_been_silent_for_ten_seconds(monkeypatch):
    robots = metrics_module.RecentRobots()
    for now, robot, count in ((0, "a", 1), (1, "b", 2), (6, "a", 2), (12, "c", 2), (30, None, 0)):
        monkeypatch.setattr(metrics_module.time, "monotonic", lambda now=now: now)
        if robot:
            robots.add(robot)
        assert robots.count() == count
