"""The clients' methods for `WorldModelService`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import grpc

from evenstep_client._calls import policy_error
from evenstep_client._encoding import Encoder, refusal
from evenstep_client._errors import InputError, PolicyError
from evenstep_client._generation import Generation
from evenstep_client._world_wire import SERVICE, GenerationOptions, Receiver, task_to_proto
from evenstep_client.v1 import world_model_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _WorldCalls:
    _channel: Any
    _metadata: tuple[tuple[str, str], ...]

    @contextmanager
    def _job(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> Iterator[Any]:
        """Leaving it, however that happens, cancels the job."""
        if unknown := options.keys() - GenerationOptions.__annotations__.keys():
            known = ", ".join(GenerationOptions.__annotations__)
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
        try:
            message = pb.GenerateRequest(task=task_to_proto(inputs | dict(options)))  # laid out as the other two
        except InputError as error:
            raise refusal(error) from None
        timeout = Encoder(None, None).timeout(options.get("timeout"))
        method = self._channel.unary_stream(f"/{SERVICE}/{rpc}")
        call = method(message.SerializeToString(), timeout=timeout, metadata=self._metadata)
        try:
            yield call
        except grpc.RpcError as error:
            failure = policy_error(error)
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                failure = PolicyError(failure.code(), "this server was started without --world-model", failure.reason)
            raise failure from None
        finally:
            call.cancel()


class WorldCalls(_WorldCalls):
    def generate(
        self, prompt: str, *, image: Any = None, video: Any = None, **options: Unpack[GenerationOptions]
    ) -> Generation:
        """A picture (`frames=1`) or a video: from text alone, after an `image` or a `video`, or under `controls`."""
        return self._generate("Generate", {"prompt": prompt, "image": image, "video": video}, options)

    def forward_dynamics(
        self, image: Any, actions: Any, prompt: str = "", **options: Unpack[GenerationOptions]
    ) -> Generation:
        """The video that follows `image` if a robot executes `actions`. Needs `domain_name`."""
        return self._generate("ForwardDynamics", {"prompt": prompt, "image": image, "actions": actions}, options)

    def inverse_dynamics(self, video: Any, prompt: str = "", **options: Unpack[GenerationOptions]) -> Generation:
        """The actions between the frames of `video`. Needs `domain_name` and `action_width`."""
        return self._generate("InverseDynamics", {"prompt": prompt, "video": video}, options)

    def _generate(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> Generation:
        receiver = Receiver(options.get("progress"))
        with self._job(rpc, inputs, options) as call:
            for response in call:
                receiver.take(response)
        return receiver.result()


class AsyncWorldCalls(_WorldCalls):
    async def generate(
        self, prompt: str, *, image: Any = None, video: Any = None, **options: Unpack[GenerationOptions]
    ) -> Generation:
        return await self._generate("Generate", {"prompt": prompt, "image": image, "video": video}, options)

    async def forward_dynamics(
        self, image: Any, actions: Any, prompt: str = "", **options: Unpack[GenerationOptions]
    ) -> Generation:
        return await self._generate("ForwardDynamics", {"prompt": prompt, "image": image, "actions": actions}, options)

    async def inverse_dynamics(self, video: Any, prompt: str = "", **options: Unpack[GenerationOptions]) -> Generation:
        return await self._generate("InverseDynamics", {"prompt": prompt, "video": video}, options)

    async def _generate(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> Generation:
        receiver = Receiver(options.get("progress"))
        with self._job(rpc, inputs, options) as call:
            async for response in call:
                receiver.take(response)
        return receiver.result()
