"""`evenstep.v1.AdminService`. The caller checks the admin token first, and failures leave as `ServingError`."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import Any

from google.protobuf.text_format import MessageToString

from evenstep_client.protocol.messages import InputError, read_policy_name
from evenstep_client.v1 import admin_pb2 as pb
from evenstep_policy.fence import Fence
from evenstep_service.config.access import Access
from evenstep_service.config.config_file import HUB_ID
from evenstep_service.errors import ServingError, describe
from evenstep_service.frontends.grpc.parsing import parse
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.background import first_of
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.models import ServedModel, ServedModels

logger = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["AdminService"]
_MAX_REQUEST_BYTES = 2**14  # each holds only names and paths


class AdminRpcs:
    def __init__(self, loader: Loader, models: ServedModels, access: Access) -> None:
        self._loader, self._models = loader, models
        self._fence = Fence(access.admin_folder and access.admin_folder.absolute(), access.admin_hub)
        self._rpcs: dict[str, Any] = {
            "ListLoadedPolicies": self._list,
            "LoadPolicy": self._load,
            "ReloadPolicy": self._reload,
            "UnloadPolicy": self._unload,
        }

    async def answer(self, rpc: str, message: bytes) -> Any:
        try:
            request = parse(getattr(pb, f"{rpc}Request"), message, _MAX_REQUEST_BYTES)
            if rpc != "ListLoadedPolicies":
                logger.info("asked for %s: %s", rpc, one_line(MessageToString(request, as_one_line=True)))
                read_policy_name(request.name)  # an empty one would mean the default policy
        except InputError as error:
            raise describe(error) from None
        # A change goes on if its caller leaves, and then only the log, which has any failure, says how it ended.
        change = asyncio.create_task(self._rpcs[rpc](request))
        change.add_done_callback(lambda _: change.cancelled() or change.exception())
        response = await first_of(asyncio.shield(change), self._models.stopping.wait())
        self._models.require_ready()  # a stopping server will serve no new policy, and must not wait for its load
        return response

    async def _list(self, _: pb.ListLoadedPoliciesRequest) -> pb.ListLoadedPoliciesResponse:
        self._models.require_ready()
        models = sorted(self._models.current.items())
        return pb.ListLoadedPoliciesResponse(policies=[self._describe(model) for _, model in models])

    async def _load(self, request: pb.LoadPolicyRequest) -> pb.LoadPolicyResponse:
        checkpoint = self._locate("checkpoint", request.checkpoint)
        source = self._loader.source_for(request.name, checkpoint, request.revision or None).within(self._fence)
        if request.base_checkpoint:
            source = replace(source, base=self._locate("base_checkpoint", request.base_checkpoint))
        return pb.LoadPolicyResponse(policy=self._describe(await self._loader.load(request.name, source)))

    async def _reload(self, request: pb.ReloadPolicyRequest) -> pb.ReloadPolicyResponse:
        return pb.ReloadPolicyResponse(policy=self._describe(await self._loader.reload(request.name, self._fence)))

    async def _unload(self, request: pb.UnloadPolicyRequest) -> pb.UnloadPolicyResponse:
        await self._loader.unload(request.name)
        return pb.UnloadPolicyResponse()

    def _locate(self, field: str, name: str) -> str:
        """Makes a path absolute, and leaves a Hub id as it is. The fence judges either as it is opened."""
        if not name or "\0" in name:
            raise ServingError("INVALID_INPUT", "need a folder on the server, or a Hub id", field)
        path = os.path.join(self._fence.folder or os.sep, name)
        is_hub_id = HUB_ID.fullmatch(name.partition("@")[0]) and not (self._fence.folder and os.path.lexists(path))
        return name if is_hub_id else path

    def _describe(self, model: ServedModel) -> pb.LoadedPolicy:
        checkpoint = model.running.checkpoint
        return pb.LoadedPolicy(
            name=model.name,
            policy_id=model.loaded.policy_id if model.loaded else None,
            checkpoint=one_line(checkpoint.origin),
            revision=checkpoint.revision,
            is_default=model.name == self._models.default,
        )
