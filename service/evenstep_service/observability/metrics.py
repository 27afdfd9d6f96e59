"""What /metrics exports. Labels are bounded, and every known series starts at zero."""

import logging
import sys
from bisect import bisect_left
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from evenstep_client.protocol.proto import LIMIT_KINDS
from evenstep_engines.observer import FALLBACK_REASONS, REBUILD_REASONS, Observer
from evenstep_engines.options import BACKENDS
from evenstep_policy.robots.warnings import WARNING_KINDS
from evenstep_policy.settings import MAX_PROMPT_TOKENS
from evenstep_service.errors import CODES

if TYPE_CHECKING:
    from evenstep_engines.cosmos3.world.loading import LoadedWorld
    from evenstep_engines.startup.policy import LoadedPolicy
    from evenstep_policy.graphs import Shape

logger = logging.getLogger(__name__)

GRAPHS = ("encode", "prefill", "denoise")
_WORLD_GRAPHS = ("world_prefill", "world_denoise")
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


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("evenstep_ready", "1 while the server takes requests.", registry=registry)
        self._requests = Counter(
            "evenstep_requests_total", "Inference requests, by how they ended.", ["code", "reason"], registry=registry
        )
        self._request_seconds = Histogram(
            "evenstep_request_duration_seconds", "Time to answer a request.", buckets=_BUCKETS, registry=registry
        )
        self._stage_seconds = Histogram(
            "evenstep_stage_duration_seconds", "Time in each stage.", ["stage"], buckets=_BUCKETS, registry=registry
        )
        self._prompt_seconds = Histogram(
            "evenstep_request_duration_by_prompt_seconds",
            "Time to answer a request, by the most tokens of its prompt's bucket and whether it was new or cached.",
            ["bucket", "prompt"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._identity = Info("evenstep_policy", "What is being served.", registry=registry)
        self._chunk_seconds = Gauge("evenstep_chunk_duration_seconds", "How long one reply lasts.", registry=registry)
        self._prompt_cache = Gauge("evenstep_prompt_cache_bytes", "Memory of cached prompts.", registry=registry)
        device_memory = Gauge("evenstep_device_memory_bytes", "In use on the whole GPU; 0 without.", registry=registry)
        device_memory.set_function(_device_memory_bytes)
        self.recompiles = Counter(
            "evenstep_recompiles_total",
            "Compiles, captures and first runs after warm-up.",
            ["graph"],
            registry=registry,
        )
        self.eager_requests = Counter(
            "evenstep_eager_requests_total", "HTTP requests of a size that has no engine.", registry=registry
        )
        self.builds = Counter("evenstep_engine_builds_total", "Engines built.", ["graph"], registry=registry)
        self.rebuilds = Counter(
            "evenstep_engine_rebuilds_total", "Stored engines built again.", ["graph", "reason"], registry=registry
        )
        self.fallbacks = Counter(
            "evenstep_backend_fallbacks_total", "Backends given up on.", ["backend", "reason"], registry=registry
        )
        self.swaps = Counter("evenstep_swaps_total", "Reloads of the checkpoint.", ["result"], registry=registry)
        self._parity_error = Gauge(
            "evenstep_parity_error_ratio", "Relative error of the worst parity check.", ["graph"], registry=registry
        )
        self._parity_limit = Gauge(
            "evenstep_parity_limit_ratio", "The error that this check allowed.", ["graph"], registry=registry
        )
        self._parity_failed = Gauge(
            "evenstep_parity_failed",
            "1 while a graph serves that failed the parity gate.",
            ["graph"],
            registry=registry,
        )
        self._action_error = Gauge(
            "evenstep_parity_action_error_ratio", "Relative error of whole requests' actions.", registry=registry
        )
        self.queued_requests = Gauge("evenstep_queued_requests", "Requests waiting or running.", registry=registry)
        self.queued_bytes = Gauge("evenstep_queued_bytes", "Memory that those requests hold.", registry=registry)
        self.message_bytes = Gauge(
            "evenstep_message_bytes", "Held by OpenPI and HTTP messages until their answer.", registry=registry
        )
        self.stalled_connections = Counter(
            "evenstep_stalled_connections_total", "Closed for stalling while others waited.", registry=registry
        )
        self.refused_connections = Counter(
            "evenstep_refused_connections_total", "Turned away by a full port.", ["port"], registry=registry
        )
        for port in PORTS:
            self.refused_connections.labels(port)
        self.dropped_log_lines = Counter(
            "evenstep_dropped_log_lines_total", "Lines that the log's reader was too slow for.", registry=registry
        )
        self._batch_rows = Histogram(
            "evenstep_batch_rows", "Rows in each denoise call.", buckets=(1, 2, 3, 4, 6, 8, 16), registry=registry
        )
        self._busy_seconds = Counter("evenstep_device_busy_seconds_total", "Time spent in steps.", registry=registry)
        self._violations = Counter(
            "evenstep_action_limit_violations_total", "Chunks beyond a limit.", ["kind"], registry=registry
        )
        self.observation_warnings = Counter(
            "evenstep_observation_warnings_total", "Observations that look wrong.", ["kind"], registry=registry
        )
        for kind in WARNING_KINDS:
            self.observation_warnings.labels(kind)
        self.recorded = Counter("evenstep_recorded_requests_total", "Requests recorded.", registry=registry)
        self.dropped_records = Counter(
            "evenstep_dropped_records_total", "Requests left out of the recording.", ["reason"], registry=registry
        )
        for reason in DROP_REASONS:
            self.dropped_records.labels(reason)
        self._jobs = Counter(
            "evenstep_generation_jobs_total", "World-model jobs, by how they ended.", ["reason"], registry=registry
        )
        self.queued_jobs = Gauge(
            "evenstep_queued_generation_jobs", "World-model jobs waiting or running.", registry=registry
        )
        for kind in LIMIT_KINDS:
            self._violations.labels(kind)
        for labels in product(BACKENDS, FALLBACK_REASONS):
            self.fallbacks.labels(*labels)
        for result in ("ok", "failed"):
            self.swaps.labels(result)
        for reason, code in CODES.items():
            self._requests.labels(code, reason)
            self._jobs.labels(reason)
        for stage in STAGES:
            self._stage_seconds.labels(stage)
        for bucket, prompt in product(_PROMPT_BUCKETS, ("new", "cached")):
            self._prompt_seconds.labels(bucket, prompt)
        for graph, reason in product(GRAPHS, REBUILD_REASONS):
            self._parity_failed.labels(graph)
            self.recompiles.labels(graph)
            self.builds.labels(graph)
            self.rebuilds.labels(graph, reason)

    def describe_policy(self, loaded: "LoadedPolicy") -> None:
        runs_on = {"backend": loaded.backend, "precision": loaded.precision, "device": loaded.device_name}
        names = {"policy_id": loaded.policy_id, "fingerprint": loaded.fingerprint}
        self._identity.info({**names, "family": loaded.checkpoint.model_name, **runs_on})
        self._chunk_seconds.set(loaded.policy.settings.chunk_seconds)
        self._prompt_cache.set_function(lambda: loaded.policy.cached_bytes)
        for graph in GRAPHS:
            verdict = loaded.verdicts.get(graph)  # the reference itself has none
            self._parity_error.labels(graph).set(verdict.worst.error if verdict else 0)
            self._parity_limit.labels(graph).set(verdict.worst.limit if verdict else 0)
            self._parity_failed.labels(graph).set(verdict is not None and not verdict.passed)
        actions = loaded.verdicts["denoise"].actions if loaded.verdicts else None
        self._action_error.set(actions.error if actions else 0)

    def describe_world(self, world: "LoadedWorld") -> None:
        for graph in _WORLD_GRAPHS:
            self._parity_failed.labels(graph).set(graph in world.failed_graphs)

    def describe_http(self, failed_graphs: Collection[str]) -> None:
        for graph in ("encode", "denoise"):
            self._parity_failed.labels(f"http_{graph}").set(graph in failed_graphs)

    def count_request(self, reason: str, count: int = 1) -> None:
        self._requests.labels(CODES[reason], reason).inc(count)

    def count_job(self, reason: str) -> None:
        self._jobs.labels(reason).inc()

    def count_violation(self, kind: str) -> None:
        self._violations.labels(kind).inc()

    def count_call(self, shape: "Shape", seconds: float) -> None:
        self._busy_seconds.inc(seconds)
        if shape.graph == "denoise":
            self._batch_rows.observe(shape.rows)

    def time_request(self, seconds: Mapping[str, float], prompt_tokens: int, prompt_cached: bool) -> None:
        bucket = _PROMPT_BUCKETS[bisect_left(_PROMPT_BUCKETS, prompt_tokens)]
        self._prompt_seconds.labels(bucket, "cached" if prompt_cached else "new").observe(seconds["total"])
        self._request_seconds.observe(seconds["total"])
        for stage in STAGES:
            self._stage_seconds.labels(stage).observe(seconds[stage])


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
