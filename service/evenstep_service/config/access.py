"""Who may talk to the server: a token, TLS, and client certificates. All frontends use the same."""

import hmac
import ipaddress
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, fields
from http import HTTPStatus
from pathlib import Path

from evenstep_policy.errors import SettingsError
from evenstep_policy.values import setting
from evenstep_service.errors import ServingError

_SCHEMES = ("bearer", "api-key")


@dataclass(frozen=True, repr=False)  # a repr would hold the token
class Access:
    token: str | None = setting(None, "Clients must send this. Prefer EVENSTEP_TOKEN: others can see a flag.")
    tls_cert: Path | None = setting(None, "The server's certificate chain, in PEM; turns on TLS on every frontend.")
    tls_key: Path | None = setting(None, "The private key of --tls-cert, in PEM and unencrypted.")
    tls_client_ca: Path | None = setting(None, "Clients must show a certificate signed by this authority, in PEM.")

    def __post_init__(self) -> None:
        for field in fields(self):
            # The flag parser takes an empty variable for an unset one, so a missing secret would open the server.
            if getattr(self, field.name) is None and os.environ.get(variable := f"EVENSTEP_{field.name.upper()}") == "":
                raise SettingsError(f"{variable} is set but empty; give it a value, or unset it to do without")
        if self.token is not None:
            object.__setattr__(self, "token", self.token.strip())  # secrets read from files end in a newline
            if not (self.token and self.token.isascii() and self.token.isprintable()):
                raise SettingsError("--token: need at least one character, and only printable ASCII")
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and self.tls_cert is None):
            raise SettingsError("TLS needs both --tls-cert and --tls-key")
        self.ssl_context()

    def admits(self, authorization: str | None) -> bool:
        """Whether this value of the Authorization header lets a client in."""
        if self.token is None:
            return True
        scheme, _, token = (authorization or "").strip().partition(" ")
        matches = hmac.compare_digest(token.strip().encode(errors="replace"), self.token.encode())
        return matches and scheme.lower() in _SCHEMES

    def check(self, authorization: str | None) -> None:
        """Raises `ServingError` unless it `admits` the client."""
        if not self.admits(authorization):
            got = "a wrong token" if authorization else "no token"
            raise ServingError("UNAUTHENTICATED", f"authorization: got {got}, need 'Bearer TOKEN' or 'Api-Key TOKEN'")

    def check_headers(self, header: Callable[[str], list[str]]) -> tuple[HTTPStatus, ServingError] | None:
        """The answer to an HTTP request or a handshake that may not go on. `header` gives all the values of one."""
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
        if ipaddress.ip_address(address).is_loopback or self.tls_client_ca or (self.token and self.tls_cert):
            return None
        if self.token:
            return f"listening on {address} without TLS: the token and the images cross the network in the clear"
        lacking = "a token or client certificates" if self.tls_cert else "a token or TLS"
        return f"listening on {address} without {lacking}: anyone who can reach it can use it"

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert and --tls-key"
        # OpenPI's client reads on one thread and writes on another. A ticket that arrives as it writes can hang it.
        context.num_tickets = 0
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")  # never prompt for one
            if self.tls_client_ca is not None:
                flags, context.verify_mode = "--tls-client-ca", ssl.CERT_REQUIRED
                context.load_verify_locations(self.tls_client_ca)
                context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be an intermediate authority
        except OSError as error:
            raise SettingsError(f"{flags}: need matching, unencrypted PEM files ({error.strerror})") from None
        return context
