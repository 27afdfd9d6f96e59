"""The whole requests with which the gate checks a Cosmos3 policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from evenstep_engines.family import HostGraphs
from evenstep_engines.parity.probes import generator, random_image
from evenstep_policy.cosmos3.checkpoint.config import ModelConfig
from evenstep_policy.cosmos3.denoising import Branch
from evenstep_policy.cosmos3.graphs import VariantPlan
from evenstep_policy.cosmos3.kv_cache import PromptCache, PromptKV
from evenstep_policy.cosmos3.policy import Cosmos3Policy
from evenstep_policy.cosmos3.rope import Rope
from evenstep_policy.cosmos3.settings import Cosmos3Settings
from evenstep_policy.cosmos3.tokenizer import Tokenizer
from evenstep_policy.graphs import Shape, Tensors
from evenstep_policy.observation import Observation
from evenstep_policy.settings import MAX_PROMPT_TOKENS, MAX_SEED, Sampling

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


def answer_requests(
    config: ModelConfig, settings: Cosmos3Settings, tokenizer: Tokenizer, graphs: HostGraphs, count: int
) -> tuple[list[Tensor], list[int]]:
    graphs.run = partial(_with_fixed_attention, graphs.run)
    if graphs.reference:
        graphs.plan = _OneCall(graphs.plan.variants)
    policy, jobs = Cosmos3Policy(config, settings, tokenizer, graphs, PromptCache(0)), []
    sampling = Sampling(min(settings.num_steps, _MOST_STEPS))
    for prompt in PROMPTS[:count]:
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
