"""`evenstep serve` with the command line of NVIDIA's policy server."""

import shlex

import pytest
import typer

from evenstep_policy.errors import SettingsError
from evenstep_service import server
from evenstep_service.commands import app, serve
from tests.support.server import environment


@pytest.fixture
def parse(monkeypatch):
    """What the server would be started with: (source, listening, access, serving)."""
    started = []

    async def record(policies, *rest, **_):
        started.append((policies.sources["default"], *rest))

    def parse(line, **variables):
        monkeypatch.setattr("os.environ", environment(variables))
        typer.main.get_command(app).main(["serve", *shlex.split(line)], standalone_mode=False)
        return started.pop()

    monkeypatch.setattr(server, "run_server", record)
    monkeypatch.setattr(serve, "configure_logging", lambda options: None)
    return parse


def test_a_whole_launch_command_carries_over(parse):
    source, listening, _, serving, *_ = parse(
        "--checkpoint-path nvidia/Cosmos3-Edge-Policy-DROID --hf-revision main --port 8123 --seed 5"
        " --format-prompt-as-json True --guidance-interval 960 1001 --deterministic-seed --action-dim 8"
        " --sampler unipc --no-guardrails --no-decode-video --no-allow-dcp-checkpoint --resolution None --num-steps 2"
    )
    assert (source.checkpoint, source.revision) == ("nvidia/Cosmos3-Edge-Policy-DROID", "main")
    expected = {"prompt_format": "json", "guidance_interval": (960, 1001), "action_space": "joint_pos", "num_steps": 2}
    assert source.settings == expected
    assert (listening.host, listening.openpi_port, listening.grpc_port) == ("127.0.0.1", 8123, 50051)
    assert (serving.seed, serving.deterministic_seed) == (5, True)


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--format-prompt-as-json False", {"prompt_format": "plain"}),
        ("--no-format-prompt-as-json", {"prompt_format": "plain"}),
        ("--format_prompt_as_json=true --prompt-format json", {"prompt_format": "json"}),
        ("--format-prompt-as-json --num_steps 3", {"prompt_format": "json", "num_steps": 3}),
        ("--format-prompt-as-json None --action-dim None --decode-video False", {}),
        ("--fps 20 --action-normalization auto --raw-action-dim None --dump-dir d", {"conditioning_fps": 20}),
        ("--action_dim 10 --action_space midtrain", {"action_space": "midtrain"}),
        ("--no_use_state --guidance_interval None", {"use_state": False, "guidance_interval": None}),
    ],
)
def test_spellings(parse, line, settings):
    source = parse(f"--checkpoint_path=my_org/my_policy {line}")[0]
    assert (source.checkpoint, source.settings) == ("my_org/my_policy", settings)


def test_checkpoints_are_found_as_nvidias_server_finds_them(parse, tmp_path, capsys):
    assert parse("--checkpoint-path Cosmos3-Nano-Policy-DROID")[0].checkpoint == "nvidia/Cosmos3-Nano-Policy-DROID"
    assert parse(f"--checkpoint-path {tmp_path} --hf-revision main --output-dir out")[0].revision is None
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 2 and "--hf-revision is ignored" in notes[0] and "--output-dir is ignored" in notes[1]


def test_values_and_variables_are_not_taken_for_nvidias_flags(parse):
    _, listening, access, *_ = parse("--checkpoint a/b --token --port_1", EVENSTEP_PORT="tcp://192.0.2.1:80")
    assert (access.token, listening.openpi_port) == ("--port_1", 8000)
    assert parse("--checkpoint a/b --port 1", EVENSTEP_OPENPI_PORT="2")[1].openpi_port == 1
    with pytest.raises(SettingsError, match="need 10 for --action-space midtrain"):
        parse("--checkpoint a/b --action-dim 8", EVENSTEP_ACTION_SPACE="midtrain")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--guardrails True", "--guardrails cannot be honoured"),
        ("--sampler edm", "the only sampler is unipc"),
        ("--allow-dcp-checkpoint", "export_model"),
        ("--experiment-overrides a=1 b=2", "--experiment-overrides cannot be honoured"),
        ("--action-dim 10", "--action-dim: got '10', need 8 for --action-space joint_pos"),
        ("--action-dim 8 --action-space midtrain", "need 10"),
        ("--format-prompt-as-json maybe", "need True or False"),
        ("--http-port 8000", "move that with --openpi-port"),
        ("--http-port 0 --replicas 2", "--http-port cannot go with --replicas"),
        ("--http-sizes 512x256", "add --http-port"),
        ("--port", "--port: need a value"),
        ("--port 1 --openpi-port 2", "--port 1 conflicts with --openpi-port 2"),
        ("--checkpoint-path c/d", "conflicts with --checkpoint a/b"),
        ("--revision x --hf-revision y", "conflicts with --revision x"),
        ("--prompt-format plain --format-prompt-as-json True", "conflicts with --prompt-format plain"),
    ],
)
def test_what_cannot_be_honoured_says_so_in_one_line(parse, line, message):
    with pytest.raises(SettingsError, match=message) as caught:
        parse(f"--checkpoint a/b {line}")
    assert "\n" not in str(caught.value)
