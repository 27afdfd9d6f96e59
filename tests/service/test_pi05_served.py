"""π0.5 through a real server's ports, and through the other commands."""

import json
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.costs import measure_costs, write_costs
from evenstep_engines.observer import Observer
from evenstep_service.evaluation.episodes.scoring import seed_for
from tests.support.cases import TOLERANCE, relative_error
from tests.support.commands import json_of, run_here
from tests.support.datasets import Episode, write_dataset
from tests.support.pi05 import CASES, LIBERO, SO101, load
from tests.support.robot_cases import ROBOTS
from tests.support.server import Server

QUICK = ["--backend", "torch", "--max-rows", 1]


@pytest.mark.slow
def test_the_usual_cases_through_grpc_and_openpi_beside_cosmos3_and_their_recording_replays(tmp_path):
    names = ("so101-usual", "so101-3-steps", "libero-usual", "libero-three-cameras-1-step")
    cases, common = [CASES[name] for name in names], [*QUICK, "--cache-dir", tmp_path]
    usual, libero = cases[0], cases[2]
    folders = [f"--policy={path.name}={path}" for path in (SO101, LIBERO, ROBOTS / "checkpoints/tiny-lerobot-so101")]
    with Server(*folders, *common, "--record", tmp_path / "recorded") as server:
        with PolicyClient(server.grpc_address, policy=SO101.name) as client:
            with pytest.raises(PolicyError, match="need at most 200"):
                client.infer(usual.request | {"prompt": "lift it and " * 100})
            info = client.info()
        replies = []
        for case in cases:
            with PolicyClient(server.grpc_address, policy=case.folder) as client:
                replies.append(client.infer(case.request, seed=case.seed, num_steps=case.sampling.num_steps))
                assert (client.info()["robot"]["state_width"] or 6) == len(case.request["observation.state"])
        for case in (usual, libero):  # with the model's own name for a camera that `rename_map` renames
            request = {key.replace("agentview", "image"): value for key, value in case.request.items()}
            socket = WebsocketClientPolicy(f"ws://{server.openpi_address}/policies/{case.folder}")
            replies.append(socket.infer(request | {"seed": case.seed}))
        with PolicyClient(server.grpc_address, policy="tiny-lerobot-so101") as client:
            assert client.info()["family"] == "edge" and np.isfinite(client.infer(usual.request)["actions"]).all()
        assert server.metrics().total("evenstep_recompiles_total") == 0
    for case, reply in zip([*cases, usual, libero], replies, strict=True):
        assert relative_error(reply["actions"], case.expected["actions"]) <= TOLERANCE
    assert replies[0]["prompt_tokens"] == len(usual.expected["token_ids"])
    assert "--conditioning-fps" in replies[0]["warnings"] and "--conditioning-fps" in server.log
    assert (info["family"], info["limits"]["max_prompt_tokens"]) == ("pi05", 200)
    replayed = json_of("replay", *tmp_path.glob("recorded/*.mcap"), *folders, *common)
    assert [each["passed"] for each in replayed["requests"]] == [True] * 7


def test_the_other_commands_take_it(tmp_path):
    flags = ["--checkpoint", SO101, *QUICK, "--cache-dir", tmp_path]
    with closing(load(SO101, tmp_path, max_rows=1)) as loaded:
        write_costs(tmp_path / "costs.json", measure_costs(loaded.graphs, loaded.identities, 1, Observer()))
    found = json_of("doctor", *flags)["checkpoint"]
    assert (found["family"], found["policy_id"]) == ("pi05", loaded.policy_id)
    assert json_of("capacity", *flags, "--costs", tmp_path / "costs.json")["replan_hz"] == 30 / 50
    assert "12 of 12 checks passed" in run_here("verify", *flags)[1]
    described = json.loads(run_here("info", "--checkpoint", LIBERO)[1])
    assert described["cameras"]["rows"] == [["agentview"], ["wrist"]] and described["state"]["width"] == 8


def test_eval_scores_a_state_of_another_width_than_the_actions(tmp_path):
    """The dataset's actions are the policy's own answer to its first frame."""
    case = CASES["libero-usual"]
    request, seed = case.request, seed_for(SimpleNamespace(episode=SimpleNamespace(number=0), frame=0), 0, 0)
    actions = load(LIBERO, tmp_path).policy.infer(case.typed_observation, seed).actions[:3]
    values = {"observation.state": np.tile(request["observation.state"], (3, 1)), "action": actions}
    images = {key: np.stack([image] * 3) for key, image in request.items() if ".images." in key}
    dataset = write_dataset(tmp_path / "data", [Episode(request["prompt"], values, images)], fps=10, videos=False)
    flags = ["--checkpoint", LIBERO, *QUICK, "--cache-dir", tmp_path, "--conditioning-fps", 10]
    result = json_of("eval", *flags, "--dataset", dataset, "--stride", 3, "--seed", 0)
    assert (result["frames"], len(result["by_column"])) == (1, 7) and result["mean_absolute_error"] < 1e-4
