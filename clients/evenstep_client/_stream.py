"""One robot's stream: observations go out without blocking, and each gets exactly one outcome."""

from __future__ import annotations

import asyncio
import itertools
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import grpc

from evenstep_client._calls import read_outcome
from evenstep_client._encoding import Encoder, InferOptions, nest
from evenstep_client._errors import PolicyError, policy_error, refusing
from evenstep_client._stacks import Outcome
from evenstep_client.protocol.messages import InputError, Request
from evenstep_client.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WAKE = object()  # for a reader, whose wait may have to end sooner now
_ENDED = object()


@dataclass(eq=False)
class _Push:
    step: int
    order: int  # `step` is the robot's own number, and need not rise
    deadline: float  # on the time.monotonic() clock
    asked: Request
    settled: bool = False  # it has its outcome


class _Stream:
    _call: Any

    def __init__(self, encoder: Encoder, make_queue: Callable[[], Any]) -> None:
        self._encoder = encoder
        self._lock = threading.Lock()
        # Only the newest, so that a stalled network neither fills memory nor delivers old images later.
        self._unsent: tuple[_Push, bytes] | None = None
        self._unanswered: list[_Push] = []  # sent or not, oldest first
        self._orders = itertools.count()
        self._newest_read: _Push | None = None  # whose actions the robot has been given
        self._sendable = make_queue()  # True whenever `_unsent` fills; False at the end
        self._outcomes = make_queue()  # (push, outcome), _WAKE or _ENDED
        self._ending: Exception | None = None

    @refusing()
    def push(self, step: int, observation: Mapping[str, Any], **options: Unpack[InferOptions]) -> None:
        """Copies the observation and returns. `step` is the robot's number for this tick; the options are `infer`'s."""
        if not isinstance(step, Integral) or not 0 <= step < 2**64:
            raise InputError("step", f"got {step!r}, need a whole number, at least 0 and below 2**64")
        overrides = self._encoder.overrides(options)
        deadline = time.monotonic() + overrides.get("time_budget_s", math.inf)
        pieces, asked = self._encoder.request(observation, overrides)
        request = nest(pb.StreamRequest, "request", pieces)
        message = b"".join([pb.StreamRequest(step=int(step)).SerializeToString(), *request])
        with self._lock:
            if self._ending is not None:
                raise self._ending.with_traceback(None)
            push = _Push(int(step), next(self._orders), deadline, asked)
            replaced, self._unsent = self._unsent, (push, message)
            self._unanswered.append(push)
            if replaced is None:
                self._sendable.put_nowait(True)
            else:
                self._unanswered.remove(replaced[0])
                self._settle(replaced[0], _superseded(f"step {step} replaced it before it was sent"))
            if deadline < math.inf:
                self._outcomes.put_nowait(_WAKE)

    def close(self) -> None:
        """Abandons whatever has not been answered."""
        self._end(PolicyError(grpc.StatusCode.CANCELLED, "the stream was closed", "CANCELLED"))
        self._call.cancel()

    def _take_unsent(self) -> bytes | None:
        with self._lock:
            assert self._unsent is not None
            (push, message), self._unsent = self._unsent, None
            if time.monotonic() < push.deadline:
                return message
            self._unanswered.remove(push)
            self._settle(push, _expired())
            return None

    def _deliver(self, answer: bytes) -> None:
        message = pb.StreamResponse.FromString(answer)
        with self._lock:
            unsent = self._unsent and self._unsent[0]
            sent = (each for each in self._unanswered if each is not unsent and each.step == message.step)
            if (push := next(sent, None)) is not None:
                self._unanswered.remove(push)
                self._settle(push, read_outcome(push.asked, message))

    def _settle(self, push: _Push, outcome: Outcome) -> None:
        if not push.settled and self._ending is None:
            push.settled = True
            self._outcomes.put_nowait((push, outcome))

    def _end(self, cause: Exception | None = None) -> None:
        cause = cause or PolicyError(grpc.StatusCode.UNAVAILABLE, "the stream has ended", "UNAVAILABLE")
        with self._lock:
            if self._ending is None:
                self._ending = policy_error(cause) if isinstance(cause, grpc.RpcError) else cause
                self._sendable.put_nowait(False)
                self._outcomes.put_nowait(_ENDED)

    def _waits(self, timeout: float | None) -> Iterator[float | None]:
        """How long `read` may wait for each next item: until its own timeout or a step's. It settles overdue steps."""
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            now, until = time.monotonic(), give_up
            with self._lock:
                for push in self._unanswered:
                    if push.deadline <= now:
                        self._settle(push, _expired())
                    else:
                        until = min(until, push.deadline)
            if now >= give_up and self._outcomes.empty():
                return
            yield None if until == math.inf else max(until - now, 0)

    def _hand_out(self, item: Any) -> tuple[int, Outcome]:
        """Actions are judged as they are read, since they age in the queue too."""
        if item is _ENDED:
            assert self._ending is not None
            self._outcomes.put_nowait(_ENDED)  # for the next reader
            raise self._ending.with_traceback(None)
        push, outcome = item
        if isinstance(outcome, PolicyError):
            return push.step, outcome
        if time.monotonic() > push.deadline:
            return push.step, _expired()
        with self._lock:
            if (newest := self._newest_read) is not None and newest.order > push.order:
                return push.step, _superseded(f"step {newest.step} was answered first")
            self._newest_read = push
        return push.step, outcome


def _expired() -> PolicyError:
    return PolicyError(grpc.StatusCode.DEADLINE_EXCEEDED, "its timeout passed before it was read", "BUDGET_EXPIRED")


def _superseded(details: str) -> PolicyError:
    return PolicyError(grpc.StatusCode.ABORTED, details, "SUPERSEDED")


class PolicyStream(_Stream):
    """Made by `PolicyClient.stream`. Once it has ended, `push` and `read` raise the cause; open another."""

    def __init__(self, encoder: Encoder, start: Callable[[Any], Any]) -> None:
        super().__init__(encoder, queue.SimpleQueue)
        self._call = start(self._outgoing())
        threading.Thread(target=self._receive, name="evenstep-stream", daemon=True).start()

    def read(self, timeout: float | None = None) -> tuple[int, Outcome] | None:
        """The next step with its result or `PolicyError`; None if none comes within `timeout` seconds (0 polls)."""
        for wait in self._waits(timeout):
            with suppress(queue.Empty):
                if (item := self._outcomes.get(timeout=wait)) is not _WAKE:
                    return self._hand_out(item)
        return None

    def __enter__(self) -> PolicyStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _outgoing(self) -> Iterator[bytes]:
        while self._sendable.get():
            if (message := self._take_unsent()) is not None:
                yield message

    def _receive(self) -> None:
        try:
            for answer in self._call:
                self._deliver(answer)
        except Exception as error:
            self._end(error)
        finally:
            self._end()


class AsyncPolicyStream(_Stream):
    """`PolicyStream` for asyncio. Only `read` is awaited."""

    def __init__(self, encoder: Encoder, start: Callable[[Any], Any]) -> None:
        super().__init__(encoder, asyncio.Queue)
        self._call = start(self._outgoing())
        self._receiving = asyncio.create_task(self._receive())

    async def read(self, timeout: float | None = None) -> tuple[int, Outcome] | None:
        for wait in self._waits(timeout):
            with suppress(asyncio.TimeoutError):
                coming = self._outcomes.get()
                item = await (asyncio.wait_for(coming, wait) if self._outcomes.empty() else coming)
                if item is not _WAKE:
                    return self._hand_out(item)
        return None

    async def __aenter__(self) -> AsyncPolicyStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
        await asyncio.wait([self._receiving])

    async def _outgoing(self) -> AsyncIterator[bytes]:
        while await self._sendable.get():
            if (message := self._take_unsent()) is not None:
                yield message

    async def _receive(self) -> None:
        try:
            async for answer in self._call:
                self._deliver(answer)
        except Exception as error:
            self._end(error)
        finally:
            self._end()
