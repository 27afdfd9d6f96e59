"""Action checks: the arithmetic, the limits file, and what a client gets through each frontend."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpi_client.msgpack_numpy import packb, unpackb
from websockets.asyncio.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.droid import JOINTS
from evenstep_client.protocol.messages import Request
from evenstep_policy.errors import SettingsError
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.built_in import DROID, DROIDS
from evenstep_service.commands.infer import _print_table
from evenstep_service.config.access import Access
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.server import GrpcFrontend
from evenstep_service.frontends.intake import Intake
from evenstep_service.frontends.openpi.server import OpenPiFrontend
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.action_limits import check_actions
from evenstep_service.runtime.robot_limits import LimitChoice
from evenstep_service.runtime.service import InferenceService
from evenstep_service.storage.robot_file import load_limits
from tests.support.sleeping import POSE, SleepingPolicy


def droid_with(limits, robot=DROID):
    return LimitChoice(ServingOptions(limits=limits)).apply(robot)


PANDA = droid_with("panda")
TICK = 2.175 / 15  # how far a Panda's first joint can turn in one tick
JUMP = 0.2  # how far DROID's controller lets a target lead the arm
FILE = {"version": 1, "min_position_rad": [-3] * 7, "max_position_rad": [3] * 7, "max_velocity_rad_s": [1.5] * 7}


def chunk_of(*first_joint, rate=15.0):
    """Every other joint stays at POSE."""
    actions = np.tile(np.float32([*POSE, 1.2]), (len(first_joint), 1))
    actions[:, 0] = first_joint
    return ActionChunk(actions, "joint_pos", rate, 0)


def at(first_joint, **options):
    return Request("", state={JOINTS: np.array([[1.0] * 7, [first_joint, *POSE[1:]]])}, **options)


def check(chunk, request, mode="report", limits=PANDA):
    return check_actions(chunk, request, limits, mode, lambda kind: None)


def breaches(*arguments, **options):
    found = check(*arguments, **options)[1]
    return {each.kind: (each.action_index, each.joint_index, pytest.approx(each.excess_rad, 1e-4)) for each in found}


@pytest.mark.parametrize("mode", ["report", "clamp", "refuse"])
def test_a_chunk_within_the_limits_is_sent_as_it_is(mode):
    chunk = chunk_of(0.19, 0.28, 0.14)
    actions, violations, clamped = check_actions(chunk, at(0), PANDA, mode, pytest.fail)
    assert actions is chunk.actions and (violations, clamped) == ((), False)


def test_the_worst_breach_of_each_kind_is_reported():
    chunk = chunk_of(2.5, 2.7, 2.9, 3.0, 2.0)
    assert breaches(chunk, at(2.2)) == {
        "range": (3, 0, 3.0 - 2.8973),
        "step": (4, 0, 1.0 - TICK),
        "jump": (0, 0, 0.3 - JUMP),
    }
    assert check(chunk, at(2.2))[0] is chunk.actions


def test_limits_follow_the_robot_the_joint_and_the_rate():
    assert breaches(chunk_of(-2.8), at(-2.8)) == {}
    assert breaches(chunk_of(-2.8), at(-2.8), limits=droid_with("FR3")) == {"range": (0, 0, 2.8 - 2.7437)}
    assert breaches(chunk_of(0, 0.1, rate=30.0), at(0)) == {"step": (1, 0, 0.1 - 2.175 / 30)}
    wrist = chunk_of(0, 0)
    wrist.actions[1, 6] = 0.2
    assert breaches(wrist, at(0)) == {"step": (1, 6, 0.2 - 2.61 / 15)}


def test_clamping_follows_the_targets_as_fast_as_allowed():
    chunk = chunk_of(0.4, 0.4, 0.4, 0.4)
    actions, _, clamped = check(chunk, at(0), "clamp")
    np.testing.assert_allclose(actions[:, 0], [TICK, 2 * TICK, 0.4, 0.4], atol=3e-6)
    np.testing.assert_array_equal(actions[:, 1:], chunk.actions[:, 1:])
    assert clamped and chunk.actions[0, 0] == np.float32(0.4)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(0, 2**31), st.sampled_from(["panda", "fr3"]), st.integers(1, 1000), st.floats(0.01, 1e6))
def test_a_clamped_chunk_passes_every_check(seed, robot, rate, spread):
    random, limits, droid = np.random.default_rng(seed), load_limits(robot), droid_with(robot)
    (lowest, highest), top_speed = np.array(limits.limits), np.array(limits.max_velocity)
    pose = random.uniform(lowest - 1, highest + 1)
    pose = pose.clip(lowest, highest)
    actions = np.float32(np.append(pose, 0) + spread * random.normal(size=(32, 8)).cumsum(0))
    chunk, request = ActionChunk(actions, "joint_pos", rate, 0), Request("", state={JOINTS: pose[None]})
    clamped = check(chunk, request, "clamp", droid)[0]
    assert clamped.dtype == np.float32 and not breaches(replace(chunk, actions=clamped), request, limits=droid)
    path = np.concatenate([pose[None], clamped[:, :7]])
    assert (lowest <= path).all() and (path <= highest).all()
    first, *steps = abs(np.diff(path, axis=0))
    assert (first <= JUMP).all() and (steps <= top_speed / rate).all()


def test_limits_on_droids_other_columns_are_checked_and_named():
    def limited(robot, name):
        columns = [replace(c, limits=((0,) * c.width, (1,) * c.width)) if c.name == name else c for c in robot.columns]
        return replace(robot, columns=tuple(columns))

    found = check(chunk_of(0), at(0), limits=limited(PANDA, "gripper_position"))[1]
    assert list(map(str, found)) == ["range limit exceeded by 0.2 fraction at action 0, value 8 (gripper_position)"]
    poses = ActionChunk(np.float32([[1.5, 0.5, 0.5, 0, 0, 0, 1, 0]]), "midtrain", 15.0, 0)
    with pytest.raises(ServingError, match=r"exceeded by 0.5 metre at action 0, value 1 \(eef_pos\)"):
        check(poses, Request(""), "refuse", limited(DROIDS["midtrain"], "eef_pos"))


def test_an_arm_outside_its_range_is_led_back_or_refused():
    assert check(chunk_of(2.95), at(2.95), "clamp")[0][0, 0] == pytest.approx(2.8973, abs=2e-6)
    with pytest.raises(ServingError, match="cannot clamp: joint 1 starts at 3.2 rad"):
        check(chunk_of(3.2), at(3.2), "clamp")


def test_committed_rows_are_kept_and_the_rest_continues_from_them():
    chunk = chunk_of(0.3, 0.4, 1.0)
    request = at(0, committed_actions=chunk.actions[:2])
    assert breaches(chunk, request) == {"step": (2, 0, 0.6 - TICK)}
    np.testing.assert_allclose(check(chunk, request, "clamp")[0][:, 0], [0.3, 0.4, 0.4 + TICK], atol=2e-6)


LEAD = JUMP + 0.2 * 2.175  # how far a committed row may be ahead of the arm


@pytest.mark.parametrize(
    ("pose", "rows", "wanted"),
    [
        (0, (2, 2), {"jump": (0, 0, 2 - LEAD)}),
        (0, (0, 2, 2), {"step": (1, 0, 2 - LEAD)}),
        (0, (0.3, 0.6, 0.9, 1.2, 1.2), {"step": (3, 0, 1.2 - 3 * TICK - LEAD)}),
        (2.8, (2.92, 2.85), {"range": (0, 0, 2.92 - 2.8973)}),
    ],
)
def test_wrong_committed_rows_are_reported_and_never_clamped(pose, rows, wanted):
    chunk = chunk_of(*rows)
    request = at(pose, committed_actions=chunk.actions[:-1])
    assert breaches(chunk, request) == wanted
    for mode in ("clamp", "refuse"):
        with pytest.raises(ServingError, match="the committed actions break the limits") as caught:
            check(chunk, request, mode)
        assert caught.value.reason == "LIMIT_EXCEEDED"


def test_committed_rows_may_lead_a_lagging_arm_and_carry_a_fade():
    for rows in (0.14 * np.arange(4, 16), [0.2, 0.45, 0.7, 0.95, 1.0]):
        chunk = chunk_of(*rows)
        assert check(chunk, at(0, committed_actions=chunk.actions[:-1]), "refuse")[1:] == ((), False)


def test_a_kind_breached_in_and_after_the_committed_rows_is_reported_once():
    chunk = chunk_of(2.95, 2.9)
    found = check(chunk, at(2.85, committed_actions=chunk.actions[:1]))[1]
    assert [(each.kind, each.action_index) for each in found] == [("range", 0)]


@pytest.mark.parametrize("asked", [None, "report", "clamp", "refuse"])
@pytest.mark.parametrize("served", ["report", "clamp", "refuse"])
def test_the_stricter_setting_holds_and_each_kind_is_counted_once(served, asked):
    counted = []
    arguments = chunk_of(1, 2, 3, 4), at(0, on_limit=asked), PANDA, served, counted.append
    if "refuse" in (served, asked):
        with pytest.raises(ServingError, match="range limit exceeded by 1.1 rad at action 3") as caught:
            check_actions(*arguments)
        assert caught.value.reason == "LIMIT_EXCEEDED"
    else:
        assert check_actions(*arguments)[2] == ("clamp" in (served, asked))
    assert counted == ["range", "step", "jump"]


@pytest.mark.parametrize("mode", ["clamp", "refuse"])
def test_what_cannot_be_checked_is_never_passed_as_checked(mode):
    joints, poses = chunk_of(0), replace(chunk_of(9), action_space="midtrain")
    for chunk, request, limits, message in [
        (poses, at(0), droid_with("panda", DROIDS["midtrain"]), "on_limit: .* end-effector poses"),
        (joints, at(0), droid_with("none"), "on_limit: .* no limits"),
        (joints, Request(""), PANDA, "observation/joint_position: missing"),
        (chunk_of(0, 0), Request("", committed_actions=joints.actions), PANDA, "observation/joint_position: missing"),
    ]:
        assert check(chunk, request, limits=limits)[1:] == ((), False)
        with pytest.raises(ServingError, match=message):
            check(chunk, replace(request, on_limit=mode), limits=limits)
    with pytest.raises(SettingsError, match="--limits is none"):
        ServingOptions(limits="none", on_limit=mode)
    service, policy = InferenceService(Metrics(), ServingOptions(on_limit=mode)), SleepingPolicy(1, 0)
    policy.robot = SimpleNamespace(spec=DROIDS["midtrain"])
    with pytest.raises(SettingsError, match="this policy gives end-effector poses"):
        service.models.install(policy.loaded())
    assert not service.ready
    service.close()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_limits(tmp_path, encoding):
    path, chunk = tmp_path / "arm.json", chunk_of(0.3, 0.5)
    path.write_text(json.dumps(FILE, indent=2), encoding, newline="\r\n")
    assert breaches(chunk, at(0), limits=droid_with(str(path))) == {"step": (1, 0, 0.1), "jump": (0, 0, 0.2)}
    path.write_text(json.dumps(FILE | {"max_jump_rad": [0.35] * 7}), encoding)
    assert breaches(chunk, at(0), limits=droid_with(str(path))) == {"step": (1, 0, 0.1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version: got 2, need 1"),
        ({"version": None}, "version: missing"),
        ({"max_jump": [1] * 7}, "max_jump: unknown key; did you mean max_jump_rad"),
        ({"min_position_rad": None}, "min_position_rad: missing"),
        ({"max_position_rad": [3] * 6}, "max_position_rad: .* need a list of 7"),
        ({"max_position_rad": [166] * 7}, "max_position_rad of joint 1: got 166"),
        ({"max_position_rad": [3] * 6 + [-3]}, r"max_position_rad of joint 7: got -3, need at least"),
        ({"max_velocity_rad_s": [1, float("nan")] + [1] * 5}, r"max_velocity_rad_s of joint 2: got nan"),
        ({"max_jump_rad": [True] * 7}, "max_jump_rad of joint 1: got True"),
    ],
)
def test_a_bad_file_is_refused_by_field(tmp_path, change, message):
    (path := tmp_path / "arm.json").write_text(json.dumps(FILE | change))
    with pytest.raises(SettingsError, match=message):
        load_limits(str(path))


def test_an_unknown_robot_lists_the_known_ones():
    with pytest.raises(SettingsError, match="cannot read ur5.*panda, fr3, none or a JSON file"):
        load_limits("ur5")


def through_both_frontends(chunk, options=None, **extra):
    """(the gRPC reply or error, the OpenPI reply or text frame, the metrics) when the model produces `chunk`."""
    state = {"observation/joint_position": POSE, "observation/gripper_position": 0.0}
    observation = {"prompt": "wait", "observation/image": np.zeros((16, 16, 3), np.uint8)} | state | extra
    policy, metrics = SleepingPolicy(1, 0), Metrics()
    policy.finish = lambda job: chunk

    def over_grpc(port):
        with PolicyClient(f"127.0.0.1:{port}") as client:
            try:
                return client.infer(observation, timeout=30)
            except PolicyError as error:
                return error

    async def run():
        service = InferenceService(metrics, options or ServingOptions())
        service.models.install(policy.loaded())
        frontends = (
            GrpcFrontend(service, Access()),
            OpenPiFrontend(service, Access(), Intake(service.options, service.metrics)),
        )
        grpc_port, openpi_port = [await frontend.start("127.0.0.1", 0) for frontend in frontends]
        try:
            await frontends[0].set_serving()
            async with connect(f"ws://127.0.0.1:{openpi_port}", proxy=None) as connection:
                await connection.recv()
                await connection.send(packb(observation))
                frame = await connection.recv()
            reply = await asyncio.to_thread(over_grpc, grpc_port)
            return reply, frame if isinstance(frame, str) else unpackb(frame), metrics.registry
        finally:
            await asyncio.gather(*(frontend.stop(0) for frontend in frontends))
            service.close()

    return asyncio.run(run())


@pytest.mark.parametrize(("extra", "first"), [({}, 1), ({"on_limit": "clamp"}, TICK)])
def test_a_breach_shows_in_the_reply_the_metrics_and_the_table(extra, first, capsys):
    *replies, registry = through_both_frontends(chunk_of(1, 1), **extra)
    message = "jump limit exceeded by 0.8 rad at action 0, joint 1"
    for reply in replies:
        assert (reply["limit_violations"], reply["clamped"]) == (message, bool(extra))
        assert reply["actions"][0, 0] == pytest.approx(first, abs=2e-6)
    for kind, count in {"jump": 2, "step": 0, "range": 0}.items():
        assert (
            registry.get_sample_value("evenstep_action_limit_violations_total", {"policy": "default", "kind": kind})
            == count
        )
    _print_table(replies[0])
    assert message in capsys.readouterr().out


def test_a_server_that_refuses_sends_no_actions():
    error, text, _ = through_both_frontends(chunk_of(1, 1), ServingOptions(on_limit="refuse"), on_limit="report")
    assert error.code().name == "FAILED_PRECONDITION" and "jump limit exceeded" in text


@pytest.mark.parametrize(("column", "value", "limits"), [(3, np.nan, "panda"), (7, np.inf, "none")])
def test_a_non_finite_chunk_is_never_sent(column, value, limits):
    chunk = chunk_of(0, 0)
    chunk.actions[1, column] = value
    error, text, _ = through_both_frontends(chunk, ServingOptions(limits=limits))
    assert error.code().name == "INTERNAL" and "NaN or infinity" in str(error)
    assert isinstance(text, str) and "NaN or infinity" in text
