"""The messages of a recording, to and from the service's own types."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from numpy.typing import NDArray

from evenstep_client.protocol.messages import Reply, Request, Sample
from evenstep_client.protocol.proto import (
    ACTION_SPACE_NAMES,
    ON_LIMIT,
    read_sample,
    reply_from_proto,
    reply_to_proto,
    request_to_proto,
)
from evenstep_client.v1 import policy_pb2, recording_pb2
from evenstep_policy.observation import ActionChunk
from evenstep_policy.robots.base import RobotSpec
from evenstep_policy.robots.built_in import DROIDS, is_droid
from evenstep_policy.robots.description import describe_robot, parse_columns, parse_robot
from evenstep_service.errors import ServingError
from evenstep_service.messages import policy_info

if TYPE_CHECKING:
    from evenstep_engines.startup.policy import LoadedPolicy

# Version 2 is for described robots: a reader of version 1 would skip their images, state and rows.
FORMAT_VERSIONS = ("1", "2")
METADATA_NAME = "evenstep.recording"  # the first record after the header; it holds `format_version`
POLICY_TOPIC, REQUEST_TOPIC = "/evenstep/policy", "/evenstep/requests"
_LONGEST_BUDGET_SECONDS = 1e9  # a client can send more than protobuf lets us write back


@dataclass(frozen=True)
class Exchange:
    """A request for which the model computed actions, and what became of them."""

    request_id: str
    request: Request
    chunk: ActionChunk
    outcome: Reply | ServingError
    timings_s: dict[str, float]
    shared_call: bool


def policy_to_proto(name: str, loaded: "LoadedPolicy", robot: RobotSpec, on_limit: str) -> recording_pb2.RecordedPolicy:
    """Describes a policy for its recordings. `robot` has the limits in effect."""
    return recording_pb2.RecordedPolicy(
        info=policy_info(loaded, None, on_limit, robot, name),
        checkpoint=loaded.checkpoint.origin.encode(errors="replace").decode(),  # a path need not be UTF-8
        settings_json=json.dumps(loaded.policy.settings.as_json()),
        identities_json=json.dumps(dict(loaded.identities)),
        max_rows=loaded.graphs.plan.max_rows,
        prompt_buckets=loaded.graphs.plan.buckets,
        joint_limits=_joint_limits(robot) if is_droid(robot) else [],
        on_limit=ON_LIMIT[on_limit],
        robot_json="" if is_droid(robot) else json.dumps(describe_robot(robot)),
    )


def format_version_for(policy: recording_pb2.RecordedPolicy) -> str:
    return FORMAT_VERSIONS[bool(policy.robot_json)]


def _joint_limits(droid: RobotSpec) -> list[recording_pb2.JointLimits]:
    arm = droid.columns[0]
    if arm.limits is None or arm.max_velocity is None:
        return []
    return [
        recording_pb2.JointLimits(
            min_position_rad=low, max_position_rad=high, max_velocity_rad_s=speed, max_jump_rad=jump
        )
        for low, high, speed, jump in zip(
            *arm.limits, arm.max_velocity, arm.max_jump or [None] * arm.width, strict=True
        )
    ]


def exchange_to_proto(exchange: Exchange, policy: policy_pb2.GetPolicyInfoResponse) -> recording_pb2.RecordedRequest:
    request, chunk, outcome = exchange.request, exchange.chunk, exchange.outcome
    if request.time_budget_s is not None:
        request = replace(request, time_budget_s=min(request.time_budget_s, _LONGEST_BUDGET_SECONDS))
    computed = Reply(chunk.actions, chunk.action_space, chunk.rate_hz, chunk.seed, exchange.timings_s)
    model = reply_to_proto(replace(computed, samples=tuple(map(Sample, chunk.other_samples))))
    if isinstance(outcome, ServingError):
        code = grpc.StatusCode[outcome.code].value[0]
        error = policy_pb2.RequestError(code=code, reason=outcome.reason, message=str(outcome))
        result = policy_pb2.InferResult(error=error)
    else:
        result = policy_pb2.InferResult(response=reply_to_proto(outcome))
    return recording_pb2.RecordedRequest(
        request_id=exchange.request_id,
        policy=policy.policy,
        policy_fingerprint=policy.policy_fingerprint,
        request=request_to_proto(request),
        seed=chunk.seed,
        model_actions=model.actions,
        other_model_samples=model.samples,
        result=result,
        timings=model.timings,
        shared_call=exchange.shared_call,
    )


def model_actions(record: recording_pb2.RecordedRequest, policy: recording_pb2.RecordedPolicy) -> NDArray[Any]:
    response = policy_pb2.InferResponse(actions=record.model_actions, action_space=policy.info.settings.action_space)
    return reply_from_proto(response).actions


def model_samples(record: recording_pb2.RecordedRequest, policy: recording_pb2.RecordedPolicy) -> list[NDArray[Any]]:
    space = ACTION_SPACE_NAMES[policy.info.settings.action_space]
    return [model_actions(record, policy), *(read_sample(each, space).actions for each in record.other_model_samples)]


def ended_in_nan(record: recording_pb2.RecordedRequest) -> bool:
    return record.result.error.reason == "NON_FINITE_OUTPUT"


def recorded_settings(policy: recording_pb2.RecordedPolicy) -> dict[str, Any]:
    """Gives the settings as they were served. Their `robot` is a description, or a built-in robot's name."""
    settings: dict[str, Any] = {"robot": "droid"} | json.loads(policy.settings_json)
    if policy.robot_json and isinstance(settings["robot"], dict):  # only it has the statistics' extremes
        settings["robot"] |= {part: json.loads(policy.robot_json)[part] for part in ("state", "actions")}
    return settings


def recorded_robot(policy: recording_pb2.RecordedPolicy) -> RobotSpec:
    """Gives the robot with the limits that were in effect."""
    if policy.robot_json:
        robot, settings = parse_robot(json.loads(policy.robot_json), Path()), recorded_settings(policy)
        if not settings.get("openpi_config"):
            return robot
        names = *robot.cameras.names, *dict(settings["recipe"].get("state_parts", ()))
        return replace(robot, openpi_keys={f"observation/{name}": name for name in names})  # no description has these
    robot = DROIDS[ACTION_SPACE_NAMES[policy.info.settings.action_space]]
    if policy.info.robot_json:  # it has every column's limits. Files of the first two releases have only the joints'
        return replace(robot, columns=parse_columns(json.loads(policy.info.robot_json)["columns"]))
    if not (joints := policy.joint_limits):
        return robot
    keys = ("min_position_rad", "max_position_rad", "max_velocity_rad_s", "max_jump_rad")
    low, high, speed, jump = (tuple(getattr(joint, key) for joint in joints) for key in keys)
    arm = replace(robot.columns[0], limits=(low, high), max_velocity=speed, max_jump=jump if any(jump) else None)
    return replace(robot, columns=(arm, *robot.columns[1:]))


def on_limit(policy: recording_pb2.RecordedPolicy) -> str:
    return next(name for name, value in ON_LIMIT.items() if value == policy.on_limit)
