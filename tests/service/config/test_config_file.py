"""`--config`, the variables and `--version`."""

import json
import os
import shlex
import shutil
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from evenstep_policy.errors import SettingsError
from evenstep_service import server
from evenstep_service.cluster.config import read_args
from evenstep_service.commands import app, demo, serve
from evenstep_service.commands.generate.job import Job
from evenstep_service.config.config_file import read_table
from evenstep_service.config.flags import POLICY_KINDS, PolicyFlags
from tests.support.cases import TINY_EDGE
from tests.support.server import environment

SHARED = """
version = 1
checkpoint = "weights/arm"
cache-dir = "engines"
num_steps = 2
guidance = 3
guidance-interval = [960, 1000.5]
prompt_buckets = [64, 256]
resolution = 256
use-state = false
limits = "arm.json"
on-limit = "clamp"
grpc-port = 6000
token = "secret"
max-frames = 9
"""
COMMANDS = typer.main.get_command(app)


class Reached(Exception):
    pass


def stop(*arguments):
    raise Reached(*arguments)


@pytest.fixture
def config(tmp_path):
    (tmp_path / "weights/arm").mkdir(parents=True)
    (path := tmp_path / "evenstep.toml").write_text(SHARED)
    return path


@pytest.fixture
def run(monkeypatch):
    """Runs a command as far as `stop`, and returns what that got: for `serve`, (source, listening, access, serving)."""

    def run(line, **variables):
        monkeypatch.setattr("os.environ", environment(variables))
        try:
            with pytest.raises(Reached) as reached:
                COMMANDS.main(shlex.split(line), standalone_mode=False)
        finally:
            assert {name: value for name, value in os.environ.items() if name.startswith("EVENSTEP_")} == variables
        return reached.value.args

    monkeypatch.setattr(server, "run_server", lambda policies, *rest, **_: stop(policies.sources["default"], *rest))
    monkeypatch.setattr(serve, "configure_logging", lambda options: None)
    return run


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_file_sets_flags_with_its_own_types_and_paths(run, config, encoding, newline):
    config.write_text(SHARED, encoding=encoding, newline=newline)
    source, listening, access, serving, *_ = run(f"serve --config {config}")
    assert source.settings == {
        "num_steps": 2, "guidance": 3.0, "guidance_interval": (960, 1000.5), "resolution": "256", "use_state": False,
    }  # fmt: skip
    assert (source.options.prompt_buckets, listening.grpc_port, access.token) == ((64, 256), 6000, "secret")
    paths = source.checkpoint, source.options.cache_dir, serving.limits
    assert list(map(Path, paths)) == [config.parent / name for name in ("weights/arm", "engines", "arm.json")]


@pytest.mark.parametrize("name", ["nvidia/Cosmos3-Edge-Policy-DROID", "demo"])
def test_names_are_not_taken_for_paths(run, config, name):
    config.write_text(f'checkpoint = "{name}"\nlimits = "fr3"')
    source, _, _, serving, *_ = run(f"serve --config {config}")
    assert serving.limits == "fr3" and str(config.parent) not in source.checkpoint


def test_flags_beat_variables_which_beat_the_file(run, config):
    variables = {"EVENSTEP_CONFIG": str(config), "EVENSTEP_NUM_STEPS": "3", "EVENSTEP_GUIDANCE": "2"}
    settings = run("serve --guidance 1 --use-state", **variables)[0].settings
    assert [settings[name] for name in ("guidance", "use_state", "num_steps", "resolution")] == [1, True, 3, "256"]


def test_nvidias_flags_are_checked_against_the_file(run, config):
    config.write_text('checkpoint = "a/b"\naction-space = "midtrain"')
    with pytest.raises(SettingsError, match="need 10 for --action-space midtrain"):
        run(f"serve --config {config} --action-dim 8")


@pytest.mark.parametrize("command", ["serve", "build", "doctor", "verify", "bench", "capacity"])
def test_one_file_serves_every_command(run, config, monkeypatch, command):
    config.write_text(SHARED + "episodes = 3")
    monkeypatch.setattr(PolicyFlags, "source", stop)
    [policy] = run(f"{command} --config {config}")
    assert (policy.settings["num_steps"], policy.options.cache_dir, policy.typed) == (2, config.parent / "engines", ())


def test_the_file_may_go_with_server(run, config, monkeypatch):
    config.write_text(SHARED + 'guardrail = "none"\nsize = "64x48"\noutput = ["a.png"]')
    monkeypatch.setattr(Job, "ask", lambda job, _, credentials, __: stop(job.options, credentials.token))
    options, token = run(f"generate --config {config} --server 127.0.0.1:1")
    assert (options["width"], options["frames"], token) == (64, 1, "secret") and "num_steps" not in options


@pytest.mark.slow
def test_the_demos_server_gets_the_demos_part_of_the_file(run, config, monkeypatch):
    config.write_text(SHARED + 'replicas = 2\nrecord = "kept"\npictures = false')
    shutil.copytree(TINY_EDGE, config.parent / "weights/arm", dirs_exist_ok=True)  # the demo asks which robot it drives
    monkeypatch.setattr(demo, "local_server", stop)
    source, token, serving = run("demo", EVENSTEP_CONFIG=str(config))
    assert (source.settings["num_steps"], token, serving.on_limit, serving.record) == (2, "secret", "clamp", None)


def test_the_file_stays_out_of_the_environment(run, config, monkeypatch):
    monkeypatch.setattr(PolicyFlags, "source", lambda _: stop([name for name in os.environ if "EVENSTEP" in name]))
    assert run(f"serve --config {config}") == ([],)


def test_a_table_of_keys_gives_the_policy_that_the_same_flags_give(run, config):
    table = tomllib.loads('checkpoint = "weights/arm"\npreset = "fp8"\nguidance-interval = [1, 2]\nuse_state = false')
    source = PolicyFlags.from_keys(read_table(table, config.parent, POLICY_KINDS, POLICY_KINDS)).source()
    flags = f"--checkpoint {config.parent}/weights/arm --preset fp8 --guidance-interval 1 2 --no-use-state"
    assert source == run(f"serve {flags}")[0] and source.options.precision == "fp8"
    with pytest.raises(SettingsError, match="unknown key 'host'"):
        read_table({"host": "::"}, config.parent, POLICY_KINDS, POLICY_KINDS)


def test_ray_replicas_get_the_file(config, monkeypatch):
    monkeypatch.setattr("os.environ", environment())
    config.write_text('checkpoint = "a/b"\nnum-steps = 2\non-limit = "refuse"\nreplicas = 3\nmax-frames = 9')
    options, scaling = read_args({"flags": ["--config", config]})
    source = options.policies.sources["default"]
    assert (source.settings, options.serving.on_limit, scaling.replicas) == ({"num_steps": 2}, "refuse", 3)
    config.write_text('checkpoint = "a/b"\ntoken = "secret"')
    with pytest.raises(SettingsError, match="--config: --token: .*set EVENSTEP_TOKEN on every node"):
        read_args({"flags": ["--config", config]})


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b'tokn = "secret"', "unknown key 'tokn'; the nearest is 'token'"),
        (b"num-step = 2", "the nearest is 'num-steps'"),
        (b'token = ["secret"]', "token: got a list, need text in quotes"),
        (b'token = ""', "token: it is empty"),
        (b"num-steps = true", "num-steps: got a boolean, need a whole number"),
        (b"num_steps = 2.5", "num_steps: got a decimal number, need a whole number"),
        (b'use-state = "no"', "use-state: got text, need true or false"),
        (b'prompt-buckets = [64, "a"]', "prompt-buckets: got text, need a number"),
        (b"num-steps = 2\nnum_steps = 3", "given twice"),
        (b"[serve]\nnum-steps = 2", "'serve' is a table"),
        (b"version = 2", "version: got 2, need 1"),
        (b"token = secret", "is not TOML: .*line 1"),
        ("seed = 1".encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"#" * (2**20 + 1), "is over 1048576 bytes", id="too large"),
    ],
)
def test_a_bad_file_is_refused_by_name(run, config, content, problem):
    config.write_bytes(content)
    with pytest.raises(SettingsError, match=problem) as refusal:
        run(f"serve --checkpoint a/b --config {config}")
    assert str(config) in str(refusal.value) and "secret" not in str(refusal.value).replace(str(config), "")


def test_a_missing_file_is_refused(run, tmp_path):
    with pytest.raises(SettingsError, match="cannot read .*absent.toml"):
        run("serve --checkpoint a/b", EVENSTEP_CONFIG=str(tmp_path / "absent.toml"))


@pytest.mark.parametrize(
    ("name", "meant"), [("TOKN", "TOKEN"), ("TLS_KEY_FILE", "TLS_KEY"), ("num_steps", "NUM_STEPS")]
)
def test_a_misspelt_variable_is_refused_without_its_value(run, name, meant):
    with pytest.raises(SettingsError, match=f"^EVENSTEP_{name}: .* use EVENSTEP_{meant}$") as refusal:
        run("serve --checkpoint a/b", **{f"EVENSTEP_{name}": "secret"})
    assert "secret" not in str(refusal.value)


def test_any_other_variable_gets_a_warning_without_its_value(run, capsys):
    warning = "EVENSTEP_HOME is ignored, because no command reads it; the nearest is EVENSTEP_HOST"
    run("serve --checkpoint a/b", EVENSTEP_HOME="secret")
    assert capsys.readouterr().err == f"warning: {warning}\n"
    run("serve --checkpoint a/b --log-format json", EVENSTEP_HOME="secret")
    assert json.loads(capsys.readouterr().err)["message"] == warning


def test_kubernetes_service_links_are_ignored_in_silence(run, capsys):
    urls = ("PORT", "GRPC_PORT", "METRICS_PORT", "PORT_50051_TCP")
    others = ("SERVICE_HOST", "SERVICE_PORT", "GRPC_SERVICE_PORT_API", "GRPC_PORT_50051_TCP_ADDR", "TEST_CACHE")
    variables = dict.fromkeys(urls, "tcp://192.0.2.1:80") | dict.fromkeys(others, "1") | {"OPENPI_PORT": "8123"}
    listening = run("serve --checkpoint a/b", **{f"EVENSTEP_{name}": value for name, value in variables.items()})[1]
    assert (listening.grpc_port, listening.metrics_port, listening.openpi_port) == (50051, 9464, 8123)
    assert capsys.readouterr().err == ""


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"evenstep {version('evenstep')}\n"


@pytest.mark.parametrize(
    ("text", "backend", "kernels"),
    [
        ("compile = false", "auto", "auto"),
        ("compile = true", "torch", "auto"),
        ('kernels = "cudnn,fused-adds,fused-rope"', "auto", "cudnn"),
        ('kernels = "compiled-encoder"', "auto", "stock"),
    ],
)
def test_a_file_with_withdrawn_settings_still_opens(run, tmp_path, text, backend, kernels):
    (path := tmp_path / "old.toml").write_text(f'version = 1\ncheckpoint = "demo"\n{text}\n')
    options = run(f"serve --config {path}")[0].options
    assert (options.backend, options.kernels) == (backend, kernels)
