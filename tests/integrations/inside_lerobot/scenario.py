"""The plug-in under LeRobot's own commands and factories. tests/integrations/bridges.py runs this."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.envs import make_env_config, make_env_pre_post_processors
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.utils.import_utils import register_third_party_plugins

from evenstep_client import PolicyError
from evenstep_sim import DEMO_CHECKPOINT
from tests.integrations.inside_lerobot import libero_stand_in, reach
from tests.support import pi05_cases
from tests.support.cases import ROOT, TINY_EDGE, TINY_NANO, TOLERANCE, relative_error
from tests.support.guest import TOKEN, serve, serve_with_tls_and_token
from tests.support.isolation import require_no_route
from tests.support.robot_cases import LEROBOT_CASES, ROBOTS, lerobot_observation, two_arms
from tests.support.server import environment

FOLDER = ROOT / "clients/lerobot_policy_evenstep/policy"
SO101 = LEROBOT_CASES["lerobot-so101"]


@pytest.fixture(scope="module", autouse=True)
def plug_in():
    require_no_route()
    register_third_party_plugins()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with serve_with_tls_and_token(DEMO_CHECKPOINT, tmp_path_factory.mktemp("tls")) as server:
        yield server


@pytest.fixture(scope="module")
def so101():
    with serve(ROBOTS / "checkpoints" / SO101["folder"]) as server:
        yield server


def policy_for(server, **options):
    return get_policy_class("evenstep")(make_policy_config("evenstep", address=server.grpc_address, **options))


def so101_batch(tasks=(SO101["observation"]["task"],)):
    frame = {key: np.array(value) for key, value in lerobot_observation(SO101).items() if key != "task"}
    frame["observation.state"] = frame["observation.state"].astype(np.float32)
    one = prepare_observation_for_inference(frame, torch.device("cpu"))
    return {key: torch.cat([one[key]] * len(tasks)) for key in one if "observation" in key} | {"task": list(tasks)}


def start(program, server, folder, *flags):
    """LeRobot's own command, with its output in `folder`/log."""
    flags += (f"--policy.path={FOLDER}", f"--policy.address={server.grpc_address}", f"--policy.tls_ca={server.ca}")
    flags += ("--policy.seed=0", f"--rename_map={json.dumps(reach.RENAME_MAP)}")
    flags += ("--env.discover_packages_path=reach",)
    variables = environment({"EVENSTEP_TOKEN": TOKEN, "PYTHONPATH": f"{Path(__file__).parent}:{ROOT / 'sim'}"})
    with (folder / "log").open("w") as log:
        command = [Path(sys.executable).with_name(program), *flags]
        return subprocess.Popen(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def start_rollout(server, folder, *flags):
    robot = ["--robot.type=sim", "--robot.env.type=reach", "--robot.env.task=blue", "--robot.env.results=results"]
    rest = ["--task=Move to the blue block", "--play_sounds=false", "--return_to_initial_position=false"]
    return start("lerobot-rollout", server, folder, *robot, *rest, *flags)


def evaluate_in_libero(server, folder, *flags, environments=1):
    flags += (f"--policy.path={FOLDER}", f"--policy.address={server.grpc_address}", "--policy.seed=0")
    flags += ("--env.type=libero", "--env.discover_packages_path=libero_stand_in", "--eval.use_async_envs=false")
    flags += (f"--eval.n_episodes={environments}", f"--eval.batch_size={environments}")
    variables = environment({"PYTHONPATH": f"{Path(__file__).parent}:{ROOT / 'clients'}"})
    command = [Path(sys.executable).with_name("lerobot-eval"), *flags]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def libero_request(*cameras):
    keys = [f"observation.images.{each}" for each in cameras]
    return dict(zip(keys, libero_stand_in.PIXELS.values(), strict=True)) | {"task": libero_stand_in.TASK}


def results(folder):
    return [json.loads(line) for line in (folder / "results").read_text().splitlines()]


def test_lerobot_eval_solves_the_demo_task(demo, tmp_path):
    flags = ["--env.type=reach", "--env.results=results", "--eval.n_episodes=8", "--eval.batch_size=4"]
    process = start("lerobot-eval", demo, tmp_path, *flags, "--eval.use_async_envs=false", "--output_dir=out")
    assert process.wait() == 0, (tmp_path / "log").read_text()
    overall = json.loads((tmp_path / "out/eval_info.json").read_text())["overall"]
    assert (overall["n_success"], overall["n_episodes"]) == (8, 8)
    assert len({each["target"] for each in results(tmp_path)}) > 1  # so each environment was told its own task
    assert [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("trainer", ["lerobot", "nvidia"])
def test_lerobot_eval_drives_libero_with_seven_values(tmp_path, trainer):
    served, cameras = [ROBOTS / "checkpoints/tiny-lerobot-libero"], ("image", "image2")
    if trainer == "nvidia":
        (statistics := tmp_path / "stats.json").write_text(json.dumps({"q01": [-1] * 10, "q99": [1] * 10}))
        served, cameras = [TINY_NANO, "--robot", "libero", "--action-stats-path", statistics], ("agentview", "wrist")
    with serve(*served, "--num-steps", "2") as server:
        evaluate_in_libero(server, tmp_path)
        config = policy_for(server).config
        with config.client() as client:
            rows = client.infer(libero_request(*cameras), seed=0)["actions"][:3]
    assert relative_error(np.array(results(tmp_path))[:, :3], rows[:, :3]) < TOLERANCE
    assert np.array(results(tmp_path))[:, 6] == pytest.approx((1 - 2 * rows[:, 9]).clip(-1, 1), abs=1e-4)
    _, elsewhere = make_env_pre_post_processors(make_env_config("reach"), config)
    assert not elsewhere.steps and config.output_features["action"].shape == (10,)
    config.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["type"] == "evenstep"


@pytest.mark.parametrize("trainer", ["lerobot", "openpi"])
def test_lerobot_eval_drives_pi05_in_two_environments(tmp_path, trainer):
    """LeRobot's has a state of 8 values beside actions of 7, an empty camera slot, and its dataset's camera names."""
    served, cameras = [pi05_cases.LIBERO], ("agentview", "wrist")
    renames = {"observation.images.image": "observation.images.agentview"}
    renames |= {"observation.images.image2": "observation.images.wrist"}
    if trainer == "openpi":
        served = [pi05_cases.openpi_folder(tmp_path / "policy", "pi05_libero"), "--openpi-config", "pi05_libero"]
        cameras, renames = ("image", "wrist_image"), {}
    with serve(*served) as server:
        evaluate_in_libero(server, tmp_path, f"--rename_map={json.dumps(renames)}", environments=2)
        request = libero_request(*cameras) | {"observation.state": libero_stand_in.STATE}
        with policy_for(server).config.client() as client:
            chunks = np.array([client.infer(request, seed=seed)["actions"][:3] for seed in (0, 1)])
    assert relative_error(results(tmp_path), chunks.swapaxes(0, 1).reshape(6, 7)) < TOLERANCE


def pi05_batch(case, count):
    frame = pi05_cases.request_of(case["observation"])
    task = frame.pop("prompt")
    one = prepare_observation_for_inference(frame, torch.device("cpu"))
    return {key: torch.cat([one[key]] * count) for key in one if "observation" in key} | {"task": [task] * count}


def test_pi05_gives_lerobots_own_actions_with_and_without_an_optional_camera(tmp_path):
    """Each of three environments brings its noise, and the server's messages are too small for all at once."""
    (tmp_path / "robot.json").write_text(json.dumps({"cameras": {"optional": ["wrist"]}}))
    usual, without = (pi05_cases.ENTRIES[name] for name in ("so101-usual", "so101-missing-first-camera"))
    size = sum(each.size for each in pi05_cases.request_of(usual["observation"]).values() if not isinstance(each, str))
    with serve(pi05_cases.SO101, "--robot", tmp_path / "robot.json", "--max-message-bytes", 2 * size) as server:
        policy = policy_for(server, seed=100)
        assert list(policy.config.image_features) == ["observation.images.front"]
        for case in (usual, without):
            seeds = case["seed"], case["seed"] + 1, case["seed"]
            noise = torch.tensor(np.array([np.random.RandomState(seed).standard_normal((50, 32)) for seed in seeds]))
            chunks = policy.predict_action_chunk(pi05_batch(case, 3), noise=noise)
            first, other, last = (relative_error(each, case["expected"]["actions"]) for each in chunks)
            assert max(first, last) < TOLERANCE < 0.01 < other


def test_pi05_is_shown_a_camera_that_fills_its_empty_slot():
    case = pi05_cases.ENTRIES["libero-three-cameras-1-step"]
    with serve(pi05_cases.LIBERO) as server:
        chunk = policy_for(server, seed=case["seed"], num_steps=1).predict_action_chunk(pi05_batch(case, 1))[0]
    assert relative_error(chunk, case["expected"]["actions"]) < TOLERANCE


def test_lerobot_rollout_needs_an_fps_from_someone(monkeypatch):
    batch = pi05_batch(pi05_cases.ENTRIES["so101-usual"], 1)
    with serve(pi05_cases.SO101) as server:
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout"])
        with pytest.raises(ValueError, match=r"fps: missing, and .* is a guess of 30"):
            policy_for(server).select_action(batch)
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", "--fps=15"])
        assert policy_for(server).select_action(batch).shape == (1, 6)


def test_droids_velocities_go_out_unchanged_and_never_to_motors_that_take_positions(tmp_path, monkeypatch):
    with serve(pi05_cases.openpi_folder(tmp_path, "pi05_droid"), "--openpi-config", "pi05_droid") as server:
        policy = policy_for(server, seed=0)
        batch = {key: torch.rand(1, 3, 90, 160) for key in policy.config.image_features}
        batch |= {"observation.state": torch.full((1, 8), 0.1), "task": "lift it"}
        with policy.config.client() as client:
            chunks = [client.infer(batch, seed=seed)["actions"] for seed in (0, 1)]
        rows = torch.cat([policy.select_action(batch) for _ in range(30)])
        assert relative_error(rows, np.concatenate(chunks)) < TOLERANCE and not policy.supports_rtc()
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", "--fps=15", "--robot.type=so101_follower"])
        with pytest.raises(ValueError, match="action_feature_names: missing; the policy gives motions"):
            policy_for(server)
        policy_for(server, action_feature_names=[*(f"joint_{index}.vel" for index in range(7)), "gripper.pos"])
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", "--fps=15", "--robot.type=sim"])
        policy_for(server)


# A loaded machine may leave the queue empty for a while, which by default ends a run with real-time chunking.
RTC = ["--inference.type=rtc", "--inference.queue_threshold=16", "--inference.action_starvation_grace_s=120"]


@pytest.mark.parametrize("flags", [[], [*RTC, "--inference.max_observation_age_s=120"]], ids=["sync", "rtc"])
def test_lerobot_rollout_reaches_the_block(demo, tmp_path, flags):
    (tmp_path / "results").touch()
    process = start_rollout(demo, tmp_path, "--fps=15", *flags)
    while process.poll() is None and not results(tmp_path):
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0, (tmp_path / "log").read_text()
    assert results(tmp_path)[0] == {"success": True, "target": "blue"}


def test_lerobot_rollout_may_not_run_the_rows_at_its_own_default_rate(demo, tmp_path):
    assert start_rollout(demo, tmp_path).wait() != 0
    assert "at 30 the robot would move faster than the policy means; pass --fps=15" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("name", "text"), [("run.yaml", "fps: 20"), ("run.json", '{\n\t"fps": 20}')])
def test_nor_at_a_rate_from_its_configuration_file(demo, tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_text(text)
    monkeypatch.setenv("EVENSTEP_TOKEN", TOKEN)
    monkeypatch.setattr(sys, "argv", ["lerobot-rollout", f"--config_path={tmp_path / name}"])
    with pytest.raises(ValueError, match="at 20 the robot would move faster"):
        policy_for(demo, tls_ca=demo.ca)
    (tmp_path / name).write_text(text.replace("20", "15"))
    policy_for(demo, tls_ca=demo.ca)


def test_the_actions_are_lerobots_own(so101):
    policy = policy_for(so101, seed=SO101["seed"])
    before, after = make_pre_post_processors(policy.config)
    actions = [after(policy.select_action(before(so101_batch()))) for _ in SO101["expected"]["actions"]]
    error = relative_error(torch.cat(actions), SO101["expected"]["actions"])
    print(f"relative error {error:.1e}")
    assert error < TOLERANCE


def test_the_features_are_the_checkpoints(so101):
    theirs, ours = json.loads((ROBOTS / "checkpoints" / SO101["folder"] / "config.json").read_text()), policy_for(so101)
    features = ours.config.input_features | ours.config.output_features
    stated = {key: {"type": each.type.value, "shape": list(each.shape)} for key, each in features.items()}
    assert stated == theirs["input_features"] | theirs["output_features"]


def test_environments_go_as_one_batch_and_each_gets_its_own_answer(so101, monkeypatch):
    tasks, policy, sent = ["open the drawer", SO101["observation"]["task"], "wave"], policy_for(so101, seed=0), []
    infer_batch = policy._client.infer_batch
    monkeypatch.setattr(
        policy._client, "infer_batch", lambda each, **o: sent.append(len(each)) or infer_batch(each, **o)
    )
    chunks = policy.predict_action_chunk(so101_batch(tasks))
    assert sent == [3]
    for seed, task in enumerate(tasks):
        alone = policy_for(so101, seed=seed).predict_action_chunk(so101_batch([task]))
        assert relative_error(chunks[seed], alone[0]) < TOLERANCE


def test_each_environment_starts_from_its_own_noise(so101):
    batch, rows = so101_batch(["wave", "wave"]), policy_for(so101).config.info["settings"]["history_length"]
    noise = torch.tensor(np.array([np.random.RandomState(seed).standard_normal((rows + 32, 64)) for seed in (0, 9)]))
    plain = policy_for(so101, seed=0).predict_action_chunk(batch)
    steered = policy_for(so101, seed=0).predict_action_chunk(batch, noise=noise[:, rows:])
    assert relative_error(steered[0], plain[0]) < TOLERANCE < 0.01 < relative_error(steered[1], plain[1])


def test_a_new_task_drops_the_queued_actions(so101):
    policy = policy_for(so101, seed=0, n_action_steps=5)
    for left in (4, 3):
        policy.select_action(so101_batch(["wave", "wave"]))
        assert policy.count_queued_actions() == left
    action = policy.select_action(so101_batch(["wave", "point"]))
    assert policy.count_queued_actions() == 4
    fresh = policy_for(so101, seed=3).select_action(so101_batch(["point"]))
    assert relative_error(action[1], fresh[0]) < TOLERANCE


def test_the_rows_that_run_during_the_wait_begin_the_next_chunk(so101):
    policy = policy_for(so101, seed=0)
    left_over = policy.predict_action_chunk(so101_batch())[0, 10:20]
    chunk = policy.predict_action_chunk(so101_batch(), inference_delay=3, prev_chunk_left_over=left_over)[0]
    assert torch.allclose(chunk[:3], left_over[:3], atol=1e-3)
    assert not torch.allclose(chunk[3], left_over[3], atol=1e-3)
    assert not policy.supports_rtc()  # nothing says that this checkpoint's rows are targets


def test_a_saved_policy_opens_again_and_holds_no_token(demo, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    with pytest.raises(PolicyError, match="UNAUTHENTICATED"):
        policy_for(demo, tls_ca=demo.ca)
    policy = policy_for(demo, tls_ca=demo.ca, token_file=str(tmp_path / "token"), n_action_steps=8)
    policy.save_pretrained(tmp_path / "saved")
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["config.json"]
    assert TOKEN not in (tmp_path / "saved/config.json").read_text() + repr(policy.config)
    assert PreTrainedConfig.from_pretrained(tmp_path / "saved").n_action_steps == 8


def test_refusals_name_what_is_wrong(so101):
    batch = so101_batch(["wave", "wave"])
    with pytest.raises(ValueError, match=r"observation\.images\.front: missing.*--rename_map"):
        policy_for(so101).select_action({key: value for key, value in batch.items() if "front" not in key})
    with pytest.raises(ValueError, match=r"noise: got shape \(3, 32, 64\)"):
        policy_for(so101).select_action(batch, noise=torch.zeros(3, 32, 64))
    with pytest.raises(ValueError, match="task: got an empty one"):
        policy_for(so101).select_action(so101_batch([""]))
    with pytest.raises(PolicyError, match="every camera is blank"):
        policy_for(so101).select_action(batch | {key: 0 * batch[key] for key in batch if "images" in key})
    batch["observation.state"][1, 0] = torch.nan
    with pytest.raises(PolicyError, match=r"(?s)observation\.state.*environment 1 "):
        policy_for(so101).select_action(batch)
    with pytest.raises(PolicyError, match="'other' is not served here; need one of default"):
        policy_for(so101, policy="other")
    for name, value in {"n_action_steps": 33, "pinned_policy_id": "other", "action_feature_names": ["a"]}.items():
        with pytest.raises(ValueError, match=f"{name}: got"):
            policy_for(so101, **{name: value})


def test_a_policy_with_a_history_and_named_motors(tmp_path):
    motors = [f"motor_{number}.pos" for number in range(14)]
    robot = two_arms() | {"columns": [{"name": name, "width": 1} for name in motors]}
    robot["state"] |= {"rows": 3}
    (tmp_path / "robot.json").write_text(json.dumps(robot))
    with serve(TINY_EDGE, "--robot", tmp_path / "robot.json") as server:
        policy = policy_for(server, seed=0, n_action_steps=1)
        assert policy.config.action_feature_names == motors
        with pytest.raises(ValueError, match="the server's order is"):
            policy_for(server, action_feature_names=motors[::-1])
        images = {key: torch.rand(1, 3, 64, 96) for key in policy.config.image_features}
        for seed, history in enumerate([[10, 10, 10], [10, 10, 20], [10, 20, 30], [20, 30, 40]]):
            states = torch.tensor(history, dtype=torch.float32)[:, None].expand(3, 14)
            action = policy.select_action(images | {"observation.state": states[-1:], "task": "fold"})
            with policy.config.client() as client:
                direct = client.infer(images | {"observation.state": states, "task": "fold"}, seed=seed)
            assert relative_error(action, direct["actions"][:1]) < TOLERANCE
