"""Runs every program in examples/ as a user would, against the demo server of the first-deployment guide."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server, environment

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKEN = {"EVENSTEP_TOKEN": "examples"}
NAMES = sorted(path.name for path in EXAMPLES.glob("*.py"))
MARKS = {"many_environments.py": pytest.mark.system}  # 200 chunks, and 1,700 observations to draw
PRINTS = {
    "one_request.py": ["actions: (32, 8) at 15 Hz"],
    "control_loop.py": ["\nreached the "],
    "servo_loop.py": ["\nreached the ", "\nat rest"],
    "batch.py": ["0: actions (32, 8)", "1: INVALID_INPUT: ", "joint_position", "2: actions (32, 8)"],
    "best_of_n.py": ["samples: (8, 32, 8)", "best: sample "],
    "many_environments.py": ["actions (100, 32, 8), median distance "],
    "openpi_request.py": ["actions: (32, 8)"],
}


@pytest.fixture(scope="module")
def server():
    flags = ("--checkpoint", "demo", "--backend", "torch", "--seed", 0, "--max-rows", 2, "--prompt-buckets", 256)
    with Server(*flags, env=TOKEN) as server:
        yield server


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NAMES])
def test_example_runs_and_is_listed(server, name):
    address = server.openpi_address if name.startswith("openpi") else server.grpc_address
    command = [sys.executable, EXAMPLES / name, address]
    ran = subprocess.run(command, env=environment(TOKEN), capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    for text in PRINTS[name]:
        assert text in ran.stdout
    distances = [float(each) for each in re.findall(r"median distance ([\d.]+)", ran.stdout)]
    assert distances == sorted(set(distances), reverse=True)
    assert f"]({name})" in (EXAMPLES / "README.md").read_text()
