"""What the tests of the modes and of their options share: a server, one task, and the comparison with diffusers."""

from contextlib import contextmanager

import numpy as np

from evenstep_client import PolicyClient
from tests.support.cases import relative_error
from tests.support.server import QUICK_TORCH, Server
from tests.support.world import FRAMES, HEIGHT, SMALL_POLICY, WIDTH

TOLERANCE = 1e-4
PROMPT, SEED, STEPS = "A robot stacks the blocks.", 4, 3
OURS = {"seed": SEED, "num_steps": STEPS, "return_latents": True}
THEIRS = {"num_inference_steps": STEPS, "width": WIDTH, "height": HEIGHT, "num_frames": FRAMES}
ROBOT = {"domain_name": "bridge_orig_lerobot", "resolution": "256"}
ACTIONS = np.random.default_rng(0).normal(size=(8, 10)).astype(np.float32)


@contextmanager
def serving(checkpoint, *flags):
    world = ["--world-model", "--guardrail", "none", *flags]
    with Server("--checkpoint", checkpoint, *QUICK_TORCH, *SMALL_POLICY, *world) as server:
        with PolicyClient(server.grpc_address) as client:
            client.server = server
            yield client
        assert server.metrics().total("evenstep_recompiles_total") == 0


def assert_same(result, expected, mode):
    latents, frames, _ = expected
    assert (result.mode, result.video.shape) == (mode, frames.shape)
    assert relative_error(result.latents, latents) <= TOLERANCE
    assert np.abs(result.video.astype(int) - frames).max() <= 1  # a value at a rounding edge may fall either way
    assert frames.std() > 5


def transfer_prompts(kinds, seconds, fps):
    size = f"The video is {seconds} seconds long and is of {fps} FPS. This video is of {HEIGHT}x{WIDTH} resolution."
    follow = f"Follow the {kinds} control video precisely: shape, contour, silhouette, position, and motion of every "
    follow += f"visible structure must align with the {kinds} signal at every frame."
    return {"prompt": f"{PROMPT} {size} {follow}", "negative_prompt": size}
