"""Which video tokens a request keeps after its first pass. The method is Sparse-WAM's, scaled to any geometry.

Every request keeps the same number, so shapes are static, and nothing here waits for the device.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evenstep_policy.cosmos3.graphs import Geometry

_BEST_LAYERS = 6
_SHARED_PART = 104 / 184  # of a frame's kept positions, those that all frames have in common
_TINY = 1e-30


def kept_per_frame(per_frame: int, share: float) -> int:
    return max(round(share * per_frame), 1)


def pruned_geometry(geometry: Geometry, frames: int, share: float) -> Geometry:
    """Counts the tokens that pruning leaves of the future `frames`. The present frame and the actions are all kept."""
    counts = dict(geometry.tokens)
    per_frame = counts["video"] // (frames + 1)
    counts["video"] = per_frame + frames * kept_per_frame(per_frame, share)
    return replace(geometry, tokens=tuple(counts.items()))


def choose_positions(attention: Tensor, kept: int) -> Tensor:
    """`attention` is what the actions pay to each future token, [layers, frames, positions]. Gives [frames, kept]."""
    layers, frames, positions = attention.shape
    shared = round(kept * _SHARED_PART)
    # A layer counts for more the more attention it pays to the video, and the fewer places that goes to.
    mass = attention.sum(-1)
    shares = (attention / mass[..., None].clamp(min=_TINY)).clamp(min=_TINY)
    # Not `special.entr`, whose CUDA kernel would be compiled during the first request.
    entropy = -(shares * shares.log()).sum(-1) / math.log(max(positions, 2))
    quality = (mass.mean(-1) * (1 - entropy.mean(-1))).clamp(min=0)
    weighted = attention * quality[:, None, None]

    # Each frame's own positions come from one pool, so that at least `shared` positions are taken by no frame.
    focus = weighted.index_select(0, quality.topk(min(_BEST_LAYERS, layers)).indices).sum(0)
    pool = focus.amax(0).topk(positions - shared).indices
    own = pool.take(focus.index_select(1, pool).topk(kept - shared).indices)

    # The others are those that draw attention steadily, from frame to frame.
    overall = weighted.sum(0)
    mean, deviation = overall.mean(0), overall.std(0, correction=0)
    steadiness = (mean / (1 + deviation / mean.clamp(min=_TINY))).index_fill(0, own.flatten(), -math.inf)
    return torch.cat([own, steadiness.topk(shared).indices.expand(frames, -1)], 1).sort().values


@dataclass(frozen=True, eq=False)
class Selection:
    """One request's kept tokens, as indices in ascending order."""

    video: Tensor
    tokens: Tensor  # `video`, and then the action rows, in the whole sequence
    first_velocity: Tensor  # [video tokens, width]; dropped tokens keep theirs through every step

    @staticmethod
    def after(attention: Tensor, video_velocity: Tensor, action_rows: int, share: float) -> "Selection":
        """Selects from the outputs of a request's first pass."""
        positions, count = attention.shape[-1], len(video_velocity)
        index = torch.arange(count + action_rows, device=attention.device)
        future = choose_positions(attention, kept_per_frame(positions, share)) + index[positions:count:positions, None]
        video = torch.cat([index[:positions], future.flatten()])
        return Selection(video, torch.cat([video, index[count:]]), video_velocity)

    def restored(self, velocity: Tensor) -> Tensor:
        """Every video token's velocity, from that of the kept ones."""
        return self.first_velocity.index_copy(0, self.video, velocity)
