"""A program written against a release's commands, variables, client, proto or module names keeps working."""

import inspect
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import evenstep_client
from evenstep_service.commands import app
from tests.compatibility.released import FIRST, RELEASES, each_release, evenstep, stored
from tests.compatibility.withdrawn import WITHDRAWN
from tests.support.cases import ROOT

SURFACES = {release.name: stored(release, "surface.json") for release in RELEASES}
# The first release's list was taken from the help, which also mentions other commands' flags.
ONLY_MENTIONED = {command: {"--no", "--save"} for command in SURFACES[FIRST.name]["flags"]}
ONLY_MENTIONED |= {"bench": {"--no"}, "replay": {"--save", "--record"}}
# Rewritten before parsing. test_server.py starts its server with them.
NVIDIA_FLAGS = {"--checkpoint-path", "--hf-revision", "--port"}
WORLD_FLAGS = {"--geometries", "--max-frames", "--max-pixels", "--guardrail"}

ALERTS = (
    "NoReadyReplica ReplicaDown SlowReplies DeadlineMisses QueueFull ServerErrors ActionLimitViolations Recompiled "
    "EngineRebuilt BackendFallback ParityFailed SwapFailed RecordsDropped"
)


def offered(kind):
    """(commit, name) for each of the flags' commands, the client's names or the metrics."""
    return [(commit, name) for commit, surface in SURFACES.items() for name in surface[kind] if name not in WITHDRAWN]


def released_flags(commit, command):
    mentioned = ONLY_MENTIONED[command] if commit == FIRST.name else set()
    return set(SURFACES[commit]["flags"][command]) - mentioned - NVIDIA_FLAGS - WITHDRAWN - {"--help"}


def options_of(command):
    found = typer.main.get_command(app)
    for word in command.split():
        found = found.commands[word]
    return {flag: option for option in found.params for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize(("commit", "command"), offered("flags"))
def test_a_command_keeps_its_flags(commit, command):
    assert released_flags(commit, command) - options_of(command).keys() == set()
    assert evenstep(*command.split(), "--help").exit_code == 0


@pytest.mark.parametrize(("commit", "command"), offered("flags"))
def test_a_command_keeps_its_variables(commit, command):
    flags, options = released_flags(commit, command), options_of(command)
    # Every flag of `serve` read a variable. In the other commands, those that choose the policy did.
    if command != "serve":
        flags &= released_flags(commit, "verify") | WORLD_FLAGS
    assert flags or command == "export"
    for flag in flags:
        variable = "EVENSTEP_" + flag.removeprefix("--no-").removeprefix("--").replace("-", "_").upper()
        read = options[flag].envvar or []
        assert variable in ([read] if isinstance(read, str) else read), flag


def test_the_changelog_says_how_to_upgrade_from_whatever_was_withdrawn():
    steps = "".join(re.findall(r"^### Upgrading$(.*?)(?=^##|\Z)", (ROOT / "CHANGELOG.md").read_text(), re.M | re.S))
    assert [name for name in WITHDRAWN if not re.search(rf"`{re.escape(name)}(?![\w-])", steps)] == []


def test_a_withdrawn_flag_is_gone_from_every_command():
    assert WITHDRAWN & {flag for _, command in offered("flags") for flag in options_of(command)} == set()


def test_every_package_has_the_version_that_the_changelog_begins_with():
    version = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    paths = [f"{folder}/pyproject.toml" for folder in (".", "clients", "clients/lerobot_policy_evenstep")]
    for path in [*paths, "clients/cpp/CMakeLists.txt", "clients/ros2/package.xml", "clients/ros2/setup.py"]:
        assert (
            re.search(r'(?:version ?= ?"|<version>|evenstep VERSION )(\d+\.\d+\.\d+)', (ROOT / path).read_text())[1]
            == version
        ), path


@pytest.mark.parametrize(("commit", "name"), offered("client"))
def test_the_client_keeps_its_signatures(commit, name):
    released = SURFACES[commit]["client"][name]
    assert name.partition(".")[0] in evenstep_client.__all__
    member = attrgetter(name)(evenstep_client)
    if inspect.isclass(member):
        return  # its __init__ has an entry of its own
    parameters = list(inspect.signature(member).parameters.values())[1:]
    assert [each.name for each in parameters if each.name in released] == released
    added = [each for each in parameters if each.name not in released]
    optional = [each for each in added if each.default is not each.empty or each.kind == each.VAR_KEYWORD]
    assert added == optional, "a new parameter needs a default"
    positional = [each.name in released for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert positional == sorted(positional, reverse=True), "a new parameter must not shift the released ones"


@pytest.mark.slow
@each_release
def test_the_proto_has_no_breaking_change(release):
    command = [Path(sys.executable).with_name("buf"), "breaking", "--against", release / "api.binpb"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("evenstep_service.commands", "main"),
        ("evenstep_service.cluster.config", "build"),
        ("evenstep_service.cluster.proxy", "add_services"),
    ],
)
def test_names_in_entry_points_and_ray_configs_stay(module, function):
    # Read, not imported: Ray takes seconds to import.
    assert re.search(rf"^(def |from \S+ import .*\b){function}\b", Path(find_spec(module).origin).read_text(), re.M)


def test_the_command_keeps_its_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["evenstep"] == "evenstep_service.commands:main"
    extras = {"bench", "cluster", "datasets", "guardrail", "sampler", "tensorrt", "tensorrt-rtx"}
    assert extras <= project["optional-dependencies"].keys()


def test_modules_scripts_and_make_targets_stay():
    stubs = [f"{name}_pb2{kind}" for name in ("policy", "recording", "world_model") for kind in ("", "_grpc")]
    modules = ["evenstep_service.__main__", "evenstep_sim.training.__main__"]
    modules += [f"evenstep_client.v1.{name}" for name in stubs]
    assert [name for name in modules if find_spec(name) is None] == []
    paths = [f"benchmarks/{name}.py" for name in ("capacity", "generation", "serving", "soak")]
    paths += [f"scripts/{name}.py" for name in ("build_full_size", "evaluate_demo", "gpu_check", "precision_error")]
    paths += [".ci/install", ".ci/run", "deploy/Dockerfile", "deploy/ray/serve.yaml", "deploy/prometheus/alerts.yml"]
    assert [path for path in paths if not (ROOT / path).is_file()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert {"help", "setup", "demo", "test", "soak", "gpu-check", "lint", "stubs"} <= set(targets)
    assert {f"test-{kind}" for kind in ("fast", "system", "integrations", "null-gpu", "floors")} <= set(targets)


def test_the_simulator_keeps_its_gymnasium_id():
    import gymnasium

    with gymnasium.make("evenstep_sim.env:evenstep/Reach-v0") as env:
        assert env.spec.id == "evenstep/Reach-v0"


def test_alerts_keep_their_names_and_runbook_anchors():
    released = {f"Evenstep{name}" for name in ALERTS.split()}
    assert released <= set(re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text()))
    assert released <= set(re.findall(r"^#+ (\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.M))
