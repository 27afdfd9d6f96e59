"""`evenstep info`"""

import json
import re
from typing import Any

import typer

from evenstep_policy.errors import EvenstepError
from evenstep_service.commands._shared import Limits, Server, refuse_policy_flags
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import PolicyFlags, with_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.terminal import one_line

_TIMEOUT_SECONDS = 10
_DEEP_BREAK = re.compile(r"(,?)\n(?: {6,}| {4}(?=[\]}]))")  # within a value two levels down, at an indent of 2


@with_flags("--checkpoint --policy --config --robot")
def info(policy: PolicyFlags, credentials: Credentials, server: Server = None, limits: Limits = None) -> None:
    """Print the robot's description in effect. It is JSON that --robot takes. Downloads no weights."""
    refuse_policy_flags(policy, server)
    description = _of_checkpoint(policy.source()) if server is None else _of_server(server, credentials, policy)
    typer.echo(_DEEP_BREAK.sub(lambda found: found[1] and ", ", json.dumps(description, indent=2)))


def _of_checkpoint(source: PolicySource) -> Any:
    from evenstep_policy.checkpoint import outline_checkpoint
    from evenstep_service.runtime.robot_limits import LimitChoice

    choice = LimitChoice(ServingOptions(limits=source.limits))
    checkpoint, _ = outline_checkpoint(str(source.checkpoint), source.revision, source.base)
    settings = checkpoint.resolve_settings(source.settings)
    for warning in checkpoint.warnings(source.settings):
        typer.echo(f"warning: {one_line(warning)}", err=True)
    return settings.description(choice.apply(settings.robot))


def _of_server(server: str, credentials: Credentials, policy: PolicyFlags) -> Any:
    with credentials.connected(server) as client:
        if not (description := client.info(_TIMEOUT_SECONDS, policy.name_on_server())["robot_json"]):
            raise EvenstepError(f"server {server}: it serves no policy")
    return json.loads(description)
