"""`LocalPolicy` beside a real server with the same flags."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evenstep_client import ChunkRunner, PolicyClient, PolicyError
from evenstep_client.protocol.droid import JOINTS
from evenstep_policy.errors import EvenstepError
from evenstep_service.in_process import LocalPolicy
from evenstep_sim.cameras import VIEW_KEYS
from evenstep_sim.env import ReachEnv
from tests.support import pi05
from tests.support.cases import TOLERANCE, relative_error
from tests.support.server import Server

OBSERVATIONS = [ReachEnv().reset(seed=seed)[0] for seed in range(5)]
STACKED = {key: np.stack([each[key] for each in OBSERVATIONS]) for key in OBSERVATIONS[0]}
MAX_BYTES = int(2.5 * sum(OBSERVATIONS[0][key].nbytes for key in VIEW_KEYS))
FLAGS = {"backend": "torch", "max_rows": 2, "num_steps": 2, "on_limit": "clamp", "max_message_bytes": MAX_BYTES}


def start():
    return LocalPolicy("demo", prompt_buckets=(256,), **FLAGS)


@pytest.fixture(scope="module")
def client():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    server = Server("--checkpoint", "demo", "--prompt-buckets", 256, *flags)
    with server, PolicyClient(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def local():
    async def as_in_a_notebook():
        return start()

    with asyncio.run(as_in_a_notebook()) as policy:
        yield policy


def test_it_gives_the_servers_answers_inside_an_event_loop(local, client):
    async def ask(policy):
        return policy.info(), policy.infer(OBSERVATIONS[0], seed=3, num_samples=2)

    (our_info, ours), (their_info, theirs) = (asyncio.run(ask(each)) for each in (local, client))
    assert our_info == their_info and ours.keys() == theirs.keys()
    assert relative_error(ours["samples"], theirs["samples"]) < TOLERANCE
    for key in ours.keys() - {"actions", "samples", "spread", "request_id", "server_timing"}:
        assert ours[key] == theirs[key], key


def test_it_refuses_as_the_server_does(local, client):
    for observation, options in ((OBSERVATIONS[0] | {JOINTS: [0] * 6}, {}), (OBSERVATIONS[0], {"policy": "other"})):
        errors = [pytest.raises(PolicyError, each.infer, observation, **options).value for each in (local, client)]
        assert errors[0].args == errors[1].args


@pytest.mark.parametrize("which", ["local", "client"])
def test_a_stack_above_max_message_bytes_gets_each_environments_answer(request, which):
    policy = request.getfixturevalue(which)
    actions = policy.infer_batch(STACKED, seed=range(5))["actions"]
    for seed, observation in enumerate(OBSERVATIONS):
        assert relative_error(actions[seed], policy.infer(observation, seed=seed)["actions"]) < TOLERANCE
    large = OBSERVATIONS[0] | {VIEW_KEYS[0]: np.zeros((600, 600, 3), np.uint8)}
    good, refused = policy.infer_batch([OBSERVATIONS[0], large])
    assert good["actions"].shape == (32, 8) and str(MAX_BYTES) in refused.details()
    with pytest.raises(PolicyError, match="environment 1: .* do not stack"):
        policy.infer_batch(STACKED, num_samples=[1, 2, 1, 1, 1])


def test_it_gives_lerobots_answer_for_pi05(tmp_path):
    case = next(each for each in pi05.CASES.values() if each.checkpoint == pi05.LIBERO and not each.rtc)
    stacked = {key: [value] * 2 for key, value in case.request.items()}
    with LocalPolicy(case.checkpoint, backend="torch", max_rows=2, cache_dir=tmp_path) as policy:
        result = policy.infer_batch(stacked, seed=[case.seed + 1, case.seed], num_steps=case.sampling.num_steps)
    other, same = (relative_error(each, np.array(case.expected["actions"])) for each in result["actions"])
    assert same < TOLERANCE < other


def test_a_runner_drives_it(local):
    runner, deadline = ChunkRunner(local, max_age_ticks=None), time.monotonic() + 60
    runner.step(OBSERVATIONS[0])
    runner.replan()  # which cancels that call
    while (tick := runner.step(OBSERVATIONS[0])).action is None:
        assert tick.error is None and time.monotonic() < deadline
        time.sleep(0.01)
    runner.reset()


def test_closing_fails_the_calls_under_way_and_later_ones():
    with ThreadPoolExecutor(1) as pool:
        with start() as policy:
            slow = pool.submit(policy.infer, OBSERVATIONS[0], num_steps=100, num_samples=32)
            while not asyncio.all_tasks(policy._loop):
                time.sleep(0.01)
        assert slow.exception(60).reason == "CANCELLED"
    with pytest.raises(ValueError, match="closed"):
        policy.info()


def test_one_that_is_dropped_closes_itself():
    thread = start()._thread
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"bakend": "torch"}, "the nearest is 'backend'"), ({"num_steps": "2"}, "num_steps: got text"), ({}, "missing")],
)
def test_a_bad_flag_or_folder_is_named(tmp_path, flags, message):
    with pytest.raises(EvenstepError, match=message):
        LocalPolicy(tmp_path / "missing", **flags)
