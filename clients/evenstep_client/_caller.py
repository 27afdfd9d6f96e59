"""The runner's calls to its policy: where they run, when one may start, and which failures may pass."""

import copy
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Protocol

import numpy as np

from evenstep_client._errors import PolicyError
from evenstep_client.base import BaseClient, Cancellation
from evenstep_client.protocol.droid import row_layout

_PASSING_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "CANCELLED", "INTERNAL")
# Other noise, another server or the next image may do.
_PASSING_REASONS = ("QUEUE_FULL", "LIMIT_EXCEEDED", "POLICY_MISMATCH", "UNKNOWN_POLICY", "CAMERAS_BLANK")
_MAX_LEFT_CALLS = 3  # unanswered and no longer wanted
_OPENPI_REFUSAL = "Error in inference server"  # how openpi-client begins a server's words, which are all that it has


class Policy(Protocol):
    def infer(self, observation: dict[str, Any], /) -> Any: ...


class Caller:
    """Unless `concurrent`, one call at a time on a connection: OpenPI's client would mix up the answers."""

    def __init__(
        self, policy: Policy, reconnect: Callable[[], Policy] | None, executor: Executor | None, concurrent: bool | None
    ) -> None:
        self._policy, self._reconnect = policy, reconnect
        self._concurrent = isinstance(policy, BaseClient) if concurrent is None else concurrent
        self._submit: Callable[..., Future[Any]] = _in_background if executor is None else executor.submit
        self._broken, self._latest = False, Cancellation()
        self._connecting: Future[Policy] | None = None
        self._left: list[Future[Any]] = []
        self._spares: list[tuple[Future[Any], Policy]] = []  # connections, each with the call that was left on it

    def is_connected(self) -> bool:
        """Starts to replace a broken connection, and raises if that has failed."""
        if not self._broken or self._reconnect is None:
            return True
        self._connecting = connecting = self._connecting or self._submit(self._reconnect)
        if not connecting.done():
            return False
        self._connecting = None
        self._policy, self._broken = connecting.result(), False
        return True

    def start(self, observation: dict[str, Any]) -> Future[Any]:
        self._latest = Cancellation()
        return self._submit(partial(self._latest.run, self._policy.infer), observation)

    def cancel(self) -> None:
        """Ends the latest call if it goes through a `PolicyClient`, so that the server drops its work."""
        self._latest.cancel()

    def result(self, call: Future[Any]) -> Mapping[str, Any]:
        """Of a call that is done. vLLM-Omni's path answers with a bare array, and refuses with a map."""
        try:
            reply = call.result()
        except Exception as error:
            self._broken = _is_outage(error)
            raise
        if not isinstance(reply, Mapping):
            return {"actions": reply}
        if "actions" not in reply and reply.get("type") == "error":
            raise RuntimeError(f"{_OPENPI_REFUSAL}:\n{reply.get('message')}")
        return reply

    def give_up(self, call: Future[Any]) -> bool:
        """Whether another may start before this overdue one ends. Only one is left, not to bury a slow server."""
        if not self._may_leave(1):
            return False
        self.cancel()
        self._left.append(call)
        self._broken = True
        return True

    def leave(self, call: Future[Any]) -> bool:
        """Whether another may start before this one, whose answer is no longer wanted, ends."""
        if not self._may_leave(_MAX_LEFT_CALLS):
            return False
        self._left.append(call)
        if not self._concurrent:
            self._change_connection(call)
        return True

    def _may_leave(self, most: int) -> bool:
        self._left = [call for call in self._left if not call.done()]
        return (self._concurrent or self._reconnect is not None) and len(self._left) < most

    def _change_connection(self, busy_with: Future[Any]) -> None:
        """OpenPI's client cannot be closed, so a connection is used again once the call left on it is answered."""
        spares = [each for each in self._spares if not each[0].done() or each[0].exception() is None]
        idle = next((each for each in spares if each[0].done()), None)
        self._spares = [*(each for each in spares if each is not idle), (busy_with, self._policy)]
        if idle is None:
            self._broken = True
        else:
            self._policy = idle[1]


def may_pass(error: Exception) -> bool:
    if isinstance(error, PolicyError):
        return error.code().name in _PASSING_CODES or error.reason in _PASSING_REASONS
    return _is_outage(error) or (isinstance(error, RuntimeError) and str(error).startswith(_OPENPI_REFUSAL))


def snapshot(value: Any) -> Any:
    """Cameras and simulators write the next frame into the same buffer."""
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    return bytes(value) if isinstance(value, memoryview) else copy.deepcopy(value)


def checked_chunk(reply: Mapping[str, Any], space: str) -> Any:
    if "actions" not in reply:
        raise ValueError(f"actions: missing from a reply with the keys {list(reply)}")
    chunk = np.array(reply["actions"], np.float32)
    if chunk.ndim != 2 or not chunk.size:
        raise ValueError(f"actions: got shape {chunk.shape}, need [rows, values]")
    if not np.isfinite(chunk).all():
        raise ValueError("actions: got NaN or infinity, need finite values")
    turn = row_layout(space).quaternion
    if turn and (chunk.shape[1] != turn.stop + 1 or not np.linalg.norm(chunk[:, turn], axis=1).all()):
        raise ValueError("actions: need a position, a quaternion that is not zero, and the gripper in each row")
    return chunk


def _is_outage(error: Exception) -> bool:
    """By name, because a robot that speaks gRPC does not have websockets. A missing file is no outage."""
    if any(kind.__name__ == "WebSocketException" for kind in type(error).__mro__):
        return True
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError)


def _in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """A daemon thread, because a ThreadPoolExecutor keeps the process from exiting while a call hangs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="evenstep-runner", daemon=True).start()
    return future
