"""What /metrics exports. Labels are bounded, and every known series starts at zero.

The label `policy` holds a name that `add_policy` was given. It is empty for a request that reached no policy.
"""

import logging
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from evenstep_client.protocol.proto import LIMIT_KINDS
from evenstep_engines.observer import FALLBACK_REASONS, REBUILD_REASONS, Observer
from evenstep_engines.options import BACKENDS
from evenstep_policy.robots.warnings import WARNING_KINDS
from evenstep_policy.settings import MAX_PROMPT_TOKENS
from evenstep_service.errors import CODES

if TYPE_CHECKING:
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.graphs import Shape

logger = logging.getLogger(__name__)

M = TypeVar("M", Counter, Gauge, Histogram, Info)

GRAPHS = ("encode", "prefill", "denoise")  # every family names its graphs after these stages
STAGES = ("queue", "prepare", *GRAPHS, "finish")
DROP_REASONS = ("queue_full", "disk_full", "write_error", "size_cap")
PORTS = ("openpi", "http", "metrics")
# From 50 ms to 2.2 s no edge is 15% above the last, so neither is a percentile's error. An edge is never removed.
_BUCKETS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.044, 0.05, 0.056, 0.062, 0.068, 0.075, 0.082, 0.09),
    *(0.1, 0.114, 0.131, 0.15, 0.165, 0.18, 0.2, 0.225, 0.25, 0.275, 0.3, 0.34, 0.39, 0.44, 0.5, 0.57, 0.655),
    *(0.75, 0.82, 0.9, 1, 1.05, 1.2, 1.35, 1.5, 1.65, 1.8, 2, 2.2, 2.5, 3, 5, 10),
)
# Fixed, unlike the plan's, so that replicas with other flags add up and a swap leaves no stale series.
_PROMPT_BUCKETS = (32, 192, 256, 1024, 2048, MAX_PROMPT_TOKENS)
_CONNECTED_SECONDS = 10  # several chunks. gRPC does not say when a connection of single calls has closed


class RecentRobots:
    """The robots that have asked one policy lately. The event loop adds them, and any thread may count them."""

    def __init__(self) -> None:
        self._until: dict[Hashable, float] = {}  # earliest first

    def add(self, robot: Hashable) -> None:
        self._until.pop(robot, None)
        self._until[robot] = (now := time.monotonic()) + _CONNECTED_SECONDS
        while self._until[earliest := next(iter(self._until))] < now:
            del self._until[earliest]

    def count(self) -> int:
        now = time.monotonic()
        return sum(until > now for until in list(self._until.values()))


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._robots: dict[str, RecentRobots] = {}  # by policy
        self._by_policy: list[tuple[Any, list[Iterable[object]]]] = []  # with the known values of the other labels
        gauge, counter = partial(self._add, Gauge), partial(self._add, Counter)
        histogram = partial(self._add, partial(Histogram, buckets=_BUCKETS))
        self.ready = gauge("ready", "1 while the server takes requests.")
        self._requests = counter(
            "requests_total", "Inference requests, by how they ended.", policy=(), code=(), reason=()
        )
        for reason in CODES:  # each has one code, so not every pair is a series
            self.count_request(reason, "", 0)
        self._connected = gauge("connected_robots", "Robots that have asked in the last 10 seconds.", policy=())
        self._request_seconds = histogram("request_duration_seconds", "Time to answer a request.", policy=())
        self._stage_seconds = histogram("stage_duration_seconds", "Time in each stage.", policy=(), stage=STAGES)
        self._prompt_seconds = histogram(
            "request_duration_by_prompt_seconds",
            "Time to answer a request, by the most tokens of its prompt's bucket and whether it was new or cached.",
            policy=(),
            bucket=_PROMPT_BUCKETS,
            prompt=("new", "cached"),
        )
        self._identity = self._add(Info, "policy", "What is being served.", policy=())
        self._chunk_seconds = gauge("chunk_duration_seconds", "How long one reply lasts.", policy=())
        self._prompt_cache = gauge(
            "prompt_cache_bytes", "Memory of cached prompts, which policies may share.", policy=()
        )
        gauge("device_memory_bytes", "In use on the whole GPU; 0 without.").set_function(_device_memory_bytes)
        self.recompiles = counter("recompiles_total", "Compiles, captures and first runs after warm-up.", graph=GRAPHS)
        self.eager_requests = counter("eager_requests_total", "HTTP requests of a size that has no engine.")
        self.builds = counter("engine_builds_total", "Engines built.", graph=GRAPHS)
        self.rebuilds = counter(
            "engine_rebuilds_total", "Stored engines built again.", graph=GRAPHS, reason=REBUILD_REASONS
        )
        self.fallbacks = counter(
            "backend_fallbacks_total", "Backends given up on.", backend=BACKENDS, reason=FALLBACK_REASONS
        )
        self.swaps = counter("swaps_total", "Reloads of the checkpoint.", result=("ok", "failed"))
        self._parity_error = gauge(
            "parity_error_ratio", "Relative error of the worst parity check.", policy=(), graph=()
        )
        self._parity_limit = gauge("parity_limit_ratio", "The error that this check allowed.", policy=(), graph=())
        self._parity_failed = gauge(
            "parity_failed", "1 while a graph serves that failed the parity gate.", policy=(), graph=GRAPHS
        )
        self._action_error = gauge("parity_action_error_ratio", "Relative error of whole requests' actions.", policy=())
        self.queued_requests = gauge("queued_requests", "Requests waiting or running.")
        self.queued_bytes = gauge("queued_bytes", "Memory that those requests hold.")
        self.message_bytes = gauge("message_bytes", "Memory that messages hold, from their first byte.")
        self.stalled_connections = counter("stalled_connections_total", "Closed for holding memory that others needed.")
        self.refused_connections = counter("refused_connections_total", "Turned away by a full port.", port=PORTS)
        self.dropped_log_lines = counter("dropped_log_lines_total", "Lines that the log's reader was too slow for.")
        rows = partial(Histogram, buckets=(1, 2, 3, 4, 6, 8, 16))
        self._batch_rows = self._add(rows, "batch_rows", "Rows in each denoise call.")
        self._busy_seconds = counter("device_busy_seconds_total", "Time spent in steps.")
        self._violations = counter(
            "action_limit_violations_total", "Chunks beyond a limit.", policy=(), kind=LIMIT_KINDS
        )
        self._warnings = counter(
            "observation_warnings_total", "Observations that look wrong.", policy=(), kind=WARNING_KINDS
        )
        self.recorded = counter("recorded_requests_total", "Requests recorded.")
        self.dropped_records = counter(
            "dropped_records_total", "Requests left out of the recording.", reason=DROP_REASONS
        )
        self.jobs = counter("generation_jobs_total", "World-model jobs, by how they ended.", reason=CODES)
        self.queued_jobs = gauge("queued_generation_jobs", "World-model jobs waiting or running.")

    def _add(self, kind: Callable[..., M], name: str, text: str, /, **labels: Iterable[object]) -> M:
        """Registers a metric, with a series at zero for each combination of its labels' known values."""
        metric = kind(f"evenstep_{name}", text, list(labels), registry=self.registry)
        for values in product(*labels.values()) if labels else ():
            metric.labels(*values)
        if "policy" in labels:
            self._by_policy.append((metric, list(labels.values())[1:]))
        return metric

    def add_policy(self, name: str) -> None:
        """Starts a policy's series at zero, unless it has them."""
        self._connected.labels(name).set_function(self._robots.setdefault(name, RecentRobots()).count)
        for metric, others in self._by_policy:
            for values in product(*others) if metric is not self._identity else ():
                metric.labels(name, *values)
        for reason in CODES:
            self.count_request(reason, name, 0)

    def remove_policy(self, name: str) -> None:
        """Ends its series. Call it once its last request has been counted."""
        del self._robots[name]
        for metric, _ in self._by_policy:
            metric.remove_by_labels({"policy": name})

    def describe_policy(self, name: str, loaded: "LoadedPolicy") -> None:
        runs_on = {"backend": loaded.backend, "precision": loaded.precision, "device": loaded.device_name}
        names = {"policy_id": loaded.policy_id, "fingerprint": loaded.fingerprint}
        self._identity.labels(name).info({**names, "family": loaded.checkpoint.model_name, **runs_on})
        self._chunk_seconds.labels(name).set(loaded.policy.settings.chunk_seconds)
        self._prompt_cache.labels(name).set_function(lambda: loaded.policy.cached_bytes)
        for graph in GRAPHS:
            verdict = loaded.verdicts.get(graph)  # the reference itself has none
            self._parity_error.labels(name, graph).set(verdict.worst.error if verdict else 0)
            self._parity_limit.labels(name, graph).set(verdict.worst.limit if verdict else 0)
            self._parity_failed.labels(name, graph).set(verdict is not None and not verdict.passed)
        actions = next((verdict.actions for verdict in loaded.verdicts.values() if verdict.actions), None)
        self._action_error.labels(name).set(actions.error if actions else 0)

    def describe_parity(self, name: str, graphs: Iterable[str], failed: Collection[str], prefix: str = "") -> None:
        """Says which of a model's further graphs, such as the world model's, serve in spite of the parity gate."""
        for graph in graphs:
            self._parity_failed.labels(name, prefix + graph).set(graph in failed)

    def count_request(self, reason: str, policy: str = "", count: int = 1) -> None:
        self._requests.labels(policy if policy in self._robots else "", CODES[reason], reason).inc(count)

    def count_robot(self, policy: str, robot: Hashable) -> None:
        if robot is not None and policy in self._robots:
            self._robots[policy].add(robot)

    def count_violation(self, policy: str, kind: str) -> None:
        self._violations.labels(policy, kind).inc()

    def count_call(self, seconds: float, batch_rows: int | None) -> None:
        self._busy_seconds.inc(seconds)
        if batch_rows is not None:
            self._batch_rows.observe(batch_rows)

    def count_reply(
        self,
        policy: str,
        seconds: Mapping[str, float],
        prompt_tokens: int,
        prompt_cached: bool,
        warning_kinds: Iterable[str],
    ) -> None:
        self.count_request("OK", policy)
        for kind in warning_kinds:
            self._warnings.labels(policy, kind).inc()
        bucket = _PROMPT_BUCKETS[bisect_left(_PROMPT_BUCKETS, prompt_tokens)]
        self._prompt_seconds.labels(policy, bucket, "cached" if prompt_cached else "new").observe(seconds["total"])
        self._request_seconds.labels(policy).observe(seconds["total"])
        for stage in STAGES:
            self._stage_seconds.labels(policy, stage).observe(seconds[stage])


def _device_memory_bytes() -> int:
    """Torch's own count would leave out what TensorRT allocates. Asking neither imports torch nor starts CUDA."""
    with suppress(AttributeError, RuntimeError):  # still being imported, or the device is lost
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            free, total = cuda.mem_get_info()
            return int(total - free)
    return 0


class CountingObserver(Observer):
    """Counts what the engines report, and passes their progress on."""

    def __init__(self, metrics: Metrics, display: Observer) -> None:
        self._metrics = metrics
        self._display = display

    def progress(self, phase: str, done: int, total: int) -> None:
        self._display.progress(phase, done, total)

    def built(self, graph: str, seconds: float) -> None:
        self._metrics.builds.labels(graph).inc()

    def rebuilt(self, graph: str, reason: str) -> None:
        self._metrics.rebuilds.labels(graph, reason).inc()

    def fell_back(self, backend: str, reason: str) -> None:
        self._metrics.fallbacks.labels(backend, reason).inc()

    def recompiled(self, shape: "Shape") -> None:
        self._metrics.recompiles.labels(shape.graph).inc()
        logger.warning("a request had to wait for %s, which was not warm", shape)
