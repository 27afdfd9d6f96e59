"""Cosmos3 as a family: which graphs a policy has under the user's options, and the policy that drives them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from evenstep_engines.backends import cuda
from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import base_precision
from evenstep_engines.cosmos3.calibration import find_scales, report_precision, why_not_fp8
from evenstep_engines.cosmos3.graphs import DenoiseSpec, EncodeSpec, PrefillSpec
from evenstep_engines.cosmos3.plan import policy_plan
from evenstep_engines.cosmos3.world.memory_budget import MemoryBudget
from evenstep_engines.cosmos3.world.video_codecs import DiffusersCodecs
from evenstep_engines.family import Calibration, Family, HostGraphs
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.probes import generator, random_image
from evenstep_engines.runner import GraphRunner
from evenstep_policy.cosmos3.checkpoint import Cosmos3Checkpoint
from evenstep_policy.cosmos3.checkpoint.config import FRAMES_PER_LATENT, ModelConfig
from evenstep_policy.cosmos3.denoising import Branch
from evenstep_policy.cosmos3.graphs import TRIMMED, UNROUNDED, VariantPlan
from evenstep_policy.cosmos3.kv_cache import PromptCache, PromptKV
from evenstep_policy.cosmos3.model.quantised import exported_scales, layer_paths
from evenstep_policy.cosmos3.policy import Cosmos3Policy, policy_geometry
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.tokenizer import Tokenizer, load_tokenizer
from evenstep_policy.cosmos3.variants.pruning import pruned_geometry
from evenstep_policy.errors import SettingsError
from evenstep_policy.graphs import PRUNED, Shape, Tensors
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.model.weight_pool import WeightPool
from evenstep_policy.observation import Observation
from evenstep_policy.settings import MAX_PROMPT_TOKENS, MAX_SEED, Sampling

logger = logging.getLogger(__name__)

_SMALLEST_PROMPT_CACHE_BYTES = 2**27  # a few short prompts
# The gate's whole requests.
_PROMPTS = (
    "Put the marker in the cup.",
    "Open the top drawer, take out the blue sponge and leave it beside the sink.",
    # With its caption, this one needs a second prefill chunk and takes the long route.
    "Clear the table for lunch. First stack the two small plates on the large one, and carry them to the tray on the "
    "left. Then put the forks and the spoons into the grey basket, handles up, and leave the knife where it is. Fold "
    "the striped towel in half, and lay it over the back of a chair. Throw the paper cup and the empty wrapper "
    "into the bin under the counter. Close the lid of the jam jar, and stand it on the lower shelf, next to the honey. "
    "Last, wipe the crumbs to the far edge with the yellow cloth, slowly, and without touching the glass of water. "
    "When you have finished, open the gripper and move the arm back to where it started.",
)
_MOST_STEPS = 8  # each reads the whole generation tower from the checkpoint


class Cosmos3Family(Family):
    options = ("offload_text", "keep_tokens", "unrounded_steps", "trim_last_layer")
    checkpoint: Cosmos3Checkpoint
    settings: Cosmos3Settings

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint)

    @property
    def tokenizer_digest(self) -> str:
        return self.tokenizer.digest

    def specs(self, options: EngineOptions, backend: Backend, scales: Scales | None = None) -> list[GraphSpec]:
        geometry, variants = policy_geometry(self.checkpoint.config, self.settings), _plan_variants(options)
        plan = replace(policy_plan(options, backend, geometry), variants=variants)
        common = self.checkpoint, plan, base_precision(options, backend)
        dense = DenoiseSpec(*common, scales, pool=WeightPool(), geometry=geometry)
        denoise, shared = {"": dense}, not backend.builds  # a built engine holds weights of its own
        if variants.kept_share is not None:
            frames = self.settings.action_chunk_size // FRAMES_PER_LATENT
            fewer = pruned_geometry(geometry, frames, variants.kept_share)
            denoise[""] = replace(dense, scored_frames=frames)
            denoise[PRUNED] = replace(dense, variant=PRUNED, geometry=fewer, shares_weights=shared)
        if any(variants.unrounded_steps):
            denoise[UNROUNDED] = replace(dense, variant=UNROUNDED, scales=None, steps=variants.unrounded_steps)
        if variants.trimmed:
            last = denoise[variants.last]
            denoise[TRIMMED] = replace(last, variant=TRIMMED, shares_weights=shared, changes_answer=False, steps=())
        prefill = PrefillSpec(*common, offloaded=bool(options.offload_text), geometry=geometry)
        return [EncodeSpec(*common, geometry=geometry), prefill, *denoise.values()]

    def make_policy(self, graphs: GraphRunner, options: EngineOptions) -> Cosmos3Policy:
        cache = PromptCache(_prompt_cache_bytes(options.prompt_cache_bytes, graphs.device), graphs.prompts)
        budget = MemoryBudget(graphs.device, graphs.loaded_specs, cache)
        try:
            codecs = DiffusersCodecs(self.checkpoint, graphs.device, graphs.dtype, budget)
            return Cosmos3Policy(self.checkpoint.config, self.settings, self.tokenizer, graphs, cache, codecs)
        except BaseException:
            cache.close()  # or its limit would bind the other policies for good
            raise

    def answer_requests(self, graphs: HostGraphs, count: int) -> tuple[list[Tensor], list[int]]:
        config, settings = self.checkpoint.config, self.settings
        graphs.run = partial(_with_fixed_attention, graphs.run)
        if graphs.reference:
            graphs.plan = _OneCall(graphs.plan.variants)
        policy, jobs = Cosmos3Policy(config, settings, self.tokenizer, graphs, PromptCache(0)), []
        sampling = Sampling(min(settings.num_steps, _MOST_STEPS))
        for prompt in _PROMPTS[:count]:
            random = generator(prompt)
            image = random_image(settings.image_height, settings.image_width, random)[0].numpy()
            seed = int(torch.randint(MAX_SEED, (), generator=random))
            observation = Observation(prompt, image, state=policy.robot.resting_state())
            jobs.append(policy.prepare(observation, seed, sampling, actions_only=True))
        if graphs.reference:
            _prefill_whole(config, graphs, [branch for job in jobs for branch in job.trajectory.branches])
        while waiting := [job for job in jobs if not job.done]:
            # Images and prompts first, so that the jobs share their denoise calls.
            waiting.sort(key=lambda job: (policy.next_step([job]).shape.graph == "denoise", job.trajectory.step))
            policy.step(waiting)
        # As the model gives them: in a reply, the same rotation can have either of two quaternions.
        rows = [policy.layout.split(job.trajectory.state)["action"][settings.history_length :] for job in jobs]
        return [each[:, : policy.robot.row_width] for each in rows], [job.prompt_tokens for job in jobs]

    def decide_precision(self, options: EngineOptions, backend: Backend) -> EngineOptions:
        if options.precision or why_not_fp8(self.checkpoint, self.settings, backend):
            return options
        return replace(options, precision="fp8")

    def largest_specs(self, options: EngineOptions, backend: Backend) -> list[GraphSpec]:
        """Counts FP8's saving only in an export, since calibration runs in 16 bits."""
        options = self.decide_precision(options, backend)
        scales = exported_scales(self.checkpoint) if options.precision == "fp8" else None
        if not scales and any(_plan_variants(options).unrounded_steps):  # it serves on more than calibration held
            scales = dict.fromkeys(layer_paths(self.checkpoint.config.num_hidden_layers), 1.0)
        return self.specs(options, backend, scales or None)

    def find_scales(self, options: EngineOptions, backend: Backend, calibration: Calibration) -> Scales | None:
        report_precision(self.checkpoint, self.settings, options, backend)
        if options.precision != "fp8":
            return None
        return find_scales(self.checkpoint, self.settings, options, backend, calibration)


FAMILY = Cosmos3Family


def _plan_variants(options: EngineOptions) -> VariantPlan:
    first, last = options.unrounded_steps or (0, 0)
    if (first or last) and options.precision != "fp8":
        raise SettingsError("unrounded_steps: only fp8 uses it; add --precision fp8, or leave it out")
    return VariantPlan(options.keep_tokens, (first, last), options.trim_last_layer)


def _prompt_cache_bytes(asked: int, device: torch.device) -> int:
    """Shrinks the cache on a small card, where a full one would make requests run out of memory."""
    if device.type != "cuda" or cuda.shares_host_memory():
        return asked
    room = max(torch.cuda.mem_get_info()[0] // 2, _SMALLEST_PROMPT_CACHE_BYTES)  # the rest is for requests
    if room < asked:
        logger.info("the GPU has room for %d MiB of cached prompts, not %d", room // 2**20, asked // 2**20)
    return min(asked, room)


@dataclass(frozen=True)
class _OneCall:
    """The reference's plan: no buckets, and all rows of a step together, so that the tower is read once for them."""

    variants: VariantPlan
    prefill_chunk = MAX_PROMPT_TOKENS

    def holds(self, shape: Shape) -> bool:
        return False  # so that the reference never trims

    def capacity(self, length: int) -> int:
        return length

    def rows_per_call(self, length: int) -> int:
        return 2 * len(_PROMPTS)


def _prefill_whole(config: ModelConfig, graphs: HostGraphs, branches: Sequence[Branch]) -> None:
    """Gives each branch its keys and values, from one chunk that holds all of its text."""
    assert graphs.reference
    texts = list(dict.fromkeys(branch.tokens for branch in branches))
    empty, feeds = graphs.specs["prefill"].zeros(Shape("prefill", 1, 0)), []
    for tokens in texts:
        cos, sin = Rope(config).text(0, len(tokens))
        whole = {"tokens": torch.tensor(tokens), "valid_length": torch.tensor([len(tokens)])}
        feeds.append(empty | whole | {"rope_cos": cos, "rope_sin": sin})
    results = dict(zip(texts, graphs.reference("prefill", feeds), strict=True))
    for branch in branches:
        branch.kv = PromptKV(results[branch.tokens]["new_keys"], results[branch.tokens]["new_values"])


def _with_fixed_attention(run: Callable[[Shape, Tensors], Tensors], shape: Shape, feed: Tensors) -> Tensors:
    """Both sides prune the same tokens, or a near tie would pass for a fault. The probes check the real attention."""
    result = dict(run(shape, feed))
    if (paid := result.get("attention")) is not None:
        result["attention"] = torch.rand(paid.shape[1:], generator=generator("attention")).expand_as(paid)
    return result
