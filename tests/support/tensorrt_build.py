"""Runs `evenstep build` for TensorRT."""

from pathlib import Path

from tests.support.server import run_evenstep


def build(checkpoint, cache, *flags):
    """{graph: its folder}"""
    done = run_evenstep("build", "--checkpoint", checkpoint, "--backend", "tensorrt", "--cache-dir", cache, *flags)
    assert done.returncode == 0, done.stderr
    return {line.split()[0]: Path(line.split("MiB")[1].strip()) for line in done.stdout.splitlines()}
