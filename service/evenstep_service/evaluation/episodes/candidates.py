"""What is evaluated: a checkpoint in this process, or a server. Either knows its robot before any weights load."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.observer import Observer
from evenstep_policy.errors import CheckpointError, EvenstepError, InvalidInput, NonFiniteOutput, SettingsError
from evenstep_policy.observation import Observation
from evenstep_policy.policy import Job, Policy
from evenstep_policy.robots.base import Array
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PRESETS, PolicyFlags
from evenstep_service.config.source import PolicySource
from evenstep_service.evaluation.episodes.training_run import checkpoints_in, step_of
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.loader import load_source
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.observations import as_request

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
        opened = source.open()
        self.name, self._source, self.is_of_a_run = name, replace(source, checkpoint=opened), is_of_a_run
        self.folder, self.step = opened.folder, step_of(opened.folder) if opened.folder else None
        self.robot = Robot.of(opened.resolve_settings(source.settings))

    @contextmanager
    def run(self, observer: Observer) -> Iterator[Running]:
        with closing(load_source(self._source, observer, warm=False)) as loaded:
            policy, other = loaded.policy, loaded.policy.with_other_format()
            reworded = partial(_predict_here, other) if other else None
            yield Running(loaded.fingerprint, partial(_predict_here, policy), reworded, policy.format_advice)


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
        requests = [as_request(each) | {"seed": seed} for each, seed in zip(observations, seeds, strict=True)]
        chunks: list[Array] = []
        for reply in client.infer_batch(requests, **self._sampling):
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


class Lineup:
    """The policies that the flags name, from the first on: `server` with its `sampling`, or else `--checkpoint`."""

    def __init__(
        self, flags: PolicyFlags, credentials: Credentials, server: str | None, sampling: Mapping[str, Any]
    ) -> None:
        self._flags, self._credentials, self._server, self._sampling = flags, credentials, server, sampling
        self.candidates: list[Candidate] = []
        self.left_out: dict[str, str] = {}  # checkpoints of a training run, with the reasons
        if server is None:
            self._add_checkpoints(flags)
        else:
            self.candidates.append(ServerCandidate(server, server, credentials, sampling))

    def add(self, name: str, dataset: str) -> None:
        """Adds what `--compare` names."""
        if name in PRESETS:
            self.candidates.append(self._with_preset(name, Path(dataset).expanduser()))
        elif (found := re.fullmatch(r"([^/]+:\d+)(?:/([^/]+))?", name)) and not os.path.exists(name):
            self.candidates.append(ServerCandidate(name, found[1], self._credentials, {"policy": found[2]}))
        else:
            self._add_checkpoints(replace(self._flags, checkpoint=name, revision=None))

    def _add_checkpoints(self, flags: PolicyFlags) -> None:
        """Adds a checkpoint, or those of a training run that are not here yet, with the latest first."""
        name, source = str(flags.checkpoint), flags.source()
        try:
            return self.candidates.append(LocalCandidate(name, source))
        except CheckpointError:
            if not (folders := list(map(str, checkpoints_in(Path(name).expanduser())))):
                raise
        for folder in folders:
            try:
                candidate = LocalCandidate(folder, replace(source, checkpoint=folder), is_of_a_run=True)
                if all(candidate.folder != each.folder for each in self.candidates):
                    self.candidates.append(candidate)
            except CheckpointError as error:  # such as the one that a trainer is still writing
                self.left_out[folder] = str(error)
                logger.warning("%s", one_line(f"{folder} is left out: {error}"))
        if self.left_out.keys() >= set(folders):
            raise CheckpointError(f"no checkpoint of the run {name} can be opened: {self.left_out[folders[0]]}")

    def _with_preset(self, name: str, dataset: Path) -> Candidate:
        """Returns the first policy with a preset laid over its flags."""
        flags, (settings, options) = self._flags, PRESETS[name]
        if self._server is not None:
            if options:
                raise SettingsError(f"--compare {name}: a request cannot change a server's engines; name a second one")
            return ServerCandidate(name, self._server, self._credentials, {**self._sampling, **settings})
        if options.get("precision") == "fp8":
            options = options | {"calibration": flags.options.calibration or dataset}
        changed = replace(flags, settings={**flags.settings, **settings}, options=replace(flags.options, **options))
        return LocalCandidate(name, replace(changed, checkpoint=self.candidates[0].name).source())
