"""`evenstep info`: what it prints is what is served, and can be passed back."""

import json

import pytest
from typer.testing import CliRunner

from evenstep_service.commands import app
from tests.support.cases import TINY_EDGE
from tests.support.robot_cases import ROBOTS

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
