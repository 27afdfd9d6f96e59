"""`evenstep serve`"""

import asyncio
from typing import Annotated

from evenstep_service.commands._flags import PolicyFlags, option, with_policy_flags
from evenstep_service.terminal import configure_logging


@with_policy_flags
def serve(
    policy: PolicyFlags,
    host: Annotated[str, option("host", "The address to listen on; 0.0.0.0 for every interface.")] = "127.0.0.1",
    grpc_port: Annotated[int, option("grpc_port", "0 picks a free port.", min=0, max=65535)] = 50051,
    metrics_port: Annotated[
        int, option("metrics_port", "For /metrics, /livez and /readyz; 0 picks a free port.", min=0, max=65535)
    ] = 9464,
) -> None:
    """Serve a policy over gRPC. Builds any missing engines, and turns ready once every planned shape is warm."""
    source = policy.source()
    configure_logging()
    from evenstep_service.server import Listening, run_server

    asyncio.run(run_server(source, Listening(host.strip("[]"), grpc_port, metrics_port)))
