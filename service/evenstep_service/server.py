"""One server's life: listen, load, serve, drain."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from evenstep_service.core import Core
from evenstep_service.grpc_door import GrpcDoor
from evenstep_service.listening import join_address
from evenstep_service.metrics import CountingObserver, Metrics
from evenstep_service.monitoring import MonitoringServer
from evenstep_service.source import PolicySource
from evenstep_service.terminal import StartupProgress

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Listening:
    host: str
    grpc_port: int
    metrics_port: int


async def run_server(source: PolicySource, listening: Listening) -> None:
    """Returns after SIGTERM or SIGINT. The ports open first, so that probes can tell starting from dead."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    metrics = Metrics()
    core = Core(metrics)
    async with AsyncExitStack() as stack:
        stack.callback(_close, core)
        monitoring = MonitoringServer(listening.host, listening.metrics_port, metrics.registry, lambda: core.ready)
        stack.callback(monitoring.stop)
        door = GrpcDoor(core)
        grpc_port = await door.start(listening.host, listening.grpc_port)
        stack.push_async_callback(door.stop, DRAIN_SECONDS)
        logger.info("gRPC on %s", join_address(listening.host, grpc_port))
        logger.info("metrics on http://%s/metrics", join_address(listening.host, monitoring.port))
        if await _load_unless_stopped(core, source, metrics, stop):
            await door.set_serving()
            logger.info("ready")
            await stop.wait()
        logger.info("stopping")
        core.stop_admitting()


async def _load_unless_stopped(core: Core, source: PolicySource, metrics: Metrics, stop: asyncio.Event) -> bool:
    with StartupProgress() as display:
        observer = CountingObserver(metrics, display)
        loading = asyncio.wrap_future(core.scheduler.call_when_idle(lambda: source.load(observer)))
        stopping: asyncio.Future[Any] = asyncio.create_task(stop.wait())
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if stop.is_set():
        loading.cancel()
        return False
    core.install(loading.result())
    return True


def _close(core: Core) -> None:
    if not core.close(timeout=1):
        # A thread cannot be interrupted, and loading may take minutes more. The engine builder exits when we do.
        os._exit(0)
