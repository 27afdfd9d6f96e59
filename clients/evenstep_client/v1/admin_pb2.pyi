from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LoadedPolicy(_message.Message):
    __slots__ = ("name", "policy_id", "checkpoint", "revision", "is_default")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POLICY_ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    IS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    name: str
    policy_id: str
    checkpoint: str
    revision: str
    is_default: bool
    def __init__(self, name: _Optional[str] = ..., policy_id: _Optional[str] = ..., checkpoint: _Optional[str] = ..., revision: _Optional[str] = ..., is_default: bool = ...) -> None: ...

class ListLoadedPoliciesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListLoadedPoliciesResponse(_message.Message):
    __slots__ = ("policies",)
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.RepeatedCompositeFieldContainer[LoadedPolicy]
    def __init__(self, policies: _Optional[_Iterable[_Union[LoadedPolicy, _Mapping]]] = ...) -> None: ...

class LoadPolicyRequest(_message.Message):
    __slots__ = ("name", "checkpoint", "revision", "base_checkpoint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    BASE_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    checkpoint: str
    revision: str
    base_checkpoint: str
    def __init__(self, name: _Optional[str] = ..., checkpoint: _Optional[str] = ..., revision: _Optional[str] = ..., base_checkpoint: _Optional[str] = ...) -> None: ...

class LoadPolicyResponse(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: LoadedPolicy
    def __init__(self, policy: _Optional[_Union[LoadedPolicy, _Mapping]] = ...) -> None: ...

class ReloadPolicyRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ReloadPolicyResponse(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: LoadedPolicy
    def __init__(self, policy: _Optional[_Union[LoadedPolicy, _Mapping]] = ...) -> None: ...

class UnloadPolicyRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadPolicyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
