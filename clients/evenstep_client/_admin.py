"""Changes which policies a running server has."""

from typing import Any

import grpc

from evenstep_client._calls import policy_error
from evenstep_client._client import _Client
from evenstep_client._errors import PolicyError
from evenstep_client.v1 import admin_pb2 as pb
from evenstep_client.v1.admin_pb2_grpc import AdminServiceStub


class AdminClient(_Client):
    """Takes `PolicyClient`'s arguments, with one address and the admin token. A failed call raises `PolicyError`.

    Each call waits until its change has taken effect. A policy is a dict of `LoadedPolicy`'s fields.
    """

    def policies(self) -> list[dict[str, Any]]:
        return [_as_dict(each) for each in self._call("ListLoadedPolicies", pb.ListLoadedPoliciesRequest()).policies]

    def load(self, name: str, checkpoint: str, revision: str = "", base_checkpoint: str = "") -> dict[str, Any]:
        """Serves a folder on the server, or a Hub id, under `name`. Replaces any policy of that name."""
        paths = {"checkpoint": str(checkpoint), "base_checkpoint": str(base_checkpoint)}
        return _as_dict(self._call("LoadPolicy", pb.LoadPolicyRequest(name=name, revision=revision, **paths)).policy)

    def reload(self, name: str) -> dict[str, Any]:
        return _as_dict(self._call("ReloadPolicy", pb.ReloadPolicyRequest(name=name)).policy)

    def unload(self, name: str) -> None:
        self._call("UnloadPolicy", pb.UnloadPolicyRequest(name=name))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "AdminClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, rpc: str, request: Any) -> Any:
        if len(self._addresses) > 1:
            raise ValueError("address: got several, need one, because a change reaches only one server")
        method = getattr(AdminServiceStub(self._channel), rpc)  # type: ignore[no-untyped-call]
        try:
            return method(request, timeout=self._encoder.timeout(None), metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                problem = "this server cannot change its policies; replicas on Ray Serve keep the configured ones"
                raise PolicyError(error.code(), problem, "UNIMPLEMENTED") from None
            raise policy_error(error) from None


def _as_dict(policy: pb.LoadedPolicy) -> dict[str, Any]:
    return {field.name: getattr(policy, field.name) for field in policy.DESCRIPTOR.fields}
