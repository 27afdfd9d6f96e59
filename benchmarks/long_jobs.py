"""Peak memory of labelling and transferring a video, and one ten times as long. Linux only.

Run `python -m benchmarks.long_jobs`.
"""

import re
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from evenstep_client import Generation, PolicyClient
from tests.support.cases import TINY_NANO
from tests.support.server import EVENSTEP, QUICK_TORCH, Server, environment
from tests.support.world import SMALL_POLICY, clip

WIDTH, HEIGHT, SHORT, CHUNK, MOST = 512, 288, 33, 17, 1.3
FLAGS = ["--checkpoint", TINY_NANO, *QUICK_TORCH, *SMALL_POLICY, "--world-model", "--guardrail", "none"]
LABEL = f"--inverse-dynamics --domain-name pusht --resolution {WIDTH}x{HEIGHT} --output plan.json"
TRANSFER = f"--control edge --size {WIDTH}x{HEIGHT} --chunk-frames {CHUNK} --output result.mp4"


def peak_mb(pid):
    """0 once the process has ended."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def command(server, video, words):
    """The command's own peak. The figure that `wait` gives would start from this process's."""
    arguments = ["generate", "--server", server.grpc_address, "--video", video, "--num-steps", "1", *words.split()]
    quiet, peak = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, 0
    with subprocess.Popen([*EVENSTEP, *arguments], cwd=video.parent, env=environment(), **quiet) as process:
        while process.returncode is None:
            peak = max(peak, peak_mb(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    assert process.returncode == 0, server.log
    return peak


def under_one_header(server, video):
    with PolicyClient(server.grpc_address) as client:
        size = {"width": WIDTH, "height": HEIGHT, "chunk_frames": CHUNK}
        client.generate("", video=video, controls={"edge": None}, num_steps=1, **size)


def measure(name, job, videos):
    """Prints the peaks, and gives the worst ratio."""
    with Server(*FLAGS) as server:
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak of starting up
        idle = peak_mb(server.process.pid)
        commands, servers = zip(*((job(server, video), peak_mb(server.process.pid)) for video in videos), strict=True)
    peaks = {f"the server, idle at {idle:.0f} MB,": servers} | ({"the command": commands} if commands[0] else {})
    for who, (short, long) in peaks.items():
        print(f"{name}: {who} peaked at {short:.0f} MB and {long:.0f} MB, {long / short:.2f}x", flush=True)
    return max(long / short for short, long in peaks.values())


def main():
    jobs = {
        "labelling": partial(command, words=LABEL),
        "transfer in segments": partial(command, words=TRANSFER),
        "transfer under one header": under_one_header,
    }
    with tempfile.TemporaryDirectory() as folder:
        videos, frames = [Path(folder, f"{name}.mp4") for name in ("short", "long")], clip(SHORT, 0, WIDTH, HEIGHT)
        for path, repeats in zip(videos, (1, 10), strict=True):
            Generation("", 0, 24, 0, "", np.concatenate([frames] * repeats)).save(path)
        print(f"{SHORT} and {10 * SHORT} frames of {WIDTH}x{HEIGHT}; the longer is {10 * frames.nbytes / 1e6:.0f} MB")
        worst = max(measure(name, job, videos) for name, job in jobs.items())
    raise SystemExit(f"{worst:.2f}x is over {MOST}x" if worst > MOST else 0)


if __name__ == "__main__":
    main()
