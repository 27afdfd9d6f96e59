from evenstep_client.v1 import policy_pb2 as _policy_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RecordedPolicy(_message.Message):
    __slots__ = ("info", "checkpoint", "settings_json", "identities_json", "max_rows", "prompt_buckets", "joint_limits", "on_limit", "robot_json")
    INFO_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    IDENTITIES_JSON_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    JOINT_LIMITS_FIELD_NUMBER: _ClassVar[int]
    ON_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROBOT_JSON_FIELD_NUMBER: _ClassVar[int]
    info: _policy_pb2.GetPolicyInfoResponse
    checkpoint: str
    settings_json: str
    identities_json: str
    max_rows: int
    prompt_buckets: _containers.RepeatedScalarFieldContainer[int]
    joint_limits: _containers.RepeatedCompositeFieldContainer[JointLimits]
    on_limit: _policy_pb2.OnLimit
    robot_json: str
    def __init__(self, info: _Optional[_Union[_policy_pb2.GetPolicyInfoResponse, _Mapping]] = ..., checkpoint: _Optional[str] = ..., settings_json: _Optional[str] = ..., identities_json: _Optional[str] = ..., max_rows: _Optional[int] = ..., prompt_buckets: _Optional[_Iterable[int]] = ..., joint_limits: _Optional[_Iterable[_Union[JointLimits, _Mapping]]] = ..., on_limit: _Optional[_Union[_policy_pb2.OnLimit, str]] = ..., robot_json: _Optional[str] = ...) -> None: ...

class JointLimits(_message.Message):
    __slots__ = ("min_position_rad", "max_position_rad", "max_velocity_rad_s", "max_jump_rad")
    MIN_POSITION_RAD_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITION_RAD_FIELD_NUMBER: _ClassVar[int]
    MAX_VELOCITY_RAD_S_FIELD_NUMBER: _ClassVar[int]
    MAX_JUMP_RAD_FIELD_NUMBER: _ClassVar[int]
    min_position_rad: float
    max_position_rad: float
    max_velocity_rad_s: float
    max_jump_rad: float
    def __init__(self, min_position_rad: _Optional[float] = ..., max_position_rad: _Optional[float] = ..., max_velocity_rad_s: _Optional[float] = ..., max_jump_rad: _Optional[float] = ...) -> None: ...

class RecordedRequest(_message.Message):
    __slots__ = ("request_id", "policy_fingerprint", "request", "seed", "model_actions", "result", "timings", "shared_call", "policy", "other_model_samples")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POLICY_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MODEL_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    SHARED_CALL_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    OTHER_MODEL_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    policy_fingerprint: str
    request: _policy_pb2.InferRequest
    seed: int
    model_actions: _containers.RepeatedCompositeFieldContainer[_policy_pb2.Action]
    result: _policy_pb2.InferResult
    timings: _policy_pb2.StageTimings
    shared_call: bool
    policy: str
    other_model_samples: _containers.RepeatedCompositeFieldContainer[_policy_pb2.Sample]
    def __init__(self, request_id: _Optional[str] = ..., policy_fingerprint: _Optional[str] = ..., request: _Optional[_Union[_policy_pb2.InferRequest, _Mapping]] = ..., seed: _Optional[int] = ..., model_actions: _Optional[_Iterable[_Union[_policy_pb2.Action, _Mapping]]] = ..., result: _Optional[_Union[_policy_pb2.InferResult, _Mapping]] = ..., timings: _Optional[_Union[_policy_pb2.StageTimings, _Mapping]] = ..., shared_call: bool = ..., policy: _Optional[str] = ..., other_model_samples: _Optional[_Iterable[_Union[_policy_pb2.Sample, _Mapping]]] = ...) -> None: ...
