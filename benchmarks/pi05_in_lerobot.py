"""LeRobot's side of `pi05_against_lerobot`, run by LeRobot's own Python. Each line that it reads is one request."""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05 as pi05
from lerobot.policies.utils import prepare_observation_for_inference
from safetensors.torch import load_file
from transformers.initialization import no_init_weights


def make_policy(folder, layers):
    """LeRobot has no setting for the depth. Tensors that no request reads are never touched, and so take no memory."""
    whole_gemma, whole_paligemma = pi05.get_gemma_config, pi05.PaliGemmaForConditionalGenerationWithPiGemma

    def gemma(variant):
        config = whole_gemma(variant)
        config.depth = layers
        return config

    def paligemma(config):
        config.vision_config.num_hidden_layers = layers
        return whole_paligemma(config=config)

    config = PreTrainedConfig.from_pretrained(folder)
    config.paligemma_variant, config.action_expert_variant, config.device = "gemma_2b", "gemma_300m", "cpu"
    shallow = {"get_gemma_config": gemma, whole_paligemma.__name__: paligemma}
    with no_init_weights(), patch.multiple(pi05, **shallow):
        policy = pi05.PI05Policy(config).eval()
    weights = policy.state_dict()
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights[name][: len(tensor)] = tensor  # our table of tokens is shorter
    return policy


@torch.no_grad()
def main(folder, layers, threads):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints is no reply
    torch.set_num_threads(threads)
    policy = make_policy(folder, layers)
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder))
    frame = dict(np.load(folder / "observation.npz"))
    for line in sys.stdin:
        task, seed = json.loads(line)
        started = time.process_time()
        noise = torch.from_numpy(np.random.RandomState(seed).standard_normal((1, 50, 32))).float()
        batch = before(prepare_observation_for_inference(dict(frame), torch.device("cpu"), task))
        actions = after(policy.predict_action_chunk(batch, noise=noise))[0]
        print(json.dumps([time.process_time() - started, actions.tolist()]), file=replies)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
