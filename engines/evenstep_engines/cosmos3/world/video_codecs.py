"""The video VAE and the sound codec. They come from diffusers, and are loaded when first used."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenstep_engines.backends import cuda
from evenstep_engines.cosmos3.world.memory_budget import MemoryBudget
from evenstep_engines.cosmos3.world.vae import (
    Footprint,
    Stream,
    Tile,
    convolve_with_onednn,
    decoder_footprint,
    encoder_footprint,
)
from evenstep_policy.checkpoint.weights import TensorFiles, shard_paths, stamp
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, LATENT_SCALE
from evenstep_policy.cosmos3.world.frames import Frames, latent_count
from evenstep_policy.cosmos3.world.model import SOUND_FOLDER
from evenstep_policy.errors import CheckpointError, NonFiniteOutput
from evenstep_policy.policy import Turn

logger = logging.getLogger(__name__)

# On a GPU, however large. It leaves a DROID rollout whole, and keeps the turns of a larger image about as short.
_MOST_VAE_BYTES = 2.55e9
_GAPS = 1.4  # what the allocator takes of the device, over what its tensors hold


class DiffusersCodecs:
    """Any thread but the device's may use it. The VAE takes a turn on the device for each latent frame of each tile."""

    def __init__(
        self,
        checkpoint: Cosmos3Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        budget: MemoryBudget | None = None,
    ) -> None:
        self._checkpoint, self._device, self._budget = checkpoint, device, budget or MemoryBudget(device)
        self._dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # nothing bounds their activations
        self._modules: dict[str, Any] = {}
        self._loading = threading.Lock()
        config = checkpoint.vae_config
        self._mean, self._std = (
            torch.tensor(x)[:, None, None, None] for x in (config.latents_mean, config.latents_std)
        )

    def encode_video(self, frames: Frames | Tensor, turn: Turn) -> Tensor:
        vae, (height, width) = self.load_vae(), (side // LATENT_SCALE for side in frames.shape[1:3])
        count, channels = latent_count(len(frames)), vae.encoder.conv_in.out_channels * vae.config.dim_mult[-2]
        tiles = self._tiles(encoder_footprint(vae), "encoding", height, width)
        features = torch.empty((1, channels, count, height, width), dtype=self._dtype)
        for tile in tiles:
            encode = partial(Stream(vae).encode_fine, tile)
            for index in range(count):
                pixels = tile.with_margin(_pixels(frames[_frames_of(index)]), LATENT_SCALE)
                tile.place_in(features[:, :, index : index + 1], 1).copy_(self._in_turn(turn, encode, pixels))
        coarse = Stream(vae).encode_coarse
        means = torch.cat([self._in_turn(turn, coarse, frame) for frame in features.split(1, 2)], 2)
        return (_finite(means[0].float()) - self._mean) / self._std

    def decode_pieces(self, latents: Tensor, turn: Turn) -> Iterator[Tensor]:
        """Yields each latent frame's pixels. A tile is decoded to its end, so all but the last wait on the host."""
        vae, (height, width) = self.load_vae(), latents.shape[2:]
        tiles = self._tiles(decoder_footprint(vae), "decoding", height, width)
        waiting: dict[int, Tensor] = {}
        for tile in tiles:
            decode = partial(Stream(vae).decode, tile)
            for index, frame in enumerate(latents.split(1, 1)):
                part = _finite(self._in_turn(turn, decode, (frame * self._std + self._mean)[None])[0])
                if index not in waiting:
                    waiting[index] = part.new_empty((*part.shape[:2], height * LATENT_SCALE, width * LATENT_SCALE))
                tile.place_in(waiting[index], LATENT_SCALE).copy_(part)
                if tile is tiles[-1]:
                    yield waiting.pop(index).float().permute(1, 2, 3, 0)

    def require_memory_to_decode(self, height: int, width: int) -> None:
        self._tiles(decoder_footprint(self.load_vae()), "decoding", height, width)

    def decode_sound(self, latents: Tensor, turn: Turn) -> Tensor:
        decode = self._module("Cosmos3AVAEAudioTokenizer", SOUND_FOLDER).decode
        return _finite(self._in_turn(turn, decode, latents).float())

    def load_vae(self) -> Any:
        return self._module("AutoencoderKLWan", "vae")

    def close(self) -> None:
        self._modules.clear()

    def _tiles(self, footprint: Footprint, stage: str, height: int, width: int) -> list[Tile]:
        most = _MOST_VAE_BYTES if self._device.type == "cuda" else math.inf
        tiles = footprint.tiles(height, width, min(most, self._budget.spare_bytes() / _GAPS))
        size = f"{width * LATENT_SCALE}x{height * LATENT_SCALE}"
        self._budget.require(_GAPS * footprint.peak_bytes(tiles), f"{stage} {size} video")
        return tiles

    def _in_turn(self, turn: Turn, work: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._dtype).contiguous()
        return turn(lambda: work(tensor.to(self._device)).cpu())

    def _module(self, class_name: str, part: str) -> Any:
        with self._loading:
            if part not in self._modules:
                module = self._load(class_name, part).eval().requires_grad_(False)
                if on_gpu := self._device.type == "cuda":
                    self._budget.require(sum(each.nbytes for each in module.parameters()), f"loading {part}")
                elif self._dtype == torch.float32 and torch.backends.mkldnn.is_available():
                    convolve_with_onednn(module)
                with cuda.loading(on_gpu):
                    self._modules[part] = module.to(self._device)
            return self._modules[part]

    def _load(self, class_name: str, part: str) -> Any:
        import diffusers

        checkpoint = self._checkpoint
        if checkpoint.folder is None:
            raise CheckpointError(f"random weights come without a {part}")
        logger.info("loading %s", part)
        if part == "vae" and checkpoint.vae_arguments is not None:
            return self._vae_from_tensors(checkpoint.vae_arguments)
        files = TensorFiles(shard_paths(checkpoint.part(part)), str).files  # refuses an unfinished download
        try:
            module, report = getattr(diffusers, class_name).from_pretrained(
                checkpoint.part(part),
                torch_dtype=self._dtype,
                use_safetensors=True,
                local_files_only=True,
                low_cpu_mem_usage=False,
                disable_mmap=True,  # copying over a mapped file would end the server with SIGBUS
                output_loading_info=True,
            )
        except Exception as error:
            raise CheckpointError(f"cannot load {part}: {' '.join(str(error).split())[:300]}") from None
        if missing := report["missing_keys"]:  # diffusers would leave them random
            raise CheckpointError(f"{part} lacks {len(missing)} of its tensors, starting with {min(missing)}")
        if any(stamp(path) != opened for path, opened in (*files.items(), *checkpoint.vae.files.items())):
            raise CheckpointError("the checkpoint has changed since it was loaded; send SIGUSR1 to load it all again")
        return module

    def _vae_from_tensors(self, arguments: Mapping[str, Any]) -> Any:
        """For a VAE that shares its files with the transformer."""
        import diffusers

        try:
            with torch.device("meta"):
                vae = diffusers.AutoencoderKLWan(**arguments)
            tensors = {name: self._checkpoint.vae.read(name).to(self._dtype) for name in vae.state_dict()}
            vae.load_state_dict(tensors, assign=True)
        except (TypeError, RuntimeError) as error:
            raise CheckpointError(f"cannot load vae: {' '.join(str(error).split())[:300]}") from None
        return vae


def _frames_of(latent_frame: int) -> slice:
    """The first frame has a latent frame to itself."""
    return slice(max((latent_frame - 1) * FRAMES_PER_LATENT + 1, 0), latent_frame * FRAMES_PER_LATENT + 1)


def _pixels(frames: Frames | Tensor) -> Tensor:
    """[1, 3, frames, height, width] in -1..1"""
    pixels = frames if isinstance(frames, Tensor) else torch.from_numpy(frames.astype(np.float32)) / 127.5 - 1
    return pixels.permute(3, 0, 1, 2)[None]


def _finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise NonFiniteOutput("the codec produced NaN or infinity")
    return tensor
