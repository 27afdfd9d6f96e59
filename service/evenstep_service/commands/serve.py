"""`evenstep serve`"""

import asyncio

from evenstep_policy.errors import SettingsError
from evenstep_service.access import Access
from evenstep_service.cluster.options import Scaling
from evenstep_service.commands._flags import PolicyFlags, with_policy_flags
from evenstep_service.listening import Listening
from evenstep_service.logs import LogOptions, configure_logging
from evenstep_service.options import ServingOptions
from evenstep_service.world_options import WorldOptions


@with_policy_flags
def serve(
    policy: PolicyFlags,
    listening: Listening,
    access: Access,
    serving: ServingOptions,
    logs: LogOptions,
    scaling: Scaling,
    world: WorldOptions,
) -> None:
    """Serve a policy over gRPC and OpenPI. Builds any missing engines, and turns ready once every shape is warm."""
    configure_logging(logs)
    source = policy.source()
    if scaling.replicas is not None:
        if world.world_model:
            raise SettingsError("--world-model cannot go with --replicas; run it as a server of its own")
        from evenstep_service.cluster.launch import run_cluster

        return run_cluster(source, listening, access, serving, logs, scaling)
    from evenstep_service.server import run_server

    asyncio.run(run_server(source, listening, access, serving, world))
