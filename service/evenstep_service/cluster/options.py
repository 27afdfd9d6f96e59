"""How many replicas, and what each is told."""

from dataclasses import dataclass, replace

from evenstep_policy.errors import SettingsError
from evenstep_policy.robots.choice import with_files_inline
from evenstep_policy.values import setting
from evenstep_service.config.access import Access
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySet, about
from evenstep_service.observability.logs import LogOptions
from evenstep_service.storage.robot_file import load_limits

TOKEN_VARIABLE, TOKEN_FILE_VARIABLE = "EVENSTEP_TOKEN", "EVENSTEP_TOKEN_FILE"


@dataclass(frozen=True)
class Scaling:
    replicas: int | None = setting(None, "Run this many replicas on Ray Serve, one for each GPU. Needs --host 0.0.0.0.")
    max_replicas: int | None = setting(None, "Add replicas under load, up to this many. Default: --replicas.")
    robots_per_replica: int | None = setting(
        None, "Add replicas beyond this many open calls, streams and websockets for each. Default: 2."
    )

    def __post_init__(self) -> None:
        if self.max_replicas is not None and self.replicas is None:
            raise SettingsError("--max-replicas needs --replicas, the number to start with")
        if self.robots_per_replica is not None and self.max_replicas is None:
            raise SettingsError("--robots-per-replica needs --max-replicas")
        for name, least in (("replicas", 1), ("max_replicas", self.replicas), ("robots_per_replica", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise SettingsError(f"--{name.replace('_', '-')}: got {value}, need {least} or more")

    @property
    def most(self) -> int:
        return self.max_replicas or self.replicas or 1


@dataclass(frozen=True)
class ReplicaOptions:
    """Ray stores and shows these, so the token is not among them: each replica reads it from its own environment."""

    policies: PolicySet
    serving: ServingOptions
    logs: LogOptions
    metrics_host: str
    metrics_port: int  # the first to try
    require_token: bool

    def with_robot_inline(self) -> "ReplicaOptions":
        """`--robot` and its statistics as content, so that other machines need none of those files."""
        sources = {}
        for name, source in self.policies.sources.items():
            with about(name):
                sources[name] = replace(source, settings=with_files_inline(source.settings))
        return replace(self, policies=replace(self.policies, sources=sources))


def check_supported(policies: PolicySet, access: Access, serving: ServingOptions) -> None:
    if access.tls_cert is not None:
        raise SettingsError("--tls-cert: Ray Serve's gRPC proxy has no TLS; end TLS in a load balancer in front of it")
    if access.admin_tokens:
        raise SettingsError("--admin-token: a change would reach only one replica; deploy a new configuration instead")
    if serving.seed is not None and not serving.deterministic_seed:
        raise SettingsError(
            "--seed: replicas cannot share one sequence of seeds; add --deterministic-seed, or send seeds in requests"
        )
    for limits in filter(None, (source.limits or serving.limits for source in policies.sources.values())):
        load_limits(limits)  # a bad file should not cost a cluster's start-up
