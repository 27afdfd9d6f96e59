"""`infer_batch` with stacked arrays, and with more than one call can hold, against a servicer that has no model."""

import asyncio
import time

import numpy as np
import pytest
import torch

from evenstep_client import AsyncPolicyClient, PolicyClient, PolicyError
from evenstep_client._stacks import unstack
from evenstep_client.protocol.droid import GRIPPER, JOINTS
from evenstep_client.protocol.messages import IMAGE, STATE
from tests.support.recorder import ACTIONS, OBSERVATION, recording

N = 7  # as many as the joints, so that an unstacked state has the right length
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (N, 5, 6, 3), np.uint8)
VALUES = RANDOM.integers(-8, 8, (N, 7)) / 4  # exact in bfloat16
DROID = {"prompt": "wave", IMAGE: PIXELS, JOINTS: VALUES, GRIPPER: np.linspace(0, 1, N)}
TOP = "observation.images.top"
NAMED = {"task": "wave", TOP: PIXELS, STATE: VALUES}
WORDS, ROWS = [f"task {index}" for index in range(N)], RANDOM.normal(size=(N, N, 8))
TENSORS = {
    TOP: torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255,
    STATE: torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True),
}


@pytest.fixture
def servicer():
    with recording() as started:
        started.name = "default"
        yield started


@pytest.fixture
def client(servicer):
    with PolicyClient(servicer.address) as connected:
        yield connected


@pytest.mark.parametrize(
    ("base", "more", "options", "each"),
    [
        (DROID, {}, {}, {}),
        (DROID, {"prompt": ["wave"], "reward": np.zeros(3), "info": {}, "robot_id": [1, 2], "seed": None}, {}, {}),
        (DROID, {"prompt": tuple(WORDS), "robot_id": np.arange(N)}, {}, {"prompt": WORDS, "robot_id": range(N)}),
        (NAMED, {"task": np.array(WORDS)}, {"seed": 3}, {"task": WORDS, "seed": [3] * N}),
        (NAMED, TENSORS, {"seed": torch.arange(N)}, {"seed": range(N)}),
        (NAMED, {"sampling_params": {"seed": range(N)}}, {"noise": ROWS}, {"seed": range(N), "noise": ROWS}),
        (NAMED, {"committed_actions": [None, *ROWS[1:]]}, {}, {"committed_actions": [None, *ROWS[1:]]}),
    ],
)
def test_a_stack_sends_what_its_environments_would_alone(client, servicer, base, more, options, each):
    result = client.infer_batch(base | more, **options)
    sent, servicer.requests = servicer.requests, []
    columns = {key: [value] * N if isinstance(value, str) else value for key, value in base.items()} | each
    alone = [client.infer({key: column[index] for key, column in columns.items()}) for index in range(N)]
    assert sent == servicer.requests
    np.testing.assert_array_equal(result["actions"], np.stack([ACTIONS] * N), strict=True)
    assert result.keys() == alone[0].keys() and result["seed"] == [one["seed"] for one in alone]
    assert (result["action_space"], result["rate_hz"]) == ("joint_pos", 15)


@pytest.mark.parametrize(
    ("stacked", "message"),
    [
        (OBSERVATION, f"{JOINTS}: got 7 along its first axis, need an entry for each of the 5 environments in {IMAGE}"),
        (DROID | {"observation/wrist_image": PIXELS[:2]}, "observation/wrist_image: got 2 along"),
        (DROID | {GRIPPER: 0}, f"{GRIPPER}: got one int"),
        (DROID | {JOINTS: VALUES[:1]}, f"{JOINTS}: got 1 along"),
        (DROID | {"prompt": WORDS[:2]}, "prompt: got 2 along"),
        (DROID | {"seed": [1, 2]}, "seed: got 2 along"),
        (DROID | {"committed_actions": ROWS[0]}, "committed_actions: got one row for an environment"),
        (DROID | {"previous_actions": ROWS[0]}, "previous_actions: got one row for an environment"),
        (DROID | {IMAGE: PIXELS[:0]}, f"{IMAGE}: got no environments"),
        ({"prompt": "wave"}, "observations: got no environments"),
    ],
)
def test_what_is_not_stacked_is_refused_before_anything_is_sent(client, servicer, stacked, message):
    with pytest.raises(PolicyError, match=message) as caught:
        client.infer_batch(stacked)
    assert caught.value.reason == "INVALID_INPUT" and not servicer.requests


@pytest.mark.parametrize("key", ["observation/wrist_image", "observation/state", "observation.images.top_is_pad"])
def test_no_environment_gets_a_whole_stack_which_would_pass_for_its_history(key):
    environments, _ = unstack(DROID | {key: PIXELS}, {})
    np.testing.assert_array_equal([each[key] for each in environments], PIXELS, strict=True)


def test_isaac_labs_group_of_observations_does_not_hide_the_policies_names(client, servicer):
    servicer.name = "arm"
    client.infer_batch(NAMED | {"policy": torch.zeros(N, 3)}, policy=["arm"] * N)
    assert [each.policy for each in servicer.requests] == ["arm"] * N


@pytest.mark.parametrize(("bad", "reason"), [("full", "QUEUE_FULL"), (None, "INVALID_INPUT")])
def test_one_environments_failure_fails_the_stack(client, bad, reason):
    with pytest.raises(PolicyError, match=r"environment 2 \(1 of 7 failed\): ") as caught:
        client.infer_batch(DROID | {"prompt": [*WORDS[:2], bad, *WORDS[3:]]})
    assert caught.value.reason == reason


def watch(servicer, before=lambda context, count: None):
    """Gives the list that will have each call's size."""
    sizes, outcome = [], servicer._outcome
    contexts = []

    def noting(request, context):
        if context not in contexts:
            contexts.append(context)
            sizes.append(0)
            before(context, len(sizes))
        sizes[-1] += 1
        return outcome(request, context)

    servicer._outcome = noting
    return sizes


def test_a_long_list_is_split_and_keeps_its_order(client, servicer):
    sizes, batch = watch(servicer), [OBSERVATION | {"seed": seed} for seed in range(131)]
    first, bad, *others = client.infer_batch([batch[0], {}, *batch[1:]])
    assert [each["seed"] for each in (first, *others)] == list(range(131)) and bad.reason == "INVALID_INPUT"
    assert sizes == [64, 64, 3]


def test_forty_two_camera_observations_are_split_by_size(servicer):
    sizes, images = watch(servicer), np.broadcast_to(np.uint8(9), (40, 480, 640, 3))
    stacked = {"task": "wave", TOP: images, "observation.images.wrist": images, STATE: np.zeros((40, 6))}

    async def ask():
        async with AsyncPolicyClient(servicer.address) as client:
            return await client.infer_batch(stacked, seed=range(40))

    assert asyncio.run(ask())["seed"] == list(range(40)) and sizes == [36, 4]


def test_a_call_that_fails_fails_only_its_own_part(client, servicer):
    servicer.fail("PERMISSION_DENIED")
    watch(servicer, lambda context, count: count != 2 and servicer._abort_if_failing(context))
    outcomes = client.infer_batch([OBSERVATION] * 129)
    assert [isinstance(each, PolicyError) for each in outcomes] == [True] * 64 + [False] * 64 + [True]
    with pytest.raises(PolicyError, match="PERMISSION_DENIED"):
        client.infer_batch([OBSERVATION] * 65)


def test_the_parts_share_one_timeout(client, servicer):
    watch(servicer, lambda context, count: time.sleep(1.5 * (count == 1)))
    client.infer_batch([OBSERVATION] * 65, timeout=30)
    assert servicer.deadlines[-1] < 29
