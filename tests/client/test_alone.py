"""The client in an environment of its own, with the oldest libraries that it supports, against a real server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.cases import ROOT, TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server

pytestmark = pytest.mark.system

OLDEST = ["numpy==1.26.*", "protobuf==5.29.*", "grpcio==1.71.*", "pillow==10.3.*"]
ROBOT = """
import asyncio, importlib.util, json, sys, time
import google.protobuf, numpy
import evenstep_client as evenstep

address, observation = sys.argv[1], dict(numpy.load("observation.npz"))

async def ask():
    async with evenstep.AsyncPolicyClient(address) as client:
        return await client.infer(observation)

with evenstep.PolicyClient([address, address.replace("127.0.0.1", "localhost")], timeout=120) as client:
    client.wait_until_ready(300)
    results = [client.infer(observation), *client.infer_batch([observation]), asyncio.run(ask())]
    with client.stream() as stream:
        stream.push(0, observation)
        results.append(stream.read()[1])
    runner = evenstep.ChunkRunner(client, max_age_ticks=None)
    while (tick := runner.step(observation)).holding:
        time.sleep(0.01)
print(json.dumps({
    "versions": [numpy.__version__[:5], google.protobuf.__version__[:2]],
    "found": [name for name in ("torch", "evenstep_service") if importlib.util.find_spec(name)],
    "file": evenstep.__file__,
    "chunks": [result["actions"].tolist() for result in results],
    "first_row": tick.action.tolist(),
}))
"""


def oldest_python():
    """numpy 1.26 has wheels up to Python 3.12."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in ("3.10", "3.11", "3.12"):
        for python in [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]:
            if python and subprocess.run([python, "-c", "import venv"], capture_output=True).returncode == 0:
                return python
    pytest.skip("needs Python 3.10, 3.11 or 3.12")


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PIP_CONSTRAINT")}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_client_alone_gets_conformance_exact_actions(tmp_path):
    """Needs a package index, for the old libraries."""
    example, python = case("edge-small"), tmp_path / "robot/bin/python"
    leftovers = shutil.ignore_patterns(".*", "build", "cpp", "*.egg-info", "__pycache__")
    project = shutil.copytree(ROOT / "clients", tmp_path / "project", ignore=leftovers)
    run(oldest_python(), "-m", "venv", "--without-pip", "robot", cwd=tmp_path)
    np.savez(tmp_path / "observation.npz", seed=example.seed, **example.observation)
    flags = [*example.flags, *QUICK_TORCH, "--limits", "none"]  # or the runner would limit these wild rows
    with Server("--checkpoint", example.checkpoint, *flags, wait_ready=False) as server:
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", project, *OLDEST, cwd=tmp_path)
        report = json.loads(run(python, "-c", ROBOT, server.grpc_address, cwd=tmp_path))
    assert (report["versions"], report["found"]) == (["1.26.", "5."], [])
    assert Path(report["file"]).is_relative_to(tmp_path / "robot")
    assert [relative_error(chunk, example.expected["actions"]) < TOLERANCE for chunk in report["chunks"]] == [True] * 4
    assert relative_error(report["first_row"], example.expected["actions"][0]) < TOLERANCE
