"""Starts a server on a tiny checkpoint, asks it for actions through the client, and stops it."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from evenstep_client import PolicyClient

DATA = Path(__file__).resolve().parents[1] / "tests/data/conformance"
PICTURE = DATA / "images/scene.png"
PROMPT = "pick up the banana and place it in the bowl"
JOINTS_RAD = [0.0, -0.5, 0.0, -2.2, 0.0, 1.8, 0.0]
ROWS_SHOWN = 8
STOP_SECONDS = 30


@contextmanager
def running_server(checkpoint: Path) -> Iterator[str]:
    """Yields the gRPC address once the server is ready."""
    command = [sys.executable, "-m", "evenstep_service", "serve", "--checkpoint", str(checkpoint)]
    free_ports = {
        "EVENSTEP_HOST": "127.0.0.1",
        "EVENSTEP_GRPC_PORT": "0",
        "EVENSTEP_OPENPI_PORT": "0",
        "EVENSTEP_METRICS_PORT": "0",
    }
    server = subprocess.Popen(command, env=os.environ | free_ports, stderr=subprocess.PIPE, text=True, errors="replace")
    ready: Future[str | None] = Future()
    threading.Thread(target=relay_log, args=(server.stderr, ready), daemon=True).start()
    try:
        if (address := ready.result()) is None:
            sys.exit("The server stopped before it was ready; its log is above.")
        yield address
    finally:
        server.terminate()
        try:
            server.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()


def relay_log(log: IO[str], ready: Future[str | None]) -> None:
    address = None
    for line in log:
        print(f"server: {line}", end="", file=sys.stderr)
        if found := re.search(r"gRPC on (\S+:\d+)", line):
            address = found[1]
        if "INFO ready" in line and not ready.done():
            ready.set_result(address)
    if not ready.done():
        ready.set_result(None)


def show(reply: dict[str, Any]) -> None:
    actions = reply["actions"]
    print(f"\nSent {PICTURE.name} with the prompt {PROMPT!r}.")
    print(f"Got {len(actions)} actions at {reply['rate_hz']:g} Hz in {reply['server_timing']['total_ms']:.0f} ms.")
    print(f"The first {ROWS_SHOWN}, with joint angles in radians:\n")
    print("tick" + "".join(f"{f'joint {number}':>9}" for number in range(1, len(JOINTS_RAD) + 1)) + f"{'gripper':>9}")
    for tick, row in enumerate(actions[:ROWS_SHOWN], 1):
        print(f"{tick:4}" + "".join(f"{value:9.3f}" for value in row))
    print("\nThese weights are untrained, so the actions mean nothing. Never send them to a robot.")


def main() -> None:
    observation = {
        "prompt": PROMPT,
        "observation/image": PICTURE.read_bytes(),
        "observation/joint_position": JOINTS_RAD,
        "observation/gripper_position": 0.0,
    }
    with running_server(DATA / "checkpoints/tiny-edge") as address, PolicyClient(address) as client:
        reply = client.infer(observation, seed=0)
    show(reply)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
