"""The installed C++ runner: the shared scenarios, a real server that is slow or restarts, and ThreadSanitizer."""

import re
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support.cases import ROOT, case
from tests.support.cpp import THREAD_SANITIZER, arguments, built, play_in_cpp, running
from tests.support.recorder import recording
from tests.support.scenarios import assert_same, play_in_python, random_scenario, stored_scenarios
from tests.support.server import QUICK_TORCH, Server, environment

pytestmark = pytest.mark.system

SMALL, SCENARIOS = case("edge-small"), stored_scenarios()
FLAGS = ["--checkpoint", SMALL.checkpoint, *SMALL.flags, *QUICK_TORCH]
CAMERAS = ["wrist_image_left", "exterior_image_1_left", "exterior_image_2_left"]
ROBOT = {"prompt": "wave", "cameras": CAMERAS, "state": [0, -0.5, 0, -2.2, 0, 1.8, 0, 0]}
NOTHING_FORBIDDEN = "forbidden 0 0 0"  # allocations, locks and waits
RACE_FOUND = 66  # ThreadSanitizer's exit code


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return built(tmp_path_factory)


@pytest.fixture(scope="module")
def plain(folder):
    return [folder / "programs/drive"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    suppressions = ROOT / "tests/client/cpp/uninstrumented.supp"
    program = built(tmp_path_factory, THREAD_SANITIZER) / "programs/drive"
    return ["env", f"TSAN_OPTIONS=suppressions='{suppressions}'", program]


@pytest.fixture(scope="module")
def server(folder):
    with Server(*FLAGS) as server:
        yield server


def drive(program, code=0, **settings):
    """The lines of stdout and stderr."""
    with running([*program, *arguments(**ROBOT | settings)], stderr=subprocess.STDOUT, env=environment()) as process:
        lines = process.stdout.read().splitlines()
        assert process.wait() == code, "\n".join(lines[-150:])
    return lines


def states(lines):
    return [word for line in lines if (word := line.partition(" ")[0]) in ("none", "hold", "new", "row", "fatal")]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_it_does_as_scripted_and_never_allocates(folder, scenario):
    outcomes, counts, _ = play_in_cpp(folder, scenario)
    assert_same(outcomes, scenario.expected, scenario.name)
    assert counts == NOTHING_FORBIDDEN


def test_it_does_as_python_does_in_random_lives(folder):
    seen = set()
    for scenario in map(random_scenario, range(30)):
        outcomes, counts, _ = play_in_cpp(folder, scenario)
        assert_same(outcomes, play_in_python(scenario), scenario.name)
        assert counts == NOTHING_FORBIDDEN
        seen = seen.union(*(each.flags for each in outcomes))
    assert seen == {"ask", "new", "hold", "error", "fatal", "needs_resume", "stopped", "warned"}


@pytest.mark.parametrize(
    ("sizes", "pose", "message"),
    [
        ({"max_rows": 7}, [], "INVALID_REPLY: actions: got 8 rows of 1 values, but max_rows is 7"),
        ({"max_width": 1}, [0, 0], "INVALID_INPUT: pose: got 2 values, but max_width is 1"),
        ({}, [0, 0], "INVALID_INPUT: pose: got 2 values, need a row's 1 or none"),
    ],
)
def test_what_does_not_fit_is_fatal(folder, sizes, pose, message):
    scenario = replace(SCENARIOS[0], steps=[replace(step, pose=pose) for step in SCENARIOS[0].steps[:3]])
    outcomes, counts, errors = play_in_cpp(folder, scenario, **sizes)
    assert message in errors and counts == NOTHING_FORBIDDEN and not any(each.action for each in outcomes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blend_ticks": 33}, "blend_ticks: got 33, need at least 0 and at most 32"),
        ({"commit": True, "guide": True}, "guide: got it and commit"),
        ({"max_age_ticks": 0}, "max_age_ticks: got 0, need at least 1"),
        ({"limits": [{"max_velocity": [0]}]}, "limits: got 0 for max_velocity, need numbers above 0"),
        ({"limits": [{"lowest": [0], "highest": [1, 1]}]}, "limits: got 1 numbers for lowest, need 2"),
    ],
)
def test_a_bad_option_is_named(folder, options, message):
    with pytest.raises(ValueError, match=message):
        play_in_cpp(folder, replace(SCENARIOS[0], options=options))


def test_the_documented_code_compiles(folder):
    blocks = re.findall(r"^```cpp\n(.*?)^```", (ROOT / "docs/cpp.md").read_text(), re.M | re.S)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Wall", "-Werror", f"-I{folder}/prefix/include", "-xc++", "-"]
    assert len(blocks) == 2
    subprocess.run(
        [*command, "-include", ROOT / "tests/client/cpp/yours.h"], input="".join(blocks), text=True, check=True
    )


def test_no_tick_is_idle_at_600_ms_of_delay_and_none_allocates(plain, server):
    """That is 9 ticks at 15 Hz."""
    lines = drive(plain, addresses=server.grpc_address, delay_ticks=9, period_ms=1000 / 15, chunks=4, commit=True)
    first = states(lines).index("new")
    assert first >= 9 and set(states(lines)[first:]) == {"new", "row"} and lines[-1] == NOTHING_FORBIDDEN


def test_a_delay_above_half_a_chunk_does_leave_idle_ticks(plain):
    assert "hold" in states(drive(plain, delay_ticks=20, chunks=2))


def test_the_count_sees_an_allocation_a_lock_and_a_wait(plain):
    assert all(int(count) > 0 for count in drive(plain, fault="careless", chunks=1)[-1].split()[1:])


def test_what_observe_throws_is_fatal(plain):
    assert drive(plain, fault="camera")[-2] == "fatal EXCEPTION 0"


def test_a_silent_server_delays_neither_a_step_nor_the_end(plain):
    with recording() as silent:
        silent.reading.clear()
        with running([*plain, *arguments(**ROBOT, addresses=silent.address, max_age_ticks=200)]) as process:
            read_until(process, "none TOO_OLD")
            assert process.communicate()[0].endswith(NOTHING_FORBIDDEN + "\n") and process.returncode == 0
        assert not silent.requests  # it would have answered after a minute


def test_its_threads_are_clean_under_thread_sanitizer(sanitized):
    """Here gRPC makes no call, so nothing is suppressed."""
    lines = drive(sanitized[-1:], meddle=True, commit=True, chunks=500, period_ms=0.05)
    assert 1 <= lines.count("evenstep: the server warns: late") <= 5  # again only after a straggling "early"


def test_thread_sanitizer_finds_a_planted_race_despite_the_suppressions(sanitized, server):
    lines = drive(sanitized, RACE_FOUND, addresses=server.grpc_address, fault="race", chunks=3)
    reports = [line for line in lines if line.startswith("SUMMARY: ThreadSanitizer")]
    assert reports and all("data race" in line and "drive.cc" in line for line in reports), reports


def test_cancelled_calls_are_clean_under_thread_sanitizer(sanitized):
    with recording() as quick:
        assert states(drive(sanitized, addresses=quick.address, meddle=True, chunks=20)).count("new") == 20


def read_until(process, start):
    """The lines up to the first that starts so."""
    lines, deadline = [], time.monotonic() + 240
    while not lines or not lines[-1].startswith(start):
        lines.append(process.stdout.readline())
        assert lines[-1] and not lines[-1].startswith("fatal") and time.monotonic() < deadline, lines[-5:]
    return lines


def test_it_holds_through_a_restart_and_goes_on_under_thread_sanitizer(sanitized, server):
    """Last, since it kills the module's server."""
    settings = arguments(**ROBOT, addresses=server.grpc_address, timeout=120, period_ms=20)
    with ExitStack() as stack:
        process = stack.enter_context(running([*sanitized, *settings]))
        lines = read_until(process, "new")
        server.process.kill()
        lines += read_until(process, "hold UNAVAILABLE")
        port = server.grpc_address.rpartition(":")[2]
        stack.enter_context(Server(*FLAGS, "--grpc-port", port, wait_ready=False))
        *outage, back = read_until(process, "new")
        assert {line.split()[2] for line in outage} <= {lines[-1].split()[2]} and back.split()[1] == "-"
        read_until(process, "new")
        process.communicate()
        assert process.returncode == 0
