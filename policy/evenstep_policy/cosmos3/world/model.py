"""What the modes need of a loaded checkpoint. The engines provide it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.graphs import Geometry
from evenstep_policy.cosmos3.kv_cache import PromptCache
from evenstep_policy.cosmos3.tokenizer import Tokenizer
from evenstep_policy.cosmos3.world.frames import Frames
from evenstep_policy.errors import CheckpointError
from evenstep_policy.graphs import Graphs
from evenstep_policy.json_files import read_json
from evenstep_policy.policy import Turn
from evenstep_policy.robots.adapter import RobotAdapter

SOUND_FOLDER = "sound_tokenizer"


class Codecs(Protocol):
    """Tensors are float32 on the host. Pixels are [frames, height, width, 3] in -1..1, and latents [C, T, h, w]."""

    def encode_video(self, frames: Frames | Tensor, turn: Turn) -> Tensor:
        """Encodes uint8 frames, or pixels, into latents."""

    def decode_pieces(self, latents: Tensor, turn: Turn) -> Iterator[Tensor]:
        """The pixels of each latent frame in turn: one frame, and then four at a time."""

    def require_memory_to_decode(self, height: int, width: int) -> None:
        """Raises if the device cannot spare the memory for latents of that many cells."""

    def decode_sound(self, latents: Tensor, turn: Turn) -> Tensor:
        """[width, tokens] -> [channels, samples]"""

    def load_vae(self) -> Any: ...

    def close(self) -> None: ...


class SoundFormat(NamedTuple):
    sample_rate: int
    samples_per_token: int

    def tokens(self, frames: int, fps: float) -> int:
        return -(-int(frames / fps * self.sample_rate) // self.samples_per_token)


def read_sound_format(checkpoint: Cosmos3Checkpoint) -> SoundFormat | None:
    """Reads the sound codec's rates. None unless the checkpoint has both that and the towers' sound weights."""
    path = checkpoint.folder and checkpoint.folder / SOUND_FOLDER / "config.json"
    if not checkpoint.config.sound_gen or path is None or not path.exists():
        return None
    values = read_json(path)
    try:
        return SoundFormat(
            int(values["sampling_rate"]), int(values.get("hop_size") or math.prod(values["dec_strides"]))
        )
    except (KeyError, TypeError, ValueError):
        raise CheckpointError(f"{path}: need sampling_rate, and hop_size or dec_strides") from None


@dataclass(frozen=True)
class WorldModel:
    checkpoint: Cosmos3Checkpoint
    tokenizer: Tokenizer
    cache: PromptCache
    codecs: Codecs
    sound: SoundFormat | None
    # Raises if the device cannot spare the memory. It may load weights, so it is not for the device's thread.
    graphs_for: Callable[[Geometry], Graphs]
    robot: Callable[[], RobotAdapter]  # the one that is served, or else the checkpoint's own; raises if it has none
