"""π0.5 behind the parity gate, and in TensorRT-RTX's builder."""

import re
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from evenstep_engines.backends import get_backend
from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE, LOG_FILE
from evenstep_engines.family import open_family
from evenstep_engines.memory import graph_weight_bytes
from evenstep_engines.observer import Observer, run_here
from evenstep_engines.options import EngineOptions
from evenstep_engines.pi05.plan import Pi05Plan
from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.errors import SettingsError
from scripts.gpu_parts import pi05
from tests.support import sabotage
from tests.support.cases import relative_error
from tests.support.parity import compare
from tests.support.pi05 import CASES, LIBERO, SO101, load


def specs(checkpoint, backend="torch", **options):
    family = open_family(checkpoint, {"num_steps": 2})
    return {spec.name: spec for spec in family.specs(EngineOptions(**options), get_backend(backend))}


@pytest.mark.system
def test_bfloat16_passes_the_gate_and_is_near_lerobots_actions(tmp_path):
    case = CASES["so101-usual"]
    with closing(load(SO101, tmp_path, precision="bf16", max_rows=1)) as loaded:
        assert all(loaded.verdicts[graph].passed for graph in ("encode", "prefill", "denoise"))
        actions = loaded.policy.infer(case.typed_observation, case.seed).actions
    assert 0 < relative_error(actions, case.expected["actions"]) < 0.02


def mask_ignored(feed):
    capacity = feed["seen" if "seen" in feed else "values"].shape[-2]
    return feed | {"valid_length": torch.full_like(feed["valid_length"], capacity)}


def changed(name, change):
    return lambda feed: feed | {name: change(feed[name])}


LENGTH_FAULTS = {"mask": mask_ignored, "short": sabotage.length_one_short, "long": sabotage.length_one_long}
FAULTS = {
    **{f"{graph} {name}": fault for graph in ("prefill", "denoise") for name, fault in LENGTH_FAULTS.items()},
    **{f"{graph} sound": dict for graph in ("encode", "prefill", "denoise", "denoise-step")},
    "encode channels": changed("pictures", lambda pictures: pictures.flip(3)),
    "encode rows": changed("pictures", lambda pictures: pictures.flip(0)),
    "prefill pictures": changed("tokens", lambda tokens: tokens.clamp(min=0)),
    "denoise rows": sabotage.first_rows_length_for_all,
    "denoise guide": changed("guide_weights", torch.zeros_like),
    "denoise-step time": changed("time_features", torch.zeros_like),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_gate_passes_a_sound_engine_and_catches_a_planted_fault(name):
    spec = specs(open_checkpoint(SO101), precision="bf16")[name.split()[0]]
    plan = Pi05Plan(max_rows=2, batched_up_to=304, cameras=(2, 2), most_tokens=304)
    engine = get_backend("torch").load([(spec := replace(spec, plan=plan), None)])
    verdict = compare(sabotage.Sabotaged(engine, FAULTS[name], bool), spec, Observer(), run_here)
    assert verdict.passed == name.endswith("sound")


@pytest.mark.parametrize("folder", [SO101, LIBERO], ids=["so101", "libero"])
def test_each_graph_lists_exactly_the_tensors_that_it_reads(folder):
    class Noting:
        def read(self, name):
            names.add(name)
            return opened.weights.read(name)

    opened, names = open_checkpoint(folder), set()
    for spec in specs(replace(opened, weights=Noting())).values():
        names.clear()
        spec.module()
        assert names == spec.tensors().keys()


@pytest.mark.parametrize("asked", [{"precision": "fp8"}, {"offload_text": True}, {"kernels": "flash"}])
def test_options_that_it_lacks_are_refused(asked, tmp_path):
    with pytest.raises(SettingsError, match="does not apply to pi05|pi05 has no fp8|only its stock kernels"):
        load(SO101, tmp_path, **asked)


@pytest.mark.system
@pytest.mark.parametrize(("name", "attentions"), [("encode", 2), ("prefill", 1), ("denoise", 4), ("denoise-step", 2)])
def test_tensorrt_fuses_every_attention_at_real_width_with_two_layers(name, attentions, tensorrt_rtx, tmp_path):
    spec = specs(pi05.synthetic(pi05.sized(layers=2, vocabulary=512)), "tensorrt")[name]
    spec = replace(spec, plan=Pi05Plan(max_rows=2, batched_up_to=576, cameras=(2, 2), most_tokens=576))
    get_backend("tensorrt").build(spec, tmp_path)
    fused = re.findall(r"^Name: \w*mha\w*, LayerType", (tmp_path / LOG_FILE).read_text(), re.MULTILINE)
    assert len(fused) == attentions * len(spec.plan.profiles(name))
    assert (tmp_path / ENGINE_FILE).stat().st_size < 1.3 * graph_weight_bytes(spec)  # not a copy for each step
