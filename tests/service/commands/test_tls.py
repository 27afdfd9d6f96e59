"""Every command that takes --server, against one that asks for a token and mutual TLS."""

import json
import shutil
import time

import pytest
import typer
from PIL import Image

from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import app
from tests.support.certificates import make_certificates
from tests.support.commands import run_here
from tests.support.datasets import REACH
from tests.support.server import QUICK_TORCH, Server

TOKEN = "sesame"
COMMANDS = ("infer", "info", "replay", "eval", "generate", "demo")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tls")


@pytest.fixture(scope="module")
def files(folder):
    return make_certificates(folder)


@pytest.fixture(scope="module")
def server(files, folder):
    tls = "--tls-cert", files.server.cert, "--tls-key", files.server.key, "--tls-client-ca", files.ca
    more = "--record", folder / "live", "--limits", "fr3", "--world-model", "--guardrail", "none"
    with Server("--checkpoint", "demo", *QUICK_TORCH, "--token", TOKEN, *tls, *more) as server:
        yield server


@pytest.fixture(scope="module")
def tls(files):
    return "--tls-ca", files.ca, "--tls-client-cert", files.client.cert, "--tls-client-key", files.client.key


@pytest.fixture(scope="module")
def lines(server, folder, tls):
    """Each command's line, without the flags for access, and something that it prints only if it was answered."""
    Image.new("RGB", (640, 540), "gray").save(folder / "seen.png")
    state = "--joint-position", "0 -0.6 0 -2.2 0 1.6 0", "--gripper-position", 0
    at = "--server", server.grpc_address
    infer = "infer", *at, "--image", folder / "seen.png", "--prompt", "touch red", *state, "--seed", 7
    run_here(*infer, *tls, "--token", TOKEN)
    deadline = time.monotonic() + 60
    while not server.metrics().total("evenstep_recorded_requests_total"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    demo = "demo", "--episodes", 1, "--no-pictures"
    image = "--size", "64x48", "--num-steps", 1, "--output", folder / "latents.npy", "--frames", 1
    return {
        "infer": (infer, "Seed 7"),
        "info": (("info", *at), "2.7437"),
        "replay": (("replay", *at, shutil.copytree(folder / "live", folder / "recorded"), "--json"), '"requests"'),
        "eval": (("eval", *at, "--dataset", REACH, "--sample", 1, "--compare", at[1], "--json"), '"passed": true'),
        "generate": (("generate", *at, "--prompt", "a cube", *image), "wrote"),
        "demo": ((*demo, *at), "1 of 1"),
        "demo by OpenPI": ((*demo, "--server", f"wss://{server.openpi_address}"), "1 of 1"),
    }


def test_these_are_all_the_commands_that_take_a_server():
    commands = typer.main.get_command(app).commands
    assert {name for name in commands if any(each.name == "server" for each in commands[name].params)} == {*COMMANDS}


@pytest.mark.parametrize("command", [*COMMANDS, "demo by OpenPI"])
def test_a_command_is_answered_only_with_the_token_and_its_certificate(lines, tls, command):
    words, answer = lines[command]
    status, printed = run_here(*words, *tls, "--token", TOKEN)
    assert status == 0 and answer in printed
    with pytest.raises(EvenstepError, match="got no token|401"):
        run_here(*words, *tls)
    with pytest.raises(EvenstepError):
        run_here(*words, *tls[:2], "--token", TOKEN)


@pytest.mark.parametrize("command", ["info", "demo by OpenPI"])
def test_the_servers_name_is_checked(lines, tls, command):
    with pytest.raises(EvenstepError, match="(?i)hostname|peer name|verification"):
        run_here(*lines[command][0], *tls, "--token", TOKEN, "--tls-server-name", "other.test")


def test_one_file_holds_the_servers_keys_and_the_clients(lines, folder):
    keys = {"tls-cert": "server.pem", "tls-key": "server.key", "tls-ca": "ca.pem", "token": TOKEN}
    keys |= {"tls-client-cert": "client.pem", "tls-client-key": "client.key"}
    (config := folder / "evenstep.toml").write_text("".join(f'{key} = "{value}"\n' for key, value in keys.items()))
    served = json.loads(run_here(*lines["info"][0], "--config", config)[1])
    assert served == json.loads(run_here("info", "--checkpoint", "demo", "--limits", "fr3")[1])


@pytest.mark.parametrize("command", ["info", "demo"])
@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--tls-client-cert", __file__], "needs both --tls-client-cert and --tls-client-key"),
        (["--tls-ca", "absent.pem"], "absent.pem"),
        (["--tls-ca", __file__], "need a PEM file"),
        (["--limits", "none"], "--limits cannot go with --server"),
    ],
)
def test_bad_flags_are_named(server, monkeypatch, tmp_path, command, flags, problem):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EvenstepError, match=problem):
        run_here(command, "--server", server.grpc_address, *flags)


def test_tls_is_never_dropped_for_a_plain_websocket(server, tls):
    with pytest.raises(EvenstepError, match="ws:// has no TLS"):
        run_here("demo", "--no-pictures", "--server", f"ws://{server.openpi_address}", *tls, "--token", TOKEN)
