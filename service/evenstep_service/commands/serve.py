"""`evenstep serve`"""

import asyncio

from evenstep_policy.errors import SettingsError
from evenstep_service.cluster.options import Scaling
from evenstep_service.commands._shared import USUAL
from evenstep_service.config.access import Access
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.config.options import HttpOptions, Listening, ServingOptions, WorldOptions
from evenstep_service.observability.logs import LogOptions, configure_logging

_NETWORK = "--host --grpc-port --openpi-port --metrics-port"


@with_flags(f"{USUAL} --base-checkpoint --cache-dir {_NETWORK} --limits --on-limit --record --log-format --replicas")
def serve(
    policy: PolicyFlags,
    listening: Listening,
    access: Access,
    serving: ServingOptions,
    logs: LogOptions,
    scaling: Scaling,
    world: WorldOptions,
    http: HttpOptions,
) -> None:
    """Serve policies over gRPC and OpenPI. Builds any missing engines, and turns ready once every shape is warm."""
    configure_logging(logs)
    policies = policy.policies()
    _check_http(http, listening, scaling)
    if scaling.replicas is not None:
        if world.world_model:
            raise SettingsError("--world-model cannot go with --replicas; run it as a server of its own")
        from evenstep_service.cluster.local import run_cluster

        return run_cluster(policies, listening, access, serving, logs, scaling)
    from evenstep_service.server import run_server

    asyncio.run(run_server(policies, listening, access, serving, world, http, changed_keys=policy.changed_keys))


def _check_http(http: HttpOptions, listening: Listening, scaling: Scaling) -> None:
    if http.http_port is None:
        if http.http_sizes or http.http_400_on_error:
            raise SettingsError("--http-sizes and --http-400-on-error are for the HTTP protocol; add --http-port")
    elif scaling.replicas is not None:
        raise SettingsError("--http-port cannot go with --replicas; run single servers behind a load balancer")
    elif http.http_port and http.http_port == listening.openpi_port:
        raise SettingsError(f"--http-port: OpenPI listens on {http.http_port}; move that with --openpi-port")
