"""`evenstep serve --replicas`: a Ray cluster of this machine alone, which lives as long as the command."""

import importlib.util
import ipaddress
import logging
import os
import re
import secrets
import signal
import site
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep_client.protocol.messages import MAX_MESSAGE_BYTES
from evenstep_engines.options import CPU_BACKENDS
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.cluster.options import (
    TOKEN_FILE_VARIABLE,
    TOKEN_VARIABLE,
    ReplicaOptions,
    Scaling,
    check_supported,
)
from evenstep_service.config.access import Access
from evenstep_service.config.options import Listening, ServingOptions
from evenstep_service.config.signals import RELOAD, STOP, heeded
from evenstep_service.config.source import PolicySet
from evenstep_service.frontends.sockets import bind, join_address, resolve
from evenstep_service.observability.logs import LogOptions

logger = logging.getLogger(__name__)

_APPLICATION = "evenstep"
_OBJECT_STORE_BYTES = 2**30  # for requests on their way to a replica; Ray's default is 30% of the machine's memory


def run_cluster(
    policies: PolicySet,
    listening: Listening,
    access: Access,
    serving: ServingOptions,
    logs: LogOptions,
    scaling: Scaling,
) -> None:
    """Starts Ray and the replicas, and exits after SIGTERM or SIGINT."""
    check_supported(policies, access, serving)
    host = resolve(listening.host, 0)[1][0]
    if not ipaddress.ip_address(host).is_unspecified:
        raise SettingsError(
            f"--replicas: Ray Serve listens on every interface, not on {listening.host} alone; "
            f"accept that with --host 0.0.0.0, and set {TOKEN_VARIABLE}"
        )
    if importlib.util.find_spec("ray") is None:
        raise SettingsError("--replicas needs Ray Serve: install evenstep with its `cluster` extra")
    ports = _port("--grpc-port", host, listening.grpc_port), _port("--openpi-port", host, listening.openpi_port)
    if ports[0] == ports[1]:
        raise SettingsError(f"--grpc-port and --openpi-port: got {ports[0]} for both, need two ports")
    if warning := access.exposure(host):
        logger.warning(warning)
    options = ReplicaOptions(policies, serving, logs, host, listening.metrics_port, bool(access.tokens))
    users_home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="evenstep-ray-") as home:
        _prepare_environment(Path(home), access)
        _serve(options, scaling, *ports, users_home)


def _port(flag: str, host: str, port: int) -> int:
    """Checks that a port is free, or picks one for 0, which Ray does not take."""
    with bind(flag, host, port) as probe:
        return int(probe.getsockname()[1])


def _prepare_environment(home: Path, access: Access) -> None:
    """Ray reads these as it is imported, and its processes inherit them."""
    # Without this file in its home, Ray asks three clouds' metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ |= {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is loopback
        "RAY_AUTH_MODE": "token",  # each replica also has a port of Ray's own on every interface
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(MAX_MESSAGE_BYTES),
        "RAY_DEDUP_LOGS": "0",
    }
    if access.token is not None:
        os.environ[TOKEN_VARIABLE] = access.token
    if access.token_file is not None:
        os.environ[TOKEN_FILE_VARIABLE] = str(access.token_file.absolute())


def _serve(options: ReplicaOptions, scaling: Scaling, grpc_port: int, openpi_port: int, users_home: str) -> None:
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from evenstep_service.cluster.deployment import application

    host = options.metrics_host
    stopping = heeded(*STOP)  # before Ray sets a handler of its own
    for number in heeded(*RELOAD):  # Ray's processes inherit a signal as ignored only while it has no handler
        signal.signal(number, _refuse_swap)
    ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, logging_level=logging.WARNING)
    try:
        for number in STOP:
            signal.signal(number, _stop if number in stopping else signal.SIG_IGN)
        actor = _share(ray.cluster_resources(), options, scaling) | {"runtime_env": {"env_vars": {"HOME": users_home}}}
        serve.start(
            http_options={"host": host, "port": openpi_port},
            grpc_options={"port": grpc_port, "grpc_servicer_functions": [f"{__package__}.proxy.add_services"]},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
        logger.info("a token is required" if options.require_token else "no token is required")
        logger.info("gRPC on %s", join_address(host, grpc_port))
        logger.info("OpenPI on ws://%s", join_address(host, openpi_port))
        logger.info("replicas' metrics are listed on http://%s/metrics-targets", join_address(host, openpi_port))
        try:
            replicas = application(options, scaling, ray_actor_options=actor, max_constructor_retry_count=1)
            serve.run(replicas, name=_APPLICATION)
        except RuntimeError as error:
            raise EvenstepError(f"the replicas did not start: {_cause(error, serve.status())}") from None
        logger.info("ready")
        while True:
            time.sleep(3600)
    finally:
        logger.info("stopping")
        with suppress(RayServeException, TimeoutError):  # Serve may not have started
            serve.delete(_APPLICATION)  # first, because `shutdown` kills the proxies before the replicas have drained
        serve.shutdown()
        ray.shutdown()


def _refuse_swap(number: int, _: object) -> None:
    logger.warning("%s is ignored with --replicas; restart instead", signal.Signals(number).name)


def _stop(*_: object) -> None:
    for number in STOP:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the drain short
    sys.exit(0)


def _share(resources: dict[str, float], options: ReplicaOptions, scaling: Scaling) -> dict[str, Any]:
    """One replica's part of this machine."""
    cpus = resources["CPU"] / scaling.most
    share = {"num_cpus": int(cpus) or int(cpus * 1000) / 1000}
    gpus = int(resources.get("GPU", 0))
    if not gpus or all(each.options.backend in CPU_BACKENDS for each in options.policies.sources.values()):
        return share
    if scaling.most > gpus:
        raise SettingsError(f"{scaling.most} replicas need a GPU each, and this machine has {gpus}")
    return share | {"num_gpus": 1}


def _cause(error: Exception, status: Any) -> str:
    """Ray's status holds the replica's traceback, which the log has already shown."""
    deployments = [each for application in status.applications.values() for each in application.deployments.values()]
    raised = re.findall(r"^evenstep_\w+\.[\w.]+: (.+)", "\n".join(each.message for each in deployments), re.MULTILINE)
    return raised[-1] if raised else f"{error} The log has the cause."
