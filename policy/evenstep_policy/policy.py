"""What a policy of any family does: an observation in, a chunk of actions out, in steps that a scheduler can order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from evenstep_policy.draws import Draws, checked_noise, checked_seeds, guide_toward
from evenstep_policy.errors import InvalidInput, NonFiniteOutput
from evenstep_policy.graphs import GraphName, Shape
from evenstep_policy.observation import ActionChunk, Observation
from evenstep_policy.robots.adapter import RobotAdapter
from evenstep_policy.robots.base import Array
from evenstep_policy.settings import AS_SET, MAX_PROMPT_TOKENS, PolicySettings, Sampling

# Runs one short piece of device work to its end and returns the result, or raises to end the job.
Turn = Callable[[Callable[[], Any]], Any]


class Job(Protocol):
    """One request, between `prepare` and `finish`."""

    seed: int

    @property
    def done(self) -> bool: ...

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def prompt_cached(self) -> bool: ...

    @property
    def forward_passes(self) -> int: ...


J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class Step:
    """One call of one graph, and the jobs that it advances."""

    shape: Shape
    jobs: Sequence[Job]


class Shown(NamedTuple):
    """What the model is shown for one observation."""

    image: Array  # uint8 RGB [H, W, 3]
    text: str
    state_rows: Array  # [rows, width], in the model's units


class Policy(ABC, Generic[J]):
    """Any thread may call `prepare`. The methods that take jobs belong to the one thread that owns the device."""

    settings: PolicySettings
    robot: RobotAdapter
    job_bytes: int  # of host memory that a job holds while it waits, for each sample
    batched: tuple[GraphName, ...]  # the stages in which jobs can share a call
    modes: tuple[str, ...] = ("policy",)
    max_prompt_tokens = MAX_PROMPT_TOKENS
    noise_shape: tuple[int, int] | None = None  # [chunk, model width], in a family whose `prepare` calls `draws`

    @abstractmethod
    def prepare(
        self, observation: Observation, seed: int, sampling: Sampling = AS_SET, actions_only: bool = False
    ) -> J:
        """Checks the request, and does all the work that needs no device. `actions_only` forgoes any video."""

    @abstractmethod
    def next_step(self, jobs: Sequence[J]) -> Step:
        """Says what `step` would do: advance the first job, and with it any others that can share its call."""

    @abstractmethod
    def step(self, jobs: Sequence[J]) -> Step:
        """Makes one call of one graph. None of `jobs` may be done."""

    @abstractmethod
    def shared_shape(self, jobs: Sequence[J]) -> Shape | None:
        """Returns the one call that would hold the next batched step of all `jobs`, if the plan has one."""

    @abstractmethod
    def remaining_shapes(self, job: J) -> list[Shape]:
        """Lists the calls that `job` still needs if it shares none."""

    @abstractmethod
    def finish(self, job: J) -> ActionChunk:
        """Waits for the device, and returns the actions. Raises `NonFiniteOutput` rather than return NaN."""

    @abstractmethod
    def usual_shapes(self, prompt: str) -> list[Shape]:
        """Lists the calls of a request in the middle of an episode, by which capacity is planned."""

    @abstractmethod
    def shown(self, observation: Observation) -> Shown: ...

    def infer(self, observation: Observation, seed: int, sampling: Sampling = AS_SET) -> ActionChunk:
        job = self.prepare(observation, seed, sampling, actions_only=True)
        while not job.done:
            self.step([job])
        return self.finish(job)

    def draws(self, observation: Observation, seed: int, sampling: Sampling, origin: Array | None) -> Draws:
        """For `prepare`: checks the seed, the noise and the previous actions, and says what to sample."""
        assert self.noise_shape
        seeds, noise, guide = checked_seeds(seed, sampling.num_samples or 1), None, None
        if sampling.noise is not None:
            noise = checked_noise(sampling.noise, len(seeds), self.noise_shape)
        if sampling.previous_actions is not None:
            rows = self.robot.previous_rows(observation, sampling.previous_actions, origin)
            guide = guide_toward(rows, sampling, self.noise_shape)
        return Draws(seeds, noise, guide)

    def chunk_of(self, rows: Array, origin: Array | None, seed: int) -> ActionChunk:
        """For `finish`: turns the model's [samples, chunk, model width] into the robot's actions."""
        robot, settings, rows = self.robot, self.settings, rows[..., : self.robot.row_width]
        if not np.isfinite(rows).all() or not np.isfinite(samples := [robot.actions(r, origin) for r in rows]).all():
            raise NonFiniteOutput("the model produced NaN or infinity")
        first, *others = samples
        return ActionChunk(first, settings.action_space, settings.conditioning_fps, seed, robot.warnings, tuple(others))

    def prompt_calls(self, job: J) -> int:
        """Counts the calls that `job` needs only because its prompt is new. Many make it bulk work."""
        return 0

    def expect_seed(self, seed: int) -> None:
        """Gets ready for a request that has not arrived yet. Any thread may call it."""

    @property
    def format_advice(self) -> str:
        """What to tell a user whose data `with_other_format` fits better."""
        return ""

    def with_other_format(self) -> "Policy[J] | None":
        """Returns this policy with its text in the other format that training may have used, if there are two."""
        return None

    @property
    def cached_bytes(self) -> int:
        """Device memory that it keeps from one request to the next."""
        return 0

    def video_bytes(self) -> int:
        """Returns the size of `predicted_video`. Raises `InvalidInput` if this policy predicts none."""
        raise InvalidInput("return_video", "this policy predicts no video")

    def load_video_decoder(self) -> None:
        raise NotImplementedError

    def predicted_video(self, job: J, turn: Turn) -> Array:
        """Decodes what a finished job expects to see, as uint8 [frames, H, W, 3]. Not for the device's thread."""
        raise NotImplementedError

    def close(self) -> None:
        """Frees what it holds on the device. Its graphs are their loader's to close."""
