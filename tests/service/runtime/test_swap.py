"""SIGHUP, and a device that fails."""

import json
import shutil
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from evenstep_client import PolicyClient, PolicyError
from evenstep_client._errors import policy_error
from evenstep_client.protocol.openpi import request_from_dict
from evenstep_client.protocol.proto import request_to_proto
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from tests.support import sabotage
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server
from tests.support.weights import nudged_copy, too_large

EDGE, NANO = case("edge-small"), case("nano-small")


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def swap(server, result):
    """The log's line about it."""
    before = server.log.count("swap: loading")
    server.process.send_signal(signal.SIGHUP)
    return server.wait_for_log(rf"(?s)(swap: loading.*?){{{before + 1}}}({result}[^\n]*)\n")[2]


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    link = tmp_path_factory.mktemp("rollout") / "current"
    point(link, TINY_EDGE)
    return link


@pytest.fixture(scope="module")
def server(link):
    with Server("--checkpoint", link, *QUICK_TORCH, *EDGE.flags) as server:
        yield server


def truncated(folder):
    shard = next(folder.glob("transformer/*1-of*"))
    shard.write_bytes(shard.read_bytes()[:-100])


def not_a_number(folder):
    shard = next(folder.glob("transformer/*2-of*"))
    content = shard.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    shard.write_bytes(content[:start] + b"\xff" * (len(content) - start))


def half_downloaded(folder):
    shard = next(folder.glob("transformer/*2-of*"))
    content = shard.read_bytes()
    shard.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def other_action_space(folder):
    (folder / "checkpoint.json").write_text(json.dumps({"policy": {"action_space": "midtrain"}}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncated, "damaged"),
        (half_downloaded, "ends in zeros"),
        (not_a_number, "NaN"),
        (other_action_space, "action_space would change"),
        (too_large, "memory"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_swapping_to_a_broken_checkpoint_changes_nothing(server, link, tmp_path, damage, cause):
    damage(shutil.copytree(TINY_EDGE, tmp_path / "next", copy_function=shutil.copyfile))
    point(link, tmp_path / "next")
    with PolicyClient(server.grpc_address) as client:
        before, failures = client.info(), server.metrics().total("evenstep_swaps_total", result="failed")
        assert cause in swap(server, "swap failed")
        reply = client.infer(EDGE.observation, seed=EDGE.seed)
        assert client.info() == before
    assert relative_error(reply["actions"], EDGE.expected["actions"]) <= TOLERANCE
    assert server.metrics().total("evenstep_swaps_total", result="failed") == failures + 1
    assert server.get("/readyz")[0] == 200 and "Traceback" not in server.log


def test_a_swap_to_a_fine_tune_and_back_keeps_the_text_tower_and_its_prompts(server, link, tmp_path):
    tuned, errors, said = nudged_copy(TINY_EDGE, tmp_path / "tuned", "moe_gen"), [], "sharing encode and prefill"
    with PolicyClient(server.grpc_address) as client:
        client.infer(EDGE.observation, seed=EDGE.seed)
        for folder in (tuned, TINY_EDGE):
            cached, shared = server.metrics().total("evenstep_prompt_cache_bytes"), server.log.count(said)
            point(link, folder)
            swap(server, "swapped from")
            assert server.log.count(said) == shared + 1
            assert server.metrics().total("evenstep_prompt_cache_bytes") == cached > 0
            reply = client.infer(EDGE.observation, seed=EDGE.seed)
            errors.append(relative_error(reply["actions"], EDGE.expected["actions"]))
    assert errors[0] > 100 * TOLERANCE and errors[1] <= TOLERANCE
    assert server.metrics().total("evenstep_recompiles_total") == 0


def test_swapping_under_load_loses_no_request_and_each_reply_names_its_policy(server, link):
    answered, swapped = threading.Barrier(4), threading.Event()

    def robot(client):
        replies = [client.infer(NANO.observation, seed=NANO.seed)]
        answered.wait(60)
        while not swapped.is_set():
            replies.append(client.infer(NANO.observation, seed=NANO.seed))
        return [*replies, client.infer(NANO.observation, seed=NANO.seed)]

    with PolicyClient(server.grpc_address) as client, ThreadPoolExecutor(3) as pool:
        old = client.infer(NANO.observation, seed=NANO.seed)
        robots = [pool.submit(robot, client) for _ in range(3)]
        try:
            answered.wait(60)
            point(link, TINY_NANO)
            swap(server, "swapped from")
        finally:
            swapped.set()
        replies = [reply for each in robots for reply in each.result()]
        new = client.info()["policy_fingerprint"]
    expected = {old["policy_fingerprint"]: old["actions"], new: NANO.expected["actions"]}
    assert len(expected) == 2 and {reply["policy_fingerprint"] for reply in replies} == set(expected)
    assert all(
        relative_error(reply["actions"], expected[reply["policy_fingerprint"]]) <= TOLERANCE for reply in replies
    )
    assert server.metrics().total("evenstep_recompiles_total") == 0


@pytest.mark.slow
def test_a_passing_device_error_fails_one_request_and_a_sticky_one_ends_the_server(tmp_path):
    trigger = tmp_path / "trigger"
    options = {"command": sabotage.command("fragile"), "env": {"SABOTAGE_TRIGGER": str(trigger)}}
    with (
        Server("--checkpoint", TINY_EDGE, *QUICK_TORCH, *EDGE.flags, **options) as server,
        PolicyClient(server.grpc_address) as client,
    ):
        trigger.write_text("once")
        with pytest.raises(PolicyError) as passing:
            client.infer(EDGE.observation)
        assert passing.value.code() == grpc.StatusCode.INTERNAL
        trigger.unlink()
        assert client.infer(EDGE.observation)["actions"].shape == (32, 8)

        trigger.write_text("sticky")
        # Not through our client, whose retries would find the server gone.
        with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as sticky:
            PolicyServiceStub(channel).Infer(request_to_proto(request_from_dict(EDGE.observation)))
        assert (sticky.value.code(), policy_error(sticky.value).reason) == (grpc.StatusCode.UNAVAILABLE, "DEVICE_LOST")
        assert server.process.wait(30) == 1
