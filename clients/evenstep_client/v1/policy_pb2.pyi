from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PrefixAttentionSchedule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PREFIX_ATTENTION_SCHEDULE_UNSPECIFIED: _ClassVar[PrefixAttentionSchedule]
    PREFIX_ATTENTION_SCHEDULE_LINEAR: _ClassVar[PrefixAttentionSchedule]
    PREFIX_ATTENTION_SCHEDULE_EXP: _ClassVar[PrefixAttentionSchedule]
    PREFIX_ATTENTION_SCHEDULE_ONES: _ClassVar[PrefixAttentionSchedule]
    PREFIX_ATTENTION_SCHEDULE_ZEROS: _ClassVar[PrefixAttentionSchedule]

class OnLimit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_LIMIT_UNSPECIFIED: _ClassVar[OnLimit]
    ON_LIMIT_REPORT: _ClassVar[OnLimit]
    ON_LIMIT_CLAMP: _ClassVar[OnLimit]
    ON_LIMIT_REFUSE: _ClassVar[OnLimit]

class LimitKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LIMIT_KIND_UNSPECIFIED: _ClassVar[LimitKind]
    LIMIT_KIND_RANGE: _ClassVar[LimitKind]
    LIMIT_KIND_STEP: _ClassVar[LimitKind]
    LIMIT_KIND_JUMP: _ClassVar[LimitKind]

class ActionSpace(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTION_SPACE_UNSPECIFIED: _ClassVar[ActionSpace]
    ACTION_SPACE_JOINT_POSITION: _ClassVar[ActionSpace]
    ACTION_SPACE_END_EFFECTOR_POSE: _ClassVar[ActionSpace]
    ACTION_SPACE_ABSOLUTE: _ClassVar[ActionSpace]
    ACTION_SPACE_RELATIVE: _ClassVar[ActionSpace]
    ACTION_SPACE_UNKNOWN: _ClassVar[ActionSpace]
PREFIX_ATTENTION_SCHEDULE_UNSPECIFIED: PrefixAttentionSchedule
PREFIX_ATTENTION_SCHEDULE_LINEAR: PrefixAttentionSchedule
PREFIX_ATTENTION_SCHEDULE_EXP: PrefixAttentionSchedule
PREFIX_ATTENTION_SCHEDULE_ONES: PrefixAttentionSchedule
PREFIX_ATTENTION_SCHEDULE_ZEROS: PrefixAttentionSchedule
ON_LIMIT_UNSPECIFIED: OnLimit
ON_LIMIT_REPORT: OnLimit
ON_LIMIT_CLAMP: OnLimit
ON_LIMIT_REFUSE: OnLimit
LIMIT_KIND_UNSPECIFIED: LimitKind
LIMIT_KIND_RANGE: LimitKind
LIMIT_KIND_STEP: LimitKind
LIMIT_KIND_JUMP: LimitKind
ACTION_SPACE_UNSPECIFIED: ActionSpace
ACTION_SPACE_JOINT_POSITION: ActionSpace
ACTION_SPACE_END_EFFECTOR_POSE: ActionSpace
ACTION_SPACE_ABSOLUTE: ActionSpace
ACTION_SPACE_RELATIVE: ActionSpace
ACTION_SPACE_UNKNOWN: ActionSpace

class InferRequest(_message.Message):
    __slots__ = ("observation", "seed", "time_budget", "sampling", "committed_actions", "on_limit", "return_video", "pinned_policy_id", "robot_id", "episode_id", "capture_time", "policy", "noise", "num_samples", "chunk_guidance")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TIME_BUDGET_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    ON_LIMIT_FIELD_NUMBER: _ClassVar[int]
    RETURN_VIDEO_FIELD_NUMBER: _ClassVar[int]
    PINNED_POLICY_ID_FIELD_NUMBER: _ClassVar[int]
    ROBOT_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_TIME_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    observation: Observation
    seed: int
    time_budget: _duration_pb2.Duration
    sampling: SamplingOptions
    committed_actions: _containers.RepeatedCompositeFieldContainer[Action]
    on_limit: OnLimit
    return_video: bool
    pinned_policy_id: str
    robot_id: str
    episode_id: str
    capture_time: _timestamp_pb2.Timestamp
    policy: str
    noise: Noise
    num_samples: int
    chunk_guidance: ChunkGuidance
    def __init__(self, observation: _Optional[_Union[Observation, _Mapping]] = ..., seed: _Optional[int] = ..., time_budget: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., sampling: _Optional[_Union[SamplingOptions, _Mapping]] = ..., committed_actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., on_limit: _Optional[_Union[OnLimit, str]] = ..., return_video: bool = ..., pinned_policy_id: _Optional[str] = ..., robot_id: _Optional[str] = ..., episode_id: _Optional[str] = ..., capture_time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., policy: _Optional[str] = ..., noise: _Optional[_Union[Noise, _Mapping]] = ..., num_samples: _Optional[int] = ..., chunk_guidance: _Optional[_Union[ChunkGuidance, _Mapping]] = ...) -> None: ...

class InferResponse(_message.Message):
    __slots__ = ("actions", "action_space", "rate_hz", "seed", "timings", "prompt_token_count", "forward_pass_count", "policy_fingerprint", "request_id", "limit_violations", "clamped", "video", "warnings", "policy_id", "columns", "policy", "samples", "spread")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    ACTION_SPACE_FIELD_NUMBER: _ClassVar[int]
    RATE_HZ_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    FORWARD_PASS_COUNT_FIELD_NUMBER: _ClassVar[int]
    POLICY_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LIMIT_VIOLATIONS_FIELD_NUMBER: _ClassVar[int]
    CLAMPED_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    POLICY_ID_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedCompositeFieldContainer[Action]
    action_space: ActionSpace
    rate_hz: float
    seed: int
    timings: StageTimings
    prompt_token_count: int
    forward_pass_count: int
    policy_fingerprint: str
    request_id: str
    limit_violations: _containers.RepeatedCompositeFieldContainer[LimitViolation]
    clamped: bool
    video: RawVideo
    warnings: _containers.RepeatedScalarFieldContainer[str]
    policy_id: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    policy: str
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    spread: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., action_space: _Optional[_Union[ActionSpace, str]] = ..., rate_hz: _Optional[float] = ..., seed: _Optional[int] = ..., timings: _Optional[_Union[StageTimings, _Mapping]] = ..., prompt_token_count: _Optional[int] = ..., forward_pass_count: _Optional[int] = ..., policy_fingerprint: _Optional[str] = ..., request_id: _Optional[str] = ..., limit_violations: _Optional[_Iterable[_Union[LimitViolation, _Mapping]]] = ..., clamped: bool = ..., video: _Optional[_Union[RawVideo, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., policy_id: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., policy: _Optional[str] = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., spread: _Optional[_Iterable[float]] = ...) -> None: ...

class Noise(_message.Message):
    __slots__ = ("row_count", "width", "values")
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    row_count: int
    width: int
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, row_count: _Optional[int] = ..., width: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class ChunkGuidance(_message.Message):
    __slots__ = ("previous_actions", "inference_delay", "execution_horizon", "prefix_attention_schedule", "max_guidance_weight")
    PREVIOUS_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_DELAY_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_HORIZON_FIELD_NUMBER: _ClassVar[int]
    PREFIX_ATTENTION_SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    MAX_GUIDANCE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    previous_actions: _containers.RepeatedCompositeFieldContainer[Action]
    inference_delay: int
    execution_horizon: int
    prefix_attention_schedule: PrefixAttentionSchedule
    max_guidance_weight: float
    def __init__(self, previous_actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., inference_delay: _Optional[int] = ..., execution_horizon: _Optional[int] = ..., prefix_attention_schedule: _Optional[_Union[PrefixAttentionSchedule, str]] = ..., max_guidance_weight: _Optional[float] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("actions", "limit_violations", "clamped")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_VIOLATIONS_FIELD_NUMBER: _ClassVar[int]
    CLAMPED_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedCompositeFieldContainer[Action]
    limit_violations: _containers.RepeatedCompositeFieldContainer[LimitViolation]
    clamped: bool
    def __init__(self, actions: _Optional[_Iterable[_Union[Action, _Mapping]]] = ..., limit_violations: _Optional[_Iterable[_Union[LimitViolation, _Mapping]]] = ..., clamped: bool = ...) -> None: ...

class InferBatchRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[InferRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[InferRequest, _Mapping]]] = ...) -> None: ...

class InferBatchResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[InferResult]
    def __init__(self, results: _Optional[_Iterable[_Union[InferResult, _Mapping]]] = ...) -> None: ...

class InferResult(_message.Message):
    __slots__ = ("response", "error")
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    response: InferResponse
    error: RequestError
    def __init__(self, response: _Optional[_Union[InferResponse, _Mapping]] = ..., error: _Optional[_Union[RequestError, _Mapping]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("step", "request")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    step: int
    request: InferRequest
    def __init__(self, step: _Optional[int] = ..., request: _Optional[_Union[InferRequest, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("step", "response", "error")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    step: int
    response: InferResponse
    error: RequestError
    def __init__(self, step: _Optional[int] = ..., response: _Optional[_Union[InferResponse, _Mapping]] = ..., error: _Optional[_Union[RequestError, _Mapping]] = ...) -> None: ...

class RequestError(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class LimitViolation(_message.Message):
    __slots__ = ("kind", "action_index", "joint_index", "excess_rad", "column", "excess", "unit")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ACTION_INDEX_FIELD_NUMBER: _ClassVar[int]
    JOINT_INDEX_FIELD_NUMBER: _ClassVar[int]
    EXCESS_RAD_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    EXCESS_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    kind: LimitKind
    action_index: int
    joint_index: int
    excess_rad: float
    column: str
    excess: float
    unit: str
    def __init__(self, kind: _Optional[_Union[LimitKind, str]] = ..., action_index: _Optional[int] = ..., joint_index: _Optional[int] = ..., excess_rad: _Optional[float] = ..., column: _Optional[str] = ..., excess: _Optional[float] = ..., unit: _Optional[str] = ...) -> None: ...

class Observation(_message.Message):
    __slots__ = ("prompt", "composite_image", "views", "state", "history", "images", "stacked_frame_count")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    COMPOSITE_IMAGE_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    STACKED_FRAME_COUNT_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    composite_image: Image
    views: CameraViews
    state: RobotState
    history: _containers.RepeatedCompositeFieldContainer[RobotState]
    images: _containers.RepeatedCompositeFieldContainer[NamedImage]
    stacked_frame_count: int
    def __init__(self, prompt: _Optional[str] = ..., composite_image: _Optional[_Union[Image, _Mapping]] = ..., views: _Optional[_Union[CameraViews, _Mapping]] = ..., state: _Optional[_Union[RobotState, _Mapping]] = ..., history: _Optional[_Iterable[_Union[RobotState, _Mapping]]] = ..., images: _Optional[_Iterable[_Union[NamedImage, _Mapping]]] = ..., stacked_frame_count: _Optional[int] = ...) -> None: ...

class NamedImage(_message.Message):
    __slots__ = ("name", "image")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    image: Image
    def __init__(self, name: _Optional[str] = ..., image: _Optional[_Union[Image, _Mapping]] = ...) -> None: ...

class CameraViews(_message.Message):
    __slots__ = ("wrist", "exterior_1", "exterior_2")
    WRIST_FIELD_NUMBER: _ClassVar[int]
    EXTERIOR_1_FIELD_NUMBER: _ClassVar[int]
    EXTERIOR_2_FIELD_NUMBER: _ClassVar[int]
    wrist: Image
    exterior_1: Image
    exterior_2: Image
    def __init__(self, wrist: _Optional[_Union[Image, _Mapping]] = ..., exterior_1: _Optional[_Union[Image, _Mapping]] = ..., exterior_2: _Optional[_Union[Image, _Mapping]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("raw", "encoded")
    RAW_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    raw: RawImage
    encoded: bytes
    def __init__(self, raw: _Optional[_Union[RawImage, _Mapping]] = ..., encoded: _Optional[bytes] = ...) -> None: ...

class RawImage(_message.Message):
    __slots__ = ("width_px", "height_px", "rgb")
    WIDTH_PX_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_PX_FIELD_NUMBER: _ClassVar[int]
    RGB_FIELD_NUMBER: _ClassVar[int]
    width_px: int
    height_px: int
    rgb: bytes
    def __init__(self, width_px: _Optional[int] = ..., height_px: _Optional[int] = ..., rgb: _Optional[bytes] = ...) -> None: ...

class RawVideo(_message.Message):
    __slots__ = ("width_px", "height_px", "frame_count", "rgb")
    WIDTH_PX_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_PX_FIELD_NUMBER: _ClassVar[int]
    FRAME_COUNT_FIELD_NUMBER: _ClassVar[int]
    RGB_FIELD_NUMBER: _ClassVar[int]
    width_px: int
    height_px: int
    frame_count: int
    rgb: bytes
    def __init__(self, width_px: _Optional[int] = ..., height_px: _Optional[int] = ..., frame_count: _Optional[int] = ..., rgb: _Optional[bytes] = ...) -> None: ...

class RobotState(_message.Message):
    __slots__ = ("joint_positions_rad", "gripper_closed_fraction", "end_effector_pose", "values", "columns")
    JOINT_POSITIONS_RAD_FIELD_NUMBER: _ClassVar[int]
    GRIPPER_CLOSED_FRACTION_FIELD_NUMBER: _ClassVar[int]
    END_EFFECTOR_POSE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    joint_positions_rad: _containers.RepeatedScalarFieldContainer[float]
    gripper_closed_fraction: float
    end_effector_pose: Pose
    values: _containers.RepeatedScalarFieldContainer[float]
    columns: _containers.RepeatedCompositeFieldContainer[NamedValues]
    def __init__(self, joint_positions_rad: _Optional[_Iterable[float]] = ..., gripper_closed_fraction: _Optional[float] = ..., end_effector_pose: _Optional[_Union[Pose, _Mapping]] = ..., values: _Optional[_Iterable[float]] = ..., columns: _Optional[_Iterable[_Union[NamedValues, _Mapping]]] = ...) -> None: ...

class NamedValues(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Action(_message.Message):
    __slots__ = ("joint_positions_rad", "gripper_closed_fraction", "end_effector_pose", "values")
    JOINT_POSITIONS_RAD_FIELD_NUMBER: _ClassVar[int]
    GRIPPER_CLOSED_FRACTION_FIELD_NUMBER: _ClassVar[int]
    END_EFFECTOR_POSE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    joint_positions_rad: _containers.RepeatedScalarFieldContainer[float]
    gripper_closed_fraction: float
    end_effector_pose: Pose
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, joint_positions_rad: _Optional[_Iterable[float]] = ..., gripper_closed_fraction: _Optional[float] = ..., end_effector_pose: _Optional[_Union[Pose, _Mapping]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Pose(_message.Message):
    __slots__ = ("position", "orientation")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ORIENTATION_FIELD_NUMBER: _ClassVar[int]
    position: Position
    orientation: Quaternion
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., orientation: _Optional[_Union[Quaternion, _Mapping]] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("x_m", "y_m", "z_m")
    X_M_FIELD_NUMBER: _ClassVar[int]
    Y_M_FIELD_NUMBER: _ClassVar[int]
    Z_M_FIELD_NUMBER: _ClassVar[int]
    x_m: float
    y_m: float
    z_m: float
    def __init__(self, x_m: _Optional[float] = ..., y_m: _Optional[float] = ..., z_m: _Optional[float] = ...) -> None: ...

class Quaternion(_message.Message):
    __slots__ = ("x", "y", "z", "w")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    Z_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    x: float
    y: float
    z: float
    w: float
    def __init__(self, x: _Optional[float] = ..., y: _Optional[float] = ..., z: _Optional[float] = ..., w: _Optional[float] = ...) -> None: ...

class SamplingOptions(_message.Message):
    __slots__ = ("num_steps", "guidance", "shift")
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    num_steps: int
    guidance: float
    shift: float
    def __init__(self, num_steps: _Optional[int] = ..., guidance: _Optional[float] = ..., shift: _Optional[float] = ...) -> None: ...

class StageTimings(_message.Message):
    __slots__ = ("queue", "prepare", "encode", "prefill", "denoise", "finish", "total")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    DENOISE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    queue: _duration_pb2.Duration
    prepare: _duration_pb2.Duration
    encode: _duration_pb2.Duration
    prefill: _duration_pb2.Duration
    denoise: _duration_pb2.Duration
    finish: _duration_pb2.Duration
    total: _duration_pb2.Duration
    def __init__(self, queue: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., prepare: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., encode: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., prefill: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., denoise: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., finish: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., total: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ListPoliciesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListPoliciesResponse(_message.Message):
    __slots__ = ("policies", "default_policy")
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_POLICY_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.RepeatedCompositeFieldContainer[GetPolicyInfoResponse]
    default_policy: str
    def __init__(self, policies: _Optional[_Iterable[_Union[GetPolicyInfoResponse, _Mapping]]] = ..., default_policy: _Optional[str] = ...) -> None: ...

class GetPolicyInfoRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class GetPolicyInfoResponse(_message.Message):
    __slots__ = ("family", "backend", "precision", "device", "policy_fingerprint", "settings", "limits", "server_version", "modes", "failed_parity_graphs", "checkpoint", "checkpoint_revision", "on_limit", "robot", "policy_id", "robot_json", "policy", "noise_shape")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    POLICY_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    FAILED_PARITY_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_REVISION_FIELD_NUMBER: _ClassVar[int]
    ON_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROBOT_FIELD_NUMBER: _ClassVar[int]
    POLICY_ID_FIELD_NUMBER: _ClassVar[int]
    ROBOT_JSON_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    NOISE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    family: str
    backend: str
    precision: str
    device: str
    policy_fingerprint: str
    settings: PolicySettings
    limits: Limits
    server_version: str
    modes: _containers.RepeatedScalarFieldContainer[str]
    failed_parity_graphs: _containers.RepeatedScalarFieldContainer[str]
    checkpoint: str
    checkpoint_revision: str
    on_limit: OnLimit
    robot: Robot
    policy_id: str
    robot_json: str
    policy: str
    noise_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, family: _Optional[str] = ..., backend: _Optional[str] = ..., precision: _Optional[str] = ..., device: _Optional[str] = ..., policy_fingerprint: _Optional[str] = ..., settings: _Optional[_Union[PolicySettings, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., server_version: _Optional[str] = ..., modes: _Optional[_Iterable[str]] = ..., failed_parity_graphs: _Optional[_Iterable[str]] = ..., checkpoint: _Optional[str] = ..., checkpoint_revision: _Optional[str] = ..., on_limit: _Optional[_Union[OnLimit, str]] = ..., robot: _Optional[_Union[Robot, _Mapping]] = ..., policy_id: _Optional[str] = ..., robot_json: _Optional[str] = ..., policy: _Optional[str] = ..., noise_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Robot(_message.Message):
    __slots__ = ("name", "cameras", "view_height_px", "view_width_px", "resize", "columns", "width", "state_rows", "absolute", "state_normalization", "action_normalization", "view_description", "state_width")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAMERAS_FIELD_NUMBER: _ClassVar[int]
    VIEW_HEIGHT_PX_FIELD_NUMBER: _ClassVar[int]
    VIEW_WIDTH_PX_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    STATE_ROWS_FIELD_NUMBER: _ClassVar[int]
    ABSOLUTE_FIELD_NUMBER: _ClassVar[int]
    STATE_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    ACTION_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    VIEW_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    STATE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    cameras: _containers.RepeatedCompositeFieldContainer[Camera]
    view_height_px: int
    view_width_px: int
    resize: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    width: int
    state_rows: int
    absolute: bool
    state_normalization: str
    action_normalization: str
    view_description: str
    state_width: int
    def __init__(self, name: _Optional[str] = ..., cameras: _Optional[_Iterable[_Union[Camera, _Mapping]]] = ..., view_height_px: _Optional[int] = ..., view_width_px: _Optional[int] = ..., resize: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., width: _Optional[int] = ..., state_rows: _Optional[int] = ..., absolute: bool = ..., state_normalization: _Optional[str] = ..., action_normalization: _Optional[str] = ..., view_description: _Optional[str] = ..., state_width: _Optional[int] = ...) -> None: ...

class Camera(_message.Message):
    __slots__ = ("name", "row", "tile_height_px", "tile_width_px", "turn", "optional")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    TILE_HEIGHT_PX_FIELD_NUMBER: _ClassVar[int]
    TILE_WIDTH_PX_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    row: int
    tile_height_px: int
    tile_width_px: int
    turn: str
    optional: bool
    def __init__(self, name: _Optional[str] = ..., row: _Optional[int] = ..., tile_height_px: _Optional[int] = ..., tile_width_px: _Optional[int] = ..., turn: _Optional[str] = ..., optional: bool = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "start", "width", "unit", "lowest", "highest", "max_velocity", "max_acceleration", "max_jerk", "max_jump")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    LOWEST_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    MAX_VELOCITY_FIELD_NUMBER: _ClassVar[int]
    MAX_ACCELERATION_FIELD_NUMBER: _ClassVar[int]
    MAX_JERK_FIELD_NUMBER: _ClassVar[int]
    MAX_JUMP_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    width: int
    unit: str
    lowest: _containers.RepeatedScalarFieldContainer[float]
    highest: _containers.RepeatedScalarFieldContainer[float]
    max_velocity: _containers.RepeatedScalarFieldContainer[float]
    max_acceleration: _containers.RepeatedScalarFieldContainer[float]
    max_jerk: _containers.RepeatedScalarFieldContainer[float]
    max_jump: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., width: _Optional[int] = ..., unit: _Optional[str] = ..., lowest: _Optional[_Iterable[float]] = ..., highest: _Optional[_Iterable[float]] = ..., max_velocity: _Optional[_Iterable[float]] = ..., max_acceleration: _Optional[_Iterable[float]] = ..., max_jerk: _Optional[_Iterable[float]] = ..., max_jump: _Optional[_Iterable[float]] = ...) -> None: ...

class PolicySettings(_message.Message):
    __slots__ = ("num_steps", "shift", "guidance", "guidance_interval", "prompt_format", "action_chunk_size", "rate_hz", "image_height_px", "image_width_px", "resolution", "domain_name", "action_space", "use_state", "history_length")
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    ACTION_CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    RATE_HZ_FIELD_NUMBER: _ClassVar[int]
    IMAGE_HEIGHT_PX_FIELD_NUMBER: _ClassVar[int]
    IMAGE_WIDTH_PX_FIELD_NUMBER: _ClassVar[int]
    RESOLUTION_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_NAME_FIELD_NUMBER: _ClassVar[int]
    ACTION_SPACE_FIELD_NUMBER: _ClassVar[int]
    USE_STATE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_LENGTH_FIELD_NUMBER: _ClassVar[int]
    num_steps: int
    shift: float
    guidance: float
    guidance_interval: GuidanceInterval
    prompt_format: str
    action_chunk_size: int
    rate_hz: float
    image_height_px: int
    image_width_px: int
    resolution: str
    domain_name: str
    action_space: ActionSpace
    use_state: bool
    history_length: int
    def __init__(self, num_steps: _Optional[int] = ..., shift: _Optional[float] = ..., guidance: _Optional[float] = ..., guidance_interval: _Optional[_Union[GuidanceInterval, _Mapping]] = ..., prompt_format: _Optional[str] = ..., action_chunk_size: _Optional[int] = ..., rate_hz: _Optional[float] = ..., image_height_px: _Optional[int] = ..., image_width_px: _Optional[int] = ..., resolution: _Optional[str] = ..., domain_name: _Optional[str] = ..., action_space: _Optional[_Union[ActionSpace, str]] = ..., use_state: bool = ..., history_length: _Optional[int] = ...) -> None: ...

class GuidanceInterval(_message.Message):
    __slots__ = ("low", "high")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_prompt_tokens", "max_prompt_bytes", "max_image_pixels", "max_message_bytes", "max_num_steps", "max_batch_size", "max_num_samples")
    MAX_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_PROMPT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    max_prompt_tokens: int
    max_prompt_bytes: int
    max_image_pixels: int
    max_message_bytes: int
    max_num_steps: int
    max_batch_size: int
    max_num_samples: int
    def __init__(self, max_prompt_tokens: _Optional[int] = ..., max_prompt_bytes: _Optional[int] = ..., max_image_pixels: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., max_num_steps: _Optional[int] = ..., max_batch_size: _Optional[int] = ..., max_num_samples: _Optional[int] = ...) -> None: ...
