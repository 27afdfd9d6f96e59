"""Downloads with the real Hub client, from a stand-in Hub on loopback that fails in each way that a network does."""

import re
import socket
from pathlib import Path

import pytest

from tests.support.cases import TINY_EDGE
from tests.support.hub import TOKEN, Hub, Repository, hub_client

pytestmark = pytest.mark.slow

FILES = {path.relative_to(TINY_EDGE).as_posix(): path.read_bytes() for path in TINY_EDGE.rglob("*") if path.is_file()}
PARTS = ("transformer/", "vae/", "text_tokenizer/", "scheduler/", "checkpoint.json", "model_index.json")
NEEDED = {name for name in FILES if name.startswith(PARTS)}
CONFIGS = {name for name in NEEDED if name.endswith(".json") and not name.startswith("text_tokenizer/")}
SOUND = {"sound_tokenizer/config.json": b"{}", "sound_tokenizer/diffusion_pytorch_model.safetensors": b"sound"}
FILES |= dict.fromkeys(["vision_encoder/model.safetensors", "transformer/cosmos_framework_model.safetensors"], b"big")
FILES |= SOUND
SHARD = "transformer/diffusion_pytorch_model-00002-of-00003.safetensors"
RETRAINED = FILES | {SHARD: FILES[SHARD][:-4] + bytes([1, 2, 3, 4])}


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def ask(hub, home):
    with hub_client(hub.url, home) as client:
        yield client


@pytest.fixture
def name(hub):
    return f"lab/policy-{len(hub.repositories)}"


@pytest.fixture
def repository(hub, name):
    hub.repositories[name] = Repository()
    hub.repositories[name].push(FILES)
    return hub.repositories[name]


@pytest.fixture
def cached(ask, name, repository):
    outcome = ask("open", name)
    assert (outcome.error, outcome.warnings) == (None, [])
    repository.downloads.clear()
    return outcome.value


def assert_fell_back(outcome, cached, why):
    assert outcome.value == cached, outcome
    [warning] = outcome.warnings
    assert f"using the cached commit {Path(cached).name[:7]}" in warning
    assert why in warning


def test_only_the_needed_files_are_fetched_and_each_once(ask, name, repository):
    commit = repository.push(FILES, "v1")
    [folder] = {ask("open", name, revision).value for revision in (None, None, "v1", commit)}
    assert sorted(repository.downloads) == sorted(NEEDED)
    assert all((Path(folder) / file).read_bytes() == FILES[file] for file in NEEDED)


def test_a_sim_model_is_refused_by_its_pipeline_as_it_is_in_a_folder(ask, name, repository):
    repository.push(FILES | {"model_index.json": b'{"_class_name": "Cosmos3NanoSimTransferPipeline"}'})
    for call in ("outlined", "open"):
        assert "attends causally" in ask(call, name).error


def test_a_failure_is_one_line(ask, name, repository):
    repository.push({"config.json": b"{}", "model.safetensors": b"big"}, "other")
    repository.push({file: data for file, data in FILES.items() if file != SHARD}, "partial")
    for call, message in [
        (["lab/absent"], "lab/absent is not a folder, and the Hub did not provide it: there is no such repository"),
        ([name, "v2"], "Revision Not Found"),
        ([name, "other"], f"{name} is not a checkpoint"),
        ([name, "partial"], f"has no {SHARD}"),
    ]:
        error = ask("open", *call).error
        assert message in error
        assert "\n" not in error


@pytest.mark.parametrize(("fault", "why"), [("busy", "503"), ("portal", "login page"), ("forbidden", "HF_TOKEN")])
def test_a_failing_hub_is_an_error_only_until_a_snapshot_is_cached(ask, name, repository, fault, why):
    repository.fault = fault
    assert why in ask("open", name).error
    repository.fault = None
    cached = ask("open", name).value
    repository.fault = fault
    assert_fell_back(ask("open", name), cached, why)


def test_the_cache_serves_when_nothing_listens(home, name, cached):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with hub_client(f"http://127.0.0.1:{unused.getsockname()[1]}", home) as ask:
            assert_fell_back(ask("open", name), cached, "refused")


def test_a_silent_hub_holds_up_neither_the_start_nor_the_exit(hub, home, name, repository, cached):
    repository.fault = "silent"
    with hub_client(hub.url, home) as ask:
        outcome = ask("open", name)
        ask.process.stdin.close()
        assert ask.process.wait(120) == 0
    assert_fell_back(outcome, cached, "no answer")
    assert float(re.search(r"within (\S+) s", outcome.warnings[0])[1]) < 15 / 2  # a world model may ask twice


def test_a_portal_in_front_of_the_files_is_not_stored_as_one(ask, name, repository, cached):
    repository.push(RETRAINED)
    repository.fault, repository.fault_at = "portal", "/resolve/"
    assert_fell_back(ask("open", name), cached, "")
    repository.fault = None
    assert (Path(ask("open", name).value) / SHARD).read_bytes() == RETRAINED[SHARD]


def test_a_failed_update_serves_the_old_snapshot_until_the_new_one_is_whole(ask, name, repository, cached):
    commit = repository.push(RETRAINED)
    repository.fault, repository.fault_at = "forbidden", SHARD
    assert_fell_back(ask("open", name), cached, "403")
    repository.fault = None
    updated = ask("open", name).value
    assert (Path(updated).name, repository.downloads) == (commit, [SHARD])
    repository.fault, repository.fault_at = "busy", ""
    assert_fell_back(ask("open", name), updated, "503")


def test_a_killed_update_leaves_the_old_snapshot_usable_offline(hub, home, name, repository, cached):
    commit = repository.push(RETRAINED)
    repository.fault, repository.fault_at = "silent", SHARD
    hub.holding.clear()
    with hub_client(hub.url, home) as killed:
        killed.send("open", name)
        assert hub.holding.wait(300)
    with hub_client(hub.url, home, HF_HUB_OFFLINE="1") as ask:
        outcome = ask("open", name)
        assert (outcome.value, outcome.warnings) == (cached, [])
        assert "HF_HUB_OFFLINE is set" in ask("open", name, commit).error

        # Other programs that share the cache move the branch first. Which snapshot it named before is then unknown.
        (Path(cached).parents[1] / "refs/main").write_text(commit)
        assert ask("open", name).error.endswith(f"pass --revision {Path(cached).name}")
        assert ask("open", name, Path(cached).name).value == cached


def test_a_deleted_branch_is_an_error_though_it_is_cached(ask, name, repository, cached):
    del repository.refs["main"]
    assert "Revision Not Found" in ask("open", name).error


def test_a_gated_repository_names_the_token_that_opens_it(ask, name, repository):
    repository.gated = True
    for call in ("open", "outline"):
        assert re.search("gated; accept its terms .* set HF_TOKEN", ask(call, name, None).error)
    ask("token", TOKEN)
    outcome = ask("open", name)
    ask("token", "")
    assert outcome.error is None


def test_a_download_that_cannot_fit_does_not_begin(ask, name, repository):
    repository.sizes[SHARD] = 2**60
    assert re.search(r"needs 1073741824\.00 GiB, and .* GiB free; .*HF_HUB_CACHE", ask("open", name).error)
    assert set(repository.downloads) == CONFIGS


def test_an_outline_fetches_only_configs_and_counts_the_rest(ask, name, repository):
    folder, missing_bytes = ask("outline", name, None).value
    assert set(repository.downloads) == CONFIGS
    assert (Path(folder) / "vae/config.json").read_bytes() == FILES["vae/config.json"]
    assert missing_bytes == sum(len(FILES[file]) for file in NEEDED - CONFIGS)
    assert ask("open", name).value == folder
    assert ask("outline", name, None).value == [folder, 0]


def test_an_outline_of_an_update_counts_what_changed_and_keeps_the_old_snapshot(ask, name, repository, cached):
    repository.push(RETRAINED)
    assert ask("outline", name, None).value[1] == len(RETRAINED[SHARD])
    repository.fault = "portal"
    assert ask("outline", name, None).value == [cached, None]


def test_a_part_is_added_once_and_then_needs_no_hub(ask, name, repository, cached):
    repository.fault = "busy"
    assert "going on without sound_tokenizer/" in ask("part", name, cached, "sound_tokenizer").warnings[0]
    for fault in (None, "busy"):
        repository.fault = fault
        outcome = ask("part", name, cached, "sound_tokenizer")
        assert (outcome.error, outcome.warnings, repository.downloads) == (None, [], list(SOUND))
