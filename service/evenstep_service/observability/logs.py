"""The log on stderr: text for people, or one JSON object a line for collectors."""

import io
import json
import logging
import os
import select
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TextIO, get_args

from evenstep_policy.errors import SettingsError
from evenstep_policy.values import setting

logger = logging.getLogger(__name__)
peer: ContextVar[str | None] = ContextVar("peer", default=None)  # HOST:PORT of the client that is being served

_MAX_WAITING_CHARACTERS = 2**20
_LAST_LINES_SECONDS = 3

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True)
class LogOptions:
    log_format: LogFormat = setting("text", "text, or json for one object a line.")
    log_level: LogLevel = setting("info", "debug, info, warning or error; debug has a line for every request.")

    def __post_init__(self) -> None:
        for name, choices in (("format", get_args(LogFormat)), ("level", get_args(LogLevel))):
            given = getattr(self, f"log_{name}")
            if (value := given.strip().lower()) not in choices:
                raise SettingsError(f"--log-{name}: got {given!r:.40}, need one of {', '.join(choices)}")
            object.__setattr__(self, f"log_{name}", value)


_DEFAULT_OPTIONS = LogOptions()


def configure_logging(options: LogOptions = _DEFAULT_OPTIONS) -> None:
    handler, level = _StderrHandler(), logging.getLevelNamesMapping()[options.log_level.upper()]
    if options.log_format == "json":
        handler.setFormatter(_JsonFormatter())
        _capture_other_output()
    # Libraries stay at warnings: their debug lines can hold whole requests, tokens included.
    floor = max(level, logging.WARNING)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s%(caller)s", handlers=[handler], level=floor)
    for package in ("evenstep_policy", "evenstep_engines", "evenstep_service"):
        logging.getLogger(package).setLevel(level)


def warn_before_logging(message: str, log_format: str | None) -> None:
    """Prints a warning while the flags are still being read, as JSON if the log will be JSON."""
    record = logging.LogRecord(logger.name, logging.WARNING, "", 0, message, None, None)
    as_json = (log_format or "").strip().lower() == "json"
    print(_JsonFormatter().format(record) if as_json else f"warning: {message}", file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.caller = f" (from {peer.get()})" if peer.get() else ""
        # Looks up sys.stderr each time: rich swaps it while bars are showing, to print above them.
        stream = sys.stderr.target if isinstance(sys.stderr, _JsonLines) else sys.stderr
        try:
            _WRITER.write(stream, self.format(record))
        except (OSError, ValueError):  # a closed log pipe must not fail a request
            self.handleError(record)


class _JsonFormatter(logging.Formatter):
    """A record's `facts`, given through `extra`, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if address := peer.get():
            entry["peer"] = address
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        facts = {name: value for name, value in getattr(record, "facts", {}).items() if name not in entry}
        return json.dumps(entry | facts, default=str)


class _JsonLines(io.TextIOBase):
    """Stands in for sys.stderr, and wraps each line printed there. It is no terminal, so progress comes as lines."""

    encoding = "utf-8"

    def __init__(self, target: TextIO) -> None:
        self.target = target
        self._unfinished = ""
        self._lock = threading.RLock()

    def fileno(self) -> int:
        return self.target.fileno()

    def write(self, text: str) -> int:
        with self._lock:  # download bars end their lines with a carriage return
            *lines, self._unfinished = (self._unfinished + text).replace("\r", "\n").split("\n")
        for line in filter(str.strip, lines):
            level = logging.ERROR if line.startswith("error:") else logging.WARNING
            record = logging.LogRecord("stderr", level, "", 0, line, None, None)
            with suppress(OSError, ValueError):  # not through logging, which reports its own failures here
                _WRITER.write(self.target, _JsonFormatter().format(record))
        return len(text)


def _capture_other_output() -> None:
    def log_uncaught(*error: Any) -> None:
        logger.error("uncaught exception", exc_info=error)

    if not isinstance(sys.stderr, _JsonLines):
        sys.stderr = _JsonLines(sys.stderr)
    logging.captureWarnings(True)
    sys.excepthook = log_uncaught
    threading.excepthook = lambda raised: log_uncaught(raised.exc_type, raised.exc_value, raised.exc_traceback)


class _Writer:
    """Writes the log's lines, for a server on a thread of its own, so that a full pipe never holds up an answer."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._lines: deque[tuple[TextIO, str]] = deque()
        self._characters = 0  # of those, and of the line being written
        self._on_dropped: Callable[[], None] | None = None  # set while lines go through the thread
        self._thread: threading.Thread | None = None

    def write(self, stream: TextIO, line: str) -> None:
        line += "\n"
        with self._changed:
            if (on_dropped := self._on_dropped) is not None:
                self._lines.append((stream, line))
                self._characters += len(line)
                # The oldest go, since the last lines before an exit say why.
                while self._characters > _MAX_WAITING_CHARACTERS and len(self._lines) > 1:
                    self._characters -= len(self._lines.popleft()[1])
                    on_dropped()
                self._changed.notify_all()
                return
        print(line, end="", file=stream, flush=True)  # one write, so lines never mix

    @contextmanager
    def in_background(self, on_dropped: Callable[[], None]) -> Iterator[None]:
        """Within the block, a stalled reader only costs lines. Its end writes those that still wait."""
        logging.captureWarnings(True)  # or they would go straight to stderr
        if stat.S_ISREG(os.fstat(2).st_mode):  # a file has no reader to wait for, and a crash then loses nothing
            yield
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_all, name="log", daemon=True)
            self._thread.start()
        self._on_dropped = on_dropped
        try:
            yield
        finally:
            with self._changed:  # if the reader is still away, later lines must not hold up the exit either
                if self._changed.wait_for(lambda: not self._characters, _LAST_LINES_SECONDS):
                    self._on_dropped = None

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                stream, line = self._lines.popleft()
            with suppress(OSError, ValueError):  # the reader has gone
                _write(stream, line)
            with self._changed:
                self._characters -= len(line)
                self._changed.notify_all()


def _write(stream: TextIO, line: str) -> None:
    if stream is not sys.__stderr__:
        print(line, end="", file=stream, flush=True)
        return
    # Past Python's buffer: a thread stuck in there holds its lock, which the interpreter needs in order to exit.
    data = line.encode(stream.encoding, "backslashreplace")
    while data:
        select.select([], [stream], [])  # a parent may have left the pipe non-blocking
        data = data[os.write(stream.fileno(), data) :]


_WRITER = _Writer()  # one, like stderr itself
never_waiting_for_the_log = _WRITER.in_background
