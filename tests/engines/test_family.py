"""A second family needs a line in the table and nothing else. tests/support/toy_family is that family."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from evenstep_client import PolicyClient
from evenstep_engines.backends import get_backend
from evenstep_engines.cosmos3.world.loading import load_world
from evenstep_engines.costs import measure_costs, write_costs
from evenstep_engines.errors import ParityError
from evenstep_engines.family import open_family
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_engines.startup.policy import build_engines, load_policy
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import SettingsError
from evenstep_policy.families import FAMILIES
from tests.support import sabotage
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, relative_error
from tests.support.commands import json_of, run_here
from tests.support.server import FREE_PORTS, Server, environment
from tests.support.toy_family import COMMAND, TABLE_LINE
from tests.support.toy_family.checkpoint import write_folder
from tests.support.toy_family.family import Expert, Prefix, Vision

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PROMPTS = ["lift it", "put the marker in the cup"]  # one for each bucket


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", TABLE_LINE["toy"])
    return write_folder(tmp_path)


def expected_actions(folder, prompt, seed):
    """With no plan, padding, engine or policy."""
    weight, tokens = open_checkpoint(folder).weights.read, torch.tensor([[1, *prompt.encode()]])
    seen = Vision.compute(weight("encode.weight"), torch.tensor(IMAGE)[None])
    context = Prefix.compute(weight("prefill.weight"), **seen, tokens=tokens, length=torch.tensor([tokens.shape[1]]))
    noise = torch.randn((1, 5, 3), generator=torch.Generator().manual_seed(seed))
    return Expert.compute(weight("denoise.weight"), **context, noise=noise)["actions"][0].numpy()


@pytest.mark.slow
def test_it_is_built_cached_gated_and_served_and_its_recording_replays(folder):
    options = EngineOptions("onnxruntime", cache_dir=folder / "cache")
    assert [[entry.fresh for entry in build_engines(folder, {}, options)] for _ in "12"] == [[True] * 3, [False] * 3]
    flags = ["--checkpoint", folder, "--toy-gain", 2, "--cache-dir", options.cache_dir]
    served = [*flags, "--backend", "onnxruntime", "--no-build", "--record", folder / "recorded"]
    with (
        Server(*served, command=COMMAND) as server,
        PolicyClient(server.grpc_address) as client,
        ThreadPoolExecutor() as pool,
    ):
        info, requests = client.info(), [{"prompt": each, "observation.images.top": IMAGE} for each in PROMPTS * 2]
        replies = list(pool.map(lambda request: client.infer(request, seed=7), requests))
        assert server.metrics().total("evenstep_recompiles_total") == 0
        assert 0 < server.metrics().total("evenstep_parity_limit_ratio", graph="denoise") <= 1e-3
    assert (info["family"], info["modes"], info["limits"]["max_prompt_tokens"]) == ("toy", ["policy"], 64)
    for request, reply in zip(requests, replies, strict=True):
        assert relative_error(reply["actions"], 2 * expected_actions(folder, request["prompt"], 7)) <= TOLERANCE
    replay = [*COMMAND, "replay", *folder.glob("recorded/*.mcap"), *flags, "--backend", "torch", "--json"]
    done = subprocess.run(list(map(str, replay)), env=environment(FREE_PORTS), capture_output=True, text=True)
    assert [each["passed"] for each in json.loads(done.stdout or "{}").get("requests", [])] == [True] * 4, done.stderr


def test_torch_passes_the_gate_and_warms_every_shape_and_a_wrong_mask_fails(folder, monkeypatch):
    with closing(load_policy(folder, {}, EngineOptions("torch", "bf16", folder / "sound"))) as loaded:
        assert all(loaded.verdicts[graph].passed for graph in ("encode", "prefill", "denoise"))
        assert loaded.verdicts["denoise"].actions.error > 0 and len(loaded.graphs.warmup_seconds) == 7

    backend = get_backend("torch")
    load = backend.load

    def one_long(feed):
        return feed | {"length": feed["length"] + 1} if "length" in feed else feed

    monkeypatch.setattr(backend, "load", lambda built: sabotage.Sabotaged(load(built), one_long, bool))
    with pytest.raises(ParityError, match="prefill engine failed"):
        load_policy(folder, {}, EngineOptions("torch", "bf16", folder / "broken"))


def test_the_other_commands_take_it(folder):
    flags = ["--checkpoint", folder, "--backend", "torch", "--cache-dir", folder]
    with closing(load_policy(folder, {}, EngineOptions("torch", cache_dir=folder))) as loaded:
        write_costs(folder / "costs.json", measure_costs(loaded.graphs, loaded.identities, 1, Observer()))
    found = json_of("doctor", *flags)["checkpoint"]
    assert (found["family"], found["policy_id"]) == ("toy", loaded.policy_id)
    assert json_of("capacity", *flags, "--costs", folder / "costs.json")["replan_hz"] == 2  # 5 actions at 10 Hz
    assert "8 of 8 checks passed" in run_here("verify", *flags)[1]
    assert json.loads(run_here("info", "--checkpoint", folder)[1])["columns"][0]["name"] == "motion"


@pytest.mark.parametrize(
    "asked", [{"keep_tokens": 0.5}, {"offload_text": True}, {"precision": "fp8"}, {"kernels": "flash"}]
)
def test_options_that_it_lacks_are_refused(folder, asked):
    with pytest.raises(SettingsError, match="does not apply to toy|toy has no fp8|only its stock kernels"):
        load_policy(folder, {}, EngineOptions("torch", cache_dir=folder, **asked))


def test_it_is_no_world_model(folder):
    with pytest.raises(SettingsError, match="needs a Cosmos3 checkpoint, and this one is toy"):
        load_world(open_checkpoint(folder), EngineOptions("torch"), [], None, Observer())


@pytest.mark.parametrize("path", [TINY_EDGE, TINY_NANO], ids=["edge", "nano"])
def test_each_of_cosmos3s_graphs_lists_every_tensor_that_it_reads(path):
    class Noting:
        def __init__(self, weights):
            self.read = lambda name: names.add(name) or weights.read(name)

    opened, names = open_checkpoint(path), set()
    noting = replace(opened, transformer=Noting(opened.transformer), vae=Noting(opened.vae))
    for spec in open_family(noting, {}).specs(EngineOptions(), get_backend("torch")):
        names.clear()
        spec.module()
        assert names and names <= spec.tensors().keys()
