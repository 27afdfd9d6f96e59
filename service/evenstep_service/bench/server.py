"""A real server in a child process: clients that time their requests, and questions about what no reply tells."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import torch
from prometheus_client.parser import text_string_to_metric_families

from evenstep_client import PolicyClient, PolicyError
from evenstep_engines.costs import Clock
from evenstep_engines.observer import Observer
from evenstep_engines.startup.policy import LoadedPolicy
from evenstep_policy.errors import EvenstepError
from evenstep_policy.graphs import Shape, Tensors
from evenstep_service.config.source import PolicySource
from evenstep_service.local_server import ask, local_server
from evenstep_service.runtime.allocator import return_freed_memory

Request = dict[str, Any]


class Timed(NamedTuple):
    seconds: float  # around the client's `infer`
    reply: dict[str, Any]


class Served:
    def __init__(self, source: PolicySource, stack: ExitStack) -> None:
        started = time.perf_counter()
        self._addresses, connection = stack.enter_context(local_server(source))
        total, self._ask, self._stack = time.perf_counter() - started, partial(ask, connection), stack
        self.policy, phases = self._ask(describe), self._ask(attrgetter("startup_seconds"))
        self.startup = {"total_s": total, "phases_s": dict(phases)}
        self._clients: list[PolicyClient] = []

    def infer(self, request: Request, client: int = 0, seed: int | None = None) -> Timed:
        self._connect(client + 1)
        started = time.perf_counter()
        reply = self._clients[client].infer(request, seed=seed)
        return Timed(time.perf_counter() - started, reply)

    def watch(self, request: Request) -> tuple[Timed, list[tuple[str, float, float]]]:
        """Times a request and each call in it, as (graph, start, end) in seconds from the first one's start."""
        self._ask(_watch_calls)
        return self.infer(request), self._ask(_take_calls)

    def together(self, clients: int, rounds: int, requests: Sequence[Request]) -> tuple[float, list[float]]:
        """Has each client ask again as soon as it has its answer. Returns the whole time, and each request's."""

        def robot(client: int) -> list[float]:
            own = range(client, rounds * clients, clients)
            return [self.infer(requests[index % len(requests)], client).seconds for index in own]

        self._connect(clients)
        with ThreadPoolExecutor(clients) as pool:
            started = time.perf_counter()
            seconds = [each for some in pool.map(robot, range(clients)) for each in some]
            return time.perf_counter() - started, seconds

    def memory(self) -> dict[str, int | None]:
        return dict(self._ask(_memory))

    def reset_peak(self) -> bool:
        return bool(self._ask(_reset_peak))

    def recompiles(self) -> int:
        with closing(HTTPConnection(urlsplit(self._addresses.metrics).netloc, timeout=30)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return int(sum(sample.value for sample in samples if sample.name == "evenstep_recompiles_total"))

    def _connect(self, count: int) -> None:
        while len(self._clients) < count:
            self._clients.append(self._stack.enter_context(PolicyClient(self._addresses.grpc)))
            self._clients[-1].info()  # connects, so that no timed request has to


@contextmanager
def serve(source: PolicySource) -> Iterator[Served]:
    try:
        with ExitStack() as stack:
            yield Served(source, stack)
    except PolicyError as error:
        raise EvenstepError(f"a request of the benchmark failed: {error}") from None


# The rest runs in the server's process, through `ask`.


def describe(loaded: LoadedPolicy) -> dict[str, Any]:
    return {
        "checkpoint": loaded.checkpoint.origin,
        "backend": loaded.backend,
        "precision": loaded.precision,
        "device": loaded.device_name,
        "fingerprint": loaded.fingerprint,
        "identities": loaded.identities,
        "settings": loaded.policy.settings.as_json(),
        "prompt_buckets": loaded.graphs.plan.buckets,
    }


class _CallMarks(Observer):
    def __init__(self, device: torch.device) -> None:
        self.clock, self.calls = Clock(device), list[tuple[str, Any, Any]]()

    @contextmanager
    def graph_call(self, shape: Shape, feed: Tensors) -> Iterator[None]:
        start = self.clock.mark()
        yield
        self.calls.append((shape.graph, start, self.clock.mark()))


def _watch_calls(loaded: LoadedPolicy) -> None:
    loaded.graphs.observers.append(_CallMarks(loaded.graphs.device))


def _take_calls(loaded: LoadedPolicy) -> list[tuple[str, float, float]]:
    marks = cast(_CallMarks, loaded.graphs.observers.pop())
    since_first = partial(marks.clock.between, marks.calls[0][1])
    return [(graph, since_first(start), since_first(end)) for graph, start, end in marks.calls]


def _memory(loaded: LoadedPolicy) -> dict[str, int | None]:
    """The host's is known only on Linux. The GPU's is the whole device's, because TensorRT allocates for itself."""
    found: dict[str, int | None] = dict.fromkeys(("resident_bytes", "peak_resident_bytes", "gpu_bytes"))
    with suppress(OSError):
        status = Path("/proc/self/status").read_text()
        for name, field in (("resident_bytes", "VmRSS"), ("peak_resident_bytes", "VmHWM")):
            found[name] = 1024 * int(match[1]) if (match := re.search(rf"{field}:\s*(\d+)", status)) else None
    if loaded.graphs.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(loaded.graphs.device)
        found["gpu_bytes"] = total - free
    return found


def _reset_peak(loaded: LoadedPolicy) -> bool:
    """Also hands freed memory back, so that earlier work does not count towards the next peak."""
    return_freed_memory()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True
