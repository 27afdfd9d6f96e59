"""`eval` with a π0.5 policy."""

import numpy as np
import torch

from evenstep_policy.observation import Observation
from evenstep_policy.pi05.policy import Pi05Policy
from evenstep_service.evaluation.episodes import diagnosis, mistakes
from tests.support import pi05
from tests.support.commands import json_of
from tests.support.datasets import Episode, write_dataset


def test_diagnosis_finds_a_folder_trained_before_lerobot_0_5(tmp_path, monkeypatch):
    def few(*arguments):
        return (each for each in mistakes.usual_mistakes(*arguments) if each.kind in ("caption_format", "camera_order"))

    # A trained policy's actions hardly depend on its noise, and those of random weights on little else.
    monkeypatch.setattr(Pi05Policy, "_noise", lambda self, _: [torch.zeros(1, *self.noise_shape)])
    monkeypatch.setattr(diagnosis, "usual_mistakes", few)
    trained = pi05.load(pi05.SO101, tmp_path / "cache", {"old_preprocessing": True, "num_steps": 2}).policy
    random, episodes = np.random.default_rng(0), []
    for _ in range(8):
        views = {name: random.integers(0, 256, (1, 24, 32, 3), np.uint8) for name in trained.robot.spec.cameras.names}
        state = random.uniform(-20, 20, (1, 6)).astype(np.float32)
        seen = Observation("reach", None, {name: each[0] for name, each in views.items()}, {"state": state})
        rows = {"observation.state": state, "action": trained.infer(seen, 0).actions[:1]}
        episodes.append(Episode("reach", rows, views))
    dataset = write_dataset(tmp_path / "data", episodes, fps=30, videos=False)
    flags = ("--checkpoint", pi05.SO101, "--backend", "torch", "--num-steps", 2, "--dataset", dataset, "--diagnose")
    found = str(json_of("eval", *flags)["diagnosis"])
    assert "pass --old-preprocessing" in found and "--prompt-format" not in found and "camera" not in found
