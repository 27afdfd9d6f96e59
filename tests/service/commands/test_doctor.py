"""`evenstep doctor` on a machine with no GPU. tests/null_gpu has it on one with a card."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from evenstep_engines import memory
from evenstep_service.commands import app
from tests.support.cases import TINY_EDGE
from tests.support.pi05_cases import SO101
from tests.support.server import run_evenstep


@pytest.fixture
def doctor(tmp_path):
    def run(*flags):
        result = CliRunner().invoke(
            app, ["doctor", "--json", "--cache-dir", str(tmp_path / "new/cache"), *map(str, flags)]
        )
        return result.exit_code, json.loads(result.stdout)

    return run


@pytest.mark.slow
def test_a_sound_machine_gets_its_backend_and_its_needs_and_nothing_is_written(tmp_path):
    result = run_evenstep("doctor", "--checkpoint", TINY_EDGE, "--cache-dir", tmp_path, env={"PATH": ""})
    assert result.returncode == 0 and not list(tmp_path.iterdir())
    for line in (
        "Backend: onnxruntime",
        "  then torch, if",
        "  host memory: ",
        "  disk for the first",
        "No problems found.",
    ):
        assert line in result.stdout


def test_a_gpu_that_torch_cannot_use_is_named(doctor, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4, 580.65'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, report = doctor()
    (problem,) = report["problems"]
    assert (status, problem["severity"], report["gpu"]) == (0, "warning", None)
    assert problem["problem"].startswith("the driver sees NVIDIA L4, 580.65, but torch sees no GPU")


def test_a_named_backend_that_cannot_run_is_an_error(doctor):
    status, report = doctor("--backend", "tensorrt")
    assert (status, report["backend"], report["backends"]) == (1, None, {"tensorrt": "torch sees no CUDA GPU"})


def test_too_little_memory_is_an_error_and_too_little_for_a_build_a_warning(doctor, monkeypatch):
    for free, status, resource in ((2**20, 1, "host memory"), (2**27, 0, "host memory for the first build")):
        monkeypatch.setattr(memory, "available_host_bytes", lambda free=free: free)
        found, report = doctor("--checkpoint", TINY_EDGE)
        assert found == status and report["problems"][0]["problem"].startswith(f"{resource}: about ")


def test_a_damaged_checkpoint_is_a_problem_like_any_other(doctor, tmp_path):
    folder = shutil.copytree(TINY_EDGE, tmp_path / "checkpoint")
    (folder / "vae/config.json").unlink()
    status, report = doctor("--checkpoint", folder)
    assert status == 1 and report["problems"][-1]["problem"].endswith("it has no vae/config.json")


@pytest.mark.parametrize(
    ("common", "own", "words"),
    [
        ('on-limit = "clamp"', "", "policy arm: --on-limit clamp: the server has no limits to check"),
        ("", 'limits = "panda"', "policy arm: --limits panda is for one arm of 7 joint angles"),
        ("", 'limits = "absent.json"', "absent.json"),
        ("conditioning-fps = 30", "", "applies to every policy, and this one's own is"),
        ("", "conditioning-fps = 30", None),
    ],
)
def test_what_a_server_would_refuse_besides_its_engines_is_an_error(doctor, tmp_path, common, own, words):
    tables = f'[policies.droid]\ncheckpoint = "{TINY_EDGE}"\n[policies.arm]\ncheckpoint = "{SO101}"'
    (config := tmp_path / "two.toml").write_text(f"{common}\n{tables}\n{own}")
    status, report = doctor("--config", config)
    errors = [each["problem"] for each in report["problems"] if each["severity"] == "error"]
    assert (status, [words in each for each in errors]) == ((1, [True]) if words else (0, []))


def test_the_flags_for_limits_are_checked_too(doctor):
    assert doctor("--checkpoint", TINY_EDGE, "--limits", "fr3", "--on-limit", "clamp")[0] == 0
    assert doctor("--checkpoint", SO101, "--on-limit", "clamp")[0] == 1
