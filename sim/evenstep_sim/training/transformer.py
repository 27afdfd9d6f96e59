"""Trains both towers by flow matching on the expert's actions."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from evenstep_policy.cosmos3.checkpoint.schema import transformer_shapes
from evenstep_policy.cosmos3.layout import patchify
from evenstep_policy.cosmos3.model.generation import GenerationTower
from evenstep_policy.cosmos3.model.text import TextTower
from evenstep_policy.cosmos3.policy import policy_layout
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.tokenizer import Tokenizer, Tokens
from evenstep_policy.graphs import Tensors
from evenstep_policy.model.layers import Source, additive_mask
from evenstep_policy.model.tower import State, Tower
from evenstep_policy.robots.domains import DOMAIN_IDS
from evenstep_sim.scene import COLOURS
from evenstep_sim.training.design import MODEL, SETTINGS
from evenstep_sim.training.learner import Learner
from evenstep_sim.training.text import caption, training_sentence

_BATCH, _SENTENCES, _RATE, _UNPROMPTED_SHARE = 48, 6, 4e-3, 0.1
# Each sample keeps only these many future-video and action tokens, which gives five times the samples a second.
_FUTURE_TOKENS, _ACTION_TOKENS = 3, 6
_ROPE, _LAYOUT = Rope(MODEL), policy_layout(MODEL, SETTINGS)
# Standard deviations. The video's output stays zero: no video is predicted.
_SCALES = {
    "embed_tokens.weight": 1.0,
    "action_proj_in.fc.weight": 0.15,
    "action_proj_out.fc.weight": 0.02,
    "action_modality_embed": 0.7,
    "time_embedder.linear_2.bias": 0.7,
    "proj_out.weight": 0.0,
}


def train_transformer(
    latents: Tensor, rows: Tensor, tokenizer: Tokenizer, count: int, random: np.random.Generator
) -> dict[str, Tensor]:
    images = torch.stack([patchify(latent[:, None]) for latent in latents])
    tensors = {name: _initial(name, shape) for name, shape in transformer_shapes(MODEL).items()}
    matrices = {name for name in tensors if name.startswith(("layers.", "proj_in.")) and tensors[name].dim() == 2}
    learner, colours = Learner(tensors, matrices.__contains__, _RATE, count), list(COLOURS)
    for step in track(range(count), "training the towers"):
        sentences = [training_sentence(random, colours[index % len(colours)]) for index in range(_SENTENCES)]
        text = _read(learner, [tokenizer.encode(caption(sentence)) for sentence in [*sentences, ""]])
        chosen, sentence = torch.randint(len(images), (_BATCH,)), torch.arange(_BATCH) % _SENTENCES
        actions = rows[chosen, sentence % len(colours)]
        sentence[torch.rand(_BATCH) < _UNPROMPTED_SHARE] = _SENTENCES
        prompts = {name: tensor[sentence] for name, tensor in text.items()}
        learner.learn(_loss(learner, prompts, images[chosen], actions, step / count))
    return learner.result()


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    if name in _SCALES:
        return torch.randn(shape) * _SCALES[name]
    if "norm" in name:
        return torch.ones(shape)
    if "bias" in name:
        return torch.zeros(shape)
    writes_to_stream = any(part in name for part in ("to_out", "to_add_out", "down_proj"))
    return torch.randn(shape) / math.sqrt(3 * shape[1]) * (0.3 if writes_to_stream else 1)


def _run(tower: Tower, state: State) -> Tensors:
    for index, layer in enumerate(tower.layers):
        tower.advance(state, index, layer)
    return tower.leave(state)


def _read(learner: Learner, prompts: list[Tokens]) -> Tensors:
    """The padded keys and values of each prompt. They go through the tower as one chunk, hidden from each other."""
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    owner, position = torch.repeat_interleave(lengths), torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    cos, sin = _ROPE.text(0, int(lengths.max()))
    empty = torch.zeros(MODEL.num_hidden_layers, MODEL.num_key_value_heads, 0, MODEL.head_dim)
    feed = {"tokens": torch.tensor(sum(prompts, ())), "rope_cos": cos[position], "rope_sin": sin[position]}
    feed |= {"text_keys": empty, "values": empty, "write_index": torch.tensor([0]), "valid_length": lengths.sum()[None]}
    tower = TextTower(Source(learner), MODEL)
    state = tower.enter(feed)
    state["mask"] = state["mask"] + additive_mask(owner[:, None] == owner, torch.float32)
    result = _run(tower, state)
    parts = {name: list(result[f"new_{name}"].movedim(2, 0).split(lengths.tolist())) for name in ("keys", "values")}
    kv = {name: pad_sequence(each, batch_first=True).movedim(1, 3) for name, each in parts.items()}
    return kv | {"valid_length": lengths}


def _loss(learner: Learner, prompts: Tensors, images: Tensor, actions: Tensor, progress: float) -> Tensor:
    seen, video_count, width = images.shape[1], _LAYOUT.shapes["video"][0], actions.shape[2]
    future_count, chunk = video_count - seen, SETTINGS.action_chunk_size
    future = seen + torch.randint(future_count, (_BATCH, _FUTURE_TOKENS))
    picked = 1 + torch.rand(_BATCH, chunk).argsort(1)[:, :_ACTION_TOKENS]
    present = torch.full((_BATCH, 1), video_count)
    kept = torch.cat([torch.arange(seen).expand(_BATCH, -1), future, present, video_count + picked], 1)
    positions = _LAYOUT.positions[:, kept]
    positions[0] += prompts["valid_length"][:, None]
    cos, sin = (table.unflatten(0, kept.shape) for table in _ROPE.media(positions.flatten(1), 0))

    sigma = torch.where(torch.rand(_BATCH) < 0.25, 0.999, 0.55 + 0.45 * torch.rand(_BATCH))
    target = actions.gather(1, picked[..., None].expand(-1, -1, width))
    noise = torch.randn_like(target)
    noised = torch.lerp(target, noise, sigma[:, None, None])
    feed = {
        **prompts,
        "video": torch.cat([images, torch.randn(_BATCH, _FUTURE_TOKENS, images.shape[2])], 1),
        "action": F.pad(torch.cat([actions[:, :1], noised], 1), (0, MODEL.action_dim - width)),
        "noisy": _LAYOUT.noisy[kept],
        "timestep": (1000 * sigma).floor(),
        "domain": torch.full((_BATCH,), DOMAIN_IDS[SETTINGS.domain_name]),
        "rope_cos": cos,
        "rope_sin": sin,
    }
    tower = GenerationTower(Source(learner), MODEL, list(_LAYOUT.shapes))
    state = tower.enter(feed)
    # A kept token stands for all those left out. The future is pure noise, so it fades in once the task is learnt.
    future_weight = future_count / _FUTURE_TOKENS * min(max((progress - 0.3) / 0.2, 1e-6), 1)
    weights = [1] * (feed["keys"].shape[3] + seen) + [future_weight] * _FUTURE_TOKENS
    state["mask"] = state["mask"] + torch.tensor([*weights, 1, *[chunk / _ACTION_TOKENS] * _ACTION_TOKENS]).log()
    return F.mse_loss(_run(tower, state)["action_velocity"][:, 1:, :width], noise - target)
