"""Where each replica's metrics port is, kept in Ray's own store and listed as Prometheus's HTTP discovery reads it."""

import json
from typing import Any

import ray
from ray.experimental import internal_kv as store

from evenstep_service.frontends.sockets import join_address

_NAMESPACE = b"evenstep-metrics-v1"  # actor's name: JSON of [replica id, its node's address, port]
_LOOPBACK = ("127.0.0.1", "::1")


def announce(replica_id: str, port: int) -> None:
    actor, value = ray.get_runtime_context().get_actor_name(), [replica_id, ray.util.get_node_ip_address(), port]
    store._internal_kv_put(actor, json.dumps(value), namespace=_NAMESPACE)


def targets(asked_host: str | None) -> list[dict[str, Any]]:
    """Lists the live replicas. Those that know themselves as loopback are named as the caller named the machine."""
    actors = store._internal_kv_list(b"", namespace=_NAMESPACE)
    # Asked second, so that no newcomer is taken for dead.
    alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    found = []
    for actor in sorted(actors):
        if actor.decode() not in alive:
            store._internal_kv_del(actor, namespace=_NAMESPACE)
        elif value := store._internal_kv_get(actor, namespace=_NAMESPACE):
            replica_id, host, port = json.loads(value)
            address = join_address(asked_host if asked_host and host in _LOOPBACK else host, port)
            found.append({"targets": [address], "labels": {"replica": replica_id}})
    return found
