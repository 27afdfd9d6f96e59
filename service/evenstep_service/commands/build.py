"""`evenstep build`"""

from dataclasses import replace

import typer

from evenstep_service.commands._shared import USUAL
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.config.http import HttpOptions, HttpSettings
from evenstep_service.config.options import WorldSizes
from evenstep_service.observability.logs import configure_logging
from evenstep_service.observability.terminal import StartupProgress
from evenstep_service.runtime.loader import calibration_of


@with_flags(f"{USUAL} --cache-dir")
def build(policy: PolicyFlags, world: WorldSizes, http: HttpOptions) -> None:
    """Build a checkpoint's engines ahead of time. `serve` then builds nothing, if it is given these flags too."""
    source = policy.source()
    configure_logging()

    calibration = calibration_of(source)
    from evenstep_engines.cosmos3.geometries import planned_geometry_builds
    from evenstep_engines.cosmos3.world.loading import world_builds
    from evenstep_engines.startup.launch import fetch_engines
    from evenstep_engines.startup.policy import build_engines

    geometries, checkpoint, entries = world.planned(), source.open(), []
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
    if not entries:
        typer.echo("this backend has no engines to build")
    for entry in entries:
        state = "built" if entry.fresh else "cached"
        typer.echo(f"{entry.graph:8} {state:6} {entry.size_bytes / 2**20:9.1f} MiB  {entry.path}")
