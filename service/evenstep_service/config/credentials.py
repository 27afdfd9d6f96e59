"""How a command reaches a server: the token, and TLS."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenstep_client import PolicyClient, PolicyError
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.values import setting
from evenstep_service.config.access import Access


@dataclass(frozen=True, repr=False)  # a repr would hold the token
class Credentials:
    """Not --tls-cert and --tls-key: in a configuration file that `serve` shares, those are the server's."""

    token: str | None = setting(None, "The server's token. Prefer EVENSTEP_TOKEN: others can see a flag.")
    token_file: Path | None = setting(None, "Without --token, send the first token in this file.")
    tls: bool = setting(False, "Use TLS, and trust the public authorities. Any other TLS flag turns it on too.")
    tls_ca: Path | None = setting(None, "Use TLS, and trust the authority in this PEM file.")
    tls_client_cert: Path | None = setting(None, "For mutual TLS, this client's certificate chain, in PEM.")
    tls_client_key: Path | None = setting(None, "The private key of --tls-client-cert, in PEM.")
    tls_server_name: str | None = setting(None, "The name in the server's certificate. Default: the host in --server.")

    def client_arguments(self) -> dict[str, Any]:
        """Returns them as `PolicyClient` takes them."""
        if (self.tls_client_cert is None) != (self.tls_client_key is None):
            raise SettingsError("mutual TLS needs both --tls-client-cert and --tls-client-key")
        arguments = {name.replace("_client", ""): value for name, value in vars(self).items()}
        file = arguments.pop("token_file")
        tokens = Access(self.token, file if self.token is None else None).tokens
        return arguments | {"token": tokens.current[0] if tokens else None}

    def client(self, address: str) -> PolicyClient:
        try:
            return PolicyClient(address, **self.client_arguments())
        except (OSError, ValueError) as error:
            raise SettingsError(f"server {address}: {error}") from None

    @contextmanager
    def connected(self, address: str) -> Iterator[PolicyClient]:
        """Gives a client, and turns a call that fails into an error that names the server."""
        try:
            with self.client(address) as client:
                yield client
        except PolicyError as error:
            raise EvenstepError(f"server {address}: {error}") from None
