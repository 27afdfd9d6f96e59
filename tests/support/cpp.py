"""Builds and installs the C++ library, and builds the programs of tests/client/cpp against what was installed.

CI sets EVENSTEP_TEST_REQUIRE_CPP. EVENSTEP_TEST_CPP_BUILD names a folder that keeps the builds between runs.
"""

import fcntl
import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import grpc
import pytest

from evenstep_client.protocol.proto import ACTION_SPACES
from tests.support.cases import ROOT
from tests.support.scenarios import LIMITS, Outcome, placed

PLAIN, THREAD_SANITIZER = "-O0 -D_GLIBCXX_ASSERTIONS", "-O0 -g1 -fsanitize=thread"


def _missing_tools():
    if missing := [tool for tool in ("c++", "make", "cmake", "pkg-config", "protoc") if not shutil.which(tool)]:
        return missing
    return [name for name in ("grpc++", "protobuf") if subprocess.run(["pkg-config", "--exists", name]).returncode]


def built(tmp_path_factory, flags=PLAIN):
    """A folder with `library` (the build), `prefix` (the installation) and `programs`. Parallel workers share it."""
    if missing := _missing_tools():
        stop = pytest.fail if os.environ.get("EVENSTEP_TEST_REQUIRE_CPP") else pytest.skip
        stop(f"no C++ toolchain: lacks {', '.join(missing)}; docs/cpp.md lists the packages")
    base = tmp_path_factory.getbasetemp()
    base = os.environ.get("EVENSTEP_TEST_CPP_BUILD") or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    return _build(base, flags)


@cache
def _build(base, flags):
    plain = flags == PLAIN
    folder = Path(base, "cpp" if plain else "cpp-sanitized")
    folder.mkdir(parents=True, exist_ok=True)
    library, prefix, programs = (folder / name for name in ("library", "prefix", "programs"))
    # As one unit the standard library's headers are read once. The plain build shows that each file stands alone.
    quickest = [] if plain else ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    commands = [
        ["-S", ROOT / "clients/cpp", "-B", library, f"-DCMAKE_CXX_FLAGS={flags}", *quickest],
        ["--build", library, "--target", "all" if plain else "evenstep"],
        ["--install", library, "--prefix", prefix],
        ["-S", ROOT / "tests/client/cpp", "-B", programs, f"-DCMAKE_CXX_FLAGS={flags}", f"-Devenstep_ROOT={prefix}"],
        ["--build", programs, "--target", "all" if plain else "drive"],
    ]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for words in commands:
            subprocess.run(["cmake", *words], check=True)
    return folder


def arguments(**settings):
    """As tests/client/cpp/settings.h reads them."""
    given = {name: value for name, value in settings.items() if value is not None}
    return [f"{name}={' '.join(map(str, v)) if isinstance(v, list | tuple) else v}" for name, v in given.items()]


@contextmanager
def running(command, **options):
    """A program that ends when its stdin does."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def play_in_cpp(folder, scenario, **sizes):
    """The outcomes; the counts of allocations, locks and waits; and the fatal errors."""
    script = " ".join(map(str, _script(scenario, **sizes)))
    done = subprocess.run([folder / "programs/play"], input=script, capture_output=True, text=True)
    if done.returncode == 1:
        raise ValueError(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    *lines, counts = done.stdout.splitlines()
    outcomes, requests = [], {}
    for line in lines:
        (kind, *words), *parts = (part.split() for part in line.split("|"))
        values = [list(map(float, part)) for part in parts]
        if kind == "step":
            outcomes.append(Outcome(set(words), *values))
        else:
            requests[int(words[0])] = values
    for tick, sent in requests.items():
        outcomes[tick].flags.add("ask")
        outcomes[tick].commit, outcomes[tick].previous, outcomes[tick].guide = sent
    return outcomes, counts, done.stderr


def _script(scenario, max_rows=32, max_width=8):
    """Words in the order that play.cc reads them. A list is its length, then its items; -1 is none."""
    options = {"blend_ticks": 4, "replan_ticks": None, "max_age_ticks": 75, "hold_after_ticks": None, "commit": False}
    options |= {"guide": False} | scenario.options
    limits = options.pop("limits", [])
    assert len(options) == 6, options
    yield len(scenario.answers)
    for answer in scenario.answers:
        code, reason = answer.error or ("OK", "-")
        yield from (answer.delay, grpc.StatusCode[code].value[0], reason)
        if not answer.error:
            yield from (ACTION_SPACES[answer.space], answer.rows.shape[1], *_listed(answer.rows.ravel().tolist()))
            yield from (answer.rate_hz, *_columns(answer.columns), int(answer.blank), int(answer.guess))
    yield from (-1 if value is None else int(value) for value in options.values())
    yield from (*_columns(limits), max_rows, max_width, len(scenario.steps))
    for step in scenario.steps:
        yield from (step.seconds, *_listed(step.methods), *_listed(step.pose))


def _listed(items):
    return [len(items), *items]


def _columns(columns):
    yield len(columns)
    for column in placed(columns):
        yield from (column.get("name", "-"), column.get("unit", "-"), column["start"], column["width"])
        for name in LIMITS:
            yield from _listed(column.get(name, []))
