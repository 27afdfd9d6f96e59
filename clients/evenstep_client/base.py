"""A policy's calls, whatever carries their bytes: a socket, or the service in this process. It is internal."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import grpc

from evenstep_client._calls import Attempt as Attempt
from evenstep_client._calls import Call, Calls
from evenstep_client._encoding import Encoder, InferOptions
from evenstep_client._errors import PolicyError, policy_error
from evenstep_client._stacks import Outcome, Result

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_Dict = TypeVar("_Dict")
_List = TypeVar("_List")


class PolicyCalls(Generic[_Dict, _List]):
    """Its methods give a dict or a list of outcomes, or for asyncio a coroutine that does."""

    _calls: Calls

    def infer(self, observation: Mapping[str, Any], **options: Unpack[InferOptions]) -> _Dict:
        """The next actions for an observation with OpenPI's keys or LeRobot's.

        `actions` is float32 [chunk, width] in the columns and units of `info()["robot"]`, one row per tick of
        `rate_hz`, and `action_space` says whether they are targets or motions. It is the only array in the result.
        The options are `seed`, `num_steps`, `guidance`, `shift`, `on_limit`, `policy`, `pinned_policy_id`, and
        `timeout`, which is in seconds and tells the server too when to give up.
        `noise` replaces the seed's, `num_samples` adds `samples` and their `spread`, and `previous_actions` with an
        `inference_delay` draws the chunk toward the last one.
        `return_video` adds `video`, the uint8 frames that the policy expects to see.
        """
        return self._run(self._calls.infer(observation, options))

    @overload
    def infer_batch(self, observations: Mapping[str, Any], **options: Any) -> _Dict: ...

    @overload
    def infer_batch(self, observations: Sequence[Mapping[str, Any]], **options: Unpack[InferOptions]) -> _List: ...

    def infer_batch(self, observations: Any, **options: Any) -> Any:
        """Answers many observations, in as many calls as the server needs. An observation's own options win.

        A list gives a result or a `PolicyError` for each, in order. A dict whose arrays have the environments on their
        first axis gives one result with `actions` [environments, chunk, width], and raises if any of them fails.
        """
        return self._run(self._calls.infer_batch(observations, options))

    def info(self, timeout: float | None = None, policy: str | None = None) -> _Dict:
        """What is being served, keyed by the field names of `GetPolicyInfoResponse`. `robot` says what to send."""
        return self._run(self._calls.info(timeout, policy))

    def policies(self, timeout: float | None = None) -> _Dict:
        """Every policy's `info` by its name, with `is_default` too."""
        return self._run(self._calls.policies(timeout))

    def get_server_metadata(self) -> _Dict:
        """OpenPI's name for `info`."""
        return self.info()

    def _run(self, call: Call) -> Any:
        raise NotImplementedError


class BaseClient(PolicyCalls[Result, list[Outcome]]):
    """Blocks until each call has ended."""

    def __init__(self) -> None:
        self._calls = Calls(Encoder(None, None))

    def reset(self) -> None:
        """Part of OpenPI's policy interface. There is nothing to do: the server keeps no state between calls."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attempt(self, attempt: Attempt, cancellation: Cancellation | None = None) -> Any:
        """Sends the message once, and gives the answer's bytes."""
        raise NotImplementedError

    def _run(self, call: Call) -> Any:
        try:
            attempt = next(call)
            while True:
                if attempt.pause:
                    time.sleep(attempt.pause)
                try:
                    answer = self._attempt(attempt, _current_cancellation.get())
                except grpc.RpcError as error:
                    attempt = call.throw(policy_error(error))
                else:
                    attempt = call.send(answer)
        except StopIteration as end:
            return end.value


class Cancellation:
    """Lets the runner cancel one request from another thread, even through a policy that wraps the client.

    It needs no lock, since each thread writes its own attribute and then reads the other's.
    """

    def __init__(self) -> None:
        self._is_cancelled = False
        self._attempt: grpc.Future | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._attempt is not None:
            self._attempt.cancel()

    def run(self, infer: Callable[[Any], Any], observation: Any) -> Any:
        token = _current_cancellation.set(self)
        try:
            return infer(observation)
        finally:
            _current_cancellation.reset(token)

    def wait_for(self, attempt: grpc.Future) -> Any:
        self._attempt = attempt
        if self._is_cancelled:
            attempt.cancel()
        try:
            return attempt.result()
        except grpc.FutureCancelledError:
            raise PolicyError(grpc.StatusCode.CANCELLED, "the runner no longer wants the answer", "CANCELLED") from None


_current_cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)
