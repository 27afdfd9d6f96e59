"""π0.5 as a family: its graphs, and the policy that drives them."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from evenstep_engines.backends.base import Backend
from evenstep_engines.build_spec import base_precision
from evenstep_engines.family import Family, HostGraphs
from evenstep_engines.graph_spec import GraphSpec
from evenstep_engines.options import EngineOptions
from evenstep_engines.parity.probes import generator, random_image
from evenstep_engines.pi05.graphs import DenoiseSpec, EncodeSpec, PrefillSpec
from evenstep_engines.pi05.plan import policy_plan
from evenstep_engines.runner import GraphRunner
from evenstep_policy.model.fp8 import Scales
from evenstep_policy.observation import Observation
from evenstep_policy.pi05.checkpoint import Pi05Checkpoint
from evenstep_policy.pi05.policy import ONE_STEP, Pi05Policy
from evenstep_policy.pi05.settings import Pi05Settings
from evenstep_policy.pi05.tokenizer import Tokenizer

_TASKS = ("pick up the cup", "put the block in the bowl", "open the drawer")


class Pi05Family(Family):
    checkpoint: Pi05Checkpoint
    settings: Pi05Settings

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.settings.tokenizer or self.checkpoint.tokenizer, self.checkpoint.config.vocabulary)

    @property
    def tokenizer_digest(self) -> str:
        return self.tokenizer.digest

    def specs(self, options: EngineOptions, backend: Backend, scales: Scales | None = None) -> list[GraphSpec]:
        plan = policy_plan(self.checkpoint.config, self.settings, options)
        checkpoint = replace(self.checkpoint, recipe=self.settings.recipe)  # for openpi's folders, a flag chose it
        common = checkpoint, plan, base_precision(options, backend)
        shared = not backend.builds  # a built engine holds weights of its own
        one_step = DenoiseSpec(*common, variant=ONE_STEP, shares_weights=shared, changes_answer=False, num_steps=None)
        whole = DenoiseSpec(*common, num_steps=self.settings.num_steps)
        return [EncodeSpec(*common), PrefillSpec(*common), whole, one_step]

    def make_policy(self, graphs: GraphRunner | HostGraphs, options: EngineOptions | None = None) -> Pi05Policy:
        return Pi05Policy(self.checkpoint.config, self.settings, self.tokenizer, graphs)

    def answer_requests(self, graphs: HostGraphs, count: int) -> tuple[list[Tensor], list[int]]:
        policy, jobs = self.make_policy(graphs), []
        for seed, task in enumerate(_TASKS[:count]):
            cameras = self.settings.robot.cameras.names
            views = {name: random_image(240, 320, generator(task, name))[0].numpy() for name in cameras}
            jobs.append(policy.prepare(Observation(task, None, views, policy.robot.resting_state()), seed))
        while waiting := [job for job in jobs if not job.done]:  # prefixes first, so that they share the expert's call
            policy.step(sorted(waiting, key=lambda job: -len(policy.remaining_shapes(job))))
        return [job.samples[0][0, :, : policy.robot.row_width] for job in jobs], [job.length for job in jobs]


FAMILY = Pi05Family
