"""The demo checkpoint is an ordinary one, and the trainer writes another like it."""

import subprocess
import sys

import numpy as np
import pytest
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer, UniPCMultistepScheduler
from safetensors.torch import load_file

from evenstep_engines.backends.tensorrt.builder import ENGINE_FILE
from evenstep_engines.observer import Observer
from evenstep_engines.options import EngineOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.runtime.loader import load_source
from evenstep_sim import DEMO_CHECKPOINT
from tests.support.tensorrt_build import build


def files(folder):
    return {path.relative_to(folder): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def test_it_is_at_most_8_megabytes():
    assert 0 < sum(files(DEMO_CHECKPOINT).values()) <= 8_000_000


@pytest.mark.parametrize(("name", "kind"), [("transformer", Cosmos3OmniTransformer), ("vae", AutoencoderKLWan)])
def test_diffusers_loads_every_tensor(name, kind):
    folder = DEMO_CHECKPOINT / name  # from_pretrained would need accelerate
    stored = load_file(folder / "diffusion_pytorch_model.safetensors")
    loaded = kind.from_config(kind.load_config(folder)).load_state_dict(stored, strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == ([], [])


def test_diffusers_loads_the_scheduler():
    assert UniPCMultistepScheduler.from_pretrained(DEMO_CHECKPOINT / "scheduler").config.use_flow_sigmas


@pytest.mark.system
@pytest.mark.usefixtures("tensorrt_rtx")
def test_tensorrt_builds_it(engine_cache):
    folders = build("demo", engine_cache, "--max-rows", 2, "--prompt-buckets", 256)
    assert list(folders) == ["encode", "prefill", "denoise"]
    assert all((folder / ENGINE_FILE).stat().st_size > 10_000 for folder in folders.values())


@pytest.mark.system
def test_the_trainer_writes_a_checkpoint_that_loads(tmp_path):
    few = ["--pictures", "16", "--encoder-steps", "2", "--transformer-steps", "4"]
    done = subprocess.run([sys.executable, "-m", "evenstep_sim.training", tmp_path, *few], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert files(tmp_path).keys() == files(DEMO_CHECKPOINT).keys()
    loaded = load_source(PolicySource(str(tmp_path), None, {}, EngineOptions("torch")), Observer(), warm=False)
    assert (loaded.policy.settings.image_height, loaded.policy.settings.image_width) == (96, 128)
    assert all(
        np.isfinite(t.numpy()).all() for path in tmp_path.rglob("*.safetensors") for t in load_file(path).values()
    )
