"""`evenstep build`"""

from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from evenstep_service.commands._shared import USUAL
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.config.options import NO_HTTP, HttpOptions, WorldSizes
from evenstep_service.config.source import PolicySource, about, title_of
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.runtime.http_policies import HttpSettings
from evenstep_service.runtime.loader import calibration_of
from evenstep_service.runtime.world_jobs import planned_geometries

if TYPE_CHECKING:
    from evenstep_engines.cache.engines import Entry


@with_flags(f"{USUAL} --cache-dir")
def build(policy: PolicyFlags, world: WorldSizes, http: HttpOptions) -> None:
    """Build a checkpoint's engines ahead of time. `serve` then builds nothing, if it is given these flags too."""
    policies = policy.policies()
    main = policies.require_main() if world.geometries or http.http_sizes or http.http_port is not None else None
    for name, source in policies.sources.items():
        with about(name):
            entries = _build(source, world, http) if name == main else _build(source, WorldSizes(), NO_HTTP)
        if not entries:
            typer.echo(f"{title_of(name)}this backend has no engines to build")
        for entry in entries:
            state = "built" if entry.fresh else "cached"
            typer.echo(f"{title_of(name)}{entry.graph:8} {state:6} {entry.size_bytes / 2**20:9.1f} MiB  {entry.path}")


def _build(source: PolicySource, world: WorldSizes, http: HttpOptions) -> "list[Entry]":
    calibration = calibration_of(source)
    from evenstep_engines.cosmos3.geometries import planned_geometry_builds
    from evenstep_engines.cosmos3.world.loading import world_builds
    from evenstep_engines.startup.launch import fetch_engines
    from evenstep_engines.startup.policy import build_engines

    geometries, checkpoint, entries = planned_geometries(world), source.open(), []
    with StartupProgress() as progress:
        if http.http_sizes or http.http_port is not None:
            settings = HttpSettings(checkpoint, source.settings)
            source, planned = replace(source, settings=settings.main_overrides), settings.planned(http)
            checkpoint = settings.checkpoint
            for each in planned_geometry_builds(checkpoint, source.options, settings.main, planned):
                entries += fetch_engines(each, progress, retry_failed=True)
        if not checkpoint.not_a_policy:
            entries += build_engines(checkpoint, source.settings, source.options, progress, calibration=calibration)
        if geometries or checkpoint.not_a_policy:
            for each in world_builds(checkpoint, source.options, geometries):
                entries += fetch_engines(each, progress, retry_failed=True)
    return entries
