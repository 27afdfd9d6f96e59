"""The towers, the encoder and the sampler, each against diffusers' implementation."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer, UniPCMultistepScheduler
from safetensors.torch import load_file

from evenstep_policy.checkpoint import open_checkpoint
from evenstep_policy.cosmos3.denoising import Branch, Denoiser, Trajectory
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.layout import patchify
from evenstep_policy.cosmos3.sampler import UniPC
from tests.support.cases import TINY_EDGE, TINY_NANO, TOLERANCE, relative_error
from tests.support.modules import load_module

FPS, DOMAIN, CLEAN_ROWS, TIMESTEP = 10, 7, 2, 937.0
# The latent is 5x7, so that both sides are padded to whole patches.
SETTINGS = {
    "image_height": 80,
    "image_width": 112,
    "action_chunk_size": 8,
    "conditioning_fps": FPS,
    "history_length": CLEAN_ROWS,
}
FRAMES, ROWS, COLUMNS = 3, 3, 4


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def diffusers_velocities(checkpoint, tokens, video, actions):
    folder = checkpoint / "transformer"  # from_pretrained would need accelerate
    model = Cosmos3OmniTransformer.from_config(Cosmos3OmniTransformer.load_config(folder)).eval()
    model.load_state_dict({name: t for shard in folder.glob("*.safetensors") for name, t in load_file(shard).items()})
    offset, per_frame = len(tokens) + 15000, ROWS * COLUMNS
    positions = [(index,) * 3 for index in range(len(tokens))]
    positions += [(offset + t * 24 / FPS, y, x) for t, y, x in np.ndindex(FRAMES, ROWS, COLUMNS)]
    positions += [(offset + (row + 1 - CLEAN_ROWS) * 6 / FPS, 0, 0) for row in range(len(actions))]
    text, patches, rows = torch.arange(len(positions)).split([len(tokens), FRAMES * per_frame, len(actions)])
    result = model(
        input_ids=torch.tensor(tokens),
        text_indexes=text,
        position_ids=torch.tensor(positions, dtype=torch.float32).T,
        und_len=len(tokens),
        sequence_length=len(positions),
        vision_tokens=[video[None]],
        vision_token_shapes=[(FRAMES, ROWS, COLUMNS)],
        vision_sequence_indexes=patches,
        vision_mse_loss_indexes=patches[per_frame:],
        vision_timesteps=torch.full((len(patches) - per_frame,), TIMESTEP),
        vision_noisy_frame_indexes=[torch.arange(1, FRAMES)],
        action_tokens=[actions],
        action_token_shapes=[(len(actions), 1, 1)],
        action_sequence_indexes=rows,
        action_mse_loss_indexes=rows[CLEAN_ROWS:],
        action_timesteps=torch.full((len(rows) - CLEAN_ROWS,), TIMESTEP),
        action_noisy_frame_indexes=[torch.arange(CLEAN_ROWS, len(rows))],
        action_domain_ids=[torch.tensor(DOMAIN)],
    )
    return result.sample[0][0], result.action[0]


class OnePass:
    """A solver whose answer is the velocity that it was given."""

    timesteps = (TIMESTEP,)

    def advance(self, index, state, velocity):
        return velocity


@pytest.mark.parametrize("length", [23, 300])
@pytest.mark.parametrize("checkpoint", [TINY_EDGE, TINY_NANO], ids=lambda path: path.name)
def test_one_forward_pass(small_policy, checkpoint, length):
    policy, random = small_policy(checkpoint, **SETTINGS), torch.Generator().manual_seed(length)
    tokens = tuple(torch.randint(policy.config.vocab_size, (length,), generator=random).tolist())
    video, actions = torch.randn(48, FRAMES, 5, 7, generator=random), torch.randn(10, 64, generator=random)

    denoiser, branch = Denoiser(policy.config, policy.layout, policy.graphs, policy.cache), Branch(tokens, (1.0,))
    trajectory = Trajectory(torch.cat([patchify(video).flatten(), actions.flatten()]), [branch], OnePass(), DOMAIN)
    while denoiser.unfilled(trajectory):
        denoiser.prefill(branch)
    denoiser.denoise([(trajectory, branch)])
    ours = policy.layout.split(trajectory.state)

    expected_video, expected_actions = diffusers_velocities(checkpoint, tokens, video, actions)
    expected_actions[:, 8:] = 0  # padding columns do not move
    assert relative_error(ours["video"], patchify(expected_video)) <= TOLERANCE
    assert relative_error(ours["action"], expected_actions) <= TOLERANCE


@pytest.mark.parametrize(("height", "width"), [(96, 128), (80, 48)])
def test_the_encoder(height, width):
    canvas = torch.randint(256, (1, height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    ours = load_module("encode", open_checkpoint(TINY_EDGE), Geometry(height, width, ()))({"canvas": canvas})["latent"]

    vae = AutoencoderKLWan.from_pretrained(TINY_EDGE / "vae", torch_dtype=torch.float32).eval()
    latent = vae.encode(canvas.permute(0, 3, 1, 2)[:, :, None] / 127.5 - 1).latent_dist.mode()[:, :, 0]
    mean, std = (torch.tensor(values)[:, None, None] for values in (vae.config.latents_mean, vae.config.latents_std))
    assert relative_error(ours, (latent - mean) / std) <= TOLERANCE


@pytest.mark.parametrize("shift", [0.5, 1.0, 3.0, 5.0, 12.0])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 8, 35])
def test_the_sampler(steps, shift):
    """Each step is linear, so basis vectors for the noise and for each velocity compare every coefficient."""
    scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)
    scheduler.set_timesteps(steps, sigmas=np.linspace(float(np.float32(0.999)), 0, steps + 1)[:-1])
    solver = UniPC(steps, shift)
    assert list(solver.timesteps) == scheduler.timesteps.tolist()

    noise, *velocities = torch.eye(steps + 1)
    ours, expected = noise, noise[None]
    for index, velocity in enumerate(velocities):
        ours = solver.advance(index, ours, velocity.clone())
        expected = scheduler.step(velocity[None], scheduler.timesteps[index], expected).prev_sample
        assert relative_error(ours, expected[0]) <= TOLERANCE


def test_a_timestep_that_is_a_whole_number_is_not_truncated_to_the_one_below():
    assert UniPC(3, 1.0).timesteps == (999, 666, 333)
