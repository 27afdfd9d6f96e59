"""Asks a policy what a recording's server was asked, one request at a time, and measures how the answers differ."""

import gc
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenstep_client.protocol.messages import DEFAULT_NAME, InputError, Request
from evenstep_client.protocol.proto import ACTION_SPACE_NAMES, request_from_proto
from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_engines.cache.identity import weights_identity
from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError, NonFiniteOutput, SettingsError
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.base import Column, RobotSpec, with_nearest_signs
from evenstep_policy.robots.choice import ROBOT_FLAGS
from evenstep_policy.robots.description import parse_robot
from evenstep_service.config.source import PolicySource, about
from evenstep_service.errors import ServingError
from evenstep_service.messages import observation_of, sampling_of
from evenstep_service.runtime.action_limits import check_samples
from evenstep_service.runtime.loader import load_source
from evenstep_service.storage.recording import messages
from evenstep_service.storage.recording.reading import Entry

if TYPE_CHECKING:
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
Requests = Callable[[], Iterator[Entry]]  # each call reads the recordings anew

# The default tolerance, as a share of a value's scale. FP8 gets no more, or most wrong policies would pass.
_ROUNDING = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1, "fp8": 0.1}
_LEAST_TOLERANCE = 1e-3  # in any unit, for values that hardly moved in training
_UNIT_SCALES = {"degree": 180 / np.pi, "percent": 100}  # without statistics; any other unit's is 1
# The settings that follow from a robot's description.
_DESCRIBED = (
    "robot",
    "domain_name",
    "image_height",
    "image_width",
    "resolution",
    "use_state",
    "history_length",
    "action_space",
)


@dataclass(frozen=True)
class Comparison:
    """Differences are the largest in the chunk, in the actions' own units.

    An outcome is sent, clamped, refused or NaN. Where either is NaN, there are no differences.
    """

    request_id: str
    recorded_fingerprint: str
    shared_call: bool
    recorded_outcome: str
    replayed_outcome: str | None = None
    arm_difference: float | None = None  # over all columns but the grippers
    gripper_difference: float | None = None  # over the columns with "gripper" in their names
    error: str | None = None  # why there is nothing to compare
    column_differences: dict[str, float] = field(default_factory=dict)
    share_of_default: float = 0.0  # the largest difference, with each value's default tolerance as its unit

    @property
    def difference(self) -> float:
        return max(self.arm_difference or 0.0, self.gripper_difference or 0.0)


@dataclass(frozen=True)
class Pairing:
    """A policy in the recording, and the one that answered in its place."""

    recorded_fingerprint: str
    replayed_fingerprint: str
    changes: list[str]


class Answer(NamedTuple):
    """What a policy gave for one request."""

    samples: Sequence[NDArray[Any]]  # its chunks
    action_space: str
    columns: Sequence[Column]
    precision: str

    @property
    def form(self) -> str:
        """Words all in which two answers must be alike to be compared."""
        layout = ", ".join(f"{each.name} ({each.width}, {each.unit or 'no unit'})" for each in self.columns)
        several = f"{len(self.samples)} samples of " if len(self.samples) > 1 else ""
        return f"{several}{len(self.samples[0])} {self.action_space} actions of {layout}"


class Worst(NamedTuple):
    comparison: Comparison
    recorded: NDArray[Any]
    replayed: NDArray[Any]
    robot: RobotSpec


@dataclass
class Replay:
    tolerance: float | None  # None stands for each value's default
    pairings: dict[str, Pairing] = field(default_factory=dict)  # by recorded fingerprint
    comparisons: list[Comparison] = field(default_factory=list)
    worst: Worst | None = None
    default_tolerances: dict[str, float] = field(default_factory=dict)  # by label; the largest that was used

    def size(self, comparison: Comparison) -> float:
        """Gives its difference in the unit of the tolerance."""
        return comparison.share_of_default if self.tolerance is None else comparison.difference

    def passes(self, comparison: Comparison) -> bool:
        is_close = self.size(comparison) <= (1 if self.tolerance is None else self.tolerance)
        return comparison.replayed_outcome == comparison.recorded_outcome and is_close

    @property
    def failed(self) -> list[Comparison]:
        return [each for each in self.comparisons if not self.passes(each)]

    def add(self, record: RecordedRequest, outcome: str | None, **found: Any) -> None:
        """Notes what became of one request. `found` holds further fields of its `Comparison`."""
        sent = record.result
        before = "refused" if sent.HasField("error") else "clamped" if sent.response.clamped else "sent"
        before = "NaN" if messages.ended_in_nan(record) else before
        names = record.request_id, record.policy_fingerprint
        self.comparisons.append(Comparison(*names, record.shared_call, before, outcome, **found))

    def compare(
        self,
        policy: RecordedPolicy,
        record: RecordedRequest,
        now: Answer,
        outcome: Callable[[], str],
        sent: Mapping[int, NDArray[Any]] | None = None,
    ) -> None:
        """Notes how far a request's answer is from the model's recorded samples, or from those in `sent` by index.

        `outcome` is asked only if the two can be compared.
        """
        robot, space = messages.recorded_robot(policy), ACTION_SPACE_NAMES[policy.info.settings.action_space]
        samples = [(sent or {}).get(index, each) for index, each in enumerate(messages.model_samples(record, policy))]
        if now.form != (before := Answer(samples, space, robot.columns, policy.info.precision)).form:
            return self.add(record, None, error=f"cannot compare {now.form} with {before.form}")
        if messages.ended_in_nan(record):
            return self.add(record, outcome())
        recorded = np.concatenate(before.samples)
        replayed = with_nearest_signs(robot.columns, np.concatenate(now.samples), recorded)
        sizes = {name: float(abs(replayed - recorded)[:, part].max()) for name, part in robot.slices.items()}
        arm = max((size for name, size in sizes.items() if "gripper" not in name), default=None)
        gripper = max((size for name, size in sizes.items() if "gripper" in name), default=None)
        allowed = default_tolerances(robot, (before.precision, now.precision))
        for label, size in zip(robot.labels, allowed.tolist(), strict=True):
            self.default_tolerances[label] = max(size, self.default_tolerances.get(label, 0))
        found = {"column_differences": sizes, "share_of_default": float((abs(replayed - recorded) / allowed).max())}
        self.add(record, outcome(), arm_difference=arm, gripper_difference=gripper, **found)
        if self.worst is None or self.size(self.comparisons[-1]) > self.size(self.worst.comparison):
            self.worst = Worst(self.comparisons[-1], recorded, replayed, robot)


def default_tolerances(robot: RobotSpec, precisions: Sequence[str]) -> NDArray[Any]:
    """Says how far rounding in the coarsest of these precisions may move each value of a row, in its unit.

    A model rounds its own numbers, so the scale is what 1 of those is to the robot: half the training data's range.
    """
    scales = np.array([_UNIT_SCALES.get(each.unit, 1) for each in robot.columns for _ in range(each.width)])
    if robot.action_normalization.statistics:
        low, high = robot.action_normalization.span
        scales = (high - low) / 2
    share = max(_ROUNDING.get(each, _ROUNDING["fp32"]) for each in precisions)
    return np.maximum(share * scales, _LEAST_TOLERANCE)


def replay(result: Replay, requests: Requests, sources: Mapping[str, PolicySource], observer: Observer) -> None:
    """Replays each request in this process, on the policy of its name. That of `--checkpoint` alone takes them all."""
    named: dict[str, list[RecordedPolicy]] = {}
    for policy, _ in requests():
        name = DEFAULT_NAME if sources.keys() == {DEFAULT_NAME} else policy.info.policy or DEFAULT_NAME
        if policy not in named.setdefault(name, []):
            named[name].append(policy)
    for name, source in sources.items():
        with about(name):
            checkpoint, policies = source.open(), named.pop(name, [])
            wanted = [_as_recorded(source, checkpoint, policy) for policy in policies]
            # Each set of settings has its own pass, so that one policy is loaded at a time.
            for each in (each for index, each in enumerate(wanted) if each not in wanted[:index]):
                alike = [policy for policy, own in zip(policies, wanted, strict=True) if own == each]
                chosen = (entry for entry in requests() if entry[0] in alike)
                _replay_on(result, chosen, replace(each, checkpoint=checkpoint), observer)
                gc.collect()
    if named:
        logger.warning("the requests of %s are left out; --policy NAME=CHECKPOINT replays them", ascii(sorted(named)))


def _as_recorded(source: PolicySource, checkpoint: "Checkpoint", policy: RecordedPolicy) -> PolicySource:
    """The plan comes along because padding changes the last bits."""
    options = source.options
    rows = policy.max_rows if options.max_rows is None else options.max_rows
    buckets = tuple(policy.prompt_buckets) if options.prompt_buckets is None else options.prompt_buckets
    settings = messages.recorded_settings(policy)
    # Statistics belong with the weights, so another fine-tune's own description beats the recorded one.
    weights = json.loads(policy.identities_json).get("denoise", {}).get("weights")
    own = partial(weights_identity, *checkpoint.weights_of("denoise"), options.cache_folder)
    retrained = checkpoint.describes_its_robot and own() != weights
    if isinstance(settings["robot"], dict) and (retrained or "robot" in source.settings):
        settings = {name: value for name, value in settings.items() if name not in _DESCRIBED}
    elif isinstance(settings["robot"], dict) and not source.settings.keys() & ROBOT_FLAGS:
        settings["robot"] = parse_robot(settings["robot"], Path())  # as it was served, whatever the checkpoint says
    settings |= source.settings
    try:
        checkpoint.resolve_settings(settings)  # before any policy is loaded
    except SettingsError as error:
        info = policy.info
        whose = f"the recorded policy {info.policy or DEFAULT_NAME} ({info.family}, {info.policy_fingerprint})"
        advice = "--policy NAME=CHECKPOINT or --fingerprint replays only a part of a recording"
        raise SettingsError(f"this checkpoint cannot run as {whose} did: {error}; {advice}") from None
    return replace(source, settings=settings, options=replace(options, max_rows=rows, prompt_buckets=buckets))


def _replay_on(result: Replay, requests: Iterator[Entry], source: PolicySource, observer: Observer) -> None:
    with closing(load_source(source, observer, warm=False)) as loaded:
        own = loaded.policy.robot.spec
        for policy, record in requests:
            if (fingerprint := record.policy_fingerprint) not in result.pairings:
                result.pairings[fingerprint] = Pairing(fingerprint, loaded.fingerprint, _changes(policy, loaded))
            try:
                request = request_from_proto(record.request)
                sampling = sampling_of(request, loaded.policy)
                chunk = loaded.policy.infer(observation_of(request, own), record.seed, sampling)
            except NonFiniteOutput:
                result.add(record, "NaN")
            except (EvenstepError, InputError) as error:
                result.add(record, None, error=str(error))
            else:
                answer = Answer(chunk.samples, chunk.action_space, own.columns, loaded.precision)
                result.compare(policy, record, answer, partial(_outcome, chunk, request, policy))


def _outcome(chunk: ActionChunk, request: Request, policy: RecordedPolicy) -> str:
    """Says what the recorded limits would have made of the chunk."""
    robot, on_limit = messages.recorded_robot(policy), messages.on_limit(policy)
    try:
        first, *_ = check_samples(chunk, request, robot, on_limit, count=lambda kind: None)
    except ServingError:
        return "refused"
    return "clamped" if first.clamped else "sent"


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """So that a change names the part of the robot's description, rather than repeat all of it."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _changes(policy: RecordedPolicy, loaded: "LoadedPolicy") -> list[str]:
    before = json.loads(policy.identities_json) | {"setting": _flat(json.loads(policy.settings_json))}
    after = {**loaded.identities, "setting": _flat(json.loads(json.dumps(loaded.policy.settings.as_json())))}
    parts: dict[str, list[str]] = {}  # most changes are the same in all three graphs
    for part, values in after.items():
        for name, value in values.items():
            if (old := before.get(part, {}).get(name)) != value:
                parts.setdefault(f"{name}: {old} -> {value}", []).append(part)
    changes = [f"{change} ({', '.join(where)})" for change, where in parts.items()]
    return changes if changes or loaded.fingerprint == policy.info.policy_fingerprint else ["tokenizer"]
