"""Ways to turn chunks into one action a tick, and a network delay that is counted in ticks."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from evenstep_client import ChunkRunner, Tick
from evenstep_sim.panda import Array

CONTROLLERS = ("wait", "runner", "committed", "guided")


class Policy(Protocol):
    def infer(self, observation: dict[str, Any], /) -> Mapping[str, Any]: ...


class WaitingController:
    """Executes a whole chunk, then stands still until the next one comes. Steps like `ChunkRunner`."""

    def __init__(self, policy: Policy, executor: Executor) -> None:
        self._policy, self._executor = policy, executor
        self._rows: deque[Array] = deque()
        self._last: Array | None = None
        self._request: Future[Mapping[str, Any]] | None = None

    def step(self, observe: Callable[[], dict[str, Any]]) -> Tick:
        if not self._rows and self._request is None:
            self._request = self._executor.submit(self._policy.infer, observe())
        new_chunk = False
        if self._request is not None and self._request.done():
            request, self._request = self._request, None
            try:
                self._rows, new_chunk = deque(request.result()["actions"]), True
            except Exception as error:
                return Tick(self._last, True, False, error)
        holding = not self._rows
        if not holding:
            self._last = self._rows.popleft()
        return Tick(self._last, holding, new_chunk, None)


def make_controller(name: str, policy: Policy, executor: Executor) -> WaitingController | ChunkRunner:
    if name == "wait":
        return WaitingController(policy, executor)
    return ChunkRunner(policy, commit=name == "committed", guide=name == "guided", executor=executor)


class TickExecutor(Executor):
    """Runs a call a fixed number of ticks after it was submitted. The world stands still for as long as it takes."""

    def __init__(self, delay_ticks: int) -> None:
        self._delay_ticks, self._now = delay_ticks, 0
        self._pending: deque[tuple[int, Future[Any], Callable[[], Any]]] = deque()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a request that is on its way cannot be called back
        self._pending.append((self._now + self._delay_ticks, future, lambda: function(*arguments, **options)))
        self._run_due()
        return future

    def next_tick(self) -> None:
        self._now += 1
        self._run_due()

    def _run_due(self) -> None:
        while self._pending and self._pending[0][0] <= self._now:
            _, future, call = self._pending.popleft()
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
