"""One server's life: listen, load, serve, swap, drain."""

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
from evenstep_service.loading import Loader
from evenstep_service.metrics import Metrics
from evenstep_service.monitoring import MonitoringServer
from evenstep_service.source import PolicySource

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Listening:
    host: str
    grpc_port: int
    metrics_port: int


async def run_server(source: PolicySource, listening: Listening) -> None:
    """Returns after SIGTERM or SIGINT. The ports open first, so that probes can tell starting from dead."""
    stop, reload = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, reload)):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    metrics = Metrics()
    core = Core(metrics)
    loader = Loader(core, source, metrics)
    async with AsyncExitStack() as stack:
        monitoring = MonitoringServer(listening.host, listening.metrics_port, metrics.registry, lambda: core.ready)
        stack.callback(monitoring.stop)
        door = GrpcDoor(core)
        grpc_port = await door.start(listening.host, listening.grpc_port)
        stack.push_async_callback(door.stop, DRAIN_SECONDS)
        logger.info("gRPC on %s", join_address(listening.host, grpc_port))
        logger.info("metrics on http://%s/metrics", join_address(listening.host, monitoring.port))
        await _first_of(_serve(loader, door, reload), stop.wait(), asyncio.wrap_future(core.scheduler.device_lost))
        logger.info("stopping")
        core.stop_admitting()
    if core.scheduler.device_lost.done():
        os._exit(1)  # freeing anything on a lost device can hang or abort
    if not core.close(timeout=1) or loader.busy:
        # A thread cannot be interrupted, and loading may take minutes more. The engine builder exits when we do.
        os._exit(0)


async def _serve(loader: Loader, door: GrpcDoor, reload: asyncio.Event) -> None:
    await loader.load_first()
    await door.set_serving()
    logger.info("ready")
    while await reload.wait():
        reload.clear()  # signals during a swap ask for one more
        await loader.swap()


async def _first_of(*waits: Any) -> None:
    """Waits until one ends, cancels the others, and raises what it raised."""
    done, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
