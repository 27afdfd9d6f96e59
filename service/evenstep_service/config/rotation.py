"""Tokens and certificates that follow their files, so that they change without a restart."""

import logging
import ssl
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from evenstep_policy.errors import SettingsError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_TOKEN_LENGTH = 16  # in a file, so that the first few bytes of a write cannot become a token


class Rotating(Generic[T]):
    """A `value` made from files. `parse` gets their contents and the value in force, and raises `SettingsError`."""

    def __init__(self, flag: str, paths: Sequence[Path], parse: Callable[[list[bytes], T | None], T]) -> None:
        self._flag, self._paths, self._parse = flag, paths, parse
        self._seen = self._judged = self._read()
        self.value = self._make(self._seen, None)

    def poll(self) -> None:
        """Takes a change once two polls in a row have seen it. If it is unusable, the value in force stays."""
        before, self._seen = self._seen, self._read()
        if self._seen != before or self._seen == self._judged:
            return
        self._judged = self._seen
        try:
            self.value = self._make(self._seen, self.value)
        except SettingsError as error:
            logger.error("rotation failed, and nothing has changed: %s", error)
        else:
            logger.info("rotated %s", self._flag)

    def _read(self) -> list[bytes] | str:
        """Returns the files' contents, or why one cannot be read."""
        try:
            return [path.read_bytes().removeprefix(BOM_UTF8) for path in self._paths]
        except OSError as error:
            return f"{self._flag}: cannot read {error.filename}: {error.strerror}"

    def _make(self, contents: list[bytes] | str, old: T | None) -> T:
        if isinstance(contents, str):
            raise SettingsError(contents)
        return self._parse(contents, old)


def parse_tokens(flag: str, contents: list[bytes], old: list[str] | None) -> list[str]:
    """Reads one token from each line that is neither blank nor a comment. No error quotes the file."""
    is_utf16 = contents[0].startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell writes
    text = contents[0].decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    tokens = [token for line in text.splitlines() if (token := line.strip()) and not token.startswith("#")]
    # With spaces, a heading such as "Tokens of the robots" would let in whoever guessed it.
    if not tokens or not all(len(each) >= _MIN_TOKEN_LENGTH and is_token(each) and " " not in each for each in tokens):
        need = f"{_MIN_TOKEN_LENGTH} or more ASCII characters without a space; start any other line with #"
        raise SettingsError(f"{flag}: need a token on each line, of {need}")
    if old and text.endswith(tokens[-1]) and tokens[-1] not in old and len(tokens[-1]) < max(map(len, old)):
        raise SettingsError(f"{flag}: its last token seems cut short; if it is whole, end its line")
    return tokens


def is_token(text: str) -> bool:
    return bool(text) and text.isascii() and text.isprintable()


class Certificates(NamedTuple):
    context: ssl.SSLContext
    chain: bytes  # this and the rest in PEM, for gRPC
    key: bytes
    authority: bytes | None = None


def parse_certificates(paths: Sequence[Path], contents: list[bytes], _: object) -> Certificates:
    """`paths` are the chain, its key and perhaps the clients' authority."""
    context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert and --tls-key"
    # OpenPI's client reads on one thread and writes on another. A ticket that arrives as it writes can hang it.
    context.num_tickets = 0
    try:
        context.load_cert_chain(paths[0], paths[1], password="")  # never prompt for one
        for authority in paths[2:]:
            flags, context.verify_mode = "--tls-client-ca", ssl.CERT_REQUIRED
            context.load_verify_locations(authority)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be an intermediate authority
    except OSError as error:
        raise SettingsError(f"{flags}: need matching, unencrypted PEM files ({error.strerror})") from None
    return Certificates(context, *contents)


class RotatingContext(ssl.SSLContext):
    """Gives each of asyncio's new connections to the context that is in force."""

    certificates: Rotating[Certificates]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.certificates.value.context.wrap_bio(*arguments, **options)
