"""The `evenstep` command without a running server."""

import json
import shutil
import signal

import numpy as np
import pytest

from evenstep_policy.errors import InvalidInput
from evenstep_service.storage.observations import read_observation
from tests.support.cases import TINY_EDGE, TOLERANCE, case, relative_error
from tests.support.server import QUICK_TORCH, Server, run_evenstep


def error_line(done):
    """The one line of a failed command that is not routine logging."""
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    lines = [line for line in done.stderr.splitlines() if " INFO " not in line]
    assert len(lines) == 1 and lines[0].startswith("error: "), done.stderr
    return lines[0]


def write_observation(folder, example, encoding="utf-8", newline="\n", image="images/scene.png"):
    (folder / "images").mkdir()
    shutil.copy(example.images / "scene.png", folder / "images")
    content = example.stored_observation | {"observation/image": image, "seed": example.seed}
    path = folder / "observation.json"
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding, newline=newline)
    return path


@pytest.mark.slow
def test_infer_runs_a_checkpoint_without_a_server(tmp_path):
    example = case("edge-small-eef-history")
    flags = ["--checkpoint", example.checkpoint, "--backend", "torch", "--cache-dir", tmp_path / "cache"]
    done = run_evenstep(
        "infer", *flags, *example.flags, "--observation", write_observation(tmp_path, example), "--json"
    )
    assert done.returncode == 0, done.stderr
    reply = json.loads(done.stdout)
    assert relative_error(reply["actions"], example.expected["actions"]) <= TOLERANCE
    assert (reply["action_space"], reply["seed"]) == ("midtrain", example.seed)


@pytest.mark.slow
def test_a_broken_checkpoint_gets_one_line(tmp_path):
    checkpoint = shutil.copytree(TINY_EDGE, tmp_path / "broken", copy_function=shutil.copyfile)
    shard = min(checkpoint.glob("transformer/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1000])
    done = run_evenstep("serve", "--checkpoint", checkpoint, "--cache-dir", tmp_path / "cache")
    assert shard.name in error_line(done)
    assert "INFO ready" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["serve"], {}, "--checkpoint"),
        (["build", "--checkpoint", TINY_EDGE], {"EVENSTEP_BACKEND": "tpu"}, "got 'tpu', need one of auto"),
        (["build", "--checkpoint", TINY_EDGE, "--prompt-buckets", "1.5"], {}, "--prompt-buckets: got '1.5'"),
        (["infer", "--checkpoint", TINY_EDGE, "--image", TINY_EDGE / "absent.png"], {}, "absent.png"),
        (["infer", "--checkpoint", TINY_EDGE], {}, "prompt: missing"),
    ],
)
def test_a_mistake_gets_one_line(arguments, variables, words):
    assert words in error_line(run_evenstep(*arguments, env=variables))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_server_that_is_still_loading_stops_cleanly(number):
    with Server("--checkpoint", TINY_EDGE, *QUICK_TORCH, wait_ready=False) as server:
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_observation_file_from_windows_reads_the_same(tmp_path, encoding):
    example = case("edge-small-unicode")
    values = read_observation(write_observation(tmp_path, example, encoding, "\r\n", "images\\scene.png"))
    assert values["prompt"] == example.observation["prompt"]
    np.testing.assert_array_equal(values["observation/image"], example.observation["observation/image"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "need a JSON object"),
        (b"[]", "got a JSON list"),
        ('{"prompt": "Spülbecken"}'.encode("cp1252"), "UTF-8"),
        (b'{"prompt": "open", "prompt": "close"}', "'prompt' 2 times"),
        (b'{"version": 2}', "got version 2"),
        (b'{"observation/image": "observation.json"}', "observation/image"),
    ],
)
def test_an_unclear_observation_file_is_refused(tmp_path, content, words):
    path = tmp_path / "observation.json"
    path.write_bytes(content)
    with pytest.raises(InvalidInput, match=words):
        read_observation(path)
