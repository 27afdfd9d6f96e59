"""`make gpu-check` on the CUDA path. tests/service/bench rehearses all its parts on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.py"


def gpu_check(folder, *flags):
    output = folder / "report.json"
    result = subprocess.run([sys.executable, SCRIPT, "--output", output, *flags], capture_output=True, text=True)
    return result, json.loads(output.read_text())


def test_the_null_gpu_is_not_measured(tmp_path):
    result, report = gpu_check(tmp_path)
    assert result.returncode and "Null GPU (SM90) computes nothing" in result.stderr
    assert not result.stdout and not report["passed"]


def test_a_rehearsal_runs_and_prints_no_figure(tmp_path):
    result, report = gpu_check(tmp_path, "--rehearse", "--parts", "torch", "kernels", "tests")
    assert result.returncode == 0, json.dumps(report, indent=1)
    served, kernels, tests = report["parts"].values()
    assert tests["status"] == "skipped"
    assert report["rehearsal"] and served["policy"]["device"].startswith("Null GPU") and served["recompiles"] == 0
    assert kernels["floor"]["timing"] == "cuda_events" and kernels["trials"]
    assert "A REHEARSAL" in result.stdout and re.search(r"\| bf16, 8 clients \| #+\.# ms", result.stdout)
    assert not re.search(r"\d\.\d+ m?s", result.stdout)
