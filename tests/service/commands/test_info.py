"""`evenstep info`: what it prints is what is served, and can be passed back."""

import json

import pytest
from typer.testing import CliRunner

from evenstep_policy.errors import EvenstepError
from evenstep_service.commands import app
from tests.support import sleeping
from tests.support.cases import TINY_EDGE
from tests.support.certificates import make_certificates
from tests.support.robot_cases import ROBOTS
from tests.support.server import Server

SO101 = ROBOTS / "checkpoints/tiny-lerobot-so101"


def info(*words, **variables):
    return CliRunner().invoke(app, ["info", *map(str, words)], env=variables, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("checkpoint", "flags"),
    [(SO101, []), (TINY_EDGE, []), ("demo", []), (TINY_EDGE, ["--robot", "robocasa", "--resolution", "128x64"])],
)
def test_its_output_can_be_edited_and_passed_back(tmp_path, checkpoint, flags):
    printed = info("--checkpoint", checkpoint, *flags)
    (file := tmp_path / "robot.json").write_text(printed, "utf-16", newline="\r\n")  # as PowerShell redirects it
    assert info("--checkpoint", checkpoint, "--robot", file) == printed
    edited = json.loads(printed)
    column = edited["columns"][0]
    column["limits"], edited["settings"]["num_steps"] = [[-99] * column["width"], [99] * column["width"]], 7
    file.write_text(json.dumps(edited))
    assert json.loads(info("--checkpoint", checkpoint, "--robot", file)) == edited


def test_it_shows_the_limits_in_effect():
    arm = json.loads(info("--checkpoint", TINY_EDGE, "--limits", "fr3"))["columns"][0]
    assert arm["limits"][1][0] == 2.7437


@pytest.mark.slow
def test_a_server_is_asked_with_a_token_over_mutual_tls(tmp_path):
    files, token = make_certificates(tmp_path), {"EVENSTEP_TOKEN": "sesame"}
    flags = "--tls-cert", files.server.cert, "--tls-key", files.server.key, "--tls-client-ca", files.ca
    with Server(*flags, "--limits", "fr3", command=sleeping.command(1, 0), env=token) as server:
        asking = "--server", server.grpc_address, "--tls-ca", files.ca
        identity = "--tls-client-cert", files.client.cert, "--tls-client-key", files.client.key
        served = json.loads(info(*asking, *identity, **token))
        with pytest.raises(EvenstepError, match="got no token"):
            info(*asking, *identity)
        with pytest.raises(EvenstepError, match="--limits cannot go with --server"):
            info(*asking, "--limits", "none")
    assert served == json.loads(info("--checkpoint", TINY_EDGE.with_name("tiny-nano"), "--limits", "fr3"))
