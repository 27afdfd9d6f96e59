"""One server's life: listen, load, serve, swap, drain."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from evenstep_policy.errors import SettingsError
from evenstep_service.config.access import Access
from evenstep_service.config.options import NO_HTTP, NO_WORLD, HttpOptions, Listening, ServingOptions, WorldOptions
from evenstep_service.config.signals import RELOAD, STOP, has_terminal, heeded
from evenstep_service.config.source import PolicySet
from evenstep_service.errors import ServingError
from evenstep_service.frontends.grpc.admin import AdminRpcs
from evenstep_service.frontends.grpc.server import GrpcFrontend
from evenstep_service.frontends.grpc.world import WorldRpcs
from evenstep_service.frontends.intake import Intake
from evenstep_service.frontends.metrics_server import MonitoringServer
from evenstep_service.frontends.openpi.server import OpenPiFrontend
from evenstep_service.frontends.sockets import join_address, raise_open_file_limit, resolve
from evenstep_service.observability.logs import never_waiting_for_the_log
from evenstep_service.observability.metrics import Metrics
from evenstep_service.observability.terminal import one_line
from evenstep_service.runtime.allocator import keep_freed_memory
from evenstep_service.runtime.background import first_of, has_background_work
from evenstep_service.runtime.loader import Loader
from evenstep_service.runtime.models import ServedModels
from evenstep_service.runtime.service import InferenceService

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 10


class Addresses(NamedTuple):
    grpc: str  # HOST:PORT
    openpi: str  # a URL
    metrics: str  # a URL
    http: str | None = None  # a URL, with `--http-port`


async def run_server(
    policies: PolicySet,
    listening: Listening,
    access: Access,
    options: ServingOptions,
    world: WorldOptions = NO_WORLD,
    http: HttpOptions = NO_HTTP,
    on_ready: Callable[[Addresses, ServedModels], None] = lambda addresses, models: None,
    changed_keys: Callable[[], list[str]] = list,
) -> None:
    """Serves until SIGTERM or SIGINT. The ports open first, so that probes can tell starting from dead."""
    keep_freed_memory()
    raise_open_file_limit()
    stop, reload = _signal_events()
    metrics = Metrics()
    service = InferenceService(metrics, options)
    loader = Loader(service, policies, world, http)
    jobs = WorldRpcs(service, world) if world.world_model else None
    async with AsyncExitStack() as stack:
        stack.enter_context(never_waiting_for_the_log(metrics.dropped_log_lines.inc))
        monitoring = MonitoringServer(host := listening.host, listening.metrics_port, metrics, lambda: service.ready)
        stack.callback(monitoring.stop)
        intake = Intake(options, metrics)
        frontend = GrpcFrontend(service, access, jobs, AdminRpcs(loader, service.models, access))
        openpi = OpenPiFrontend(service, access, intake)
        grpc_port = await frontend.start(host, listening.grpc_port, policies.sources)
        loader.on_change = frontend.set_serving
        stops = [frontend.stop, openpi.stop]
        stack.push_async_callback(lambda: asyncio.gather(*(each(DRAIN_SECONDS) for each in stops)))
        stack.callback(service.stop_admitting)  # which comes first, as the stack unwinds
        openpi_port = await openpi.start(host, listening.openpi_port)
        http_port = None
        if http.http_port is not None:  # other servers need not wait for its libraries
            from evenstep_service.frontends.http.server import HttpFrontend

            stops.append((web := HttpFrontend(service, access, http, intake)).stop)
            http_port = await web.start(host, http.http_port)
        addresses = Addresses(
            join_address(host, grpc_port),
            f"{'wss' if access.tls_cert else 'ws'}://{join_address(host, openpi_port)}",
            f"http://{join_address(host, monitoring.port)}/metrics",
            f"{'https' if access.tls_cert else 'http'}://{join_address(host, http_port)}" if http_port else None,
        )
        for name, address in zip(("gRPC", "OpenPI", "metrics", "HTTP"), addresses, strict=True):
            if address is not None:
                logger.info("%s on %s", name, address)
        access.follow_files()
        logger.info("a token is required" if access.tokens else "no token is required")
        if warning := access.exposure(resolve(host, 0)[1][0]):
            logger.warning(warning)

        async def serve() -> None:
            if jobs is not None:
                await jobs.load_guardrail()
            await loader.load_first()
            logger.info("ready")
            on_ready(addresses, service.models)
            while await reload.wait():
                reload.clear()  # signals during a swap ask for one more
                _report_config(changed_keys)
                for name in list(loader.sources):
                    with suppress(ServingError):  # the log has it
                        await loader.reload(name)

        await first_of(serve(), stop.wait(), asyncio.wrap_future(service.scheduler.device_lost))
        logger.info("stopping")
    if not service.close(timeout=1) or has_background_work():
        # A thread cannot be interrupted, and loading may take minutes more. The engine builder exits when we do.
        os._exit(1 if service.scheduler.device_lost.done() else 0)


def _signal_events() -> tuple[asyncio.Event, asyncio.Event]:
    """Gives the events that ask for a stop and for a swap."""
    loop, stop, reload, had_terminal = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event(), has_terminal()

    def ask_for_swap(number: int) -> None:
        if number == signal.SIGHUP and had_terminal and not has_terminal():
            logger.warning("SIGHUP is ignored, because this server's terminal has closed; SIGUSR1 swaps the checkpoint")
        else:
            reload.set()

    for number in heeded(*STOP):
        loop.add_signal_handler(number, stop.set)
    for number in heeded(*RELOAD):
        loop.add_signal_handler(number, ask_for_swap, number)
    if not heeded(signal.SIGHUP):
        logger.info("SIGHUP was ignored at the start and stays so; SIGUSR1 swaps the checkpoint")
    return stop, reload


def _report_config(changed_keys: Callable[[], list[str]]) -> None:
    """Logs the keys that a swap leaves unapplied, and never their values, since one may be the token."""
    try:
        if keys := changed_keys():
            logger.warning("swap: these settings have changed in --config, and need a restart: %s", ", ".join(keys))
    except SettingsError as error:
        logger.warning("swap: the settings stay as they are, and a restart would fail: %s", one_line(str(error)))
