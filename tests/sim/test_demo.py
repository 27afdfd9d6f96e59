"""`evenstep demo` and the trained policy, through real servers."""

import json
import re
import socket
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from typer.testing import CliRunner

from evenstep_client import PolicyClient
from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import app
from evenstep_service.commands.demo import _serving_options
from evenstep_sim import panda
from evenstep_sim.connection import read_recompiles
from evenstep_sim.episodes import Conditions
from evenstep_sim.servo import run_trial
from scripts.evaluate_demo import FIRST_SEED, Misled, another_block, blank_image, measure
from tests.support.server import EVENSTEP, QUICK_TORCH, Server, environment

TOKEN = "for the demo"
FLAGS = ("--checkpoint", "demo", *QUICK_TORCH)


@pytest.fixture(scope="module")
def server():
    with Server(*FLAGS, "--token", TOKEN) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with PolicyClient(server.grpc_address, token=TOKEN) as connected:
        yield connected


def demo(*flags, token=TOKEN):
    arguments = ["demo", "--json", "--no-pictures", *map(str, flags)]
    return json.loads(CliRunner().invoke(app, arguments, env={"EVENSTEP_TOKEN": token}, catch_exceptions=False).stdout)


@contextmanager
def running_demo(*flags):
    command = [*EVENSTEP, "demo", "--json", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, pattern):
    log = ""
    for line in process.stderr:
        log += line
        if re.search(pattern, line):
            return log
    pytest.fail(f"no {pattern!r} in:\n{log}")


def test_the_server_warns_against_real_arms(server):
    assert "Never let it drive a real arm" in server.log


def test_the_policy_reaches_the_named_block(client):
    assert measure(client, 20, Conditions())["successes"] >= 19


def test_it_listens(client):
    assert measure(Misled(client, another_block), 6, Conditions())["successes"] == 0


def test_it_sees(client):
    assert measure(Misled(client, blank_image), 14, Conditions())["successes"] <= 2


def test_the_same_scenes_succeed_through_openpi_client(server):
    policy = WebsocketClientPolicy(f"ws://{server.openpi_address}", api_key=TOKEN)
    assert measure(policy, 4, Conditions())["successes"] == 4


@pytest.mark.parametrize("controller", ["runner", "committed", "guided"])
def test_the_runner_succeeds_without_idling_under_delay(client, controller):
    found = measure(client, 3, Conditions(controller, 600))
    assert (found["successes"], found["idle_ticks"]) == (3, 0)


@pytest.mark.parametrize(("scenes", "successes"), [(3, 3), pytest.param(40, 38, marks=pytest.mark.system)])
def test_at_1_khz_no_trouble_takes_the_arm_beyond_its_limits(client, scenes, successes):
    robot, trials = client.info()["robot"], []
    for scene, delay_ms in enumerate(np.linspace(0, 600, scenes)):
        trials.append(trial := run_trial(client, robot, FIRST_SEED + scene, delay_ms))
        assert (trial.peaks <= 1).all() and (trial.joints.clip(panda.LOWEST, panda.HIGHEST) == trial.joints).all()
        assert trial.sentence_ticks == np.ceil(delay_ms * 15 / 1000) and trial.fade_ticks <= 4
        assert trial.stop_speed > 0.05 and trial.stop_seconds < 0.5
        assert np.median(trial.row_errors) < 0.001
    assert sum(trial.success for trial in trials) >= successes


def test_one_seed_gives_one_result_through_either_frontend_with_any_number_of_robots(server):
    flags = ("--episodes", 3, "--seed", 5, "--delay-ms", 200, "--controller", "committed")
    by_grpc = demo(*flags, "--server", server.grpc_address, "--metrics-url", f"http://{server.metrics_address}")
    by_openpi = demo(*flags, "--server", f"ws://{server.openpi_address}", "--robots", 3)
    assert (by_grpc["episodes"], by_grpc["recompiles"], by_openpi["recompiles"]) == (3, 0, None)
    for key in ("episodes", "successes", "requests", "mean_seconds_to_success", "max_seam_jump_rad"):
        assert by_openpi[key] == pytest.approx(by_grpc[key], abs=2e-4)


def test_realtime_keeps_to_the_clock_and_feels_true_latency(server):
    started = time.monotonic()
    found = demo("--server", server.grpc_address, "--episodes", 1, "--realtime", "--controller", "wait")
    assert time.monotonic() - started > found["mean_seconds_to_success"] - 0.1
    assert found["idle_ticks"] > 0


def test_a_page_without_the_counter_is_not_zero_recompiles(server):
    assert read_recompiles(f"http://{server.metrics_address}/livez") is None
    assert read_recompiles(f"http://{server.metrics_address}/absent") is None


def test_a_wrong_token_ends_even_an_endless_run(server):
    for address, cause in ((server.grpc_address, "token"), (f"ws://{server.openpi_address}", "401")):
        with pytest.raises(EvenstepError, match=cause):
            demo("--server", address, "--forever", token="wrong")


@pytest.mark.parametrize("scheme", ["", "ws://"])
def test_an_absent_server_is_an_error_and_not_a_miss(scheme):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(EvenstepError, match=f"server {address}: "):
            demo("--server", address)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "touch the banana"], "--prompt: got 0 colours"),
        (["--prompt", "red or blue"], "--prompt: got 2 colours"),
        (["--controller", "fast"], "--controller: got 'fast'"),
        (["--forever", "--episodes", 2], "pass one of them"),
        (["--server", "127.0.0.1:0", "--num-steps", 2], "--num-steps cannot go with --server"),
        (["--server", "http://127.0.0.1:0"], "--server: got"),
        (["--server", "127.0.0.1:0", "--metrics-url", "9464"], "--metrics-url: got"),
        (["--metrics-url", "http://127.0.0.1:0"], "goes with --server"),
        (["--pictures", "--output", __file__], "--output: cannot write"),
        (["--revision", "main"], "--revision: the demo checkpoint has none"),
        (["--calibration", "no/such/folder", "--precision", "fp8"], "calibration"),  # found by the server
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(EvenstepError, match=message):
        demo(*flags)


def test_its_own_server_obeys_the_serving_variables(monkeypatch):
    monkeypatch.setenv("EVENSTEP_ON_LIMIT", "clamp")
    assert _serving_options(on_limit=None).on_limit == "clamp"
    assert _serving_options(on_limit="refuse").on_limit == "refuse"


@pytest.mark.slow
def test_it_starts_a_server_with_the_policy_flags_draws_and_stops_it(tmp_path):
    flags = ("--num-steps", 2, "--guidance-interval", "none", "--guidance", 1, "--prompt", "Tap the green cube")
    with running_demo(*QUICK_TORCH, *flags, "--episodes", 1, "--output", tmp_path / "my output") as process:
        log = read_until(process, "INFO ready")
        (started,) = psutil.Process(process.pid).children()
        output, rest = process.communicate()
    found = json.loads(output)
    assert process.returncode == 0 and not started.is_running()
    assert '"num_steps": 2' in log and '"guidance_interval": null' in log and "Tap the green cube" in rest
    assert (found["episodes"], found["successes"], found["recompiles"]) == (1, 1, 0)
    with Image.open(found["animation"]) as animation, Image.open(found["plot"]) as plot:
        assert animation.n_frames > 10 and plot.format == "PNG"


@pytest.mark.slow
def test_endless_robots_outlive_a_restart_and_report_when_stopped():
    with Server(*FLAGS) as first:
        ports = [address.rpartition(":")[2] for address in (first.grpc_address, first.openpi_address)]
        flags = ("--forever", "--no-pictures", "--realtime", "--server")
        with running_demo(*flags, first.grpc_address) as a, running_demo(*flags, f"ws://{first.openpi_address}") as b:
            for robot in (a, b):
                read_until(robot, "episode 1:")
            first.process.kill()
            for robot in (a, b):
                read_until(robot, "waiting for")
            with Server(*FLAGS, "--grpc-port", ports[0], "--openpi-port", ports[1]):
                for robot in (a, b):
                    read_until(robot, r"episode \d+:")
                    robot.terminate()
                    assert json.loads(robot.communicate()[0])["episodes"] >= 2
                    assert robot.returncode == 0
