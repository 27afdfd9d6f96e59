"""Serves a request at the lowest declared versions. `make test-floors` installs them and runs this file."""

import json
import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

import pytest
from packaging.version import Version
from websockets.sync.client import connect

from evenstep_client import PolicyClient
from tests.floors.declared import floors
from tests.support.cases import ROOT, TOLERANCE, case, relative_error
from tests.support.server import Server, environment, run_evenstep


@pytest.mark.parametrize(("name", "floor"), floors(extras=False).items(), ids=str)
def test_the_floor_is_what_was_installed(name, floor):
    """The resolver goes higher where another package needs it. That floor is then untested, and must be raised."""
    assert Version(version(name)).release[: len(floor.release)] == floor.release


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_request_is_answered_rightly_and_recorded(backend, tmp_path):
    known = case("edge-small")
    flags = ["--checkpoint", known.checkpoint, "--backend", backend, "--precision", "fp32", "--cache-dir", tmp_path]
    flags += [*known.flags, "--max-rows", 1, "--prompt-buckets", 256]
    with Server(*flags, "--limits", "none", "--record", tmp_path / "recorded") as server:
        with PolicyClient(server.grpc_address, timeout=120) as client:
            actions = client.infer(known.observation, seed=known.seed)["actions"]
        with connect(f"ws://{server.openpi_address}", proxy=None) as openpi:
            assert isinstance(openpi.recv(30), bytes)  # the server's metadata
        assert server.metrics().total("evenstep_requests_total", reason="OK") == 1
    assert relative_error(actions, known.expected["actions"]) <= TOLERANCE
    replay = run_evenstep("replay", tmp_path / "recorded", *flags, "--json", "--plot", tmp_path / "plot.png")
    assert replay.returncode == 0, replay.stderr
    assert len(json.loads(replay.stdout)["requests"]) == 1


def test_the_client_is_answered_at_its_own_floors():
    packages = Path(sys.prefix, "client")
    installed = {each.name: Version(each.version) for each in distributions(path=[str(packages)])}
    for name, floor in floors("clients", extras=False).items():
        assert installed[name].release[: len(floor.release)] == floor.release
    with Server("--checkpoint", "demo", "--backend", "torch") as server:
        command = [sys.executable, ROOT / "examples/one_request.py", server.grpc_address]
        result = subprocess.run(command, env=environment({"PYTHONPATH": str(packages)}), capture_output=True, text=True)
    assert result.stdout.startswith("actions: (32, 8)"), result.stderr
