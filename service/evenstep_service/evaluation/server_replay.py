"""Sends recorded requests to a running server, and compares what it sends back with what was sent then."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from evenstep_client.protocol.messages import REASON_METADATA_KEY, Reply, Sample
from evenstep_client.protocol.proto import reply_from_proto
from evenstep_client.v1 import policy_pb2 as pb
from evenstep_client.v1.policy_pb2_grpc import PolicyServiceStub
from evenstep_client.v1.recording_pb2 import RecordedPolicy, RecordedRequest
from evenstep_policy.errors import EvenstepError
from evenstep_policy.robots.base import Column
from evenstep_service.config.credentials import Credentials
from evenstep_service.evaluation.replay import Answer, Pairing, Replay, Requests

_SECONDS_TO_CONNECT = 10
_OUTCOMES = {"LIMIT_EXCEEDED": "refused", "NON_FINITE_OUTPUT": "NaN"}
_IDENTITY = ("checkpoint", "checkpoint_revision", "backend", "precision", "device", "on_limit", "policy_id")


def replay_on_server(
    result: Replay, requests: Requests, address: str, credentials: Credentials, sampling: Mapping[str, Any]
) -> None:
    """Sends the messages as they were recorded, since through the client's dicts they could lose a field.

    Each goes to the policy of the name that answered it, unless `sampling` has a `policy`.
    """
    infos, sampling = dict[str, pb.GetPolicyInfoResponse](), dict(sampling)
    chosen = sampling.pop("policy", None)
    with credentials.client(address) as client:
        stub, metadata = PolicyServiceStub(client._channel), client._metadata
        try:
            for policy, record in requests():
                name = record.request.policy = chosen or record.policy
                try:
                    if (info := infos.get(name)) is None:
                        asked = pb.GetPolicyInfoRequest(policy=name)
                        info = infos[name] = stub.GetPolicyInfo(asked, timeout=_SECONDS_TO_CONNECT, metadata=metadata)
                    pairing = Pairing(record.policy_fingerprint, info.policy_fingerprint, _changes(policy.info, info))
                    result.pairings.setdefault(record.policy_fingerprint, pairing)
                    response = stub.Infer(_again(record, sampling), metadata=metadata)
                except grpc.RpcError as error:
                    _note_refusal(result, record, error)
                    continue
                if response.policy_fingerprint != info.policy_fingerprint:
                    raise EvenstepError("the server's policy changed during the replay; run it again")
                _compare(result, policy, record, info, reply_from_proto(response))
        except grpc.RpcError as error:
            raise EvenstepError(f"{address}: {error.code().name}: {error.details()}") from None


def _again(record: RecordedRequest, sampling: Mapping[str, Any]) -> pb.InferRequest:
    request = record.request
    request.seed = record.seed
    for name in ("time_budget", "return_video", "pinned_policy_id"):  # a candidate is another policy, perhaps slower
        request.ClearField(name)
    request.sampling.MergeFrom(pb.SamplingOptions(**sampling))
    return request


def _compare(
    result: Replay, policy: RecordedPolicy, record: RecordedRequest, info: pb.GetPolicyInfoResponse, reply: Reply
) -> None:
    samples = _samples(reply)
    columns = [Column(each.name, each.width, each.unit) for each in info.robot.columns]
    earlier = _samples(reply_from_proto(record.result.response)) if record.result.HasField("response") else ()
    pairs = enumerate(zip(samples, earlier, strict=False))
    clamped = {index: before.actions for index, (now, before) in pairs if now.clamped and before.clamped}
    answer = Answer([each.actions for each in samples], reply.action_space, columns, info.precision)
    result.compare(policy, record, answer, lambda: "clamped" if reply.clamped else "sent", clamped)


def _samples(reply: Reply) -> tuple[Sample, ...]:
    return reply.samples or (Sample(reply.actions, clamped=reply.clamped),)


def _note_refusal(result: Replay, record: RecordedRequest, error: Any) -> None:
    """A failure that is not this request's own ends the replay."""
    reason = dict(error.trailing_metadata() or ()).get(REASON_METADATA_KEY)
    if reason in _OUTCOMES:
        result.add(record, _OUTCOMES[reason])
    elif reason in ("INVALID_INPUT", "UNKNOWN_POLICY"):  # such as one that has been unloaded since
        result.add(record, None, error=error.details())
    else:
        raise error


def _changes(before: pb.GetPolicyInfoResponse, after: pb.GetPolicyInfoResponse) -> list[str]:
    old, new = (_identity(each) for each in (before, after))
    changes = [f"{name}: {old.get(name)} -> {new.get(name)}" for name in old | new if old.get(name) != new.get(name)]
    is_same = before.policy_fingerprint == after.policy_fingerprint
    return changes if changes or is_same else ["weights, tokenizer or plan"]


def _identity(info: pb.GetPolicyInfoResponse) -> dict[str, Any]:
    values = MessageToDict(info, preserving_proto_field_name=True)
    return {name: values[name] for name in _IDENTITY if name in values} | values.get("settings", {})
