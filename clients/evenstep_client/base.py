"""The blocking calls, whatever carries their bytes: a socket, or the service in this process. It is internal."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import grpc

from evenstep_client import _calls
from evenstep_client._batch import Batch, BatchSize, Observations
from evenstep_client._calls import Call as Call
from evenstep_client._calls import Outcome, Result
from evenstep_client._cancellation import Cancellation as Cancellation
from evenstep_client._cancellation import current_cancellation
from evenstep_client._encoding import Encoder, InferOptions
from evenstep_client._errors import PolicyError

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class BaseClient:
    def __init__(self) -> None:
        self._encoder, self._batch_size = Encoder(None, None), BatchSize()

    def infer(self, observation: Mapping[str, Any], **options: Unpack[InferOptions]) -> Result:
        """The next actions for an observation with OpenPI's keys or LeRobot's.

        `actions` is float32 [chunk, width] in the columns and units of `info()["robot"]`, one row per tick of
        `rate_hz`, and `action_space` says whether they are targets or motions. It is the only array in the result.
        The options are `seed`, `num_steps`, `guidance`, `shift`, `on_limit`, `policy`, `pinned_policy_id`, and
        `timeout`, which is in seconds and tells the server too when to give up.
        `noise` replaces the seed's, `num_samples` adds `samples` and their `spread`, and `previous_actions` with an
        `inference_delay` draws the chunk toward the last one.
        `return_video` adds `video`, the uint8 frames that the policy expects to see.
        """
        return self._run(_calls.Infer(self._encoder, observation, options))

    @overload
    def infer_batch(self, observations: Mapping[str, Any], **options: Any) -> Result: ...

    @overload
    def infer_batch(
        self, observations: Sequence[Mapping[str, Any]], **options: Unpack[InferOptions]
    ) -> list[Outcome]: ...

    def infer_batch(self, observations: Observations, **options: Any) -> list[Outcome] | Result:
        """Answers many observations, in as many calls as the server needs. An observation's own options win.

        A list gives a result or a `PolicyError` for each, in order. A dict whose arrays have the environments on their
        first axis gives one result with `actions` [environments, chunk, width], and raises if any of them fails.
        """
        batch = Batch(self._encoder, observations, options, self._batch_size)
        for call in batch.calls():
            try:
                batch.note(call, self._run(call))
            except PolicyError as error:
                batch.note(call, error)
        return batch.result()

    def info(self, timeout: float | None = None, policy: str | None = None) -> dict[str, Any]:
        """What is being served, keyed by the field names of `GetPolicyInfoResponse`. `robot` says what to send."""
        return self._run(_calls.GetPolicyInfo(self._encoder, timeout, policy))

    def policies(self, timeout: float | None = None) -> dict[str, dict[str, Any]]:
        """Every policy's `info` by its name, with `is_default` too."""
        return self._run(_calls.ListPolicies(b"", self._encoder.timeout(timeout)))

    def get_server_metadata(self) -> dict[str, Any]:
        """OpenPI's name for `info`."""
        return self.info()

    def reset(self) -> None:
        """Part of OpenPI's policy interface. There is nothing to do: the server keeps no state between calls."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attempt(self, call: Call, cancellation: Cancellation | None = None) -> Any:
        """Sends the call's message once, and gives the answer's bytes."""
        raise NotImplementedError

    def _run(self, call: Call) -> Any:
        while True:
            try:
                return call.read(self._attempt(call, current_cancellation.get()))
            except grpc.RpcError as error:
                time.sleep(call.pause_after(error))
