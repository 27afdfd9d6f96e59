"""A policy in the caller's process. Its requests take a server's whole path, but for the socket."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import fields
from pathlib import Path
from typing import Any

import grpc

from evenstep_client import PolicyError
from evenstep_client.base import Attempt, BaseClient, Cancellation
from evenstep_service.config.config_file import read_table
from evenstep_service.config.flags import POLICY_KINDS, PolicyFlags, kind_of
from evenstep_service.config.options import ServingOptions
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.policy import PolicyRpcs, status_details
from evenstep_service.observability.metrics import Metrics
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.service import InferenceService

_SERVING_KINDS = {field.name: kind_of(field.type) for field in fields(ServingOptions)}
_KINDS = POLICY_KINDS | _SERVING_KINDS


class LocalPolicy(BaseClient):
    """Has `PolicyClient`'s `infer`, `infer_batch` and `info`, and runs the engines itself. Threads may share it.

    `flags` are those of `evenstep serve` for the policy and its requests, such as `backend="torch"` or `num_steps=2`.
    It returns once the policy is warm. Its event loop has a thread of its own, so the caller may be inside another.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], **flags: Any) -> None:
        super().__init__()
        table = {name: _as_in_a_file(value) for name, value in flags.items() if value is not None}
        keys = read_table(table | {"checkpoint": os.fspath(checkpoint)}, Path.cwd(), _KINDS, _KINDS)
        policies = PolicyFlags.from_keys(keys).policies()
        options = ServingOptions(**{name: keys[name] for name in keys.keys() & _SERVING_KINDS})
        service, runner = InferenceService(Metrics(), options), asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop, self._closing = runner.get_loop(), threading.Lock()
        self._thread = threading.Thread(target=_serve, args=(runner, service), name="evenstep-policy", daemon=True)
        self._thread.start()
        # A notebook's cell may run again without `close`. The collector may call this on any thread, so it cannot wait.
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        atexit.register(_end, self._stop, self._thread)
        self._rpcs = PolicyRpcs(service).unary
        try:
            asyncio.run_coroutine_threadsafe(Loader(service, policies).load_first(), self._loop).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Fails any unfinished calls, and frees the engines."""
        with self._closing:
            self._rpcs.clear()
            _end(self._stop, self._thread)

    def _attempt(self, call: Attempt, cancellation: Cancellation | None = None) -> Any:
        with self._closing:
            if not self._rpcs:
                raise ValueError("this LocalPolicy is closed")
            answer = self._rpcs[call.path.rpartition("/")[2]](call.message, call.timeout, None)
            attempt = asyncio.run_coroutine_threadsafe(answer, self._loop)
        try:
            return (cancellation or Cancellation()).wait_for(attempt).SerializeToString()
        except ServingError as failure:
            raise PolicyError(grpc.StatusCode[failure.code], status_details(failure), failure.reason) from None
        except CancelledError:
            raise PolicyError(grpc.StatusCode.CANCELLED, "the call was cancelled", "CANCELLED") from None
        finally:
            attempt.cancel()  # which drops the work after Ctrl-C


def _as_in_a_file(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else list(value) if isinstance(value, tuple) else value


def _serve(runner: asyncio.Runner, service: InferenceService) -> None:
    with runner:  # which cancels the calls that are left
        runner.get_loop().run_forever()
    service.close()


def _end(stop: Callable[[], Any], thread: threading.Thread) -> None:
    stop()
    thread.join()
