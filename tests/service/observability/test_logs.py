import json
import re
import socket
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest

from evenstep_client import PolicyClient
from tests.support.cases import TINY_EDGE
from tests.support.server import QUICK_TORCH, Server, run_evenstep

pytestmark = pytest.mark.slow

SMALL_IMAGES = ["--resolution", "128x96", "--image-height", 96, "--image-width", 128]
OBSERVATION = {
    "prompt": "lift the cup",
    "observation/image": np.zeros((96, 128, 3), np.uint8),
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": 0.0,
}
NOISY = r"""
import logging, sys, threading, warnings
from evenstep_service.observability.logs import LogOptions, configure_logging

configure_logging(LogOptions("json", "warning"))
log = logging.getLogger("evenstep_service.example")
log.info("below the level")
log.warning("two\nlines \udcff", extra={"facts": {"level": "forged", "robot": "left"}})
warnings.warn("from a library")
print("printed", "directly", file=sys.stderr)
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("uncaught")
"""


def entries(log):
    return [json.loads(line) for line in log.splitlines()]


def test_a_request_is_found_by_the_id_in_its_reply():
    flags = "--checkpoint", TINY_EDGE, *QUICK_TORCH, *SMALL_IMAGES, "--log-format", "json"
    variables = {"EVENSTEP_LOG_LEVEL": "DEBUG", "EVENSTEP_TOKEN": "a-secret"}
    with Server(*flags, env=variables, wait_ready=False) as server:
        server.wait_for_log('"message": "ready"')
        with PolicyClient(server.grpc_address, token="a-secret", timeout=60) as client:
            reply = client.infer(OBSERVATION, seed=7)
            with pytest.raises(Exception, match="num_steps"):
                client.infer(OBSERVATION, num_steps=100_000)
    logged = entries(server.log)
    (answered,) = (entry for entry in logged if entry.get("request_id") == reply["request_id"])
    assert (answered["level"], answered["reason"], answered["seed"]) == ("debug", "OK", 7)
    assert answered["timings_s"]["total"] > answered["timings_s"]["denoise"] > 0
    assert [entry["reason"] for entry in logged if "reason" in entry] == ["OK", "INVALID_INPUT"]
    assert any(re.search(r": \d+ of \d+$", entry["message"]) for entry in logged)
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in logged)
    assert "a-secret" not in server.log


def test_warnings_prints_and_tracebacks_are_json_too():
    done = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True)
    own, warned, printed, in_thread, uncaught = entries(done.stderr)
    assert (own["message"], own["level"], own["robot"]) == ("two\nlines \udcff", "warning", "left")
    assert "from a library" in warned["message"] and printed["message"] == "printed directly"
    assert "ZeroDivisionError" in in_thread["traceback"] and "KeyError" in uncaught["traceback"]
    assert done.returncode == 1


def test_the_demo_warning_and_a_failed_start_are_json():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_evenstep("serve", "--checkpoint", "demo", "--log-format", "json", "--metrics-port", port)
    logged = entries(done.stderr)
    assert logged[0]["level"] == "warning" and "toy" in logged[0]["message"]
    assert (done.returncode, logged[-1]["level"]) == (1, "error")


@pytest.mark.parametrize("flag", ["--log-format", "--log-level"])
def test_an_unknown_choice_is_refused(flag):
    done = run_evenstep("serve", "--checkpoint", "demo", flag, "loud")
    assert done.returncode == 1 and done.stderr.startswith(f"error: {flag}: got 'loud', need one of")
