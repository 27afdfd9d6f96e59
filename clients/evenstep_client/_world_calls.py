"""The clients' methods for `WorldModelService`."""

from __future__ import annotations

import asyncio
import inspect
import math
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import grpc
import numpy as np

from evenstep_client._encoding import Encoder, check_known
from evenstep_client._errors import PolicyError, policy_error, refusing
from evenstep_client.protocol.generation import Delivery, Generation
from evenstep_client.protocol.result_files import implied_by_output
from evenstep_client.protocol.world import (
    PARTS,
    SERVICE,
    GenerationOptions,
    Progress,
    Prompt,
    task_to_proto,
    with_start,
)
from evenstep_client.v1 import world_model_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")


class _WorldCalls(Generic[_Result]):
    _channel: Any
    _metadata: tuple[tuple[str, str], ...]

    def generate(
        self, prompt: Prompt, *, image: Any = None, video: Any = None, **options: Unpack[GenerationOptions]
    ) -> _Result:
        """Makes a video, or an image (`frames=1`): from text, after an `image` or a `video`, or under `controls`."""
        return self._generate("Generate", {"prompt": prompt, "image": image, "video": video}, options)

    def forward_dynamics(
        self, image: Any, actions: Any, prompt: Prompt = "", **options: Unpack[GenerationOptions]
    ) -> _Result:
        """Predicts the video that follows `image`, or a video file's first frame, if a robot executes `actions`.

        Needs `domain_name`. `actions` are rows, or an object that holds them, such as the result of `infer`.
        """
        return self._generate("ForwardDynamics", {"prompt": prompt, "image": image, "actions": actions}, options)

    def inverse_dynamics(self, video: Any, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> _Result:
        """Finds the actions between the frames of `video`. Needs `domain_name`."""
        return self._generate("InverseDynamics", {"prompt": prompt, "video": video}, options)

    def predict_actions(self, image: Any, prompt: Prompt, **options: Unpack[GenerationOptions]) -> _Result:
        """Predicts actions in any domain, and their video. No limits are applied, so drive a robot with `infer`."""
        return self._generate("PredictActions", {"prompt": prompt, "image": image}, options)

    def _generate(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> _Result:
        raise NotImplementedError

    @contextmanager
    def _job(
        self, rpc: str, inputs: dict[str, Any], options: GenerationOptions
    ) -> Iterator[tuple[Any, Receiver, Delivery]]:
        """Starts the job. Leaving the block, however that happens, cancels it."""
        check_known(options, GenerationOptions)
        with refusing():
            task = task_to_proto(with_start(rpc, inputs) | dict(options) | implied_by_output(rpc, options))
        # Otherwise the result is kept whole, and putting segments together would take twice its memory.
        task.in_stretches = bool(options.get("output") or options.get("on_stretch"))
        message = pb.GenerateRequest(task=task)  # laid out as the other calls' requests
        timeout = Encoder(None, None).timeout(options.get("timeout"))
        with Delivery(options) as delivery:
            method = self._channel.unary_stream(f"/{SERVICE}/{rpc}")
            call = method(message.SerializeToString(), timeout=timeout, metadata=self._metadata)
            try:
                yield call, Receiver(options.get("progress")), delivery
            except grpc.RpcError as error:
                raise policy_error(error, if_unimplemented="this server was started without --world-model") from None
            finally:
                call.cancel()


class WorldCalls(_WorldCalls[Generation]):
    def _generate(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> Generation:
        with self._job(rpc, inputs, options) as (call, receiver, delivery):
            for response in call:
                if segment := receiver.take(response):
                    delivery.take(segment)
                    if on_stretch := options.get("on_stretch"):
                        on_stretch(segment)
            receiver.check_end()
            return delivery.finish()


class AsyncWorldCalls(_WorldCalls[Coroutine[Any, Any, Generation]]):
    """Here `on_stretch` may be a coroutine function."""

    async def _generate(self, rpc: str, inputs: dict[str, Any], options: GenerationOptions) -> Generation:
        with self._job(rpc, inputs, options) as (call, receiver, delivery):
            async for response in call:
                if segment := receiver.take(response):
                    await asyncio.to_thread(delivery.take, segment)  # encoding would hold up a robot on this loop
                    if (on_stretch := options.get("on_stretch")) and inspect.isawaitable(done := on_stretch(segment)):
                        await done
            receiver.check_end()
            return await asyncio.to_thread(delivery.finish)


class Receiver:
    """Puts segments together from the responses of any of the calls, which are laid out alike."""

    def __init__(self, progress: Progress | bool | None) -> None:
        self._progress = _draw_bar if progress is True else progress
        self._header: pb.ResultHeader | None = None
        self._data: dict[int, bytearray] = {}
        self._missing = 0  # bytes of the segment that the header announced

    def take(self, response: bytes) -> Generation | None:
        """Returns the segment that this response completes, if any."""
        event = pb.GenerateResponse.FromString(response).event
        if event.HasField("header"):
            self._begin(event.header)
        elif event.HasField("piece"):
            if event.piece.part in self._data:  # a newer server may have other parts
                data = event.piece.data
                self._data[event.piece.part].extend(data)
                self._missing -= len(data)
        elif event.HasField("progress") and self._progress:
            self._progress(event.progress.stage, event.progress.done, event.progress.total)
        return self._segment() if self._data and not self._missing else None

    def check_end(self) -> None:
        if self._header is None or self._missing or self._header.output_index + 1 < self._header.output_count:
            raise _incomplete()

    def _begin(self, header: pb.ResultHeader) -> None:
        if self._missing:
            raise _incomplete()
        self._header, dtypes = header, dict(PARTS.values())
        shapes = [each for each in header.shapes if each.part in dtypes]
        self._data = {each.part: bytearray() for each in shapes}
        self._missing = sum(math.prod(each.dimensions) * np.dtype(dtypes[each.part]).itemsize for each in shapes)

    def _segment(self) -> Generation:
        header, data, self._data = self._header, self._data, {}
        assert header is not None
        shapes = {each.part: tuple(each.dimensions) for each in header.shapes}
        arrays: dict[str, Any] = {
            name: np.frombuffer(data[part], dtype).reshape(shapes[part])
            for name, (part, dtype) in PARTS.items()
            if part in data
        }
        facts = header.mode, header.seed, header.fps, header.forward_pass_count, header.request_id
        return Generation(*facts, sample_rate=header.sample_rate_hz or None, index=header.output_index, **arrays)


def _incomplete() -> PolicyError:
    return PolicyError(grpc.StatusCode.DATA_LOSS, "the result ended before it was whole", "DATA_LOSS")


def _draw_bar(stage: str, done: int, total: int) -> None:
    bar, end = "#" * (30 * done // max(total, 1)), "\n" if done == total else ""
    print(f"\r{stage:10} [{bar:30}] {done}/{total}   ", end=end, file=sys.stderr, flush=True)
