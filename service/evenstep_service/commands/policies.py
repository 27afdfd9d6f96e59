"""`evenstep policies list`, `load`, `reload` and `unload`"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from evenstep_client import AdminClient, PolicyError
from evenstep_policy.errors import EvenstepError
from evenstep_policy.values import setting
from evenstep_service.commands._shared import print_columns
from evenstep_service.config.access import Tokens
from evenstep_service.config.command import Command
from evenstep_service.config.credentials import Credentials
from evenstep_service.config.flags import Configuration, flag, with_flags

app = typer.Typer(help="List, load and unload a server's policies.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, typer.Argument(help="The policy's name.")]
Server = Annotated[str, flag("The server, as HOST:PORT.")]
AsJson = Annotated[bool, flag("Print JSON.", "--json")]

_LOCAL = "127.0.0.1:50051"
_with_flags = with_flags("--admin-token --admin-token-file --config")


@dataclass(frozen=True, repr=False)  # a repr would hold the token
class Management(Credentials, Configuration):
    token: None = None  # no flags for these two: the robots' token manages nothing
    token_file: None = None
    admin_token: str | None = setting(None, "The admin token. Prefer EVENSTEP_ADMIN_TOKEN: others can see a flag.")
    admin_token_file: Path | None = setting(None, "Without --admin-token, send the first token in this file.")

    @contextmanager
    def managing(self, address: str) -> Iterator[AdminClient]:
        tls = {name: value for name, value in vars(self).items() if name.startswith("tls")}
        tokens = Tokens("--admin-token", self.admin_token, None if self.admin_token else self.admin_token_file)
        arguments = Credentials(tokens.current[0] if tokens else None, **tls).client_arguments()
        try:
            with AdminClient(address, **arguments) as client:
                yield client
        except (PolicyError, OSError, ValueError) as error:
            raise EvenstepError(f"server {address}: {error}") from None


@app.command("list", cls=Command)
@_with_flags
def list_policies(management: Management, server: Server = _LOCAL, as_json: AsJson = False) -> None:
    """List the policies in service."""
    with management.managing(server) as client:
        policies = client.policies()
    if as_json:
        return typer.echo(json.dumps({"policies": policies}, indent=2))
    rows = [[each["name"], each["policy_id"], "yes" * each["is_default"], each["checkpoint"]] for each in policies]
    print_columns([["NAME", "POLICY_ID", "DEFAULT", "CHECKPOINT"], *rows])


@app.command(cls=Command)
@_with_flags
def load(
    name: Name,
    checkpoint: Annotated[str, typer.Argument(help="A folder in the server's --admin-folder, or a Hub id.")],
    management: Management,
    server: Server = _LOCAL,
    revision: Annotated[str, flag("The Hub branch, tag or commit.", "--hub-revision")] = "",
    base: Annotated[str, flag("What an export or a LoRA was trained from, given as CHECKPOINT is.")] = "",
    as_json: AsJson = False,
) -> None:
    """Serve a checkpoint under a name, and print its policy_id once it answers. Replaces a policy of that name."""
    with management.managing(server) as client:
        _print(client.load(name, checkpoint, revision, base), as_json)


@app.command(cls=Command)
@_with_flags
def reload(name: Name, management: Management, server: Server = _LOCAL, as_json: AsJson = False) -> None:
    """Open a policy's checkpoint again, and print the new policy_id once it answers."""
    with management.managing(server) as client:
        _print(client.reload(name), as_json)


@app.command(cls=Command)
@_with_flags
def unload(name: Name, management: Management, server: Server = _LOCAL) -> None:
    """Take a policy out of service. Returns once it has answered the requests that had arrived."""
    with management.managing(server) as client:
        client.unload(name)


def _print(policy: dict[str, Any], as_json: bool) -> None:
    typer.echo(json.dumps(policy, indent=2) if as_json else policy["policy_id"])
