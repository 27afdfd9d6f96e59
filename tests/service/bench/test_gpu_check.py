"""`make gpu-check`, rehearsed on the CPU in an environment that holds only what a bare GPU machine has."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scripts.gpu_check import read_tests, run_within
from scripts.gpu_parts.report import markdown

ROOT = Path(__file__).parents[3]
PRESENT = ("torch", "numpy", "scipy", "safetensors", "transformers", "pytest")
PRESENT += ("grpcio", "protobuf", "prometheus-client", "pillow", "msgpack", "rich")
PRESENT += ("grpcio-health-checking", "grpcio-reflection", "mcap", "websockets")
ABSENT = ("pydantic", "typer", "pytest_timeout", "xdist", "onnx", "evenstep_policy")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    waiting, seen = list(PRESENT), {"typer"}  # only the command line of transformers uses it
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        needs = map(Requirement, found.requires or [])
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    python = folder / "bin/python"
    probe = f"from importlib.util import find_spec; print([name for name in {ABSENT} if find_spec(name)])"
    assert subprocess.check_output([python, "-I", "-c", probe], text=True).strip() == "[]"
    return python


def gpu_check(python, folder, flags=""):
    report = folder / "report.json"
    command = ["make", "gpu-check", f"BIN={folder}/absent", f"PYTHON={python}", f"ARGS=--output {report} {flags}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert report.exists(), result.stderr
    return result, json.loads(report.read_text())


def rows_of(table):
    return {cells[1]: cells[2] for line in table.splitlines() if (cells := re.split(r" ?(?<!\\)\| ?", line))[2:]}


@pytest.mark.system
def test_the_rehearsal_fills_every_row_with_only_what_a_bare_machine_has(bare_python, tmp_path):
    result, report = gpu_check(bare_python, tmp_path, "--rehearse")
    assert result.returncode == 0, json.dumps(report, indent=1)
    parts = report["parts"]
    assert {name for name, part in parts.items() if part["status"] != "passed"} == {"tests"}
    assert parts["tests"]["tests"] > 0 == parts["tests"]["errors"]
    assert (parts["torch"]["cold"], parts["restart"]["cold"]) == (True, False)
    assert [parts[name]["latency"]["forward_passes"] for name in ("torch", "libero")] == [5, 30]
    assert [parts[name]["policy"]["precision"] for name in ("torch", "fp8", "pruned-fp8")] == ["bf16", "fp8", "fp8"]
    assert parts["restart"]["actions"] == parts["torch"]["actions"] != parts["pruned"]["actions"]
    assert parts["kernels"]["by_kernel"] and {each["operation"] for each in parts["kernels"]["trials"]} >= {"attention"}
    assert "A REHEARSAL" in result.stdout and not re.search(r"\d\.\d+( m?s|%)", result.stdout)

    unmasked = rows_of(markdown(report | {"rehearsal": False}))
    bf16, fp8 = (float(unmasked[f"{name}, distance from float32"].rstrip("%")) for name in ("bf16", "FP8"))
    assert 0 < bf16 < fp8 < 20
    in_readme = rows_of((ROOT / "README.md").read_text().partition("\n## Docs\n")[0])
    assert all(re.match(r"\d", unmasked[label]) for label in list(in_readme)[2:])


@pytest.mark.system
def test_without_a_gpu_it_says_so_and_fails(bare_python, tmp_path):
    result, report = gpu_check(bare_python, tmp_path)
    assert result.returncode and "sees no CUDA GPU" in result.stderr
    assert (report["passed"], report["gpu"]) == (False, None)


@pytest.mark.system
def test_parts_that_find_no_time_say_so_in_their_rows(bare_python, tmp_path):
    result, report = gpu_check(bare_python, tmp_path, "--rehearse --seconds 0")
    assert result.returncode and not report["passed"]
    rows = rows_of(result.stdout)
    assert {rows[label] for label in ("Cold start", "FP8, 8 clients", "GPU tests")} == {"not run: no time was left"}


def test_a_part_that_hangs_is_interrupted_so_that_it_can_end_its_server(tmp_path):
    code = "import time\ntry: time.sleep(600)\nfinally: print('ended its server')"
    assert run_within([sys.executable, "-c", code], tmp_path / "log", 3) == "timed out"
    assert "ended its server" in (tmp_path / "log").read_text().splitlines()


def test_a_failure_stands_in_its_rows_beside_what_was_measured_before_it():
    parts = {
        "torch": {"status": "failed", "reason": "a | b", "startup": {"total_s": 12.34}, "actions": [[3, 4.5]]},
        "fp8": {"status": "timed out", "reason": "after 9 s"},
        "float32": {"status": "passed", "actions": [[3, 4]]},
    }
    rows = rows_of(markdown({"gpu": "G", "torch": "2", "precision": "bf16", "rehearsal": False, "parts": parts}))
    assert (rows["Cold start"], rows["bf16, 4 clients"]) == (r"12.3 s; failed: a \| b", r"failed: a \| b")
    assert rows["bf16, distance from float32"].startswith("10.00%")
    assert rows["FP8, 1 client"] == "timed out: after 9 s" and "Warm start" not in rows


@pytest.mark.slow
def test_what_a_test_measures_reaches_the_report(tmp_path):
    test, junit = tmp_path / "test_timed.py", tmp_path / "junit.xml"
    test.write_text("def test_it(record_testsuite_property):\n    record_testsuite_property('error', '0.25')\n")
    subprocess.run([sys.executable, "-m", "pytest", f"--junitxml={junit}", test], cwd=tmp_path, check=True)
    assert read_tests(junit) == {"tests": 1, "failures": 0, "errors": 0, "skipped": 0, "error": 0.25}


@pytest.mark.slow
def test_missing_packages_are_named_before_any_time_is_spent(tmp_path):
    command = [sys.executable, "-S", ROOT / "scripts/gpu_check.py", "--output", tmp_path / "report.json"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("pip install grpcio-health-checking grpcio-reflection mcap websockets\n")
