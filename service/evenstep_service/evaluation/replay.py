"""Asks a policy what a recording's server was asked, one request at a time, and measures how the answers differ."""

import gc
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from evenstep_policy.errors import EvenstepError, NonFiniteOutput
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
from evenstep_service.storage.recording.reading import Entry, Recording

if TYPE_CHECKING:
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
Samples = Sequence[NDArray[Any]]  # one request's chunks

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

    def passes(self, tolerance: float | None) -> bool:
        """None stands for each value's default tolerance."""
        is_close = self.share_of_default <= 1 if tolerance is None else self.difference <= tolerance
        return self.replayed_outcome == self.recorded_outcome and is_close


@dataclass(frozen=True)
class Pairing:
    """A policy in the recording, and the one that answered in its place."""

    recorded_fingerprint: str
    replayed_fingerprint: str
    changes: list[str]


class Worst(NamedTuple):
    comparison: Comparison
    recorded: NDArray[Any]
    replayed: NDArray[Any]
    robot: RobotSpec


@dataclass
class Replay:
    pairings: dict[str, Pairing] = field(default_factory=dict)  # by recorded fingerprint
    comparisons: list[Comparison] = field(default_factory=list)
    worst: Worst | None = None
    default_tolerances: dict[str, float] = field(default_factory=dict)  # by label; the largest that was used

    def add(self, record: RecordedRequest, outcome: str | None, **found: Any) -> None:
        """Notes what became of one request. `found` holds further fields of its `Comparison`."""
        sent = record.result
        before = "refused" if sent.HasField("error") else "clamped" if sent.response.clamped else "sent"
        before = "NaN" if messages.ended_in_nan(record) else before
        names = record.request_id, record.policy_fingerprint
        self.comparisons.append(Comparison(*names, record.shared_call, before, outcome, **found))

    def measure(
        self,
        record: RecordedRequest,
        outcome: str,
        now: Samples,
        before: Samples,
        robot: RobotSpec,
        precisions: Sequence[str],
    ) -> None:
        """Notes a request that was answered again, with how far its samples are `now` from those `before`."""
        if messages.ended_in_nan(record):
            return self.add(record, outcome)
        if len(now) != len(before):  # a server from before `num_samples` ignores it
            return self.add(record, None, error=f"cannot compare {len(now)} samples with {len(before)}")
        recorded = np.concatenate(before)
        replayed = with_nearest_signs(robot.columns, np.concatenate(now), recorded)
        sizes = {name: float(abs(replayed - recorded)[:, part].max()) for name, part in robot.slices.items()}
        arm = max((size for name, size in sizes.items() if "gripper" not in name), default=None)
        gripper = max((size for name, size in sizes.items() if "gripper" in name), default=None)
        allowed = default_tolerances(robot, precisions)
        for label, size in zip(robot.labels, allowed.tolist(), strict=True):
            self.default_tolerances[label] = max(size, self.default_tolerances.get(label, 0))
        found = {"column_differences": sizes, "share_of_default": float((abs(replayed - recorded) / allowed).max())}
        self.add(record, outcome, arm_difference=arm, gripper_difference=gripper, **found)
        if self.worst is None or self.comparisons[-1].difference > self.worst.comparison.difference:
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


def replay(
    recordings: Sequence[Recording],
    sources: Mapping[str, PolicySource],
    observer: Observer,
    fingerprint: str | None = None,
) -> Replay:
    """Replays each request in this process, on the policy of its name. That of `--checkpoint` alone takes them all."""
    result, takes_all, seen = Replay(), sources.keys() == {DEFAULT_NAME}, set[str]()

    def answered_by(name: str) -> Iterator[Entry]:
        for policy, record in entries(recordings, fingerprint):
            seen.add(own := DEFAULT_NAME if takes_all else record.policy or DEFAULT_NAME)
            if own == name:
                yield policy, record

    for name, source in sources.items():
        with about(name):
            _replay_on(result, partial(answered_by, name), source, observer)
        gc.collect()
    if others := sorted(seen - sources.keys()):
        logger.warning("the requests of %s are left out; --policy NAME=CHECKPOINT replays them", ascii(others))
    return result


def _replay_on(
    result: Replay, requests: Callable[[], Iterator[Entry]], source: PolicySource, observer: Observer
) -> None:
    """Each set of settings has its own pass, so that one policy is loaded at a time."""
    finished, checkpoint = list[PolicySource](), source.open()
    own_weights = _weights_with_a_robot(checkpoint, source)
    while True:
        current, more = None, False
        for policy, record in requests():
            wanted = _as_recorded(source, policy, own_weights)
            if current is None and wanted not in finished:
                current = wanted, load_source(replace(wanted, checkpoint=checkpoint), observer, warm=False)
            if current is not None and wanted == current[0]:
                _replay_one(result, current[1], policy, record)
            else:
                more |= wanted not in finished
        if current is not None:
            finished.append(current[0])
            current[1].close()
        if not more:
            return
        del current
        gc.collect()


def entries(recordings: Sequence[Recording], fingerprint: str | None) -> Iterator[Entry]:
    for recording in recordings:
        yield from (entry for entry in recording.entries() if fingerprint in (None, entry[1].policy_fingerprint))


def _weights_with_a_robot(checkpoint: "Checkpoint", source: PolicySource) -> str | None:
    """The weights' part of the execution identity, if the checkpoint describes its robot."""
    if not checkpoint.describes_its_robot:
        return None
    return weights_identity(*checkpoint.weights_of("denoise"), source.options.cache_folder)


def _as_recorded(source: PolicySource, policy: RecordedPolicy, own_weights: str | None) -> PolicySource:
    """The plan comes along because padding changes the last bits."""
    options = source.options
    rows = policy.max_rows if options.max_rows is None else options.max_rows
    buckets = tuple(policy.prompt_buckets) if options.prompt_buckets is None else options.prompt_buckets
    settings = messages.recorded_settings(policy)
    # Statistics belong with the weights, so another fine-tune's own description beats the recorded one.
    retrained = own_weights not in (None, json.loads(policy.identities_json).get("denoise", {}).get("weights"))
    if isinstance(settings["robot"], dict) and (retrained or "robot" in source.settings):
        settings = {name: value for name, value in settings.items() if name not in _DESCRIBED}
    elif isinstance(settings["robot"], dict) and not source.settings.keys() & ROBOT_FLAGS:
        settings["robot"] = parse_robot(settings["robot"], Path())  # as it was served, whatever the checkpoint says
    settings |= source.settings
    return replace(source, settings=settings, options=replace(options, max_rows=rows, prompt_buckets=buckets))


def _replay_one(result: Replay, loaded: "LoadedPolicy", policy: RecordedPolicy, record: RecordedRequest) -> None:
    fingerprint = record.policy_fingerprint
    if fingerprint not in result.pairings:
        result.pairings[fingerprint] = Pairing(fingerprint, loaded.fingerprint, _changes(policy, loaded))
    recorded, own = messages.model_samples(record, policy), loaded.policy.robot.spec
    robot = messages.recorded_robot(policy)
    try:
        request = request_from_proto(record.request)
        sampling = sampling_of(request, loaded.policy)
        chunk = loaded.policy.infer(observation_of(request, own), record.seed, sampling)
        check_comparable(chunk, own.columns, recorded[0], policy, robot)
    except NonFiniteOutput:
        result.add(record, "NaN")
    except (EvenstepError, InputError) as error:
        result.add(record, None, error=str(error))
    else:
        outcome = _outcome(chunk, request, robot, messages.on_limit(policy))
        result.measure(record, outcome, chunk.samples, recorded, robot, (policy.info.precision, loaded.precision))


def check_comparable(
    chunk: ActionChunk, columns: Sequence[Column], recorded: NDArray[Any], policy: RecordedPolicy, robot: RobotSpec
) -> None:
    """Raises unless `chunk`, whose rows have these `columns`, has the recorded actions' length, space and layout."""
    before = len(recorded), ACTION_SPACE_NAMES[policy.info.settings.action_space]
    if (after := (len(chunk.actions), chunk.action_space)) != before:
        raise EvenstepError(f"cannot compare {after[0]} {after[1]} actions with {before[0]} {before[1]} actions")
    if _layout(columns) != _layout(robot.columns):
        raise EvenstepError(f"cannot compare rows of {_layout(columns)} with rows of {_layout(robot.columns)}")


def _layout(columns: Sequence[Column]) -> str:
    return ", ".join(f"{column.name} ({column.width}, {column.unit or 'no unit'})" for column in columns)


def _outcome(chunk: ActionChunk, request: Request, robot: RobotSpec, on_limit: str) -> str:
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
