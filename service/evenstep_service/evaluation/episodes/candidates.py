"""What is evaluated: a checkpoint in this process, or a server. Either knows its robot before any weights load."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evenstep_client import PolicyClient, PolicyError
from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES, image_key, state_key
from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError, InvalidInput, NonFiniteOutput
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Job, Policy
from evenstep_policy.robots.base import Array
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.source import PolicySource
from evenstep_service.evaluation.episodes.training_run import step_of
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.loader import load_source
from evenstep_service.storage.datasets.features import Robot

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 10
_REFUSALS = ("INVALID_INPUT", "NON_FINITE_OUTPUT", "LIMIT_EXCEEDED")  # of one observation; others end the evaluation


class Refused(EvenstepError):
    """The policy gave no actions for the observation at `index` of a batch."""

    def __init__(self, cause: str, index: int) -> None:
        super().__init__(cause)
        self.index = index


Predict = Callable[[Sequence[Observation], Sequence[int]], list[Array]]  # with a seed for each; raises `Refused`


@dataclass(frozen=True)
class Running:
    fingerprint: str
    predict: Predict
    predict_with_other_caption: Predict | None = None  # a server's caption format is fixed
    format_advice: str = ""  # for where that predicts better


class LocalCandidate:
    """Gives the model's own actions, which no limit has clamped."""

    def __init__(self, name: str, source: PolicySource, is_of_a_run: bool = False) -> None:
        self.name, self._source, self.is_of_a_run = name, replace(source, checkpoint=source.open()), is_of_a_run
        self.folder = self._source.open().folder
        self.step = None if self.folder is None else step_of(self.folder)
        self.robot = Robot.of(self._source.open().resolve_settings(source.settings))

    @contextmanager
    def run(self, observer: Observer) -> Iterator[Running]:
        with closing(load_source(self._source, observer, warm=False)) as loaded:
            other = loaded.policy.with_other_format()
            reworded = partial(_predict_here, other) if other else None
            yield Running(
                loaded.fingerprint, partial(_predict_here, loaded.policy), reworded, loaded.policy.format_advice
            )


def _predict_here(policy: Policy, observations: Sequence[Observation], seeds: Sequence[int]) -> list[Array]:
    jobs, chunks = list[Job](), list[Array]()
    try:
        for observation, seed in zip(observations, seeds, strict=True):
            jobs.append(policy.prepare(observation, seed))
    except InvalidInput as error:
        raise Refused(str(error), len(jobs)) from None
    while waiting := [job for job in jobs if not job.done]:
        # The job that is furthest behind goes first, so that all reach the same step and can share its call.
        policy.step(sorted(waiting, key=lambda job: -len(policy.remaining_shapes(job))))
    try:
        for job in jobs:
            chunks.append(policy.finish(job).actions)
    except NonFiniteOutput as error:
        raise Refused(str(error), len(chunks)) from None
    return chunks


class ServerCandidate:
    """`sampling` holds the settings that a request may change."""

    folder, step, is_of_a_run = None, None, False

    def __init__(self, name: str, address: str, credentials: Credentials, sampling: Mapping[str, Any]) -> None:
        self.name, self._address, self._credentials, self._sampling = name, address, credentials, sampling
        self._warned: set[str] = set()
        with self._credentials.connected(self._address) as client:
            info = client.info(_SECONDS_TO_CONNECT, sampling.get("policy"))
        if not info.get("robot"):
            raise EvenstepError(f"the server at {address} describes no robot, since it has no policy")
        self.robot, self._fingerprint = Robot.served(info), info["policy_fingerprint"]

    @contextmanager
    def run(self, observer: Observer) -> Iterator[Running]:
        with self._credentials.connected(self._address) as client:
            yield Running(self._fingerprint, partial(self._predict, client))

    def _predict(self, client: PolicyClient, observations: Sequence[Observation], seeds: Sequence[int]) -> list[Array]:
        requests = [_as_request(each) | {"seed": seed} for each, seed in zip(observations, seeds, strict=True)]
        largest = max(sum(image.nbytes for image in each.images.values()) for each in observations)
        step, chunks = max(1, MAX_MESSAGE_BYTES // 2 // largest), list[Array]()
        for start in range(0, len(requests), step):
            for reply in client.infer_batch(requests[start : start + step], **self._sampling):
                if isinstance(reply, PolicyError):
                    raise Refused(reply.details(), len(chunks)) if reply.reason in _REFUSALS else reply
                if reply["policy_fingerprint"] != self._fingerprint:
                    raise EvenstepError(f"the policy at {self._address} changed during the evaluation; run it again")
                self._warn_once(reply["warnings"])
                if reply["clamped"]:
                    self._warn_once("it clamps some chunks, and they are scored as it sent them")
                chunks.append(reply["actions"])
        return chunks

    def _warn_once(self, warning: str) -> None:
        if warning and warning not in self._warned:
            self._warned.add(warning)
            logger.warning("%s: %s", self._address, one_line(warning))


Candidate = LocalCandidate | ServerCandidate


def _as_request(observation: Observation) -> dict[str, Any]:
    images = {image_key(name): image for name, image in observation.images.items()}
    return {"prompt": observation.prompt} | images | {state_key(name): v for name, v in observation.state.items()}
