"""Who may talk to the server: tokens, TLS, and client certificates. All frontends use the same."""

import hmac
import ipaddress
import os
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from evenstep_policy.errors import SettingsError
from evenstep_policy.values import setting
from evenstep_service.config.rotation import Rotating, RotatingContext, is_token, parse_certificates, parse_tokens
from evenstep_service.errors import ServingError

_SCHEMES = ("bearer", "api-key")
_POLL_SECONDS = 1

Header = Callable[[str], list[str]]  # gives all the values of one


def challenge(status: HTTPStatus) -> dict[str, str]:
    """The headers that a refusal with this status must have."""
    return {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else {}


class Tokens:
    """Those that a flag gives, or the file of its `-file` twin. False if neither is set."""

    def __init__(self, flag: str, token: str | None, file: Path | None) -> None:
        if token is not None and file is not None:
            raise SettingsError(f"{flag} and {flag}-file are both set; keep one")
        self._fixed = [] if token is None else [token.strip()]  # secrets read from files end in a newline
        if not all(map(is_token, self._fixed)):
            raise SettingsError(f"{flag}: need at least one character, and only printable ASCII")
        self.file = Rotating(f"{flag}-file", [file], partial(parse_tokens, f"{flag}-file")) if file else None

    @property
    def current(self) -> list[str]:
        return self.file.value if self.file else self._fixed

    def __bool__(self) -> bool:
        return bool(self.current)

    def match(self, authorization: str | None) -> bool:
        """Whether this value of the Authorization header holds one of them."""
        scheme, _, token = (authorization or "").strip().partition(" ")
        matches = [hmac.compare_digest(token.strip().encode(errors="replace"), each.encode()) for each in self.current]
        return any(matches) and scheme.lower() in _SCHEMES


@dataclass(repr=False)  # a repr would hold the token
class Access:
    token: str | None = setting(None, "Clients must send this. Prefer EVENSTEP_TOKEN: others can see a flag.")
    token_file: Path | None = setting(None, "Clients must send any line of this file, which may change while serving.")
    tls_cert: Path | None = setting(None, "The server's certificate chain, in PEM; turns on TLS on every frontend.")
    tls_key: Path | None = setting(None, "The private key of --tls-cert, in PEM and unencrypted.")
    tls_client_ca: Path | None = setting(None, "Clients must show a certificate signed by this authority, in PEM.")
    admin_token: str | None = setting(None, "Turns on `evenstep policies`, which must send this. Prefer the variable.")
    admin_token_file: Path | None = setting(None, "The same with any line of this file, which may change.")
    admin_folder: Path | None = setting(None, "The only folder from which `evenstep policies` may load.")
    admin_hub: bool = setting(False, "Let `evenstep policies` load Hub ids too.")

    def __post_init__(self) -> None:
        for field in fields(self):
            # The flag parser takes an empty variable for an unset one, so a missing secret would open the server.
            if getattr(self, field.name) is None and os.environ.get(variable := f"EVENSTEP_{field.name.upper()}") == "":
                raise SettingsError(f"{variable} is set but empty; give it a value, or unset it to do without")
        self.tokens = Tokens("--token", self.token, self.token_file)
        self.admin_tokens = Tokens("--admin-token", self.admin_token, self.admin_token_file)
        if set(self.tokens.current) & set(self.admin_tokens.current):
            raise SettingsError("--admin-token: it is also the robots' token; need another")
        if (self.admin_folder or self.admin_hub) and not self.admin_tokens:
            raise SettingsError("--admin-folder and --admin-hub need --admin-token or --admin-token-file")
        if self.admin_folder and not os.path.isdir(self.admin_folder):
            raise SettingsError(f"--admin-folder: got {self.admin_folder}, need a folder that exists")
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and self.tls_cert is None):
            raise SettingsError("TLS needs both --tls-cert and --tls-key")
        files = [file for file in (self.tls_cert, self.tls_key, self.tls_client_ca) if file]
        self.certificates = Rotating("the TLS files", files, partial(parse_certificates, files)) if files else None

    def follow_files(self) -> None:
        """Keeps the tokens and the certificates as their files have them, for the rest of the process."""
        rotating: list[Rotating[Any] | None] = [self.tokens.file, self.admin_tokens.file, self.certificates]

        def poll() -> None:
            while True:
                time.sleep(_POLL_SECONDS)
                for each in filter(None, rotating):
                    each.poll()

        if any(rotating):
            threading.Thread(target=poll, name="rotation", daemon=True).start()

    def admits(self, authorization: str | None) -> bool:
        """Whether this value of the Authorization header lets a client in."""
        return not self.tokens or self.tokens.match(authorization)

    def check_admin(self, authorization: str | None) -> None:
        """Raises `ServingError` unless the client may manage policies. A rotation cannot make a robot's token do."""
        if not self.admin_tokens:
            raise ServingError("NOT_ALLOWED", "management is off; start the server with --admin-token")
        if not self.admin_tokens.match(authorization) or self.tokens.match(authorization):
            got = "another token" if authorization else "no token"
            raise ServingError("UNAUTHENTICATED", f"authorization: got {got}, need the admin token")

    def check(self, authorization: str | None) -> None:
        """Raises `ServingError` unless it `admits` the client."""
        if not self.admits(authorization):
            got = "a wrong token" if authorization else "no token"
            raise ServingError("UNAUTHENTICATED", f"authorization: got {got}, need 'Bearer TOKEN' or 'Api-Key TOKEN'")

    def check_headers(self, header: Header) -> tuple[HTTPStatus, ServingError] | None:
        """The answer to an HTTP request or a handshake that may not go on."""
        # Any web page may connect to loopback. Some libraries send the server's own address as their origin.
        hosts = [host.lower() for host in header("Host")]
        if any(origin.lower().partition("://")[2] not in hosts for origin in header("Origin")):
            problem = "origin: got a web page from another site, need a client that is not a browser"
            return HTTPStatus.FORBIDDEN, ServingError("UNAUTHENTICATED", problem)
        try:
            self.check(", ".join(header("Authorization")))
        except ServingError as failure:
            return HTTPStatus.UNAUTHORIZED, failure
        return None

    def exposure(self, address: str) -> str | None:
        """A warning, if listening on this IP address leaves the server open to others."""
        if ipaddress.ip_address(address).is_loopback or self.tls_client_ca or (self.tokens and self.tls_cert):
            return None
        if self.tokens:
            return f"listening on {address} without TLS: the token and the images cross the network in the clear"
        lacking = "a token or client certificates" if self.tls_cert else "a token or TLS"
        return f"listening on {address} without {lacking}: anyone who can reach it can use it"

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.certificates is None:
            return None
        context = RotatingContext(ssl.PROTOCOL_TLS_SERVER)
        context.certificates = self.certificates
        return context
