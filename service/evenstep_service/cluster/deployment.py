"""A replica as a Ray Serve deployment: its life, its share of the requests, and how many there are."""

import asyncio
import logging
import os
import random
from typing import Any

from ray import serve
from ray._private.worker import global_worker
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import FIFOMixin, RequestRouter

from evenstep_service.cluster.options import ReplicaOptions, Scaling
from evenstep_service.cluster.replica import Replica
from evenstep_service.cluster.web import announce, web_application
from evenstep_service.frontends.sockets import MAX_CONNECTIONS
from evenstep_service.observability.logs import configure_logging
from evenstep_service.runtime.allocator import keep_freed_memory
from evenstep_service.server import DRAIN_SECONDS

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_DEFAULT_ROBOTS_PER_REPLICA = 2


class AnyNodeRouter(FIFOMixin, RequestRouter):
    """The less busy of two. Ray's own fills the replicas on the proxy's node first, while other nodes' GPUs idle."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Ask both each time. Remembered lengths send calls to a lost node's replica, to wait until Ray notices.
        super().__init__(*arguments, **options | {"use_replica_queue_len_cache": False})

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]


class _ServedReplica(Replica):
    async def __init__(self, options: ReplicaOptions) -> None:  # type: ignore[misc]  # Ray awaits it
        configure_logging(options.logs)
        keep_freed_memory()
        Replica.__init__(self, options)
        replica_id = serve.get_replica_context().replica_id.unique_id
        announce(replica_id, self.monitoring.port)
        logger.info("replica %s has its metrics on port %d", replica_id, self.monitoring.port)
        await self.loader.load_first()
        self._watcher = asyncio.create_task(self._watch())

    async def __del__(self) -> None:
        if hasattr(self, "_watcher"):
            await self.close()
            logger.info("replica closed")

    async def _watch(self) -> None:
        # Ray has no hook for the start of a drain. It waits for streams and websockets, and then kills the replica.
        ray_replica = global_worker.actors[global_worker.actor_id]._replica_impl
        while not self.service.scheduler.device_lost.done():
            if ray_replica._shutting_down:
                return self.service.stop_admitting()
            await asyncio.sleep(_WATCH_SECONDS)
        # Ray waits for three failed health checks, and a replica that refuses at once looks the least busy meanwhile.
        await asyncio.sleep(_WATCH_SECONDS)
        os._exit(1)


def application(options: ReplicaOptions, scaling: Scaling, **deployment_options: Any) -> serve.Application:
    if scaling.most == (scaling.replicas or 1):
        deployment_options["num_replicas"] = scaling.most
    else:
        deployment_options["autoscaling_config"] = {
            "min_replicas": scaling.replicas,
            "max_replicas": scaling.most,
            "target_ongoing_requests": scaling.robots_per_replica or _DEFAULT_ROBOTS_PER_REPLICA,
            "upscale_delay_s": 10,
        }
    # Ray counts idle streams and websockets too. With room for those, it is the service's own limits that refuse.
    ongoing = options.serving.max_queued_requests + 2 * MAX_CONNECTIONS
    deployment = serve.deployment(
        name="policy",
        max_ongoing_requests=ongoing,
        max_queued_requests=options.serving.max_queued_requests,
        request_router_config=RequestRouterConfig(request_router_class=f"{__name__}:AnyNodeRouter"),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=2 * DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
        **deployment_options,
    )
    return deployment(serve.ingress(web_application)(_ServedReplica)).bind(options.with_robot_inline())
