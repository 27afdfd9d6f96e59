"""LeRobot's side of `bench --against lerobot`. LeRobot's own Python runs this file, so it imports nothing of ours.

It reads a job from the folder that it is given, and speaks in lines of JSON: first its version and the names of its
weights, then nothing once it has read those that it is told to, and then the cost of one request for each line.
"""

import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.cosmos3 import configuration_cosmos3 as configuration
from lerobot.policies.cosmos3.modeling_cosmos3 import Cosmos3Policy, FlowState
from safetensors.torch import load_file
from transformers.initialization import no_init_weights


def make_policy(job: dict[str, Any]) -> Any:
    """Makes LeRobot's policy, with a tiny vision tower, which reads images in a prompt and so never runs."""
    text, vision = job["text"], {"hidden_size": 8, "intermediate_size": 8}
    if job["family"] == "edge":
        kind = configuration.Cosmos3EdgeConfig
        backbone = configuration.Nemotron3DenseVLMoTConfig(
            text_config=text,
            vision_config=vision | {"num_hidden_layers": 1, "num_attention_heads": 1},
            projector_config={"input_hidden_size": 8, "merger_intermediate_size": 8, "out_hidden_size": 8},
        )
    else:
        kind = configuration.Cosmos3NanoConfig
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 8}
        backbone = configuration.Qwen3VLMoTConfig(
            text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
        )
    config = kind(
        mot_backbone=backbone,
        vae=configuration.Wan2pt2VAEConfig(decoder_base_dim=8, **job["vae"]),
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (job["width"],))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (job["width"],))},
        dtype=getattr(torch, job["dtype"]),
        device=job["device"],
        **job["policy"],
    )
    with no_init_weights():
        return Cosmos3Policy(config).eval()


def request(policy: Any, inputs: dict[str, torch.Tensor], noise: Any) -> dict[str, Any]:
    passes: list[None] = []
    with policy.model.network.register_forward_hook(lambda *_: passes.append(None)):
        wall, cpu = time.perf_counter(), time.process_time()
        rows = policy.model.generate(**inputs, noise=noise)[0].float().cpu()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"wall_s": wall, "cpu_s": cpu, "passes": len(passes), "rows": rows[0].tolist()}


@torch.no_grad()
def main(folder: Path) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints is no reply
    job = json.loads((folder / "job.json").read_text())
    torch.set_num_threads(job["threads"])
    policy = make_policy(job)
    weights = policy.state_dict()
    print(json.dumps({"version": version("lerobot"), "torch": torch.__version__, "keys": list(weights)}), file=replies)
    for key in json.loads(sys.stdin.readline()):
        weights[key].copy_(load_file(folder / f"{key}.safetensors")["weight"].view_as(weights[key]))
    policy.to(job["device"])
    inputs = load_file(folder / "inputs.safetensors", job["device"])
    noise = FlowState(inputs.pop("video_noise"), inputs.pop("action_noise"))
    print("{}", file=replies)
    for _ in sys.stdin:
        print(json.dumps(request(policy, inputs, noise)), file=replies)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
