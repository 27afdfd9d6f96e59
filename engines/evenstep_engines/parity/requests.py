"""Whole requests, from an image and a sentence to actions, through the engine and through the reference.

Unlike probes, they give the denoiser the keys that the engine's own prefill made, and feed each step's error into the
next. The sampler runs on the host for both sides, so they differ in the graphs alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from evenstep_engines.backends.base import DTYPES, Engine
from evenstep_engines.build_spec import PolicyBuildSpec
from evenstep_engines.cache.verdict import Check
from evenstep_engines.observer import Observer, OnDevice
from evenstep_engines.parity.compare import require_finite, run_from_host
from evenstep_engines.parity.distances import distance
from evenstep_engines.parity.limits import is_exact, request_limit
from evenstep_engines.parity.probes import generator, random_image
from evenstep_engines.parity.reference import run_reference
from evenstep_policy.cosmos3.kv_cache import PromptCache, PromptKV
from evenstep_policy.cosmos3.policy import Job, Policy
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.settings import MAX_PROMPT_TOKENS, MAX_SEED, Sampling
from evenstep_policy.cosmos3.tokenizer import Tokenizer
from evenstep_policy.graphs import Shape, Tensors, TextPlan, VariantPlan
from evenstep_policy.observation import Observation

PROMPTS = (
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
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _HostGraphs:
    """Takes and returns host tensors, wherever `run` computes."""

    plan: TextPlan
    dtype: torch.dtype
    run: Callable[[Shape, Tensors], Tensors]
    device: torch.device = _HOST

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor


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
        return 2 * len(PROMPTS)


def compare_requests(
    build: PolicyBuildSpec, tokenizer: Tokenizer, engine: Engine, observer: Observer, on_device: OnDevice
) -> Check:
    """The median request's actions against float32's. That has no FP8 rounding, so the error includes it."""
    exact = all(map(is_exact, build.specs))
    prompts, phase, total = PROMPTS[:1] if exact else PROMPTS, "verifying whole requests", 2 if exact else 3
    observer.progress(phase, 0, total)
    plain = replace(build, specs=[replace(spec, scales=None) for spec in build.specs])
    expected = _reference_actions(plain, "fp32", tokenizer, prompts, engine.device, on_device)
    require_finite(expected, "a whole request")
    observer.progress(phase, 1, total)
    eager = None
    if not exact:
        rounded = _reference_actions(build, "bf16", tokenizer, prompts, engine.device, on_device)
        eager = list(map(distance, rounded, expected))
        observer.progress(phase, 2, total)

    def run(shape: Shape, feed: Tensors) -> Tensors:
        result: Tensors = on_device(partial(run_from_host, engine, shape, feed))
        return result

    policy, jobs = _start(build, tokenizer, _HostGraphs(build.specs[0].plan, build.specs[0].dtype, run), prompts)
    measured = list(map(distance, _actions(policy, jobs), expected))
    observer.progress(phase, total, total)
    error = median(measured) if np.isfinite(measured).all() else np.inf
    return Check("requests", "all", [job.prompt_tokens for job in jobs], error, request_limit(eager), "actions")


def _reference_actions(
    build: PolicyBuildSpec,
    precision: str,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    device: torch.device,
    on_device: OnDevice,
) -> list[Tensor]:
    specs = {spec.name: spec for spec in build.specs}

    def run(shape: Shape, feed: Tensors) -> Tensors:
        rows = [{name: tensor[row : row + 1] for name, tensor in feed.items()} for row in range(shape.rows)]
        results = run_reference(specs[shape.name], precision, rows, device, on_device)
        return {name: torch.cat([result[name] for result in results]) for name in results[0]}

    policy, jobs = _start(
        build, tokenizer, _HostGraphs(_OneCall(build.specs[0].plan.variants), DTYPES[precision], run), prompts
    )
    branches = [branch for job in jobs for branch in job.trajectory.branches]
    texts = list(dict.fromkeys(branch.tokens for branch in branches))
    empty, feeds = replace(specs["prefill"], precision=precision).zeros(Shape("prefill", 1, 0)), []
    for tokens in texts:  # each whole, in one chunk
        cos, sin = Rope(build.checkpoint.config).text(0, len(tokens))
        whole = {"tokens": torch.tensor(tokens), "valid_length": torch.tensor([len(tokens)])}
        feeds.append(empty | whole | {"rope_cos": cos, "rope_sin": sin})
    results = dict(zip(texts, run_reference(specs["prefill"], precision, feeds, device, on_device), strict=True))
    for branch in branches:
        branch.kv = PromptKV(results[branch.tokens]["new_keys"], results[branch.tokens]["new_values"])
    return _actions(policy, jobs)


def _start(
    build: PolicyBuildSpec, tokenizer: Tokenizer, graphs: _HostGraphs, prompts: Sequence[str]
) -> tuple[Policy, list[Job]]:
    settings, jobs = build.settings, []
    graphs = replace(graphs, run=partial(_with_fixed_attention, graphs.run))
    policy = Policy(build.checkpoint.config, settings, tokenizer, graphs, PromptCache(0))
    for prompt in prompts:
        random = generator(prompt)
        image = random_image(settings.image_height, settings.image_width, random)[0].numpy()
        seed = int(torch.randint(MAX_SEED, (), generator=random))
        observation = Observation(prompt, image, state=policy.robot.resting_state())
        jobs.append(
            policy.prepare(observation, seed, Sampling(min(settings.num_steps, _MOST_STEPS)), actions_only=True)
        )
    return policy, jobs


def _with_fixed_attention(run: Callable[[Shape, Tensors], Tensors], shape: Shape, feed: Tensors) -> Tensors:
    """Both sides prune the same tokens, or a near tie would pass for a fault. The probes check the real attention."""
    result = dict(run(shape, feed))
    if (paid := result.get("attention")) is not None:
        result["attention"] = torch.rand(paid.shape[1:], generator=generator("attention")).expand_as(paid)
    return result


def _actions(policy: Policy, jobs: Sequence[Job]) -> list[Tensor]:
    """As the model gives them: in a reply, the same rotation can have either of two quaternions."""
    while waiting := [job for job in jobs if not job.done]:
        # Images and prompts first, so that the jobs share their denoise calls.
        policy.step(
            sorted(waiting, key=lambda job: (policy.next_step([job]).shape.graph == "denoise", job.trajectory.step))
        )
    first, width = policy.settings.history_length, policy.robot.row_width
    return [policy.layout.split(job.trajectory.state)["action"][first:, :width] for job in jobs]
