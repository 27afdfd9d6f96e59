"""`--policy`, `--default-policy` and the `[policies.NAME]` tables."""

import shlex
from contextlib import closing

import pytest
import typer

from evenstep_policy.errors import SettingsError
from evenstep_service.cluster.config import read_args
from evenstep_service.config.command import Command
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.service import InferenceService
from tests.support.server import environment

FILE = """
num-steps = 2
on-limit = "clamp"

[policies.left]
checkpoint = "weights/left/1"
guidance = 3
limits = "arm.json"

[policies."v1.2"]
checkpoint = "lab/arm"
num_steps = 8
on-limit = "refuse"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def command(policy: PolicyFlags, serving: ServingOptions):
        return policy

    def read(line="", text=FILE, **variables):
        monkeypatch.setattr("os.environ", environment(variables))
        (path := tmp_path / "evenstep.toml").write_text(text)
        app = typer.Typer(add_completion=False)
        app.command(cls=Command)(with_flags()(command))
        return app(["--config", str(path), *shlex.split(line)], standalone_mode=False)

    return read


def checkpoints(policies):
    return {name: source.checkpoint for name, source in policies.sources.items()}


def test_a_table_beats_the_top_of_the_file_and_flags_and_variables_beat_both(read, tmp_path):
    left, other = read().policies().sources.values()
    assert (left.checkpoint, left.limits) == (str(tmp_path / "weights/left/1"), str(tmp_path / "arm.json"))
    assert repr(dict(sorted(left.settings.items()))) == "{'guidance': 3.0, 'num_steps': 2}"
    assert (left.on_limit, other.on_limit, other.limits, other.settings) == ("clamp", "refuse", None, {"num_steps": 8})
    for policy in (read("--num-steps 5"), read(EVENSTEP_NUM_STEPS="5")):
        assert [each.settings["num_steps"] for each in policy.policies().sources.values()] == [5, 5]


@pytest.mark.parametrize(
    ("line", "names", "default"),
    [
        ("", ["left", "v1.2"], None),
        ("--default-policy v1.2", ["left", "v1.2"], "v1.2"),
        ("--checkpoint x --policy new=y", ["default", "left", "v1.2", "new"], "default"),
        ("--policy v1.2 --default-policy left", ["v1.2"], None),
    ],
)
def test_which_are_served_and_which_is_the_default(read, line, names, default):
    policies = read(line).policies()
    assert (list(policies.sources), policies.default) == (names, default)


def test_a_flag_gives_a_table_another_checkpoint_and_a_revision_stays_with_its_own(read):
    policies = read("--policy v1.2=~/lr=0.1 --checkpoint a/b --revision old").policies()
    other = policies.sources["v1.2"]
    assert (other.checkpoint, other.settings, other.revision) == ("~/lr=0.1", {"num_steps": 8}, None)
    assert (policies.sources["default"].revision, policies.common.revision) == ("old", None)
    assert checkpoints(read(text="", EVENSTEP_POLICY="a=x b=y").policies()) == {"a": "x", "b": "y"}


def test_a_table_that_was_left_out_at_the_start_still_holds_for_a_later_load(read, tmp_path):
    with closing(InferenceService(Metrics())) as service:
        loader = Loader(service, read("--policy v1.2").policies())
        left, new = (loader.source_for(name, "pushed") for name in ("left", "new"))
    assert (left.checkpoint, left.limits, left.settings["guidance"]) == ("pushed", str(tmp_path / "arm.json"), 3)
    assert (new.limits, new.settings) == (None, {"num_steps": 2})


def test_a_command_that_runs_one_policy_never_guesses(read):
    assert read("--policy v1.2").source().checkpoint == read("--default-policy v1.2").source().checkpoint == "lab/arm"
    assert read("--checkpoint x --default-policy left").source().checkpoint == "x"
    for line in ("", "--policy left --checkpoint x"):
        with pytest.raises(SettingsError, match="runs one policy; pass --policy with one of .*left, v1.2"):
            read(line).source()


def test_a_server_is_asked_only_for_a_bare_name(read):
    assert read("--policy far").name_on_server() == "far"
    assert read("--default-policy left", EVENSTEP_POLICY="a=x").name_on_server() is None
    with pytest.raises(SettingsError, match="no checkpoint"):
        read("--policy a=x").name_on_server()


@pytest.mark.parametrize(
    ("line", "text", "problem"),
    [
        *(
            (f"--policy '{name}=x'", "", "need a name of 1 to 64")
            for name in ("", "..", "a/b", "a b", "é", "a\n", "a" * 65)
        ),
        ("--policy a=x --policy a=y", "", "each name once"),
        ("--policy default=x --checkpoint y", "", "each name once"),
        ("--policy a=", "", "need NAME=CHECKPOINT"),
        ("--policy a", "", "policy a has no checkpoint"),
        ("--default-policy right", FILE, "got 'right', need one of left, v1.2"),
        ("", 'checkpoint = "x"\n[policies.a]\nnum-steps = 2', "policy a has no checkpoint"),
        ("", '[policies."my arm"]', "got 'my arm', need a name"),
        ("", '[policies.v1.2]\ncheckpoint = "x"', "a name with a dot needs quotes"),
        ("", '[policy.a]\ncheckpoint = "x"', r"the only headings are \[policies.NAME\]"),
        ("", '[policies]\na = "x"', r"need a heading \[policies.NAME\]"),
        ("", 'policy = "a"', "unknown key 'policy'"),
        ("", FILE + "record = 'kept'", r"\[policies.v1.2\]: record is not one policy's; move it above"),
        ("", FILE + "guidanc = 1", r"\[policies.v1.2\]: unknown key 'guidanc'; the nearest is 'guidance'"),
        ("", FILE + "preset = 'quick'", "policy v1.2: --preset: got 'quick'"),
    ],
)
def test_what_names_no_clear_set_of_policies_is_refused(read, line, text, problem):
    with pytest.raises(SettingsError, match=problem):
        read(line, text).policies()


def test_ray_replicas_get_every_policy(monkeypatch):
    monkeypatch.setattr("os.environ", environment())
    options, _ = read_args({"flags": "--policy a=x --policy b=y --default-policy b"})
    policies = options.with_robot_inline().policies
    assert (checkpoints(policies), policies.default) == ({"a": "x", "b": "y"}, "b")
