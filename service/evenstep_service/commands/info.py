"""`evenstep info`"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.values import setting
from evenstep_service.commands.infer import server_token
from evenstep_service.config.flags import PolicyFlags, flag_name, option, with_policy_flags
from evenstep_service.config.options import ServingOptions
from evenstep_service.config.source import PolicySource
from evenstep_service.observability.terminal import one_line

_TIMEOUT_SECONDS = 10
_DEEP_BREAK = re.compile(r"(,?)\n(?: {6,}| {4}(?=[\]}]))")  # within a value two levels down, at an indent of 2


@dataclass(frozen=True)
class ClientTls:
    """Not --tls-cert and --tls-key: in a configuration file that `serve` shares, those are the server's."""

    tls: bool = setting(False, "Use TLS, and trust the public authorities. Each flag below turns it on too.")
    tls_ca: Path | None = setting(None, "The authority that signed the server's certificate, in PEM.")
    tls_client_cert: Path | None = setting(None, "For mutual TLS, this client's certificate, in PEM.")
    tls_client_key: Path | None = setting(None, "Its private key, in PEM.")
    tls_server_name: str | None = setting(None, "The name in the server's certificate, if it is not the host's.")


@with_policy_flags
def info(
    policy: PolicyFlags,
    security: ClientTls,
    server: Annotated[str | None, typer.Option(help="Ask the server at HOST:PORT instead of a checkpoint.")] = None,
    limits: Annotated[str | None, option("limits", "As for `serve`: panda, fr3, none, or a JSON file.")] = None,
) -> None:
    """Print the robot's description in effect, as JSON that --robot takes. Downloads no weights."""
    if server is not None and policy.typed:
        raise SettingsError(f"{flag_name(policy.typed[0])} cannot go with --server; pass it to `evenstep serve`")
    description = _of_checkpoint(policy.source(), limits) if server is None else _of_server(server, security)
    typer.echo(_DEEP_BREAK.sub(lambda found: found[1] and ", ", json.dumps(description, indent=2)))


def _of_checkpoint(source: PolicySource, limits: str | None) -> Any:
    from evenstep_policy.checkpoint import outline_checkpoint
    from evenstep_service.runtime.robot_limits import LimitChoice

    choice = LimitChoice(ServingOptions(limits=limits))
    checkpoint, _ = outline_checkpoint(str(source.checkpoint), source.revision, source.base)
    settings = checkpoint.resolve_settings(source.settings)
    for warning in checkpoint.warnings(source.settings):
        typer.echo(f"warning: {one_line(warning)}", err=True)
    return settings.description(choice.apply(settings.robot))


def _of_server(server: str, security: ClientTls) -> Any:
    from evenstep_client import PolicyClient, PolicyError

    try:
        with PolicyClient(
            server,
            timeout=_TIMEOUT_SECONDS,
            token=server_token(),
            tls=security.tls,
            tls_ca=security.tls_ca,
            tls_cert=security.tls_client_cert,
            tls_key=security.tls_client_key,
            tls_server_name=security.tls_server_name,
        ) as client:
            answer = client.info()
    except (PolicyError, OSError, ValueError) as error:
        raise EvenstepError(f"--server {server}: {error}") from None
    if not answer["robot_json"]:
        raise EvenstepError(f"--server {server}: that server serves no policy")
    return json.loads(answer["robot_json"])
