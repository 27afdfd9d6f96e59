"""What `policy_id` depends on, and what a server does with a request that is pinned."""

import json
import shutil

import msgpack
import pytest
from websockets.sync.client import connect

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.backends import get_backend
from evenstep_engines.build_spec import make_build_spec
from evenstep_engines.cache.identity import policy_id
from evenstep_engines.cosmos3.family import Cosmos3Family
from evenstep_engines.kernel_names import TRADES
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.kernel_choice import _with_kernels
from evenstep_engines.startup.policy import load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.model.quantised import layer_paths
from evenstep_service.frontends.openpi.codec import pack
from tests.support import sleeping
from tests.support.cases import case
from tests.support.recorder import OBSERVATION
from tests.support.server import QUICK_TORCH, Server, run_evenstep


def test_the_id_follows_weights_and_settings_but_not_how_they_run(tmp_path):
    def names(example, settings=None, **options):
        options = EngineOptions("torch", cache_dir=tmp_path, **options)
        loaded = load_policy(example.checkpoint, example.settings | (settings or {}), options, warm=False)
        loaded.close()
        return loaded.policy_id, loaded.fingerprint

    edge = case("edge-small")
    policy_id, fingerprint = names(edge)
    elsewhere = names(edge, max_rows=1, prompt_buckets=(256,))
    assert elsewhere[0] == policy_id and elsewhere[1] != fingerprint
    assert len({policy_id, names(edge, {"num_steps": 7})[0], names(case("nano-small"))[0]}) == 3


def test_each_trade_of_accuracy_has_its_own_id(tmp_path):
    example, backend = case("edge-small"), get_backend("torch")
    checkpoint = open_checkpoint(example.checkpoint)
    settings = checkpoint.resolve_settings(example.settings)

    def id_with(scale=None, kernels=(), **options):
        options = EngineOptions("torch", "fp8" if scale else None, tmp_path, **options)
        scales = scale and dict.fromkeys(layer_paths(checkpoint.config.num_hidden_layers), scale)
        build = _with_kernels(make_build_spec(Cosmos3Family(checkpoint, settings), options, backend, scales), kernels)
        return policy_id(build.answering, "tokenizer", settings)

    traded = [
        id_with(keep_tokens=0.25),
        id_with(keep_tokens=0.75),
        id_with(scale=1.0),
        id_with(scale=2.0),
        id_with(scale=1.0, unrounded_steps=(0, 1)),
        id_with(scale=1.0, unrounded_steps=(1, 0)),
        *(id_with(scale=1.0, kernels=(name,)) for name in TRADES),
    ]
    assert len({id_with(), *traded}) == 1 + len(traded)
    assert id_with() == id_with(trim_last_layer=True) == id_with(kernels=("cudnn", "fused-up"))
    assert id_with(scale=1.0) == id_with(scale=1.0, kernels=("cudnn",), max_rows=1)


@pytest.mark.slow
def test_a_trainers_link_is_named_by_its_step_and_the_id_is_the_same_everywhere(tmp_path):
    example, steps = case("edge-small"), tmp_path / "run/checkpoints"
    folder = shutil.copytree(example.checkpoint, steps / "020000/pretrained_model")
    (steps / "last").symlink_to("020000")
    flags = ["--checkpoint", steps / "last/pretrained_model", *QUICK_TORCH, *example.flags, "--keep-tokens", "0.5"]
    with Server(*flags) as server, PolicyClient(server.grpc_address) as client:
        info = client.info()
        assert server.metrics().total("evenstep_policy_info", policy_id=info["policy_id"]) == 1
    assert info["checkpoint"] == "run/checkpoints/020000/pretrained_model"
    assert f"policy_id {info['policy_id']}" in server.log and f"serving checkpoint '{folder}'" in server.log
    report = run_evenstep("doctor", *flags, "--cache-dir", tmp_path / "cache").stdout
    assert f"policy_id: {info['policy_id']}" in report and f"Checkpoint: {folder} " in report


@pytest.mark.slow
def test_a_server_refuses_another_pin_on_both_ports_and_states_its_limits():
    observation = OBSERVATION | {"observation/joint_position": sleeping.POSE}
    with Server(command=sleeping.command(1, 0)) as server, PolicyClient(server.grpc_address) as client:
        info = client.info()
        result = client.infer(observation, pinned_policy_id=info["policy_id"])
        assert (result["policy_id"], json.loads(result["columns"])) == ("asleep", info["robot"]["columns"])
        with pytest.raises(PolicyError, match="^FAILED_PRECONDITION: .* other, and the server has asleep") as refused:
            client.infer(observation, pinned_policy_id="other")
        assert refused.value.reason == "POLICY_MISMATCH"
        with connect(f"ws://{server.openpi_address}", proxy=None) as socket:
            socket.recv()
            socket.send(pack(observation | {"pinned_policy_id": "other"}))
            assert "pinned to policy other" in socket.recv()
            socket.send(pack(observation | {"pinned_policy_id": "asleep"}))
            assert msgpack.unpackb(socket.recv())["columns"] == result["columns"]
        assert server.metrics().total("evenstep_requests_total", reason="OK") == 2
