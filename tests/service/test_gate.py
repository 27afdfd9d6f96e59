"""A failing engine never serves."""

import shutil
import subprocess

import pytest

from evenstep_client import PolicyClient
from tests.support import sabotage
from tests.support.cases import TINY_EDGE, TOLERANCE, case, relative_error
from tests.support.server import FREE_PORTS, Server, environment, run_evenstep

EXAMPLE = case("edge-small")
FLAGS = ["--checkpoint", TINY_EDGE, *EXAMPLE.flags]


def test_a_wrong_engine_is_replaced_under_auto_fatal_when_named_and_cleared_by_verify(engine_cache, tmp_path):
    built = run_evenstep("build", *FLAGS, "--backend", "onnxruntime", "--cache-dir", engine_cache)
    for line in built.stdout.splitlines():
        entry = engine_cache / "engines" / line.rpartition("/")[2]
        shutil.copytree(entry, tmp_path / "engines" / entry.name, ignore=shutil.ignore_patterns("verdict*"))
    flags, broken = [*FLAGS, "--cache-dir", tmp_path], sabotage.command("mask_ignored")

    with Server(*flags, command=broken) as server, PolicyClient(server.grpc_address) as client:
        assert client.info()["backend"] == "torch"
        actions = client.infer(EXAMPLE.observation, seed=EXAMPLE.seed)["actions"]
        assert relative_error(actions, EXAMPLE.expected["actions"]) <= TOLERANCE
        assert server.metrics().total("evenstep_backend_fallbacks_total", backend="onnxruntime", reason="parity") == 1
        assert "ERROR FALLING BACK from onnxruntime to torch" in server.log

    named = run_evenstep("serve", *flags, "--backend", "onnxruntime")  # sound now, but the verdict is stored
    assert named.returncode == 1
    assert named.stderr.splitlines()[-1].startswith("error: the onnxruntime denoise engine failed the parity gate")

    command = [*broken, "verify", *map(str, flags)]
    failing = subprocess.run(command, env=environment(FREE_PORTS), capture_output=True, text=True)
    assert failing.returncode == 1 and "FAIL" in failing.stdout

    sound = run_evenstep("verify", *flags)
    assert sound.returncode == 0 and "FAIL" not in sound.stdout and "denoise 4x256" in sound.stdout
    with Server(*flags, "--backend", "onnxruntime") as server:
        assert 0 < server.metrics().total("evenstep_parity_error_ratio", graph="denoise") < 1e-4
        assert server.metrics().total("evenstep_parity_limit_ratio", graph="denoise") == pytest.approx(1e-4)
        assert "verifying" not in server.log
